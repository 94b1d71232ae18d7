//! A tree node as stored: shape, local halves, payload.
//!
//! The shape (level, keys, portable halves) is in clear and is the cipher's
//! associated data. The local halves are in clear and outside the cipher, so
//! blocks can be placed anew without the key. The payload holds the values of
//! the entries that have no pointer, and is compressed and sealed.

use std::cmp::Ordering;

use super::pointer::{Local, Pointer, Portable};
use super::wire::{Decoded, Wire, ensure, put_string, take_string, wire_struct};

/// Leaves are level 0.
pub(crate) const MAX_LEVEL: u32 = 32;
const MAX_ENTRIES: u32 = 8192;

wire_struct! {
    /// A position in a tree. What the fields mean is up to the tree's owner.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
    pub(crate) struct Key {
        pub object: u64,
        pub kind: u64,
        pub index: u64,
    }
}

impl Key {
    pub(crate) const MIN: Self = Self::new(0, 0, 0);
    pub(crate) const MAX: Self = Self::new(u64::MAX, u64::MAX, u64::MAX);

    pub(crate) const fn new(object: u64, kind: u64, index: u64) -> Self {
        Self { object, kind, index }
    }

    /// The same object and kind at another index.
    pub(crate) fn at(self, index: u64) -> Self {
        Self { index, ..self }
    }

    /// The next key in order. [`Self::MAX`], which no item has, is its own successor.
    pub(crate) fn successor(self) -> Self {
        match (self.index.checked_add(1), self.kind.checked_add(1), self.object.checked_add(1)) {
            (Some(index), ..) => self.at(index),
            (_, Some(kind), _) => Self::new(self.object, kind, 0),
            (.., Some(object)) => Self::new(object, 0, 0),
            _ => self,
        }
    }

    /// This key and the later ones of its object and kind.
    pub(crate) fn onwards(self) -> std::ops::Range<Self> {
        self..self.at(u64::MAX).successor()
    }

    /// Every key of the objects in `objects`.
    pub(crate) fn objects(objects: std::ops::Range<u64>) -> std::ops::Range<Self> {
        Self::new(objects.start, 0, 0)..Self::new(objects.end, 0, 0)
    }

    /// Every key of one object.
    pub(crate) fn object(object: u64) -> std::ops::Range<Self> {
        Self::objects(object..object.saturating_add(1))
    }
}

/// The authenticated clear part of a node. Keys ascend strictly, and in a
/// branch each is the first key of the child that it points to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub level: u32,
    pub entries: Vec<(Key, Option<Portable>)>,
}

impl Wire for Shape {
    fn put(&self, out: &mut Vec<u8>) {
        self.level.put(out);
        (self.entries.len() as u32).put(out);
        for (key, portable) in &self.entries {
            key.put(out);
            portable.put(out);
        }
    }

    fn take(input: &mut &[u8]) -> Decoded<Self> {
        let (level, count) = (u32::take(input)?, u32::take(input)?);
        ensure(level <= MAX_LEVEL, "node level")?;
        ensure((1..=MAX_ENTRIES).contains(&count), "node size")?;
        let mut entries: Vec<(Key, Option<Portable>)> = Vec::with_capacity(count as usize);
        for _ in 0..count {
            let (key, portable) = (Key::take(input)?, <Option<Portable> as Wire>::take(input)?);
            let ascends = entries.last().is_none_or(|(last, _)| *last < key);
            ensure(ascends && key < Key::MAX, "key order")?;
            ensure(level == 0 || portable.is_some(), "branch entry")?;
            entries.push((key, portable));
        }
        Ok(Self { level, entries })
    }
}

/// A stored node taken apart, as far as that needs no key.
#[derive(Debug)]
pub(crate) struct StoredNode<'a> {
    pub level: u32,
    pub entries: Vec<(Key, Option<Box<Pointer>>)>,
    /// The encoded [`Shape`].
    pub shape: &'a [u8],
    pub payload: &'a [u8],
}

impl<'a> StoredNode<'a> {
    /// Appends a node to `out`. There is one local half for each pointer in the shape.
    pub(crate) fn put<'l>(
        shape: &[u8],
        locals: impl IntoIterator<Item = &'l Local>,
        payload: &[u8],
        out: &mut Vec<u8>,
    ) {
        out.extend_from_slice(shape);
        locals.into_iter().for_each(|local| local.put(out));
        out.extend_from_slice(payload);
    }

    /// Decodes the block that `portable` describes.
    pub(crate) fn decode(block: &'a [u8], portable: &Portable) -> Decoded<Self> {
        let mut rest = block;
        let Shape { level, entries: keyed } = Shape::take(&mut rest)?;
        let shape = &block[..block.len() - rest.len()];
        let mut entries = Vec::with_capacity(keyed.len());
        for (key, portable) in keyed {
            let pointer = portable.map(|portable| {
                let local = Local::take(&mut rest)?;
                // A record is all payload, and a node has its clear part besides.
                let expected = if level == 0 { Ordering::Equal } else { Ordering::Less };
                ensure(portable.payload_bytes.cmp(&local.placement.bytes) == expected, "block size")?;
                Ok(Box::new(Pointer { portable, local }))
            });
            entries.push((key, pointer.transpose()?));
        }
        ensure(rest.len() == portable.payload_bytes as usize, "payload size")?;
        Ok(Self { level, entries, shape, payload: rest })
    }
}

/// Appends one value to a payload.
pub(crate) fn put_value(value: &[u8], payload: &mut Vec<u8>) {
    put_string(value, payload);
}

/// Takes the next value from a payload.
pub(crate) fn take_value<'a>(payload: &mut &'a [u8]) -> Decoded<&'a [u8]> {
    take_string(payload)
}
