//! Notices the largest allocation that a thread asks for.
#![expect(unsafe_code, reason = "an allocator cannot be written without it")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// The largest message that NBD and the control protocol allow.
const MAX_BYTES: usize = 32 << 20;

thread_local! {
    static LARGEST_BYTES: Cell<usize> = const { Cell::new(0) };
}

/// Runs `work`, and panics if this thread has made a huge allocation meanwhile.
pub(super) fn bounded<T>(work: impl FnOnce() -> T) -> T {
    LARGEST_BYTES.set(0);
    let outcome = work();
    assert!(LARGEST_BYTES.get() <= MAX_BYTES, "{} bytes were allocated", LARGEST_BYTES.get());
    outcome
}

struct Watched;

#[global_allocator]
static ALLOCATOR: Watched = Watched;

// SAFETY: every call fails or goes to the system's allocator unchanged, and the counter never allocates.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST_BYTES.set(LARGEST_BYTES.get().max(layout.size()));
        // A fuzzer runs one input at a time, so it can hold every thread to the bound.
        if cfg!(fuzzing) && layout.size() > MAX_BYTES {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `System` made it, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}
