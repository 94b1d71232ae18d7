//! The names of properties, and settings that give one a value.

mod lacking;
mod table;
mod values;

use std::fmt;
use std::str::FromStr;

use table::Definition;
pub(crate) use table::{Access, Native};
pub(crate) use values::{AUTO, DEFAULT, TLS_OPTION};
pub(super) use values::{FILE_SCHEME, LEGACY, NONE};

use crate::{DatasetName, Error, Name, Result};

const MAX_USER_NAME_BYTES: usize = 255;
const MAX_USER_VALUE_BYTES: usize = 8 << 10;

/// The value that `settings` give a property, in its stored form.
pub(crate) fn value_of(settings: &[Setting], native: Native) -> Option<&str> {
    settings.iter().find(|setting| setting.native() == Some(native)).map(|setting| setting.value.as_str())
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Which {
    Native(Native),
    User(String),
    /// `written@SNAPSHOT` or `written#BOOKMARK`, in full.
    WrittenSince(String),
}

/// The snapshot or bookmark that a property such as `written@monday` names. A short name is one in `dataset`.
pub(crate) fn base_of_written(property: &str, dataset: &DatasetName) -> Option<Name> {
    let short = property.strip_prefix("written").filter(|rest| rest.starts_with(['@', '#']))?;
    let name = if short[1..].contains(['@', '#']) { short[1..].into() } else { format!("{dataset}{short}") };
    name.parse().ok()
}

/// The name of a property: one of cenote's, or a user's `module:name`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Property(pub(crate) Which);

impl Property {
    /// Its full name.
    pub fn name(&self) -> &str {
        match &self.0 {
            Which::Native(native) => native.definition().name,
            Which::User(name) | Which::WrittenSince(name) => name,
        }
    }

    /// Every property that cenote defines.
    #[doc(hidden)]
    pub fn all() -> Vec<Self> {
        Native::ALL.iter().copied().map(Self::from).collect()
    }

    /// Its heading in a table.
    #[doc(hidden)]
    pub fn heading(&self) -> String {
        match &self.0 {
            Which::Native(native) => native.definition().heading.into(),
            Which::User(name) | Which::WrittenSince(name) => name.to_ascii_uppercase(),
        }
    }

    /// Whether its values are numbers.
    #[doc(hidden)]
    pub fn is_numeric(&self) -> bool {
        matches!(self.0, Which::Native(native) if native.definition().is_numeric)
            || matches!(self.0, Which::WrittenSince(_))
    }

    /// Whether a change to it may move a mount, or change that mount's options.
    #[doc(hidden)]
    pub fn concerns_mounts(&self) -> bool {
        matches!(self.0, Which::Native(native) if native.concerns_mounts() || native == Native::ReadOnly)
    }

    /// A table of every property, for help texts.
    #[doc(hidden)]
    pub fn help() -> String {
        let rows = Native::ALL.iter().map(|native| {
            let Definition { name, access, values, .. } = native.definition();
            let access = match access {
                Access::Descriptive(words) => {
                    return format!("  {name:<21}{:<13}{}\n", "descriptive", table::choice(words));
                }
                Access::ReadOnly => "read-only",
                Access::Inherited(..) => "inherited",
                Access::Key(_) if native.names_suite() => "recrypt",
                Access::Key(_) if *native != Native::KeyLocation => "change-key",
                Access::Limit(_) | Access::Local(..) | Access::Key(_) => "local",
                Access::Volume(_) if *native == Native::VolBlockSize => "create -V",
                Access::Volume(_) => "volume",
            };
            format!("  {name:<21}{access:<13}{values}\n")
        });
        let families = [
            ("written@SNAPSHOT", "read-only", "referenced space written since that snapshot, or a #BOOKMARK"),
            ("module:name", "inherited", "any text"),
        ];
        rows.chain(families.map(|(name, access, values)| format!("  {name:<21}{access:<13}{values}\n")))
            .collect()
    }

    /// Whether it is a quota or a reservation, which `none` clears.
    pub(crate) fn is_limit(&self) -> bool {
        matches!(self.0, Which::Native(native) if Native::LIMITS.contains(&native))
    }

    pub(crate) fn invalid(&self, reason: impl Into<String>) -> Error {
        Error::InvalidProperty { property: self.to_string(), reason: reason.into() }
    }
}

impl From<Native> for Property {
    fn from(native: Native) -> Self {
        Self(Which::Native(native))
    }
}

impl FromStr for Property {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let is_called = |native: &&Native| {
            [native.definition().name, native.definition().heading]
                .iter()
                .any(|known| known.eq_ignore_ascii_case(name))
        };
        let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || ":-._".contains(c);
        match Native::ALL.iter().find(is_called) {
            Some(&native) => Ok(native.into()),
            None if name.starts_with("written@") || name.starts_with("written#") => {
                match base_of_written(name, &"pool".parse()?) {
                    Some(_) => Ok(Self(Which::WrittenSince(name.into()))),
                    None => Err(Error::UnknownProperty { property: name.into() }),
                }
            }
            None if !name.contains(':') || !name.chars().all(allowed) => Err(match lacking::reason(name) {
                Some(why) => Error::InvalidProperty {
                    property: name.into(),
                    reason: format!("is a ZFS property that cenote lacks: {why}"),
                },
                None => Error::UnknownProperty { property: name.into() },
            }),
            None if name.len() > MAX_USER_NAME_BYTES => {
                Err(Error::Limit { what: "the property's name", limit: "255 bytes" })
            }
            None => Ok(Self(Which::User(name.into()))),
        }
    }
}

