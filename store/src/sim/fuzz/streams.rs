//! Send streams, received into a pool that is then used, and resume tokens.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::exercise::Exercise;
use super::specimen::{ENCRYPTED, FILES, Running, Specimen, VOLUME, populate, receive, send};
use super::{Choices, prepare};
use crate::crypto::{Envelope, Seal};
use crate::format::Wire;
use crate::format::geometry::Geometry;
use crate::format::layout::Layout;
use crate::format::pointer::Portable;
use crate::format::stream::{Chain, HEADER_BYTES, Header, Message, PREAMBLE_BYTES, Position, preamble};
use crate::sim::Verdict;
use crate::{Naming, Progress, ReceiveOptions, SendOptions};

/// Whether it is a record, and its body.
type Frame = (bool, Vec<u8>);

/// A real stream, the pool that takes it, and the dataset that it goes to.
struct Case {
    frames: Vec<Frame>,
    receiver: Specimen,
    target: &'static str,
}

static CASES: LazyLock<(Specimen, Vec<Case>)> = LazyLock::new(|| prepare(cases));

fn cases() -> Verdict<(Specimen, Vec<Case>)> {
    let empty = || Running::empty(Geometry::with_units(Layout::MIRROR, 1024, 32), 1);
    let (source, replica, mut cases) = (populate(empty()?)?, empty()?, Vec::new());
    let mut add = |receiver: &Running, target, snapshot: &str, options: &SendOptions| -> Verdict<Vec<u8>> {
        let stream = send(&source.pool, snapshot, options)?;
        cases.push(Case { frames: frames(&stream), receiver: receiver.freeze(), target });
        Ok(stream)
    };
    let single = SendOptions { properties: true, ..Default::default() };
    for name in [FILES, ENCRYPTED, VOLUME] {
        add(&replica, FILES, &format!("{name}@1"), &single)?;
    }
    let recursive = SendOptions { replicate: true, holds: true, ..Default::default() };
    add(&replica, FILES, &format!("{FILES}@2"), &recursive)?;
    let first = SendOptions { skip_missing: true, ..recursive.clone() };
    receive(&replica.pool, FILES, &Default::default(), &send(&source.pool, &format!("{FILES}@1"), &first)?)?;
    let since = |name: &str| format!("{name}@1").parse().map(Some);
    for name in [FILES, ENCRYPTED] {
        add(&replica, name, &format!("{name}@2"), &SendOptions { from: since(name)?, ..single.clone() })?;
    }
    source.pool.rename(&VOLUME.parse()?, &format!("{FILES}/renamed").parse()?, false)?;
    add(&replica, FILES, &format!("{FILES}@2"), &SendOptions { from: since(FILES)?, ..recursive })?;
    Ok((source.freeze(), cases))
}

pub(super) fn run(input: &[u8]) -> Verdict<()> {
    let (choices, (source, cases)) = (&mut Choices(input), &*CASES);
    let (case, exercise) = (choices.pick(cases), Exercise::choose(choices));
    let (flags, mut frames) = (choices.below(256), case.frames.clone());
    let options = ReceiveOptions {
        force: flags & 1 != 0,
        prune: flags & 2 != 0,
        resumable: flags & 4 != 0,
        dry_run: flags & 0x18 == 0x18,
        naming: if flags & 0xe0 == 0xe0 { Naming::WithoutPool } else { Naming::Exact },
        ..Default::default()
    };
    let ending = choices.below(16);
    if ending == 15 {
        return resume_from_forged_token(choices, source, &frames);
    }
    choices.repeat(4, |choices| -> Verdict<()> {
        choices.mutate_list(&mut frames, forge_frame);
        Ok(())
    })?;
    repair_tags(&mut frames);
    let (pool, mut stream) = (case.receiver.open()?.pool, framed(&frames));
    if ending == 14 {
        stream = Choices(input).mutate(&stream);
    }
    let received = receive(&pool, case.target, &options, &stream);
    if received.is_err() && options.resumable {
        // The sound stream must find its way past whatever has been kept.
        let _ = receive(&pool, case.target, &options, &framed(&case.frames));
    }
    exercise.run(&pool, case.target).and(Ok(received?))
}

fn resume_from_forged_token(choices: &mut Choices<'_>, source: &Specimen, frames: &[Frame]) -> Verdict<()> {
    let position = frames.iter().find_map(|(_, body)| match Message::decode(body) {
        Ok(Message::Begin { begin }) => Some(begin.position),
        _ => None,
    });
    let token = choices.mutated(&Position { blocks: 2, ..position.ok_or("no snapshot")? }).token();
    let pool = source.open()?.pool;
    Ok(pool.resume_send(&token.parse()?)?.write_to(&mut std::io::sink(), &Progress::default())?)
}

fn forge_frame(choices: &mut Choices<'_>, (is_record, body): &mut Frame) {
    *body = choices.mutate(body);
    *is_record ^= choices.one_in(32);
}

/// Gives each plain node the tag of its new contents, there and in whatever points to it.
fn repair_tags(frames: &mut [Frame]) {
    let mut new_tags = BTreeMap::new();
    for (_, body) in frames.iter_mut().filter(|(is_record, _)| !is_record) {
        let Ok(mut message) = Message::decode(body) else { continue };
        let repair =
            |portable: &mut Portable| portable.tag = *new_tags.get(&portable.tag).unwrap_or(&portable.tag);
        match &mut message {
            Message::Node { node } if node.portable.nonce == [0; 12] => {
                node.shape.entries.iter_mut().filter_map(|(_, portable)| portable.as_mut()).for_each(repair);
                let (old, associated) = (node.portable.tag, &node.shape.encode());
                Seal::PLAIN.seal(&mut [Envelope {
                    portable: &mut node.portable,
                    associated,
                    payload: &mut node.payload,
                }]);
                new_tags.insert(old, node.portable.tag);
            }
            Message::End { end } => repair(&mut end.root),
            _ => continue,
        }
        *body = message.encode();
    }
}

/// The frames of a sound stream.
pub(crate) fn frames(stream: &[u8]) -> Vec<Frame> {
    let (mut rest, mut chain, mut frames) = (&stream[PREAMBLE_BYTES..], Chain::default(), Vec::new());
    while let Some((header, after)) = rest.split_first_chunk::<HEADER_BYTES>() {
        let header = chain.decode(header).expect("the stream is sound");
        let body;
        (body, rest) = after.split_at(header.body_bytes as usize);
        frames.push((header.is_record, body.to_vec()));
    }
    frames
}

/// A stream of any frames, with valid checksums.
pub(crate) fn framed(frames: &[Frame]) -> Vec<u8> {
    let (mut stream, mut chain) = (preamble(), Chain::default());
    for (is_record, body) in frames {
        stream.extend(chain.encode(Header::of(*is_record, body)));
        stream.extend(body);
    }
    stream
}
