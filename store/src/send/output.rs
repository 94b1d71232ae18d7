//! Walking snapshots into frames, and writing or counting those.

use std::io::{self, IoSlice, Write};
use std::ops::Range;
use std::sync::Arc;

use super::plan::{Plan, Step, Transfer};
use super::references::{Carried, Chooser, Form};
use crate::block::{Pipeline, read_block, read_records};
use crate::crypto::Seal;
use crate::dataset::catalog::Catalog;
use crate::device::Buffer;
use crate::device::Vdev;
use crate::format::Mode;
use crate::format::feature::{FILE_FLAGS, FIPS, Features, REFERENCES, VOLUMES};
use crate::format::ids::Txg;
use crate::format::inode::Kind;
use crate::format::node::{Key, Shape, StoredNode};
use crate::format::pointer::{Codec, MAX_LOGICAL_BYTES, Pointer};
use crate::format::stream::{
    self, Chain, End, HEADER_BYTES, Header, MAX_BODY_BYTES, Message, PREAMBLE_BYTES, Repeat, SentNode,
};
use crate::format::{Wire, padded};
use crate::sharing::Table;
use crate::tree::{Flow, NodeReader, Place, Visitor, walk};
use crate::{Error, Progress, Result};

/// A batch goes to a worker once it has this much, which one record can double.
const BATCH_BYTES: usize = MAX_LOGICAL_BYTES;

/// A frame whose bytes, if it is a record, are yet to be read.
enum Frame {
    Record(Box<Pointer>),
    /// A message that takes the hash of a record.
    Repeat(Box<(Pointer, Repeat)>),
    Message(Vec<u8>),
}

impl Frame {
    fn of(message: &Message) -> Result<Self> {
        let body = message.encode();
        if body.len() > MAX_BODY_BYTES {
            return Err(Error::Limit {
                what: "the size of one dataset's properties in a stream",
                limit: "4 MiB",
            });
        }
        Ok(Self::Message(body))
    }

    /// The record that must be read for it.
    fn record(&self) -> Option<&Pointer> {
        match self {
            Self::Record(pointer) => Some(pointer),
            Self::Repeat(both) => Some(&both.0),
            Self::Message(_) => None,
        }
    }

    fn body_bytes(&self) -> usize {
        match self {
            Self::Record(pointer) => pointer.local.placement.bytes as usize,
            Self::Repeat(both) => Message::Repeat { repeat: both.1.clone() }.encode().len(),
            Self::Message(body) => body.len(),
        }
    }

    /// What it takes of a batch.
    fn held_bytes(&self) -> usize {
        self.record().map_or_else(|| self.body_bytes(), |pointer| pointer.local.placement.bytes as usize)
    }
}

fn requires(feature: &str) -> Message {
    let mut features = Features::default();
    features.add(feature);
    Message::Requires { features }
}

/// Turns what was born after `base` into frames, but for the first `skip` of them.
struct Framer<'a> {
    base: Txg,
    skip: u64,
    chooser: Chooser<'a>,
    has_references: bool,
    emit: &'a mut dyn FnMut(Frame) -> Result<()>,
}

impl Framer<'_> {
    fn message(&mut self, message: &Message) -> Result<()> {
        (self.emit)(Frame::of(message)?)
    }

    fn skips(&mut self) -> bool {
        self.skip.checked_sub(1).inspect(|&rest| self.skip = rest).is_some()
    }
}

