//! The one table of properties, and the parsing of their names and values.

use std::fmt;
use std::str::FromStr;

use crate::block::Compression;
use crate::format::inode::RECORD_BYTES;
use crate::format::slot::{KDF_MEMORY_KIB, KDF_PASSES, KeyFormat, PBKDF2_ITERATIONS};
use crate::format::volume::MAX_VOLUME_BYTES;
use crate::{Cipher, Error, Result, parse_size};

const MAX_USER_NAME_BYTES: usize = 255;
const MAX_USER_VALUE_BYTES: usize = 8 << 10;

/// What precedes the path in the stored form of a `keylocation` that names a file.
pub(super) const FILE_SCHEME: &str = "file://";

/// The `refreservation` that covers a whole volume.
pub(crate) const AUTO: &str = "auto";

/// The `mountpoint` of a file system that has no place.
pub(super) const NONE: &str = "none";

/// The `mountpoint` of a file system that is left to `mount(8)`.
pub(super) const LEGACY: &str = "legacy";

/// Turns a value as typed into its stored form, or `None` if it is invalid.
type Parser = fn(&str) -> Option<String>;

/// Who sets a property, and where its value is kept.
#[derive(Clone, Copy)]
pub(crate) enum Access {
    ReadOnly,
    /// Inherited by descendants, with a default.
    Inherited(Parser, &'static str),
    /// Of one dataset alone, with a default.
    Local(Parser, &'static str),
    /// A size in the dataset's record.
    Limit,
    /// Part of a dataset's encryption, which is chosen at creation.
    Key(Parser),
    /// Part of a volume's record.
    Volume(Parser),
}

pub(crate) struct Definition {
    pub name: &'static str,
    /// The column heading, which in lower case is also an alias.
    heading: &'static str,
    is_numeric: bool,
    pub access: Access,
    /// The values that it takes, or for a read-only one its meaning.
    values: &'static str,
}

macro_rules! properties {
    ($($variant:ident: $name:literal, $heading:literal, $numeric:literal, $access:expr, $values:literal;)*) => {
        /// The properties that cenote defines.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Native { $($variant,)* }

        impl Native {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant,)*];

            pub(crate) fn definition(self) -> Definition {
                use Access::{Inherited, Key, Limit, Local, ReadOnly, Volume};
                match self {
                    $(Self::$variant => Definition { name: $name, heading: $heading, is_numeric: $numeric, access: $access, values: $values },)*
                }
            }
        }
    };
}

