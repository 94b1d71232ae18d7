//! The names of datasets, snapshots and bookmarks.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

const MAX_BYTES: usize = 255;
pub(crate) const MAX_LEVELS: usize = 49;
const LAYOUT_WORDS: [&str; 5] = ["mirror", "raidz", "raidz1", "raidz2", "raidz3"];

fn invalid(name: &str, reason: impl Into<String>) -> Error {
    Error::InvalidName { name: name.into(), reason: reason.into() }
}

fn check_length(name: &str) -> Result<()> {
    match name.len() {
        0..=MAX_BYTES => Ok(()),
        _ => Err(invalid(name, format!("name is too long: the limit is {MAX_BYTES} bytes"))),
    }
}

fn check_component(name: &str, component: &str) -> Result<()> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "_-.: ".contains(c);
    let reason = match component.chars().find(|&c| !allowed(c)) {
        Some(bad) => format!("invalid character '{}' in name", bad.escape_debug()),
        None if component.is_empty() => "empty component in name".into(),
        None if matches!(component, "." | "..") => format!("invalid component '{component}' in name"),
        None if component.ends_with(':') => "invalid name: a component cannot end in ':'".into(),
        None => return Ok(()),
    };
    Err(invalid(name, reason))
}

/// A dataset's full name, such as `tank/home`. A pool's name is that of its root dataset.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DatasetName(String);

crate::serial::as_text!(BookmarkName, DatasetName, Name, SnapshotName);

impl DatasetName {
    /// Fails unless it can name a pool.
    pub(crate) fn check_is_pool(&self) -> Result<()> {
        let reason = "invalid character '/' in pool name".into();
        self.parent().map_or(Ok(()), |_| Err(Error::InvalidName { name: self.to_string(), reason }))
    }

    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The first component.
    pub fn pool(&self) -> &str {
        self.0.split('/').next().unwrap_or_default()
    }

    /// The dataset above, unless this is a pool's root.
    pub fn parent(&self) -> Option<Self> {
        self.0.rsplit_once('/').map(|(parent, _)| Self(parent.into()))
    }

    /// The name of one of its snapshots.
    pub fn snapshot(&self, name: &str) -> Result<SnapshotName> {
        format!("{self}@{name}").parse()
    }

    /// Whether this is `ancestor` or lies below it.
    pub fn is_within(&self, ancestor: &Self) -> bool {
        let rest = self.0.strip_prefix(&ancestor.0);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    pub(crate) fn child(&self, component: &str) -> Result<Self> {
        let name = format!("{self}/{component}");
        check_component(&name, component)?;
        name.parse()
    }

    pub(crate) fn components(&self) -> impl Iterator<Item = &str> {
        self.0.split('/')
    }

    pub(crate) fn last(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }
}

impl FromStr for DatasetName {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        check_length(name)?;
        name.split('/').try_for_each(|component| check_component(name, component))?;
        let parsed = Self(name.into());
        if parsed.components().count() > MAX_LEVELS {
            Err(invalid(name, format!("name is nested too deeply: the limit is {MAX_LEVELS} levels")))
        } else if !name.starts_with(|c: char| c.is_ascii_alphabetic()) {
            Err(invalid(name, "invalid name: a pool name must begin with a letter"))
        } else if LAYOUT_WORDS.contains(&parsed.pool()) {
            Err(invalid(name, format!("invalid name: '{}' is reserved for a layout", parsed.pool())))
        } else {
            Ok(parsed)
        }
    }
}

impl fmt::Display for DatasetName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

macro_rules! suffixed_name {
    ($(#[$doc:meta])* $name:ident, $separator:literal, $what:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        pub struct $name {
            dataset: DatasetName,
            short: String,
        }

        impl $name {
            /// The dataset that it belongs to.
            pub fn dataset(&self) -> &DatasetName {
                &self.dataset
            }

            #[doc = concat!("The part after the `", $separator, "`.")]
            pub fn short(&self) -> &str {
                &self.short
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(name: &str) -> Result<Self> {
                check_length(name)?;
                let missing = concat!("invalid name: a ", $what, " needs a '", $separator, "'");
                let (dataset, short) = name.split_once($separator).ok_or_else(|| invalid(name, missing))?;
                check_component(name, short)?;
                Ok(Self { dataset: dataset.parse()?, short: short.into() })
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}{}{}", self.dataset, $separator, self.short)
            }
        }
    };
}

suffixed_name! {
    /// A snapshot's full name, such as `tank/home@monday`.
    SnapshotName, '@', "snapshot"
}
suffixed_name! {
    /// A bookmark's full name, such as `tank/home#monday`.
    BookmarkName, '#', "bookmark"
}

/// The name of a dataset, a snapshot or a bookmark.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Name {
    /// `tank/home`
    Dataset(DatasetName),
    /// `tank/home@monday`
    Snapshot(SnapshotName),
    /// `tank/home#monday`
    Bookmark(BookmarkName),
}

impl Name {
    /// The dataset that it is, or belongs to.
    pub fn dataset(&self) -> &DatasetName {
        match self {
            Self::Dataset(name) => name,
            Self::Snapshot(name) => name.dataset(),
            Self::Bookmark(name) => name.dataset(),
        }
    }
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        if name.contains('@') {
            name.parse().map(Self::Snapshot)
        } else if name.contains('#') {
            name.parse().map(Self::Bookmark)
        } else {
            name.parse().map(Self::Dataset)
        }
    }
}

impl From<DatasetName> for Name {
    fn from(name: DatasetName) -> Self {
        Self::Dataset(name)
    }
}

impl From<SnapshotName> for Name {
    fn from(name: SnapshotName) -> Self {
        Self::Snapshot(name)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dataset(name) => name.fmt(f),
            Self::Snapshot(name) => name.fmt(f),
            Self::Bookmark(name) => name.fmt(f),
        }
    }
}
