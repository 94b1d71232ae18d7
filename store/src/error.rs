//! The one error type.

use std::ffi::OsStr;
use std::fmt;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::condition::{Condition, Remedy};
use crate::format::Malformed;
use crate::format::feature::Newer;
use crate::serial::{self, Text};

/// The result of everything that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong.
///
/// Its text is the cause, and reads well after `cannot <verb> '<name>': `. That text may change, so a program should
/// go by the variant, by [`Error::condition`] where a variant covers many, or by [`Error::remedy`].
#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message is its documentation")]
pub enum Error {
    #[error("{}: {}", path.display(), describe(source))]
    Device {
        #[serde(with = "serial")]
        path: PathBuf,
        #[serde(with = "serial")]
        source: io::Error,
    },
    /// A file on the host that a copy reads or writes.
    #[error("{}", describe(source))]
    Host {
        #[serde(with = "serial")]
        source: io::Error,
    },
    #[error("'{}' is not a cenote pool", path.display())]
    NotAPool {
        #[serde(with = "serial")]
        path: PathBuf,
    },
    #[error("the pool {}", Newer::Version { found: *found, supported: *supported })]
    UnsupportedVersion { found: u32, supported: u32 },
    #[error("the pool {}", Newer::Features(names.clone()))]
    UnsupportedFeatures { names: Vec<String> },
    #[error("'{}' is not empty", path.display())]
    NotEmpty {
        #[serde(with = "serial")]
        path: PathBuf,
    },
    #[error("'{}' is truncated: it has {actual_bytes} bytes of {expected_bytes}", path.display())]
    Truncated {
        #[serde(with = "serial")]
        path: PathBuf,
        actual_bytes: u64,
        expected_bytes: u64,
    },
    /// A file that cannot be the member that it was given as.
    #[error("'{}' {reason}", path.display())]
    InvalidMember {
        #[serde(with = "serial")]
        path: PathBuf,
        reason: String,
    },
    #[error(
        "the pool is FAULTED, as too many members are missing or stale: {}; put them back, or import them where they are",
        lost.iter().map(|path| format!("'{}'", path.display())).collect::<Vec<_>>().join(", ")
    )]
    Faulted {
        #[serde(with = "serial")]
        lost: Vec<PathBuf>,
    },
    #[error(
        "'{}' and '{}' have diverged: each may hold changes that the other lacks",
        newer.display(), older.display()
    )]
    Diverged {
        #[serde(with = "serial")]
        newer: PathBuf,
        #[serde(with = "serial")]
        older: PathBuf,
    },
    /// As [`Error::Faulted`], in a pool of several groups.
    #[error(
        "the pool is FAULTED, as it has lost {}, where too many members are missing or stale: {}; put them back, or import them where they are",
        groups.join(" and "),
        lost.iter().map(|path| format!("'{}'", path.display())).collect::<Vec<_>>().join(", ")
    )]
    GroupsLost {
        groups: Vec<String>,
        #[serde(with = "serial")]
        lost: Vec<PathBuf>,
    },
    /// A new group would make the pool easier to lose, and was not forced.
    #[error(
        "a {group} group that can lose {survives} of its members has less redundancy than the others, which can lose {others}"
    )]
    LessRedundant { group: String, survives: u32, others: u32 },
    /// The pool has a server, which is its only writer, and this call could not be passed on to it.
    #[error("the pool is served by process {process}, which cannot be reached")]
    Served { process: u32 },
    #[error("the pool's server, process {process}, has ended; changes that were not committed may be lost")]
    ServerLost { process: u32 },
    /// A mount has ended, and not all that was written to it has been kept.
    #[error("it is unmounted, but writes that were not fsynced are lost: {cause}")]
    WritesLost { cause: String },
    /// The bucket that a pool is in cannot be reached, or does not hold what it should.
    #[error("{url}: {reason}")]
    Bucket { url: String, reason: String },
    #[error("another command is resilvering the pool")]
    Resilvering,
    #[error("{0}")]
    Damaged(Damage),
    #[error("the pool is read-only: {reason}")]
    PoolReadOnly { reason: String },
    #[error("an earlier failure discarded the uncommitted changes; open the pool again")]
    Aborted,
    #[error("interrupted")]
    Interrupted,

    #[error("out of space in the pool; remove files or snapshots, or raise its size")]
    PoolFull,
    #[error("out of space: the disk that holds '{}' is full", path.display())]
    HostFull {
        #[serde(with = "serial")]
        path: PathBuf,
    },
    #[error("{property} of '{dataset}' exceeded")]
    QuotaExceeded {
        dataset: String,
        #[serde(with = "serial")]
        property: Text,
    },
    #[error("dataset '{dataset}' is read-only")]
    ReadOnly { dataset: String },

    #[error("dataset does not exist")]
    NoSuchDataset { name: String },
    #[error("dataset already exists")]
    DatasetExists { name: String },
    #[error("parent does not exist")]
    NoSuchParent { name: String },
    #[error("{reason}")]
    InvalidName { name: String, reason: String },
    #[error("invalid property '{property}'")]
    UnknownProperty { property: String },
    #[error("'{property}' {reason}")]
    InvalidProperty { property: String, reason: String },
    /// A well-formed request that the pool's present state rules out.
    #[error("{reason}")]
    Refused { name: String, reason: String },

    /// Something else is using a dataset, most often a mount.
    #[error("dataset is busy: {reason}")]
    Busy { reason: String },

    /// A send stream that is cut, altered or foreign.
    #[error("{reason}")]
    InvalidStream { reason: String },

    #[error("wrong key for '{root}'")]
    WrongKey { root: String },
    #[error("the key of '{root}' is not available")]
    KeyUnavailable { root: String },
    #[error("{reason}")]
    InvalidSecret { reason: String },
    #[error("cannot read key file '{}': {}", path.display(), describe(source))]
    KeyFile {
        #[serde(with = "serial")]
        path: PathBuf,
        #[serde(with = "serial")]
        source: io::Error,
    },
    #[error("a key was supplied, but '{dataset}' is not encrypted")]
    NotEncrypted { dataset: String },
    #[error("the kernel keyring cannot be used: {reason}")]
    NoKeyring { reason: String },

    #[error("no such file or directory")]
    NotFound,
    #[error("file exists")]
    Exists,
    #[error("not a directory")]
    NotADirectory,
    #[error("is a directory")]
    IsADirectory,
    #[error("directory not empty")]
    DirectoryNotEmpty,
    #[error("{reason}")]
    InvalidPath {
        #[serde(with = "serial")]
        reason: Text,
    },
    #[error("{what} is over the limit of {limit}")]
    Limit {
        #[serde(with = "serial")]
        what: Text,
        #[serde(with = "serial")]
        limit: Text,
    },
}

