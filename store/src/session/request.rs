//! What a [`Writer`](crate::Writer) asks of its session, in its own process or in the pool's server.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use super::AttributeChange;
use crate::Error;
use crate::format::ids::Ino;
use crate::format::inode::{Attributes, Entry, FileType, Inode};
use crate::format::volume::VolumeSize;
use crate::fs::{DirEntry, Follow, Xattr};

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Takes the dataset's write guard, or answers with the process that has it.
    TakeWriteGuard,
    /// Answers with the dataset's size, if it is a volume. That cannot change during the session.
    VolumeSize,

    // These change a draft, which nobody else sees until the commit.
    Metadata {
        path: OsString,
    },
    CreateDirectory {
        path: OsString,
        attributes: Attributes,
    },
    CreateFile {
        path: OsString,
        attributes: Attributes,
    },
    CreateSymlink {
        path: OsString,
        target: OsString,
        attributes: Attributes,
    },
    HardLink {
        original: OsString,
        path: OsString,
    },
    SetAttribute {
        path: OsString,
        change: AttributeChange,
    },
    OpenFile {
        path: OsString,
    },
    ReadRecord {
        ino: Ino,
        number: u64,
    },
    WriteRecord {
        ino: Ino,
        number: u64,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    SetLength {
        ino: Ino,
        size: u64,
    },
    Remove {
        path: OsString,
    },
    Rename {
        from: OsString,
        to: OsString,
    },

    // These see the draft if there is one.
    Resolve {
        path: OsString,
        follow: Follow,
    },
    /// Answers with some of a directory's entries from an index on, each with its own. None means that there are no more.
    Entries {
        directory: Ino,
        from: u64,
    },
    ReadLink {
        path: OsString,
    },
    XattrNames {
        path: OsString,
    },
    Xattr {
        path: OsString,
        name: Box<[u8]>,
    },
    ResolveDirent {
        path: OsString,
    },
    /// Answers with what has the name. With a type, it fails if a file of that type cannot take its place.
    Lookup {
        dirent: DirEntry,
        replacement: Option<FileType>,
    },

    // These apply the draft, and then change the dataset itself. Any commit may take that along.
    RemoveAll {
        path: OsString,
    },
    BeginImport,
    /// Finds or makes the directory that a source directory is copied to.
    EnterDirectory {
        target: Target,
        attributes: Attributes,
        xattrs: Vec<Xattr>,
        no_clobber: bool,
    },
    /// Stores the records that lie in the current buffer, each at the next unit boundary.
    Batch {
        steps: Vec<Step>,
        lengths: Vec<usize>,
    },
    /// Waits until every batch has been applied.
    Drain,
    /// Drops the file that is half copied.
    EndImport,

    Commit,
}

impl Request {
    /// Whether it is a part of copying an image in, which is all that a writer can do to a volume.
    pub(super) fn applies_to_volumes(&self) -> bool {
        use Request::{Batch, BeginImport, Commit, Drain, EndImport, TakeWriteGuard, VolumeSize};
        matches!(self, TakeWriteGuard | VolumeSize | BeginImport | Batch { .. } | Drain | EndImport | Commit)
    }
}

/// Where a source goes.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Target {
    /// A directory's contents go into this one.
    Within(Ino),
    At(DirEntry),
}

/// A host file's device and inode number.
pub(crate) type Identity = (u64, u64);

/// A file on its way in.
#[derive(Serialize, Deserialize)]
pub(crate) struct Incoming {
    /// Its path at the source, for messages.
    pub path: OsString,
    pub dirent: DirEntry,
    pub inode: Inode,
    pub xattrs: Vec<Xattr>,
    /// Whether it comes from a stream, and so has no permissions of its own.
    pub is_stream: bool,
    /// Its identity on the host and how many more names it has there, if any.
    pub links: Option<(Identity, u64)>,
}

/// One change of an import. The steps of all batches are applied in order.
#[derive(Serialize, Deserialize)]
pub(crate) enum Step {
    Begin(Box<Incoming>),
    /// The batch's next `count` records belong to the current file.
    Records {
        first: u64,
        count: usize,
    },
    /// The current file's only record, which is kept in its leaf.
    Inline(#[serde(with = "serde_bytes")] Box<[u8]>),
    /// Part of the current file could not be read, so it is not to be given its name.
    Unreadable(Error),
    /// The current file is complete at this size.
    End(u64),
    /// Another name for a file that came earlier.
    Link {
        path: OsString,
        dirent: DirEntry,
        identity: Identity,
    },
    /// A directory's entries are all in, so its times will stay.
    Close {
        ino: Ino,
        attributes: Attributes,
    },
}

/// What an import has done since the last report.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Report {
    pub bytes: u64,
    pub files: u64,
    /// The files that could not be copied, by their paths at the source.
    pub failures: Vec<(OsString, Error)>,
    /// Why the import cannot go on, if it cannot.
    pub halt: Option<Error>,
    /// Which buffer the next batch is to be put in.
    pub buffer: usize,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    Done,
    WriteGuard { holder: Option<u32> },
    VolumeSize(Option<VolumeSize>),
    Inode(Ino, Inode),
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
    Entry(Option<Entry>),
    DirEntry(DirEntry),
    Entries(Vec<(u64, Box<[u8]>, FileType)>),
    Names(Vec<Box<[u8]>>),
    Xattr(Option<Box<[u8]>>),
    Import { record_bytes: u32, buffers: usize },
    Directory { ino: Ino, takes_attributes: bool },
    Report(Report),
}

/// Gets the fields of the one reply that a request can have.
macro_rules! expect_reply {
    ($reply:expr, $pattern:pat $(if $guard:expr)? => $value:expr) => {
        match $reply {
            $pattern $(if $guard)? => Ok($value),
            _ => Err($crate::Error::host(std::io::Error::other("the server has given an unexpected reply"))),
        }
    };
}
pub(crate) use expect_reply;

/// What a [`Volume`](crate::Volume) asks of its session.
#[derive(Serialize, Deserialize)]
pub(crate) enum VolumeRequest {
    /// Answers with the image's inode.
    Image,
    Read {
        offset: u64,
        length: u64,
    },
    Write {
        offset: u64,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    Trim {
        offset: u64,
        length: u64,
    },
    Flush,
    Close,
}
