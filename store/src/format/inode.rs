//! The items of a dataset's tree, keyed by inode, kind and index.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::time::{ClockId, clock_gettime};

use super::ids::Ino;
use super::node::Key;
use super::wire::{wire_enum, wire_struct};

pub(crate) const MAX_FILE_BYTES: u64 = i64::MAX as u64;
pub(crate) const MAX_NAME_BYTES: usize = 255;
pub(crate) const MAX_TARGET_BYTES: usize = 4095;
pub(crate) const MAX_XATTR_BYTES: usize = 64 << 10;
pub(crate) const MAX_PATH_DEPTH: usize = 4096;
pub(crate) const RECORD_BYTES: std::ops::RangeInclusive<u32> = 4 << 10..=1 << 20;
/// A file of at most this size is stored in its leaf.
pub(crate) const MAX_INLINE_BYTES: usize = 4096;

/// What an item holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// An [`Inode`], at index 0. Under inode 0, the next unused [`Ino`].
    Inode = 0,
    /// A [`Link`] beyond the inode's first, at a keyed hash of that link.
    Link = 1,
    /// An extended attribute: a name, then its bytes.
    Xattr = 2,
    /// A directory entry: a name, then an [`Entry`].
    Entry = 3,
    /// A record by number: a pointer, or the bytes themselves. A missing record,
    /// and whatever a short one leaves out, read as zeros. A symlink's target
    /// is its record 0.
    Record = 4,
    /// Under inode 0, empty, at the number of an inode that has no name and awaits removal.
    Orphan = 5,
    /// The flags of `chattr`, at index 0. Under inode 0, an empty mark that some file has had flags.
    Flags = 6,
}

impl Kind {
    /// The key that a tree has if it takes the `file_flags` feature. Keys are not sealed, so anybody can find it.
    pub(crate) fn flags_mark() -> Key {
        Self::Flags.of(Ino(0))
    }

    /// The first key of this kind under `ino`.
    pub(crate) fn of(self, ino: Ino) -> Key {
        Key::new(ino.0, self as u64, 0)
    }
}

wire_enum! {
    /// The type of a file.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    #[non_exhaustive]
    pub enum FileType {
        /// A regular file.
        0 => File,
        /// A directory.
        1 => Directory,
        /// A symbolic link.
        2 => Symlink,
        /// A named pipe.
        3 => Fifo,
        /// A character device node.
        4 => CharDevice,
        /// A block device node.
        5 => BlockDevice,
        /// A Unix socket's name.
        6 => Socket,
    }
}

wire_struct! {
    /// A time relative to the Unix epoch.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
    pub(crate) struct Timestamp {
        pub seconds: i64,
        pub nanos: u32,
    }
    valid = |t| t.nanos < 1_000_000_000;
}

#[cfg(any(test, fuzzing))]
thread_local! {
    /// Seconds that stand in for the clock, so that a simulation repeats.
    pub(crate) static FIXED_TIME: std::cell::Cell<Option<i64>> = const { std::cell::Cell::new(None) };
}

impl Timestamp {
    pub(crate) fn now() -> Self {
        Self::read(ClockId::Realtime)
    }

    /// The present time by the coarse clock that the kernel stamps files with. On a mount both the kernel and
    /// cenote stamp files, so a finer clock could make a file's times go backwards.
    pub(crate) fn for_files() -> Self {
        Self::read(ClockId::RealtimeCoarse)
    }

    fn read(clock: ClockId) -> Self {
        #[cfg(any(test, fuzzing))]
        if let Some(seconds) = FIXED_TIME.get() {
            return Self { seconds, nanos: 0 };
        }
        let time = clock_gettime(clock);
        Self { seconds: time.tv_sec, nanos: time.tv_nsec as u32 }
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        let nanos = time
            .duration_since(UNIX_EPOCH)
            .map_or_else(|before| -(before.duration().as_nanos() as i128), |since| since.as_nanos() as i128);
        Self {
            seconds: nanos.div_euclid(1_000_000_000) as i64,
            nanos: nanos.rem_euclid(1_000_000_000) as u32,
        }
    }
}

impl From<Timestamp> for SystemTime {
    fn from(time: Timestamp) -> Self {
        let seconds = Duration::from_secs(time.seconds.unsigned_abs());
        let whole = match time.seconds {
            0.. => UNIX_EPOCH.checked_add(seconds),
            _ => UNIX_EPOCH.checked_sub(seconds),
        };
        let nanos = Duration::from_nanos(time.nanos.into());
        whole.and_then(|whole| whole.checked_add(nanos)).unwrap_or(UNIX_EPOCH)
    }
}

wire_struct! {
    /// A pointer from an inode back to a directory entry that names it, so that its path can be found.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Link {
        pub directory: Ino,
        /// The index of the directory entry within that directory.
        pub index: u64,
    }
}

wire_struct! {
    /// The attributes that a copy carries over.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Attributes {
        /// Permission bits, with set-id and sticky.
        pub mode: u32,
        pub uid: u32,
        pub gid: u32,
        pub accessed: Timestamp,
        pub modified: Timestamp,
    }
    valid = |a| a.mode <= 0o7777;
}

wire_struct! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Inode {
        pub file_type: FileType,
        pub attributes: Attributes,
        pub changed: Timestamp,
        /// Directory entries that name it; for a directory, 2 plus its subdirectories.
        pub links: u32,
        /// `None` for the root, and for a file that has no name.
        pub first_link: Option<Link>,
        /// The length in bytes, or for a directory the number of its entries.
        pub size: u64,
        /// The space that its records take.
        pub allocated_bytes: u64,
        pub record_bytes: u32,
        /// A device node's numbers. Any other inode keeps its [generation](Inode::generation) in these two.
        pub device_major: u32,
        pub device_minor: u32,
    }
    valid = |i| i.size <= MAX_FILE_BYTES
        && RECORD_BYTES.contains(&i.record_bytes)
        && i.record_bytes.is_power_of_two();
}

/// The bits of a minor device number on Linux.
const MINOR_BITS: u32 = 20;

impl Inode {
    fn is_device(&self) -> bool {
        matches!(self.file_type, FileType::CharDevice | FileType::BlockDevice)
    }

    /// The major and minor numbers of a device node, and zeros for anything else.
    pub(crate) fn device(&self) -> (u32, u32) {
        if self.is_device() { (self.device_major, self.device_minor) } else { (0, 0) }
    }

    /// What tells it from another inode that had its number before a rollback, a receive or a crash.
    /// Device nodes are told apart by their devices alone.
    pub(crate) fn generation(&self) -> u32 {
        self.device_major << MINOR_BITS | self.device_minor
    }

    pub(crate) fn set_generation(&mut self, generation: u32) {
        if !self.is_device() {
            (self.device_major, self.device_minor) =
                (generation >> MINOR_BITS, generation % (1 << MINOR_BITS));
        }
    }
}

/// A generation for the inodes that are made from now on. Two of its bits are fixed, so that it always takes five bytes.
pub(crate) fn new_generation() -> u32 {
    let now = Timestamp::now();
    ((now.seconds as u32).wrapping_mul(1_000_000_000).wrapping_add(now.nanos))
        | 1 << 31
        | 1 << (MINOR_BITS - 1)
}

wire_struct! {
    /// What a directory entry names.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Entry {
        pub ino: Ino,
        pub file_type: FileType,
    }
}

/// Whether `name` can be one component of a path.
pub(crate) fn is_file_name(name: &[u8]) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && !matches!(name, b"." | b"..")
        && !name.iter().any(|byte| matches!(byte, b'/' | 0))
}