/// Stored bytes that are not what was written, and could not be repaired.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Damage {
    /// How it showed.
    pub fault: Fault,
    /// The member and byte offset of the first copy, where known.
    #[serde(with = "serial")]
    pub location: Option<(PathBuf, u64)>,
}

/// How damage showed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Fault {
    /// No copy matches its checksum.
    Checksum,
    /// The device failed to read it.
    Unreadable,
    /// It lies past the end of a member.
    Truncated,
    /// The checksum holds and the key's tag or MAC does not: it was altered on purpose.
    Authentication,
    /// The checksum holds, and the named part breaks the format.
    Malformed(#[serde(with = "serial")] Text),
    /// The bucket lacks the object that should hold it.
    MissingObject,
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.fault {
            Fault::Checksum => write!(f, "data is damaged: checksum mismatch"),
            Fault::Unreadable => write!(f, "data is damaged: the device cannot read it"),
            Fault::Truncated => write!(f, "data is damaged: the pool file is truncated"),
            Fault::Authentication => write!(f, "data is damaged: authentication failed"),
            Fault::MissingObject => write!(f, "data is damaged: an object is missing from the bucket"),
            Fault::Malformed(part) => write!(f, "data is damaged: invalid {part}"),
        }?;
        match &self.location {
            Some((member, offset)) => write!(f, " (offset {offset} of '{}')", member.display()),
            None => Ok(()),
        }
    }
}

/// The classes of error that callers treat differently, least grave first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Severity {
    /// Any failure that is not one of the others.
    Failure,
    /// A key is wrong or missing.
    Key,
    /// Data is damaged beyond repair.
    Damage,
}

impl Error {
    pub(crate) const NO_FILES: Self =
        Self::InvalidPath { reason: "a volume holds no files; it is copied whole, shared or mounted" };

    /// Adds to a failure to publish that `what` is not lost.
    pub(crate) fn unpublished(self, what: &str) -> Self {
        let Self::Bucket { url, reason } = self else { return self };
        Self::Bucket { url, reason: Condition::Unpublished.with(&[&reason, &what]) }
    }

    /// The class of this error.
    pub fn severity(&self) -> Severity {
        match self {
            Self::Damaged(_) | Self::Truncated { .. } => Severity::Damage,
            Self::WrongKey { .. }
            | Self::KeyUnavailable { .. }
            | Self::InvalidSecret { .. }
            | Self::KeyFile { .. }
            | Self::NotEncrypted { .. } => Severity::Key,
            _ => Severity::Failure,
        }
    }

    /// Which refusal it is, for a variant that holds its reason as text. Rare ones have no condition.
    pub fn condition(&self) -> Option<Condition> {
        Condition::find(&self.to_string()).map(|found| found.condition)
    }

    /// The names and figures that its [condition](Self::condition) quotes, such as the child that keeps a dataset from being destroyed.
    pub fn details(&self) -> Vec<String> {
        let details =
            |message: &str| Some(Condition::find(message)?.details.into_iter().map(Into::into).collect());
        details(&self.to_string()).unwrap_or_default()
    }

