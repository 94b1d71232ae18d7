//! Named additions to the formats, which let them grow without a new version.

use std::fmt;

use super::wire::wire_struct;

/// The write feature whose data is the list of losses.
pub(crate) const LOSSES: &str = "losses";
/// The write feature whose data is the list of members that are offline.
pub(crate) const OFFLINE: &str = "offline";
/// The write feature whose data says how far an unfinished resilver has come.
pub(crate) const RESILVER: &str = "resilver";
/// The feature of a pool that has several groups.
pub(crate) const GROUPS: &str = "groups";

/// The write feature of a pool in which `mountpoint`, or another property that concerns mounts, has been set.
pub(crate) const MOUNT_PROPERTIES: &str = "mount_properties";

/// The write feature of a pool in which a file has had the flags of `chattr`, and the feature of a stream that brings them.
pub(crate) const FILE_FLAGS: &str = "file_flags";

/// The feature of a pool that has had a volume, and of a stream that holds one.
pub(crate) const VOLUMES: &str = "volumes";

/// The feature of a pool that has had a dataset with `fips=on`, of a stream that holds one, and of a
/// key backup with a PBKDF2 slot.
pub(crate) const FIPS: &str = "fips";

/// The write feature of a pool that has received properties.
pub(crate) const RECEIVED_PROPERTIES: &str = "received_properties";

/// The write feature of a pool in which a snapshot has been marked to be destroyed later.
pub(crate) const DEFERRED_DESTROY: &str = "deferred_destroy";

/// The feature of a pool in which records may have several copies.
pub(crate) const COPIES: &str = "copies";

/// The feature of a pool in which a file system has had a `refreservation`.
pub(crate) const REFRESERVATION: &str = "refreservation";

/// The feature of a stream that refers to records in the place of sending them.
pub(crate) const REFERENCES: &str = "references";

/// The features of this build that a reader must know.
const READ_FEATURES: &[&str] = &[COPIES, FIPS, GROUPS, REFRESERVATION, VOLUMES];

const MAX_FEATURES: usize = 64;
const MAX_NAME_BYTES: usize = 64;

wire_struct! {
    /// One addition that is in use.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Feature {
        pub name: String,
        /// Whatever the feature wants to keep here.
        pub data: Box<[u8]>,
    }
    valid = |f| (1..=MAX_NAME_BYTES).contains(&f.name.len())
        && f.name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-' | b'.' | b':'));
}

wire_struct! {
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Features {
        pub all: Vec<Feature>,
    }
    valid = |f| f.all.len() <= MAX_FEATURES;
}

impl Features {
    /// Lists a feature that has no data, unless it is listed already.
    pub(crate) fn add(&mut self, name: &str) {
        if self.all.iter().all(|feature| feature.name != name) {
            self.all.push(Feature { name: name.into(), data: Box::default() });
        }
    }

    /// Those of a root's features that its frame must list as well.
    pub(crate) fn for_reading(&self) -> Self {
        let needed = self.all.iter().filter(|feature| READ_FEATURES.contains(&feature.name.as_str()));
        Self { all: needed.cloned().collect() }
    }

    /// Fails unless this build implements them all.
    pub(crate) fn check(&self) -> Result<(), Newer> {
        self.check_beyond(&[])
    }

    /// Fails unless this build implements them all, for a root's list of the features
    /// that a writer must know.
    pub(crate) fn check_for_writing(&self) -> Result<(), Newer> {
        self.check_beyond(&[
            DEFERRED_DESTROY,
            FILE_FLAGS,
            LOSSES,
            MOUNT_PROPERTIES,
            OFFLINE,
            RECEIVED_PROPERTIES,
            RESILVER,
        ])
    }

    /// Fails unless this build implements them all, for the features that a stream requires.
    pub(crate) fn check_for_receiving(&self) -> Result<(), Newer> {
        self.check_beyond(&[FILE_FLAGS, REFERENCES])
    }

    fn check_beyond(&self, known: &[&str]) -> Result<(), Newer> {
        let names = self.all.iter().map(|feature| feature.name.as_str());
        let unknown = names.filter(|name| !known.contains(name) && !READ_FEATURES.contains(name));
        let unknown: Vec<_> = unknown.map(String::from).collect();
        if unknown.is_empty() { Ok(()) } else { Err(Newer::Features(unknown)) }
    }
}

/// Why this build cannot use something intact that a newer one wrote. Its text follows a
/// subject, such as "the pool".
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Newer {
    Version { found: u32, supported: u32 },
    Features(Vec<String>),
}

impl fmt::Display for Newer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Version { found, supported } => {
                write!(f, "has format version {found}, and this cenote reads version {supported}")
            }
            Self::Features(names) => {
                let plural = if names.len() == 1 { "" } else { "s" };
                write!(f, "uses the feature{plural} '{}', which this cenote lacks", names.join("', '"))
            }
        }?;
        f.write_str("; use a newer cenote")
    }
}
