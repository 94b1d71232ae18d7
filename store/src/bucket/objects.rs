//! The few requests that a bucket must answer.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;

/// Tells one version of an object from another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ETag(pub String);

/// What must hold for a write to take place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    None,
    Absent,
    Matches(ETag),
}

/// Why a request has failed. Unless it is a `Conflict`, a write that has failed may yet take effect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// There is no such object, or it ends before the range that was asked for.
    Missing,
    /// The write's condition does not hold.
    Conflict,
    /// Trying again may help.
    Passing(String),
    /// Trying again will not help until somebody has mended the cause.
    Lasting(String),
}

pub(crate) type Answer<T> = Result<T, Refusal>;

/// The objects beneath one prefix. Each call is tried once, for about as long as its `time`.
pub(crate) trait Objects: Send + Sync {
    /// As much of `range` as the object has.
    fn get(&self, key: &str, range: Range<u64>, time: Duration) -> Answer<(Vec<u8>, Option<ETag>)>;

    fn put(&self, key: &str, bytes: Bytes, condition: Condition, time: Duration) -> Answer<()>;

    /// Objects that are gone already are no failure.
    fn delete(&self, keys: &[String], time: Duration) -> Answer<()>;

    /// Some of the keys within `folder`, or with "" of all keys, that sort after `after`. None means that there are no more.
    fn list(&self, folder: &str, after: Option<&str>, time: Duration) -> Answer<Vec<String>>;

    /// What to call the server in messages.
    fn server(&self) -> String;
}