impl Visitor for Framer<'_> {
    fn enter(&mut self, pointer: &Pointer, _: &Place) -> Result<Flow> {
        Ok(if pointer.birth() > self.base { Flow::Descend } else { Flow::Skip })
    }

    fn record(&mut self, key: Key, pointer: &Pointer) -> Result<()> {
        if pointer.birth() <= self.base {
            return Ok(());
        }
        let form = self.chooser.choose(key, pointer);
        if self.skips() {
            return Ok(());
        }
        if !matches!(form, Form::Whole { .. }) && !std::mem::replace(&mut self.has_references, true) {
            self.message(&requires(REFERENCES))?;
        }
        // Reading the record as if it were plain and uncompressed yields its stored bytes.
        let mut pointer = pointer.clone();
        pointer.portable.codec = Codec::None;
        match form {
            Form::Borrow(borrow) => self.message(&Message::Borrow { borrow }),
            Form::Repeat(hint) => {
                let (bytes, checksum) = (pointer.local.placement.bytes, pointer.local.checksum);
                (self.emit)(Frame::Repeat(Box::new((
                    pointer,
                    Repeat { hint, bytes, checksum, digest: [0; 32] },
                ))))
            }
            Form::Whole { hint, recurs } => {
                let notes = hint
                    .map(|hint| Message::Shared { hint })
                    .into_iter()
                    .chain(recurs.then_some(Message::Recurs));
                notes.into_iter().try_for_each(|note| self.message(&note))?;
                (self.emit)(Frame::Record(pointer.into()))
            }
        }
    }

    fn leave(&mut self, pointer: &Pointer, block: &[u8]) -> Result<()> {
        let StoredNode { level, entries, payload, .. } = StoredNode::decode(block, &pointer.portable)?;
        if level == 0 && entries.iter().any(|(key, _)| *key == Kind::flags_mark()) {
            self.message(&requires(FILE_FLAGS))?;
        }
        if self.skips() {
            return Ok(());
        }
        let is_sent =
            entries.iter().filter_map(|(_, child)| Some(child.as_ref()?.birth() > self.base)).collect();
        let entries =
            entries.into_iter().map(|(key, child)| (key, child.map(|child| child.portable))).collect();
        let node = SentNode {
            portable: pointer.portable.clone(),
            shape: Shape { level, entries },
            is_sent,
            payload: payload.into(),
        };
        self.message(&Message::Node { node })
    }
}

fn frames(
    vdev: &Arc<Vdev>,
    counts: &Table,
    carried: &mut Carried,
    step: &Step,
    emit: &mut dyn FnMut(Frame) -> Result<()>,
) -> Result<()> {
    let root = &step.version.root;
    let block = read_block(vdev, &root.local)?;
    let StoredNode { level, entries, .. } = StoredNode::decode(&block, &root.portable)?;
    let end = End {
        root: root.portable.clone(),
        level,
        first: entries[0].0,
        mac: step.version.mac,
        is_last: step.is_last,
    };

    let (base, skip) = (step.base_txg(), step.begin.position.blocks);
    let mut framer = Framer {
        base,
        skip,
        chooser: Chooser::new(vdev, counts, carried, step)?,
        has_references: false,
        emit,
    };
    if step.begin.volume.is_some() {
        framer.message(&requires(VOLUMES))?;
    }
    if step.begin.sealing.as_ref().is_some_and(|sealing| sealing.suite.mode() == Mode::Fips) {
        framer.message(&requires(FIPS))?;
    }
    framer.message(&Message::Begin { begin: step.begin.clone() })?;
    walk(&NodeReader::new(vdev.clone(), None), root, &mut framer)?;
    framer.message(&Message::End { end })
}

/// Works out the size of each snapshot of a stream, and of the whole. It reads no record.
pub(crate) fn measure(
    catalog: Catalog<'_>,
    counts: &Table,
    plan: &Plan,
    visit: &mut dyn FnMut(&Transfer) -> Result<()>,
) -> Result<u64> {
    let (mut total, mut bytes, mut carried) = (0, PREAMBLE_BYTES as u64, Carried::default());
    let size = |frame: Frame| (HEADER_BYTES + frame.body_bytes()) as u64;
    plan.manifest(catalog, |message| Frame::of(&message).map(|frame| bytes += size(frame)))?;
    plan.for_each(catalog, |step| {
        frames(catalog.0.vdev(), counts, &mut carried, &step, &mut |frame| {
            bytes += size(frame);
            Ok(())
        })?;
        total += bytes;
        visit(&Transfer { snapshot: step.snapshot, from: step.from, bytes: std::mem::take(&mut bytes) })
    })?;
    Ok(total)
}

enum Body {
    InBuffer(Range<usize>),
    Owned(Vec<u8>),
}

/// Frames that are ready to go. They stop short of a record that could not be read.
struct Loaded {
    buffer: Buffer,
    frames: Vec<(Header, Body)>,
    outcome: Result<()>,
}

