//! Memory for keys: left out of core dumps, locked against swapping where the
//! process may lock memory, and wiped when it is let go.

#![expect(unsafe_code, reason = "values are placed in locked pages")]

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{io, slice};

use memmap2::{Advice, MmapMut, MmapRaw};
use parking_lot::Mutex;
use zeroize::Zeroize;

/// The least that a key takes. No page is smaller, so a mapping is aligned at least this well.
const SLOT_BYTES: usize = 4096;
const MAX_SPARE_SLOTS: usize = 64;

/// Wiped slots of [`SLOT_BYTES`]. A key that gets one costs no system call.
static SPARE: Mutex<Vec<Slot>> = Mutex::new(Vec::new());

/// A part of a mapping, which no other slot overlaps.
struct Slot {
    pages: Arc<MmapRaw>,
    offset: usize,
}

impl Slot {
    /// Maps a slot of `bytes`, or as many as fill a page. Where a page has 64 KiB, as on some ARM kernels,
    /// a page for each key would soon use up `ulimit -l`.
    fn map(bytes: usize, page_bytes: usize) -> io::Result<Vec<Self>> {
        let count = (page_bytes / bytes).max(1);
        let pages = MmapMut::map_anon(count * bytes)?;
        let _ = pages.advise(Advice::DontDump);
        // This fails beyond `ulimit -l`, which is no reason to refuse a key.
        let _ = pages.lock();
        let pages = Arc::new(MmapRaw::from(pages));
        Ok((0..count).map(|index| Self { pages: pages.clone(), offset: index * bytes }).collect())
    }

    fn start(&self) -> *mut u8 {
        self.pages.as_mut_ptr().wrapping_add(self.offset)
    }
}

/// Bytes that start as zeros.
pub(super) struct LockedBytes {
    /// It holds at least `length` bytes, and is `None` only while it is dropped.
    slot: Option<Slot>,
    length: usize,
}

impl LockedBytes {
    pub(super) fn try_new(length: usize) -> io::Result<Self> {
        if length > SLOT_BYTES {
            return Ok(Self { slot: Slot::map(length, 0)?.pop(), length });
        }
        let mut spare = SPARE.lock();
        if spare.is_empty() {
            spare.extend(Slot::map(SLOT_BYTES, rustix::param::page_size())?);
        }
        Ok(Self { slot: spare.pop(), length })
    }

    pub(super) fn new(length: usize) -> Self {
        Self::try_new(length).expect("there is memory for a key")
    }

    pub(super) fn copy_of(bytes: &[u8]) -> Self {
        let mut copy = Self::new(bytes.len());
        copy.copy_from_slice(bytes);
        copy
    }

    /// The bytes as Argon2's working memory.
    pub(super) fn as_blocks(&mut self) -> &mut [argon2::Block] {
        const { assert!(size_of::<argon2::Block>() == argon2::Block::SIZE) };
        // SAFETY: a block is an array of integers, for which any bytes are valid. The pages are
        // aligned beyond its needs, hold this many, and are borrowed for as long as the slice.
        unsafe { slice::from_raw_parts_mut(self.as_mut_ptr().cast(), self.length / argon2::Block::SIZE) }
    }
}

impl Deref for LockedBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the slot is mapped, is long enough, and belongs to `self` alone.
        self.slot.as_ref().map_or(&[], |slot| unsafe { slice::from_raw_parts(slot.start(), self.length) })
    }
}

impl DerefMut for LockedBytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        let Some(slot) = &self.slot else { return &mut [] };
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(slot.start(), self.length) }
    }
}

impl Drop for LockedBytes {
    fn drop(&mut self) {
        // SAFETY: any bytes are a valid integer.
        let (before, words, after) = unsafe { self.align_to_mut::<u64>() };
        words.zeroize();
        before.zeroize();
        after.zeroize();
        let mut spare = SPARE.lock();
        if self.length <= SLOT_BYTES && spare.len() < MAX_SPARE_SLOTS {
            spare.extend(self.slot.take());
        }
    }
}

/// A box in such memory. It also wipes a value that has no way to wipe itself.
pub(super) struct Locked<T>(LockedBytes, PhantomData<T>);

impl<T> Locked<T> {
    pub(super) fn new(value: T) -> Self {
        const { assert!(align_of::<T>() <= SLOT_BYTES) };
        let mut bytes = LockedBytes::new(size_of::<T>());
        // SAFETY: the bytes are large enough and aligned for a `T`, and nothing else refers to them.
        unsafe { bytes.as_mut_ptr().cast::<T>().write(value) };
        Self(bytes, PhantomData)
    }
}

impl<T> Deref for Locked<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: `new` put a `T` there, which stays until the drop.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

impl<T> DerefMut for Locked<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { &mut *self.0.as_mut_ptr().cast() }
    }
}

impl<T> Drop for Locked<T> {
    fn drop(&mut self) {
        // SAFETY: the value is live, and only its bytes are touched after this, to wipe them.
        unsafe { std::ptr::drop_in_place::<T>(&mut **self) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_share_a_large_page_without_overlapping() {
        for (page_bytes, count) in [(4 << 10, 1), (16 << 10, 4), (64 << 10, 16)] {
            let slots = Slot::map(SLOT_BYTES, page_bytes).unwrap();
            assert_eq!(slots.len(), count);
            assert!(slots.iter().all(|slot| Arc::ptr_eq(&slot.pages, &slots[0].pages)));
            let mut keys: Vec<_> =
                slots.into_iter().map(|slot| LockedBytes { slot: Some(slot), length: SLOT_BYTES }).collect();
            (1..).zip(&mut keys).for_each(|(byte, key)| key.fill(byte));
            // Each is wiped in its turn, which must leave the later ones alone.
            (1..).zip(keys).for_each(|(byte, key)| assert!(*key == [byte; SLOT_BYTES]));
        }
    }

    #[test]
    fn new_bytes_are_zeros_whatever_their_slot_held() {
        for length in [0, 1, 33, SLOT_BYTES, SLOT_BYTES + 1, SLOT_BYTES, 33] {
            let mut bytes = LockedBytes::new(length);
            assert!(*bytes == vec![0; length]);
            bytes.fill(0xFF);
        }
    }
}
