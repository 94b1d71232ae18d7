//! How values cross the control socket, where `serde` cannot derive that.
//!
//! Whatever has an encoding in the pool's format, or a spelling, crosses as that, and is checked as it is decoded.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::format::catalog::Encryption;
use crate::format::ids::{Guid, Ino, KeyId, ObjectId};
use crate::format::inode::{Attributes, Entry, FileType, Inode, Timestamp};
use crate::format::manifest::{ListedDataset, ListedSnapshot, Scope};
use crate::format::node::Key;
use crate::format::recrypt::Goal;
use crate::format::sharing::Hint;
use crate::format::slot::{Slot, SlotSet};
use crate::format::stream::{Begin, Message};
use crate::format::volume::VolumeSize;
use crate::format::{Malformed, Suite, Wire};

macro_rules! as_stored {
    ($($type:ty),*) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_bytes(&self.encode())
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Self::decode(<&[u8]>::deserialize(deserializer)?).map_err(|Malformed(part)| D::Error::custom(part))
            }
        }
    )*};
}

as_stored!(
    Attributes,
    Begin,
    Encryption,
    Entry,
    FileType,
    Goal,
    Guid,
    Hint,
    Ino,
    Inode,
    Key,
    KeyId,
    ListedDataset,
    ListedSnapshot,
    Message,
    ObjectId,
    Scope,
    Slot,
    SlotSet,
    Suite,
    Timestamp,
    VolumeSize
);

/// Implements `serde`'s traits for types that are displayed and parsed.
macro_rules! as_text {
    ($($type:ty),*) => {$(
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_str(&self.to_string())
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                <&str as serde::Deserialize>::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )*};
}
pub(crate) use as_text;

/// A field's type and the plain form that it crosses in. Use it as `#[serde(with = "serial")]`.
pub(crate) trait Plain: Sized {
    type Form: Serialize + for<'de> Deserialize<'de>;

    fn to_form(&self) -> Self::Form;
    fn from_form(form: Self::Form) -> Self;
}

pub(crate) fn serialize<T: Plain, S: Serializer>(value: &T, serializer: S) -> Result<S::Ok, S::Error> {
    value.to_form().serialize(serializer)
}

pub(crate) fn deserialize<'de, T: Plain, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
    T::Form::deserialize(deserializer).map(T::from_form)
}

/// `serde` refuses a path that is not UTF-8.
impl Plain for PathBuf {
    type Form = OsString;

    fn to_form(&self) -> OsString {
        Path::as_os_str(self).into()
    }

    fn from_form(form: OsString) -> Self {
        form.into()
    }
}

impl<T: Plain> Plain for Vec<T> {
    type Form = Vec<T::Form>;

    fn to_form(&self) -> Self::Form {
        self.iter().map(T::to_form).collect()
    }

    fn from_form(form: Self::Form) -> Self {
        form.into_iter().map(T::from_form).collect()
    }
}

impl Plain for Option<(PathBuf, u64)> {
    type Form = Option<(OsString, u64)>;

    fn to_form(&self) -> Self::Form {
        self.as_ref().map(|(path, offset)| (path.to_form(), *offset))
    }

    fn from_form(form: Self::Form) -> Self {
        form.map(|(path, offset)| (path.into(), offset))
    }
}

impl Plain for io::Error {
    type Form = (Option<i32>, String);

    fn to_form(&self) -> Self::Form {
        (self.raw_os_error(), self.to_string())
    }

    fn from_form((number, text): Self::Form) -> Self {
        number.map_or_else(|| Self::other(text), Self::from_raw_os_error)
    }
}

/// A text from the program's own source. The alias keeps `serde` from trying to borrow it.
pub(crate) type Text = &'static str;

/// The texts that errors quote are few, so each is kept for good once it has arrived.
impl Plain for Text {
    type Form = String;

    fn to_form(&self) -> String {
        (*self).into()
    }

    fn from_form(form: String) -> Self {
        const MAX_TEXTS: usize = 1024;
        const MAX_TEXT_BYTES: usize = 1024;
        static TEXTS: parking_lot::Mutex<Vec<Text>> = parking_lot::Mutex::new(Vec::new());
        let mut texts = TEXTS.lock();
        texts.iter().copied().find(|text| *text == form).unwrap_or_else(|| {
            if texts.len() == MAX_TEXTS || form.len() > MAX_TEXT_BYTES {
                return "unknown";
            }
            texts.push(form.leak());
            texts[texts.len() - 1]
        })
    }
}
