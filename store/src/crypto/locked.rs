//! Memory for keys: left out of core dumps, locked against swapping where the
//! process may lock memory, and wiped when it is let go.

#![expect(unsafe_code, reason = "values are placed in pages of their own")]

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::{io, slice};

use memmap2::{Advice, MmapMut};
use parking_lot::Mutex;
use zeroize::Zeroize;

/// No page is smaller, so a mapping is aligned at least this well.
const PAGE_BYTES: usize = 4096;
const MAX_SPARE_PAGES: usize = 64;

/// Wiped pages. A key that gets one costs no system call.
static SPARE: Mutex<Vec<MmapMut>> = Mutex::new(Vec::new());

/// Bytes that start as zeros.
pub(super) struct LockedBytes {
    /// `None` only while it is dropped.
    pages: Option<MmapMut>,
    length: usize,
}

impl LockedBytes {
    pub(super) fn try_new(length: usize) -> io::Result<Self> {
        let spare = (length <= PAGE_BYTES).then(|| SPARE.lock().pop()).flatten();
        let fresh = || {
            let pages = MmapMut::map_anon(length.max(PAGE_BYTES))?;
            let _ = pages.advise(Advice::DontDump);
            // This fails beyond `ulimit -l`, which is no reason to refuse a key.
            let _ = pages.lock();
            io::Result::Ok(pages)
        };
        Ok(Self { pages: Some(spare.map_or_else(fresh, Ok)?), length })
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
        self.pages.as_ref().map_or(&[], |pages| &pages[..self.length])
    }
}

impl DerefMut for LockedBytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.pages.as_mut().map_or(&mut [], |pages| &mut pages[..self.length])
    }
}

impl Drop for LockedBytes {
    fn drop(&mut self) {
        let Some(mut pages) = self.pages.take() else { return };
        // SAFETY: any bytes are a valid integer.
        let (before, words, after) = unsafe { pages[..self.length].align_to_mut::<u64>() };
        words.zeroize();
        before.zeroize();
        after.zeroize();
        let mut spare = SPARE.lock();
        if pages.len() == PAGE_BYTES && spare.len() < MAX_SPARE_PAGES {
            spare.push(pages);
        }
    }
}

/// A box in such memory. It also wipes a value that has no way to wipe itself.
pub(super) struct Locked<T>(LockedBytes, PhantomData<T>);

impl<T> Locked<T> {
    pub(super) fn new(value: T) -> Self {
        const { assert!(align_of::<T>() <= PAGE_BYTES) };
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