fn load(vdev: &Vdev, batch: Vec<Frame>, mut buffer: Buffer) -> Loaded {
    let records = batch.iter().filter_map(Frame::record).cloned();
    let mut outcomes =
        read_records(vdev, &Seal::PLAIN, &records.collect::<Vec<_>>(), &mut buffer).into_iter();
    let (mut frames, mut offset) = (Vec::with_capacity(batch.len()), 0);
    let outcome = batch.into_iter().try_for_each(|frame| {
        let range = offset..offset + frame.held_bytes();
        if frame.record().is_some() {
            outcomes.next().transpose()?;
            offset = padded(range.end);
        }
        let owned = |body: Vec<u8>| (Header::of(false, &body), Body::Owned(body));
        frames.push(match frame {
            Frame::Message(body) => owned(body),
            Frame::Repeat(both) => owned(
                Message::Repeat { repeat: Repeat { digest: Repeat::digest(&buffer[range]), ..both.1 } }
                    .encode(),
            ),
            Frame::Record(_) => (Header::of(true, &buffer[range.clone()]), Body::InBuffer(range)),
        });
        Ok(())
    });
    Loaded { buffer, frames, outcome }
}

/// Reads batches of frames on workers, and writes them in order.
struct Output<'a> {
    vdev: Arc<Vdev>,
    stream: &'a mut dyn Write,
    progress: &'a Progress,
    chain: Chain,
    batch: Vec<Frame>,
    batch_bytes: usize,
    pipeline: Pipeline<Loaded>,
    spare: Option<Buffer>,
}

impl Output<'_> {
    fn push(&mut self, frame: Frame) -> Result<()> {
        self.batch_bytes += padded(frame.held_bytes());
        self.batch.push(frame);
        if self.batch_bytes >= BATCH_BYTES { self.submit() } else { Ok(()) }
    }

    fn submit(&mut self) -> Result<()> {
        if self.pipeline.is_full() {
            self.write_next()?;
        }
        let buffer = self.spare.take().map_or_else(|| Buffer::new(BATCH_BYTES + MAX_LOGICAL_BYTES), Ok)?;
        let (vdev, batch) = (self.vdev.clone(), std::mem::take(&mut self.batch));
        self.batch_bytes = 0;
        self.pipeline.submit(move || load(&vdev, batch, buffer));
        Ok(())
    }

    /// Writes the oldest batch. False if there is none.
    fn write_next(&mut self) -> Result<bool> {
        self.progress.check_cancelled()?;
        let Some(Loaded { buffer, frames, outcome }) = self.pipeline.next() else { return Ok(false) };
        let headers: Vec<_> = frames.iter().map(|(header, _)| self.chain.encode(*header)).collect();
        let slices = headers.iter().zip(&frames).flat_map(|(header, (_, body))| match body {
            Body::InBuffer(range) => [&header[..], &buffer[range.clone()]],
            Body::Owned(body) => [header, &body[..]],
        });
        self.write_all(&mut slices.map(IoSlice::new).collect::<Vec<_>>())?;
        self.spare = Some(buffer);
        outcome.map(|()| true)
    }

    fn write_all(&mut self, mut slices: &mut [IoSlice<'_>]) -> Result<()> {
        while !slices.is_empty() {
            self.progress.check_cancelled()?;
            match self.stream.write_vectored(slices) {
                Ok(0) => return Err(Error::host(io::ErrorKind::WriteZero)),
                Ok(written) => {
                    IoSlice::advance_slices(&mut slices, written);
                    self.progress.add_bytes(written as u64);
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(Error::host(error)),
            }
        }
        Ok(())
    }
}

/// Writes a whole stream.
pub(crate) fn write(
    catalog: Catalog<'_>,
    counts: &Table,
    plan: &Plan,
    threads: usize,
    stream: &mut dyn Write,
    progress: &Progress,
) -> Result<()> {
    let vdev = catalog.0.vdev();
    let mut output = Output {
        vdev: vdev.clone(),
        stream,
        progress,
        chain: Chain::default(),
        batch: Vec::new(),
        batch_bytes: 0,
        pipeline: Pipeline::for_reading(threads),
        spare: None,
    };
    output.write_all(&mut [IoSlice::new(&stream::preamble())])?;
    plan.manifest(catalog, |message| output.push(Frame::of(&message)?))?;
    let mut carried = Carried::default();
    plan.for_each(catalog, |step| {
        frames(vdev, counts, &mut carried, &step, &mut |frame| output.push(frame))
    })?;
    output.submit()?;
    while output.write_next()? {}
    output.stream.flush().map_err(Error::host)
}