properties! {
    Name: "name", "NAME", false, ReadOnly, "the full name";
    Type: "type", "TYPE", false, ReadOnly, "filesystem, volume, snapshot or bookmark";
    Creation: "creation", "CREATION", false, ReadOnly, "when it was made";
    Used: "used", "USED", true, ReadOnly, "space that it and its descendants take";
    Available: "available", "AVAIL", true, ReadOnly, "space for more files";
    Referenced: "referenced", "REFER", true, ReadOnly, "space that its files take, shared or not";
    CompressRatio: "compressratio", "RATIO", true, ReadOnly, "size before compression over size after";
    Mounted: "mounted", "MOUNTED", false, ReadOnly, "whether it is mounted: yes or no";
    Origin: "origin", "ORIGIN", false, ReadOnly, "the snapshot that it is a clone of";
    Quota: "quota", "QUOTA", true, Limit, "a size or none";
    Reservation: "reservation", "RESERV", true, Limit, "a size or none";
    VolSize: "volsize", "VOLSIZE", true, Volume(volume_size), "a size above 0, up to 1E";
    VolBlockSize: "volblocksize", "VOLBLOCK", true, Volume(record_size), "a power of two from 4K to 1M";
    RecordSize: "recordsize", "RECSIZE", true, Inherited(record_size, "131072"), "a power of two from 4K to 1M";
    Mountpoint: "mountpoint", "MOUNTPOINT", false, Inherited(mountpoint, "-"), "an absolute path, none or legacy";
    Compression: "compression", "COMPRESS", false, Inherited(compression, "on"), "on, off, lz4, zstd, or zstd-1 to zstd-19";
    Dedup: "dedup", "DEDUP", false, Inherited(on_off, "off"), "on or off";
    ReadOnly: "readonly", "RDONLY", false, Inherited(on_off, "off"), "on or off";
    Atime: "atime", "ATIME", false, Inherited(on_off, "off"), "on or off";
    Relatime: "relatime", "RELATIME", false, Inherited(on_off, "on"), "on or off";
    Devices: "devices", "DEVICES", false, Inherited(on_off, "off"), "on or off";
    Exec: "exec", "EXEC", false, Inherited(on_off, "on"), "on or off";
    SetUid: "setuid", "SETUID", false, Inherited(on_off, "off"), "on or off";
    AllowOther: "allow_other", "ALLOW_OTHER", false, Inherited(|it| one_of(it, &["auto", "on", "off"]), "auto"), "auto, on or off";
    SnapDir: "snapdir", "SNAPDIR", false, Inherited(|it| one_of(it, &["hidden", "visible", "disabled"]), "hidden"), "hidden, visible or disabled";
    CanMount: "canmount", "CANMOUNT", false, Local(|it| one_of(it, &["on", "off", "noauto"]), "on"), "on, off or noauto";
    Sync: "sync", "SYNC", false, Inherited(|it| one_of(it, &["standard", "always", "disabled"]), "standard"), "standard, always or disabled";
    CreateTxg: "createtxg", "CREATETXG", true, ReadOnly, "its place in the order of creation";
    RefQuota: "refquota", "REFQUOTA", true, Limit, "a size or none";
    RefReservation: "refreservation", "REFRESERV", true, Volume(limit_or_auto), "a size, none or auto";
    Guid: "guid", "GUID", true, ReadOnly, "an identity that survives renames and replication";
    UsedBySnapshots: "usedbysnapshots", "USEDSNAP", true, ReadOnly, "space that only its snapshots hold";
    UsedByDataset: "usedbydataset", "USEDDS", true, ReadOnly, "space that its own files take";
    UsedByChildren: "usedbychildren", "USEDCHILD", true, ReadOnly, "space that its descendants take";
    UsedByRefReservation: "usedbyrefreservation", "USEDREFRESERV", true, ReadOnly, "space that a volume reserves and has not written";
    Written: "written", "WRITTEN", true, ReadOnly, "referenced space written since the snapshot before";
    LogicalUsed: "logicalused", "LUSED", true, ReadOnly, "used, before compression";
    UserRefs: "userrefs", "USERREFS", true, ReadOnly, "the number of holds on the snapshot";
    DeferDestroy: "defer_destroy", "DEFER_DESTROY", false, ReadOnly, "whether destroy -d has marked the snapshot";
    ResumeToken: "receive_resume_token", "RESUMETOK", false, ReadOnly, "what send -t takes, after a cut receive -s";
    Encryption: "encryption", "ENCRYPTION", false, Key(encryption), "off, on, or aes-{128,192,256}-{ccm,gcm}";
    Cipher: "cipher", "CIPHER", false, ReadOnly, "the cipher suite in use";
    Fips: "fips", "FIPS", false, Key(on_off), "on or off";
    KeyLocation: "keylocation", "KEYLOCATION", false, Key(key_location), "prompt, file:///path, or a path";
    KeyFormat: "keyformat", "KEYFORMAT", false, Key(key_format), "passphrase, hex or raw";
    KeySource: "keysource", "KEYSOURCE", false, Key(key_source), "FORMAT,LOCATION, such as raw,file:///path";
    KdfMemory: "kdfmemory", "KDFMEMORY", true, Key(kdf_memory), "a size from 8M to 4G";
    KdfPasses: "kdfpasses", "KDFPASSES", true, Key(kdf_passes), "a number from 1 to 64";
    Pbkdf2Iters: "pbkdf2iters", "PBKDF2ITERS", true, Key(pbkdf2_iterations), "a number from 100000 to 100000000";
    EncryptionRoot: "encryptionroot", "ENCROOT", false, ReadOnly, "the dataset whose key it uses";
    KeyStatus: "keystatus", "KEYSTATUS", false, ReadOnly, "whether its key is loaded";
    Recrypt: "recrypt", "RECRYPT", false, ReadOnly, "converting or erasing, while a recrypt is unfinished";
    KeyChangeDate: "keychangedate", "KEYCHANGEDATE", false, ReadOnly, "when its key was last set";
}

