//! The fixed newstyle handshake, in which a client sets its options and chooses the export.

use std::io::{self, IoSlice, Read};
use std::sync::Arc;

use rustls::ServerConfig;

use super::transport::Transport;
use super::wire::{
    ALLOCATION, ALLOCATION_ID, MAX_PAYLOAD_BYTES, OPTION_MAGIC, OPTION_REPLY_MAGIC, SERVER_MAGIC, ability,
    answer, handshake, info, option, take, take_string, violation,
};
use crate::volume::Volume;

/// An option holds a few strings of up to 4 KiB.
const MAX_OPTION_BYTES: u32 = 64 << 10;
/// What follows the reply to `EXPORT_NAME`, unless the client has asked to do without.
const PADDING: [u8; 124] = [0; _];

/// What a client can choose.
pub(super) struct Offer<'a> {
    pub volume: &'a Volume,
    pub name: &'a str,
    /// If this is set, nothing is offered before TLS.
    pub tls: Option<&'a Arc<ServerConfig>>,
    /// Asked when the client chooses the export. False turns it away.
    pub admit: &'a dyn Fn() -> bool,
}

/// What a client has chosen.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Agreed {
    pub has_structured_replies: bool,
    pub has_block_status: bool,
}

/// Why an option fails: the type of its reply, and a text for the client's user.
type Refusal = (u32, String);

fn refusal(kind: u32, text: &str) -> Refusal {
    (kind, text.into())
}

fn malformed() -> Refusal {
    refusal(answer::INVALID, "the option is malformed")
}

/// The replies that come before an option's acknowledgement, each with its type.
type Answers = Vec<(u32, Vec<u8>)>;

fn send(transport: &mut Transport, parts: &[&[u8]]) -> io::Result<()> {
    transport.outgoing.send(&mut [IoSlice::new(&parts.concat())])
}

fn reply(transport: &mut Transport, option: u32, kind: u32, data: &[u8]) -> io::Result<()> {
    let [option, kind, length] = [option, kind, data.len() as u32].map(u32::to_be_bytes);
    send(transport, &[&OPTION_REPLY_MAGIC.to_be_bytes(), &option, &kind, &length, data])
}

fn read_option(input: &mut impl Read) -> io::Result<(u32, Vec<u8>)> {
    if take(input)? != *OPTION_MAGIC {
        return Err(violation("an option does not start with the magic number"));
    }
    let (option, length) = (u32::from_be_bytes(take(input)?), u32::from_be_bytes(take(input)?));
    if length > MAX_OPTION_BYTES {
        return Err(violation("an option is over the limit of 64 KiB"));
    }
    let mut data = vec![0; length as usize];
    input.read_exact(&mut data).map(|()| (option, data))
}

/// Answers options until the client has chosen the export. `None` means that it has left instead.
pub(super) fn negotiate(transport: &mut Transport, offer: &Offer<'_>) -> io::Result<Option<Agreed>> {
    let known = handshake::FIXED_NEWSTYLE | handshake::NO_ZEROES;
    send(transport, &[SERVER_MAGIC, OPTION_MAGIC, &known.to_be_bytes()])?;
    let flags = u32::from_be_bytes(take(&mut transport.incoming)?);
    if flags & !u32::from(known) != 0 {
        return Err(violation("its handshake has unknown flags"));
    }
    let mut agreed = Agreed::default();
    loop {
        let (option, data) = read_option(&mut transport.incoming)?;
        let due_tls = offer.tls.filter(|_| !transport.has_tls());
        let outcome = match (option, due_tls) {
            (option::ABORT, _) => return reply(transport, option, answer::ACK, &[]).map(|()| None),
            (option::STARTTLS, Some(config)) if data.is_empty() => {
                reply(transport, option, answer::ACK, &[])?;
                transport.start_tls(config.clone())?;
                continue;
            }
            (option::STARTTLS, _) if offer.tls.is_some() => Err(malformed()),
            (option::STARTTLS, _) => Err(refusal(answer::POLICY, "this share has no TLS")),
            (_, Some(_)) => {
                Err(refusal(answer::TLS_REQUIRED, "this share needs TLS, with a client certificate"))
            }
            _ => offer.answer(option, &data, &mut agreed),
        };
        match outcome {
            // This option has no way to fail but to hang up.
            Err((_, text)) if option == option::EXPORT_NAME => return Err(violation(&text)),
            Err((kind, text)) => reply(transport, option, kind, text.as_bytes())?,
            Ok(answers) if option == option::EXPORT_NAME => {
                let padding = if flags & u32::from(handshake::NO_ZEROES) == 0 { &PADDING[..] } else { &[] };
                return send(transport, &[&answers[0].1[size_of::<u16>()..], padding]).map(|()| Some(agreed));
            }
            Ok(answers) => {
                answers.iter().try_for_each(|(kind, data)| reply(transport, option, *kind, data))?;
                reply(transport, option, answer::ACK, &[])?;
                if option == option::GO {
                    return Ok(Some(agreed));
                }
            }
        }
    }
}

