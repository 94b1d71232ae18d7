//! Reading and verifying frames, on a thread of their own.
//!
//! That overlaps reading with storing, and lets the receiver notice a stall and
//! give up the write lock.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};
use serde::{Deserialize, Serialize};

use super::{invalid, out_of_order};
use crate::device::Buffer;
use crate::format::feature::Newer;
use crate::format::pointer::MAX_LOGICAL_BYTES;
use crate::format::sharing::Hint;
use crate::format::stream::{
    Borrow, Chain, End, HEADER_BYTES, Header, LAST_KNOWN_TAG, MAGIC, Message, Repeat, SentNode, VERSION,
};
use crate::format::{Malformed, Wire, padded};
use crate::{Condition, Error, Progress, Result};

/// Records are handed over once there is this much of them, which one more can double.
const BATCH_BYTES: usize = MAX_LOGICAL_BYTES;
const BUFFER_BYTES: usize = BATCH_BYTES + MAX_LOGICAL_BYTES;
const QUEUED_EVENTS: usize = 4;
const STALL: Duration = Duration::from_millis(250);

/// What the stream has said of a record, in the messages before it.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Note {
    pub hint: Option<Hint>,
    pub recurs: bool,
}

/// Records that lie in a buffer, each at the next unit boundary.
pub(super) struct Records {
    pub buffer: Buffer,
    pub sizes: Vec<usize>,
    pub notes: Vec<Note>,
    filled: usize,
}

impl Records {
    /// Each record's length, its bytes with their padding, and its note.
    pub(super) fn each(&self) -> impl Iterator<Item = (usize, &[u8], &Note)> {
        let mut offset = 0;
        self.sizes.iter().zip(&self.notes).map(move |(&size, note)| {
            offset += padded(size);
            (size, &self.buffer[offset - padded(size)..offset], note)
        })
    }
}

pub(super) enum Event {
    Records(Records),
    Message(Box<Message>),
    /// The input has ended after a complete stream.
    Finished,
    /// Nothing has come for a while.
    Stalled,
}

/// What a snapshot's tree is built from.
pub(super) enum Blocks {
    Records(Records),
    Node(SentNode),
    Repeat(Repeat),
    Borrow(Borrow),
}

/// An event between a snapshot's `Begin` and its `End`, or the `End`.
pub(super) enum Part {
    Blocks(Blocks),
    End(End),
    Stalled,
}

/// An event as it crosses to the pool's server. The client has verified the frames' checksums.
#[derive(Serialize, Deserialize)]
pub(crate) enum Forwarded {
    Records {
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
        sizes: Vec<usize>,
        notes: Vec<Note>,
    },
    Message(Box<Message>),
    Finished,
    Failed(Error),
}

enum Source {
    /// A thread that decodes a stream. Each event comes with the number of bytes read since the one before.
    Decoder { events: Receiver<Result<(Event, u64)>>, spare: Sender<Buffer> },
    /// A client, whose events `decode` gives.
    Client { events: Receiver<Vec<u8>>, decode: fn(&[u8]) -> Result<Forwarded>, spare: Cell<Option<Buffer>> },
}

pub(crate) struct Input<'a> {
    source: Source,
    /// An event that has been put back.
    again: Cell<Option<Event>>,
    progress: &'a Progress,
}

fn receive<T>(events: &Receiver<T>) -> Result<Option<T>> {
    match events.recv_timeout(STALL) {
        Ok(event) => Ok(Some(event)),
        Err(RecvTimeoutError::Timeout) => Ok(None),
        Err(RecvTimeoutError::Disconnected) => Err(Error::Interrupted),
    }
}

impl<'a> Input<'a> {
    /// The thread is never joined, since it may be blocked in a read. It ends after that read.
    pub(crate) fn new(stream: Box<dyn Read + Send>, progress: &'a Progress) -> Result<Self> {
        let ((sender, events), (spare, buffers)) = (bounded(QUEUED_EVENTS), unbounded());
        let stream = BufReader::with_capacity(16 << 10, stream);
        let mut decoder = Decoder {
            stream,
            offset: 0,
            reported: 0,
            records: None,
            note: Note::default(),
            buffers,
            events: sender,
        };
        let decode = move || {
            let outcome = decoder.streams();
            let _ =
                decoder.flush().and(outcome).or_else(|error| decoder.events.send(Err(error)).map_err(drop));
        };
        std::thread::Builder::new().spawn(decode).map_err(Error::host)?;
        Ok(Self { source: Source::Decoder { events, spare }, again: Cell::new(None), progress })
    }