fn on_off(value: &str) -> Option<String> {
    Some(value.to_ascii_lowercase()).filter(|value| value == "on" || value == "off")
}

fn one_of(value: &str, words: &[&str]) -> Option<String> {
    Some(value.to_ascii_lowercase()).filter(|value| words.contains(&value.as_str()))
}

/// A path is stored without needless slashes. One with `..` could lead out of an alternate root.
fn mountpoint(value: &str) -> Option<String> {
    let Some(path) = value.strip_prefix('/') else { return one_of(value, &[NONE, LEGACY]) };
    let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    let is_sound = |part: &&str| *part != ".." && part.len() <= 255 && !part.contains(char::is_control);
    (parts.iter().all(is_sound) && value.len() < 4096).then(|| format!("/{}", parts.join("/")))
}

fn compression(value: &str) -> Option<String> {
    Some(value.to_ascii_lowercase()).filter(|value| Compression::parse(value).is_some())
}

fn record_size(value: &str) -> Option<String> {
    let bytes = u32::try_from(parse_size(value)?).ok()?;
    (RECORD_BYTES.contains(&bytes) && bytes.is_power_of_two()).then(|| bytes.to_string())
}

fn encryption(value: &str) -> Option<String> {
    let suite = Cipher::ALL.iter().find(|cipher| cipher.name().eq_ignore_ascii_case(value));
    on_off(value).or(suite.map(Cipher::to_string))
}

fn key_format(value: &str) -> Option<String> {
    KeyFormat::ALL.iter().find(|format| format.name().eq_ignore_ascii_case(value)).map(KeyFormat::to_string)
}

fn key_location(value: &str) -> Option<String> {
    if value.eq_ignore_ascii_case("prompt") {
        return Some("prompt".into());
    } else if value.eq_ignore_ascii_case("none") {
        // `none` is the `keylocation` that a dataset without a key shows. A file of that name
        // must be given as `./none`.
        return None;
    }
    let path = match value.split_once("://") {
        Some((scheme, path)) if !scheme.contains('/') => {
            scheme.eq_ignore_ascii_case("file").then_some(path)?
        }
        _ => value,
    };
    let path = std::path::absolute(path).ok().filter(|path| path.as_os_str().len() < 4096)?;
    Some(format!("{FILE_SCHEME}{}", path.to_str()?))
}

fn key_source(value: &str) -> Option<String> {
    let (format, location) = value.split_once(',')?;
    Some(format!("{},{}", key_format(format)?, key_location(location)?))
}

fn kdf_memory(value: &str) -> Option<String> {
    let kib = u32::try_from(parse_size(value)? >> 10).ok()?;
    KDF_MEMORY_KIB.contains(&kib).then(|| (u64::from(kib) << 10).to_string())
}

fn kdf_passes(value: &str) -> Option<String> {
    value.parse().ok().filter(|passes| KDF_PASSES.contains(passes)).map(|passes| passes.to_string())
}

fn pbkdf2_iterations(value: &str) -> Option<String> {
    value.parse().ok().filter(|count| PBKDF2_ITERATIONS.contains(count)).map(|count| count.to_string())
}

fn limit(value: &str) -> Option<String> {
    let bytes = if value.eq_ignore_ascii_case("none") { 0 } else { parse_size(value)? };
    Some(if bytes == 0 { "none".into() } else { bytes.to_string() })
}