impl Offer<'_> {
    fn answer(&self, option: u32, data: &[u8], agreed: &mut Agreed) -> Result<Answers, Refusal> {
        match option {
            option::LIST | option::STRUCTURED_REPLY if !data.is_empty() => Err(malformed()),
            option::LIST => {
                let length = (self.name.len() as u32).to_be_bytes();
                Ok(vec![(answer::SERVER, [&length, self.name.as_bytes()].concat())])
            }
            option::STRUCTURED_REPLY => {
                agreed.has_structured_replies = true;
                Ok(Vec::new())
            }
            option::EXPORT_NAME => self.describe(data, *agreed, true),
            option::INFO | option::GO => {
                // Every kind of information is sent, so it does not matter which the client asks for.
                let mut rest = data;
                let name = take_string(&mut rest).ok_or_else(malformed)?;
                let requests = u16::from_be_bytes(take(&mut rest).map_err(|_| malformed())?);
                if rest.len() != usize::from(requests) * size_of::<u16>() {
                    return Err(malformed());
                }
                self.describe(name, *agreed, option == option::GO)
            }
            option::LIST_META_CONTEXT => self.contexts(data, None),
            option::SET_META_CONTEXT if !agreed.has_structured_replies => {
                Err(refusal(answer::INVALID, "block status needs structured replies"))
            }
            option::SET_META_CONTEXT => {
                let contexts = self.contexts(data, Some(ALLOCATION_ID));
                agreed.has_block_status = contexts.as_ref().is_ok_and(|chosen| !chosen.is_empty());
                contexts
            }
            _ => Err(refusal(answer::UNSUPPORTED, "the option is unknown")),
        }
    }

    fn check_name(&self, name: &[u8]) -> Result<(), Refusal> {
        if name.is_empty() || name == self.name.as_bytes() {
            return Ok(());
        }
        Err((answer::UNKNOWN_EXPORT, format!("the only export here is '{}'", self.name)))
    }

    /// What there is to know of the export, with its size and flags first.
    fn describe(&self, name: &[u8], agreed: Agreed, is_chosen: bool) -> Result<Answers, Refusal> {
        self.check_name(name)?;
        let image = self.volume.image().map_err(|error| (answer::UNKNOWN_EXPORT, error.to_string()))?;
        if is_chosen && !(self.admit)() {
            return Err(refusal(answer::POLICY, "the share has too many clients"));
        }
        let flags = ability::HAS_FLAGS
            | ability::FLUSH
            | ability::MULTI_CONN
            | if agreed.has_structured_replies { ability::DONT_FRAGMENT } else { 0 }
            | match self.volume.check_writable() {
                Ok(()) => ability::FUA | ability::TRIM | ability::WRITE_ZEROES | ability::FAST_ZERO,
                Err(_) => ability::READ_ONLY,
            };
        let [least, preferred, most] = [1, image.record_bytes, MAX_PAYLOAD_BYTES].map(u32::to_be_bytes);
        let piece =
            |kind: u16, parts: &[&[u8]]| (answer::INFO, [&kind.to_be_bytes()[..], &parts.concat()].concat());
        Ok(vec![
            piece(info::EXPORT, &[&image.size.to_be_bytes(), &flags.to_be_bytes()]),
            piece(info::NAME, &[self.name.as_bytes()]),
            piece(info::BLOCK_SIZE, &[&least, &preferred, &most]),
        ])
    }

    /// The metadata contexts that an option's queries match. With an `id` they are being chosen, and must be named in full.
    fn contexts(&self, mut data: &[u8], id: Option<u32>) -> Result<Answers, Refusal> {
        let name = take_string(&mut data).ok_or_else(malformed)?;
        let count = u32::from_be_bytes(take(&mut data).map_err(|_| malformed())?);
        let queries: Option<Vec<_>> = (0..count).map(|_| take_string(&mut data)).collect();
        let queries = queries.filter(|_| data.is_empty()).ok_or_else(malformed)?;
        self.check_name(name)?;
        let is_listed = id.is_none() && (queries.is_empty() || queries.contains(&&b"base:"[..]));
        let context = (answer::META_CONTEXT, [&id.unwrap_or(0).to_be_bytes(), ALLOCATION].concat());
        Ok(Vec::from_iter((is_listed || queries.contains(&ALLOCATION)).then_some(context)))
    }
}