impl fmt::Display for Property {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A property with a valid value, parsed from `property=value`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    pub(crate) property: Property,
    /// In its stored form.
    pub(crate) value: String,
}

crate::serial::as_text!(Property, Setting);

impl Setting {
    pub(crate) fn new(property: Property, value: &str) -> Result<Self> {
        let value = match &property.0 {
            Which::User(_) if value.len() > MAX_USER_VALUE_BYTES => {
                return Err(property.invalid("is too long: the limit is 8 KiB"));
            }
            Which::User(_) => value.into(),
            Which::WrittenSince(_) => return Err(property.invalid("is read-only")),
            Which::Native(native) => native.definition().parse(value).map_err(|why| property.invalid(why))?,
        };
        Ok(Self { property, value })
    }

    /// Its property, and its value in the stored form.
    #[doc(hidden)]
    pub fn parts(&self) -> (&Property, &str) {
        (&self.property, &self.value)
    }

    pub(crate) fn native(&self) -> Option<Native> {
        match self.property.0 {
            Which::Native(native) => Some(native),
            Which::User(_) | Which::WrittenSince(_) => None,
        }
    }

    /// Whether it changes a volume's size, which takes the volume's key.
    #[doc(hidden)]
    pub fn is_resize(&self) -> bool {
        self.native() == Some(Native::VolSize)
    }

    /// Refuses a property that only the other type of dataset has.
    pub(crate) fn check_applies(&self, is_volume: bool) -> Result<()> {
        match self.native() {
            Some(native) if !native.applies(is_volume) => Err(self.property.invalid(if is_volume {
                "does not apply to a volume"
            } else {
                "applies only to a volume"
            })),
            Some(Native::RefReservation) if !is_volume && self.value == AUTO => {
                Err(self.property.invalid("can be auto only for a volume; give a size"))
            }
            _ => Ok(()),
        }
    }

    /// Whether it sets `encryption` or `fips`. The other settings about keys are about a key slot.
    pub(crate) fn names_suite(&self) -> bool {
        self.native().is_some_and(Native::names_suite)
    }

    pub(crate) fn is_about_keys(&self) -> bool {
        self.native().is_some_and(|native| matches!(native.definition().access, Access::Key(_)))
    }
}

impl FromStr for Setting {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let no_value = || Error::InvalidProperty {
            property: text.into(),
            reason: "has no value; write PROPERTY=VALUE".into(),
        };
        let (property, value) = text.split_once('=').ok_or_else(no_value)?;
        Self::new(property.parse()?, value)
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.property, self.value)
    }
}
