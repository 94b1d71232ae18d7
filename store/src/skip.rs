//! How a test says that it cannot run here. The tests of the binary include this file too.

use std::fmt::Display;
use std::io::Write;

/// Says that this test, or a part of it, is skipped for lack of `needed`. With `CENOTE_FORBID_SKIPS` set, it fails instead.
#[track_caller]
pub(crate) fn skip(needed: impl Display) {
    let needed = needed.to_string();
    assert!(std::env::var_os("CENOTE_FORBID_SKIPS").is_none(), "this test needs {needed}");
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    // The test harness would hide what `eprintln` prints.
    let _ =
        std::io::stderr().write_all(format!("SKIPPED in {test}: it needs {}\n", needed.trim()).as_bytes());
}

/// Returns `is_present`, and calls [`skip`] if that is false.
#[track_caller]
pub(crate) fn requires(is_present: bool, needed: impl Display) -> bool {
    if !is_present {
        skip(needed);
    }
    is_present
}