    /// The events that a client forwards.
    pub(crate) fn forwarded(
        events: Receiver<Vec<u8>>,
        decode: fn(&[u8]) -> Result<Forwarded>,
        progress: &'a Progress,
    ) -> Self {
        Self {
            source: Source::Client { events, decode, spare: Cell::new(None) },
            again: Cell::new(None),
            progress,
        }
    }

    pub(super) fn next(&self) -> Result<Event> {
        self.progress.check_cancelled()?;
        if let Some(event) = self.again.take() {
            return Ok(event);
        }
        match &self.source {
            Source::Decoder { events, .. } => {
                let (event, bytes) = receive(events)?.transpose()?.unwrap_or((Event::Stalled, 0));
                self.progress.add_bytes(bytes);
                Ok(event)
            }
            Source::Client { events, decode, spare } => {
                match receive(events)?.map(|bytes| decode(&bytes)).transpose()? {
                    None => Ok(Event::Stalled),
                    Some(Forwarded::Message(message)) => Ok(Event::Message(message)),
                    Some(Forwarded::Finished) => Ok(Event::Finished),
                    Some(Forwarded::Failed(error)) => Err(error),
                    Some(Forwarded::Records { bytes, sizes, notes }) => {
                        let mut buffer = spare.take().map_or_else(|| Buffer::new(BUFFER_BYTES), Ok)?;
                        let is_sound = sizes.len() == notes.len()
                            && sizes.iter().all(|size| (1..=MAX_LOGICAL_BYTES).contains(size))
                            && sizes.iter().map(|&size| padded(size)).sum::<usize>() == bytes.len();
                        let into = buffer.get_mut(..bytes.len()).filter(|_| is_sound);
                        into.ok_or_else(|| invalid(Malformed("batch of records")))?.copy_from_slice(&bytes);
                        Ok(Event::Records(Records { buffer, sizes, notes, filled: bytes.len() }))
                    }
                }
            }
        }
    }

    /// The next event for a server, unless none has come for a while, and whether it is the last.
    pub(crate) fn next_to_forward(&self) -> (Option<Forwarded>, bool) {
        match self.next() {
            Ok(Event::Stalled) => (None, false),
            Ok(Event::Message(message)) => (Some(Forwarded::Message(message)), false),
            Ok(Event::Records(mut records)) => {
                let (sizes, notes) = (std::mem::take(&mut records.sizes), std::mem::take(&mut records.notes));
                let forwarded =
                    Forwarded::Records { bytes: records.buffer[..records.filled].to_vec(), sizes, notes };
                self.recycle(Blocks::Records(records));
                (Some(forwarded), false)
            }
            Ok(Event::Finished) => (Some(Forwarded::Finished), true),
            Err(error) => (Some(Forwarded::Failed(error)), true),
        }
    }

    /// The next event of a snapshot whose `Begin` has been read.
    pub(super) fn next_part(&self) -> Result<Part> {
        let message = match self.next()? {
            Event::Stalled => return Ok(Part::Stalled),
            Event::Records(records) => return Ok(Part::Blocks(Blocks::Records(records))),
            Event::Message(message) => *message,
            Event::Finished => return Err(out_of_order()),
        };
        Ok(match message {
            Message::Node { node } => Part::Blocks(Blocks::Node(node)),
            Message::Repeat { repeat } => Part::Blocks(Blocks::Repeat(repeat)),
            Message::Borrow { borrow } => Part::Blocks(Blocks::Borrow(borrow)),
            Message::End { end } => Part::End(end),
            _ => return Err(out_of_order()),
        })
    }

    /// Has the same part come again.
    pub(super) fn put_back(&self, part: Part) {
        let message = match part {
            Part::Stalled => return,
            Part::Blocks(Blocks::Records(records)) => return self.again.set(Some(Event::Records(records))),
            Part::Blocks(Blocks::Node(node)) => Message::Node { node },
            Part::Blocks(Blocks::Repeat(repeat)) => Message::Repeat { repeat },
            Part::Blocks(Blocks::Borrow(borrow)) => Message::Borrow { borrow },
            Part::End(end) => Message::End { end },
        };
        self.again.set(Some(Event::Message(message.into())));
    }

    pub(super) fn recycle(&self, blocks: Blocks) {
        let Blocks::Records(records) = blocks else { return };
        match &self.source {
            Source::Decoder { spare, .. } => drop(spare.send(records.buffer)),
            Source::Client { spare, .. } => spare.set(Some(records.buffer)),
        }
    }
}

