//! Walking snapshots into frames, and writing or counting those.

use std::io::{self, IoSlice, Write};
use std::ops::Range;
use std::sync::Arc;

use super::plan::{Plan, Step, Transfer};
use crate::block::{Pipeline, read_block, read_records};
use crate::crypto::Seal;
use crate::dataset::catalog::Catalog;
use crate::device::Buffer;
use crate::device::Vdev;
use crate::format::Mode;
use crate::format::feature::{FIPS, Features, VOLUMES};
use crate::format::ids::Txg;
use crate::format::node::{Key, Shape, StoredNode};
use crate::format::pointer::{Codec, MAX_LOGICAL_BYTES, Pointer};
use crate::format::stream::{
    self, Chain, End, HEADER_BYTES, Header, MAX_BODY_BYTES, Message, PREAMBLE_BYTES, SentNode,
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
    Message(Vec<u8>),
}

impl Frame {
    fn body_bytes(&self) -> usize {
        match self {
            Self::Record(pointer) => pointer.local.placement.bytes as usize,
            Self::Message(body) => body.len(),
        }
    }
}

/// Turns what was born after `base` into frames, but for the first `skip` of them.
struct Framer<'a> {
    base: Txg,
    skip: u64,
    counts: &'a Table,
    emit: &'a mut dyn FnMut(Frame) -> Result<()>,
}

impl Framer<'_> {
    fn message(&mut self, message: &Message) -> Result<()> {
        let body = message.encode();
        if body.len() > MAX_BODY_BYTES {
            return Err(Error::Limit {
                what: "the size of one dataset's properties in a stream",
                limit: "4 MiB",
            });
        }
        (self.emit)(Frame::Message(body))
    }

    fn skips(&mut self) -> bool {
        self.skip.checked_sub(1).inspect(|&rest| self.skip = rest).is_some()
    }
}

impl Visitor for Framer<'_> {
    fn enter(&mut self, pointer: &Pointer, _: &Place) -> Result<Flow> {
        Ok(if pointer.birth() > self.base { Flow::Descend } else { Flow::Skip })
    }

    fn record(&mut self, _: Key, pointer: &Pointer) -> Result<()> {
        if pointer.birth() <= self.base || self.skips() {
            return Ok(());
        }
        // If its count cannot be read, the record is still sent, and merely arrives unshared.
        if let Ok(Some(count)) = self.counts.get(pointer.local.placement.address()) {
            self.message(&Message::Shared { hint: count.into() })?;
        }
        // Reading the record as if it were plain and uncompressed yields its stored bytes.
        let mut pointer = Box::new(pointer.clone());
        pointer.portable.codec = Codec::None;
        (self.emit)(Frame::Record(pointer))
    }

    fn leave(&mut self, pointer: &Pointer, block: &[u8]) -> Result<()> {
        if self.skips() {
            return Ok(());
        }
        let StoredNode { level, entries, payload, .. } = StoredNode::decode(block, &pointer.portable)?;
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

    let mut framer = Framer { base: step.base_txg(), skip: step.begin.position.blocks, counts, emit };
    let mut features = Features::default();
    if step.begin.volume.is_some() {
        features.add(VOLUMES);
    }
    if step.begin.sealing.as_ref().is_some_and(|sealing| sealing.suite.mode() == Mode::Fips) {
        features.add(FIPS);
    }
    if !features.all.is_empty() {
        framer.message(&Message::Requires { features })?;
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
    let mut total = 0;
    plan.for_each(catalog, |step| {
        let mut bytes = if total == 0 { PREAMBLE_BYTES as u64 } else { 0 };
        frames(catalog.0.vdev(), counts, &step, &mut |frame| {
            bytes += (HEADER_BYTES + frame.body_bytes()) as u64;
            Ok(())
        })?;
        total += bytes;
        visit(&Transfer { snapshot: step.snapshot, from: step.from, bytes })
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
    let records = batch.iter().filter_map(|frame| match frame {
        Frame::Record(pointer) => Some(Pointer::clone(pointer)),
        Frame::Message(_) => None,
    });
    let mut outcomes =
        read_records(vdev, &Seal::PLAIN, &records.collect::<Vec<_>>(), &mut buffer).into_iter();
    let (mut frames, mut offset) = (Vec::with_capacity(batch.len()), 0);
    let outcome = batch.into_iter().try_for_each(|frame| {
        let range = offset..offset + frame.body_bytes();
        frames.push(match frame {
            Frame::Message(body) => (Header::of(false, &body), Body::Owned(body)),
            Frame::Record(_) => {
                outcomes.next().transpose()?;
                offset = padded(range.end);
                (Header::of(true, &buffer[range.clone()]), Body::InBuffer(range))
            }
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
        self.batch_bytes += padded(frame.body_bytes());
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
    plan.for_each(catalog, |step| frames(vdev, counts, &step, &mut |frame| output.push(frame)))?;
    output.submit()?;
    while output.write_next()? {}
    output.stream.flush().map_err(Error::host)
}