    /// What gets past it, if there is one thing that does.
    pub fn remedy(&self) -> Option<Remedy> {
        match self {
            Self::NotEmpty { .. } | Self::LessRedundant { .. } => Some(Remedy::Force),
            Self::NoSuchParent { .. } => Some(Remedy::CreateParents),
            Self::Diverged { .. } => Some(Remedy::Replace),
            Self::Resilvering => Some(Remedy::Retry),
            Self::WrongKey { .. } | Self::KeyUnavailable { .. } => Some(Remedy::Unlock),
            _ if self.is_out_of_space() => Some(Remedy::FreeSpace),
            _ => self.condition()?.remedy(),
        }
    }

    /// The nearest `errno`.
    pub fn errno(&self) -> i32 {
        match self {
            Self::Host { source } => source.raw_os_error().unwrap_or(libc::EIO),
            Self::PoolFull | Self::HostFull { .. } => libc::ENOSPC,
            Self::QuotaExceeded { .. } => libc::EDQUOT,
            Self::ReadOnly { .. } | Self::PoolReadOnly { .. } => libc::EROFS,
            Self::NotFound | Self::NoSuchDataset { .. } | Self::NoSuchParent { .. } => libc::ENOENT,
            Self::Exists | Self::DatasetExists { .. } => libc::EEXIST,
            Self::NotADirectory => libc::ENOTDIR,
            Self::IsADirectory => libc::EISDIR,
            Self::DirectoryNotEmpty => libc::ENOTEMPTY,
            Self::Interrupted => libc::ECANCELED,
            Self::Busy { .. } | Self::Resilvering | Self::Served { .. } => libc::EBUSY,
            Self::InvalidName { .. }
            | Self::InvalidMember { .. }
            | Self::InvalidPath { .. }
            | Self::InvalidProperty { .. }
            | Self::UnknownProperty { .. }
            | Self::Refused { .. }
            | Self::InvalidStream { .. }
            | Self::Limit { .. } => libc::EINVAL,
            _ if self.severity() == Severity::Key => libc::EACCES,
            _ => libc::EIO,
        }
    }

    /// The dataset, snapshot or bookmark that the error is about, where it names one.
    pub fn subject(&self) -> Option<&str> {
        match self {
            Self::NoSuchDataset { name }
            | Self::DatasetExists { name }
            | Self::NoSuchParent { name }
            | Self::InvalidName { name, .. }
            | Self::Refused { name, .. } => Some(name),
            _ => None,
        }
    }

    pub(crate) fn is_damage(&self) -> bool {
        matches!(self, Self::Damaged(_))
    }

    pub(crate) fn is_out_of_space(&self) -> bool {
        matches!(self, Self::PoolFull | Self::HostFull { .. } | Self::QuotaExceeded { .. })
    }

    /// Whether it is the kind that no later file of a copy could escape.
    pub(crate) fn ends_copy(&self) -> bool {
        matches!(
            self,
            Self::Interrupted
                | Self::Aborted
                | Self::Device { .. }
                | Self::ReadOnly { .. }
                | Self::ServerLost { .. }
                | Self::Bucket { .. }
                | Self::PoolReadOnly { .. }
        ) || self.is_out_of_space()
    }

    /// The error for a failed call on a device. A device that has a better one passes it on inside `source`.
    pub(crate) fn of_device(path: &Path, source: io::Error) -> Self {
        match (source.kind(), source.downcast()) {
            (_, Ok(own)) => own,
            (ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge, _) => {
                Self::HostFull { path: path.into() }
            }
            (_, Err(source)) => Self::Device { path: path.into(), source },
        }
    }

    /// The same error once more, for one that several callers must hear of.
    pub(crate) fn duplicate(&self) -> Self {
        let copy = postcard::to_stdvec(self).and_then(|bytes| postcard::from_bytes(&bytes));
        copy.unwrap_or(Self::Aborted)
    }

    pub(crate) fn host(source: impl Into<io::Error>) -> Self {
        Self::Host { source: source.into() }
    }

    pub(crate) fn refused(name: impl fmt::Display, reason: impl Into<String>) -> Self {
        Self::Refused { name: name.to_string(), reason: reason.into() }
    }
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self::host(errno)
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::Damaged(Damage { fault, location: None })
    }
}

impl From<Malformed> for Error {
    fn from(Malformed(part): Malformed) -> Self {
        Fault::Malformed(part).into()
    }
}

impl From<Malformed> for Fault {
    fn from(Malformed(part): Malformed) -> Self {
        Self::Malformed(part)
    }
}

impl From<Newer> for Error {
    fn from(newer: Newer) -> Self {
        match newer {
            Newer::Version { found, supported } => Self::UnsupportedVersion { found, supported },
            Newer::Features(names) => Self::UnsupportedFeatures { names },
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(Self::from_raw_os_error(error.errno()).kind(), error)
    }
}

/// An I/O error's text in the style of the others: in lower case, and without its "(os error N)".
fn describe(error: &io::Error) -> String {
    let text = error.to_string();
    let mut text = text.split(" (os error").next().unwrap_or(&text).to_owned();
    if let (Some(_), Some(initial)) = (error.raw_os_error(), text.get_mut(..1)) {
        initial.make_ascii_lowercase();
    }
    text
}

/// Bytes as a path.
pub(crate) fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}