struct Decoder {
    stream: BufReader<Box<dyn Read + Send>>,
    offset: u64,
    reported: u64,
    records: Option<Records>,
    /// What has been said of the record that comes next.
    note: Note,
    buffers: Receiver<Buffer>,
    events: Sender<Result<(Event, u64)>>,
}

fn refusal(reason: impl Into<String>) -> Error {
    Error::InvalidStream { reason: reason.into() }
}

fn too_new(newer: Newer) -> Error {
    refusal(format!("the stream {newer}"))
}

impl Decoder {
    /// Decodes one stream, or several that follow each other.
    fn streams(&mut self) -> Result<()> {
        if self.is_at_end()? {
            return Err(refusal(Condition::EmptyStream.text()));
        }
        while !self.is_at_end()? {
            self.preamble()?;
            let mut chain = Chain::default();
            while self.frame(&mut chain)? {}
        }
        self.send(Event::Finished)
    }

    fn is_at_end(&mut self) -> Result<bool> {
        loop {
            match self.stream.fill_buf() {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                filled => return filled.map(<[u8]>::is_empty).map_err(Error::host),
            }
        }
    }

    fn preamble(&mut self) -> Result<()> {
        let start = self.offset;
        for expected in MAGIC {
            if self.array()? != [expected] {
                return Err(refusal(match start {
                    0 => Condition::NotAStream.text().into(),
                    _ => format!("the stream was received, but other data follows it, from byte {start} on"),
                }));
            }
        }
        match u32::from_le_bytes(self.array()?) {
            VERSION => Ok(()),
            found => Err(too_new(Newer::Version { found, supported: VERSION })),
        }
    }

    /// Decodes a frame. False if it was the last of its stream.
    fn frame(&mut self, chain: &mut Chain) -> Result<bool> {
        let start = self.offset;
        let damaged = || refusal(Condition::DamagedStream.with(&[&start]));
        let header = chain.decode(&self.array::<HEADER_BYTES>()?).map_err(|_| damaged())?;
        let size = header.body_bytes as usize;
        let read = |decoder: &mut Self, body: &mut [u8]| {
            decoder.read(body)?;
            if Header::of(header.is_record, body) == header { Ok(()) } else { Err(damaged()) }
        };
        if !header.is_record {
            let mut body = vec![0; size];
            read(self, &mut body)?;
            if body[0] > LAST_KNOWN_TAG {
                return Ok(true);
            }
            let message = match Message::decode(&body).map_err(invalid)? {
                Message::Requires { features } => {
                    return features.check_for_receiving().map(|()| true).map_err(too_new);
                }
                Message::Recurs if self.note.hint.is_some() => {
                    self.note.recurs = true;
                    return Ok(true);
                }
                _ if self.note.hint.is_some() => return Err(invalid(Malformed("order of frames"))),
                Message::Shared { hint } => {
                    self.note.hint = Some(hint);
                    return Ok(true);
                }
                message => message,
            };
            self.flush()?;
            let is_last = matches!(&message, Message::End { end } if end.is_last);
            return self.send(Event::Message(Box::new(message))).map(|()| !is_last);
        }
        let mut records = self.records.take().map_or_else(|| self.empty_batch(), Ok)?;
        let (body, padding) = records.buffer[records.filled..][..padded(size)].split_at_mut(size);
        padding.fill(0);
        let outcome = read(self, body).map(|()| {
            records.sizes.push(size);
            records.notes.push(std::mem::take(&mut self.note));
            records.filled += padded(size);
        });
        if self.records.insert(records).filled >= BATCH_BYTES {
            self.flush()?;
        }
        outcome.map(|()| true)
    }

    fn empty_batch(&self) -> Result<Records> {
        let buffer = self.buffers.try_recv().or_else(|_| Buffer::new(BUFFER_BYTES))?;
        Ok(Records { buffer, sizes: Vec::new(), notes: Vec::new(), filled: 0 })
    }

    fn flush(&mut self) -> Result<()> {
        self.records
            .take()
            .filter(|records| records.filled > 0)
            .map_or(Ok(()), |records| self.send(Event::Records(records)))
    }

    fn send(&mut self, event: Event) -> Result<()> {
        let bytes = self.offset - std::mem::replace(&mut self.reported, self.offset);
        self.events.send(Ok((event, bytes))).map_err(|_| Error::Interrupted)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read(&mut bytes).map(|()| bytes)
    }

    fn read(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.stream.read_exact(bytes).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => refusal(Condition::TruncatedStream.text()),
            _ => Error::host(error),
        })?;
        self.offset += bytes.len() as u64;
        Ok(())
    }
}