fn limit_or_auto(value: &str) -> Option<String> {
    if value.eq_ignore_ascii_case(AUTO) { Some(AUTO.into()) } else { limit(value) }
}

fn volume_size(value: &str) -> Option<String> {
    parse_size(value).filter(|bytes| (1..=MAX_VOLUME_BYTES).contains(bytes)).map(|bytes| bytes.to_string())
}

impl Native {
    /// The quotas and reservations, which are kept in a dataset's record.
    pub(crate) const LIMITS: [Self; 4] =
        [Self::Quota, Self::RefQuota, Self::Reservation, Self::RefReservation];

    /// Whether it chooses algorithms for the data, so that only `recrypt` can change it.
    fn names_suite(self) -> bool {
        matches!(self, Self::Encryption | Self::Fips)
    }

    /// Whether it says where or how a dataset is mounted. Setting one takes the `mount_properties` feature.
    pub(crate) fn concerns_mounts(self) -> bool {
        use Native::*;
        matches!(
            self,
            Mountpoint | CanMount | Exec | SetUid | Devices | AllowOther | SnapDir | Atime | Relatime | Sync
        )
    }

    /// Whether a volume has it, or else a file system.
    pub(crate) fn applies(self, is_volume: bool) -> bool {
        match self {
            Self::VolSize | Self::VolBlockSize | Self::RefReservation | Self::UsedByRefReservation => {
                is_volume
            }
            Self::Quota | Self::RefQuota | Self::RecordSize | Self::Mounted => !is_volume,
            Self::Sync => true,
            _ => !(is_volume && self.concerns_mounts()),
        }
    }
}

/// The value that `settings` give a property, in its stored form.
pub(crate) fn value_of(settings: &[Setting], native: Native) -> Option<&str> {
    settings.iter().find(|setting| setting.native() == Some(native)).map(|setting| setting.value.as_str())
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Which {
    Native(Native),
    User(String),
}

/// The name of a property: one of cenote's, or a user's `module:name`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Property(pub(crate) Which);

impl Property {
    /// Its full name.
    pub fn name(&self) -> &str {
        match &self.0 {
            Which::Native(native) => native.definition().name,
            Which::User(name) => name,
        }
    }

    /// Its heading in a table.
    #[doc(hidden)]
    pub fn heading(&self) -> String {
        match &self.0 {
            Which::Native(native) => native.definition().heading.into(),
            Which::User(name) => name.to_ascii_uppercase(),
        }
    }

    /// Whether its values are numbers.
    #[doc(hidden)]
    pub fn is_numeric(&self) -> bool {
        matches!(self.0, Which::Native(native) if native.definition().is_numeric)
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
                Access::ReadOnly => "read-only",
                Access::Inherited(..) => "inherited",
                Access::Key(_) if native.names_suite() => "recrypt",
                Access::Key(_) if *native != Native::KeyLocation => "change-key",
                Access::Limit | Access::Local(..) | Access::Key(_) => "local",
                Access::Volume(_) if *native == Native::VolBlockSize => "create -V",
                Access::Volume(_) => "volume",
            };
            format!("  {name:<21}{access:<13}{values}\n")
        });
        rows.chain([format!("  {:<21}{:<13}any text\n", "module:name", "inherited")]).collect()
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
            None if !name.contains(':') || !name.chars().all(allowed) => {
                Err(Error::UnknownProperty { property: name.into() })
            }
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
            Which::Native(native) => {
                let Definition { access, values, .. } = native.definition();
                let parse: Parser = match access {
                    Access::ReadOnly => return Err(property.invalid("is read-only")),
                    Access::Limit => limit,
                    Access::Inherited(parse, _)
                    | Access::Local(parse, _)
                    | Access::Key(parse)
                    | Access::Volume(parse) => parse,
                };
                parse(value).ok_or_else(|| {
                    property.invalid(format!("must be {values}, not '{}'", value.escape_debug()))
                })?
            }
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
            Which::User(_) => None,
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
