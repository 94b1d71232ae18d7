//! The fuzz targets: the real store, on bytes that an attacker has chosen.
//!
//! Any error is a fine answer. A panic, a loop or a huge allocation is not. Each target repairs the checksums
//! and MACs over what it has changed, and goes on into the code that uses the values. `fuzz/` runs the targets
//! under libFuzzer, and a test replays the inputs that are kept there.

mod buckets;
mod choices;
mod control;
mod exercise;
mod keys;
mod labels;
mod links;
mod logs;
#[cfg(feature = "nbd")]
mod nbd;
mod nodes;
mod specimen;
mod streams;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::os::unix::net::UnixStream;

pub(crate) use choices::Choices;
#[cfg(test)]
pub(super) use exercise::browse;
#[cfg(test)]
pub(super) use labels::forge_label_or_root;
#[cfg(test)]
pub(super) use nodes::forge_metadata;
#[cfg(test)]
pub(crate) use streams::{framed, frames};

use super::Verdict;
use super::memory;
use super::world::Seeded;

/// It returns an error if the store has refused the input, or has found fault with it.
type Target = fn(&[u8]) -> Verdict<()>;

const TARGETS: &[(&str, Target)] = &[
    ("buckets", buckets::run),
    ("control", control::run),
    ("keys", keys::run),
    ("labels", labels::run),
    ("links", links::run),
    ("logs", logs::run),
    #[cfg(feature = "nbd")]
    ("nbd", nbd::run),
    ("nodes", nodes::run),
    ("streams", streams::run),
];

/// Runs a fuzz target on one input, and returns whether the store took it for sound.
pub fn fuzz(target: &str, input: &[u8]) -> bool {
    let (_, run) = TARGETS.iter().find(|(name, _)| *name == target).expect("the target exists");
    let _seeded = Seeded::new(1);
    memory::bounded(|| run(input).is_ok())
}

/// Makes what a target starts from. It has a thread, and so a seed, of its own, so that the first input runs as later ones do.
fn prepare<T: Send>(make: impl FnOnce() -> Verdict<T> + Send) -> T {
    let make = || {
        let _seeded = Seeded::new(0);
        make().expect("a target's starting point can be made")
    };
    std::thread::scope(|scope| scope.spawn(make).join()).expect("a target's starting point can be made")
}

/// Two connected sockets. The first has sent as much of `bytes` as the second can hold unread.
fn connection(bytes: &[u8]) -> std::io::Result<(UnixStream, UnixStream)> {
    let (mut client, server) = UnixStream::pair()?;
    client.set_nonblocking(true)?;
    let _ = client.write_all(bytes);
    client.set_nonblocking(false).map(|()| (client, server))
}
