//! What `mount -o` takes, and how that combines with a dataset's properties.

use std::str::FromStr;

use rustix::mount::MountFlags;

use super::table::MountPoint;
use crate::dataset::inherited::Atime;
use crate::dataset::mounting::StoredOptions;
use crate::engine::{Budget, parse_memory};
use crate::{Condition, Error, Result};

/// How a dataset is mounted. It parses from a list such as `ro,allow_other,memory=1G`.
/// What the list leaves open, the dataset's properties decide.
///
/// | Option | Effect |
/// |---|---|
/// | `ro`, `rw` | refuse changes, or not |
/// | `allow_other` | let other users in, as permissions allow |
/// | `exec`, `noexec` | let programs run, or not |
/// | `suid`, `nosuid`, `dev`, `nodev` | honour set-ID bits and device nodes, or not |
/// | `noatime`, `relatime`, `strictatime` | have reads change access times never, when they are out of date, or always |
/// | `memory=SIZE` | the most that the pool's server uses for changes and caches; `256M` by default. Of several mounts, the largest counts |
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct MountOptions {
    pub(crate) is_read_only: bool,
    pub(crate) atime: Option<Atime>,
    pub(crate) memory_bytes: Option<u64>,
    allows_others: bool,
    allows_programs: Option<bool>,
    allows_set_id: Option<bool>,
    allows_devices: Option<bool>,
    pub(crate) is_automatic: bool,
}

impl FromStr for MountOptions {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self> {
        let mut options = Self::default();
        for option in list.split(',') {
            match option {
                "ro" | "rw" => options.is_read_only = option == "ro",
                "allow_other" => options.allows_others = true,
                "exec" | "noexec" => options.allows_programs = Some(option == "exec"),
                "suid" | "nosuid" => options.allows_set_id = Some(option == "suid"),
                "dev" | "nodev" => options.allows_devices = Some(option == "dev"),
                "noatime" => options.atime = Some(Atime::Never),
                "atime" | "relatime" => options.atime = Some(Atime::Relative),
                "strictatime" => options.atime = Some(Atime::Always),
                // These are always in force.
                "" | "defaults" | "default_permissions" => {}
                _ => {
                    let invalid = |reason: &str| Error::InvalidProperty {
                        property: option.into(),
                        reason: reason.into(),
                    };
                    let size = option
                        .strip_prefix("memory=")
                        .ok_or_else(|| invalid(Condition::UnknownMountOption.text()))?;
                    options.memory_bytes = Some(parse_memory(size).map_err(invalid)?);
                }
            }
        }
        Ok(options)
    }
}

impl MountOptions {
    /// The same, for a mount at the dataset's `mountpoint` or through `mount(8)`. Root's are open to other users.
    #[doc(hidden)]
    pub fn automatic(self) -> Self {
        Self { is_automatic: true, ..self }
    }

    /// Whether a mount lets in whom these options ask for, and is no more read-only than they ask.
    #[doc(hidden)]
    pub fn holds_in(&self, point: &MountPoint, stored: StoredOptions) -> bool {
        self.over(stored, false).0.allows_others == Some(point.has_option("allow_other"))
            && (self.is_read_only || stored.is_read_only || !point.has_option("ro"))
    }

    pub(crate) fn budget(&self) -> Budget {
        self.memory_bytes.map_or(Budget::DEFAULT, Budget::asked)
    }

    /// What the kernel is to be told, for a dataset with these properties.
    pub(crate) fn over(&self, stored: StoredOptions, is_read_only: bool) -> KernelOptions {
        let is_root = rustix::process::geteuid().is_root();
        KernelOptions(StoredOptions {
            allows_programs: self.allows_programs.unwrap_or(stored.allows_programs),
            allows_set_id: self.allows_set_id.unwrap_or(stored.allows_set_id && is_root),
            allows_devices: self.allows_devices.unwrap_or(stored.allows_devices && is_root),
            atime: self.atime.unwrap_or(stored.atime),
            allows_others: Some(
                self.allows_others || stored.allows_others.unwrap_or(is_root && self.is_automatic),
            ),
            is_read_only,
        })
    }
}

/// The options of one mount, with none left open.
pub(crate) struct KernelOptions(pub(super) StoredOptions);

impl KernelOptions {
    /// The options that any file system has: each one's flag, and its spelling when it is on and when it is off.
    fn general(&self) -> [(bool, MountFlags, &'static str, &'static str); 5] {
        [
            (self.0.atime == Atime::Never, MountFlags::NOATIME, "noatime", "atime"),
            (self.0.is_read_only, MountFlags::RDONLY, "ro", "rw"),
            (!self.0.allows_programs, MountFlags::NOEXEC, "noexec", "exec"),
            (!self.0.allows_set_id, MountFlags::NOSUID, "nosuid", "suid"),
            (!self.0.allows_devices, MountFlags::NODEV, "nodev", "dev"),
        ]
    }

    pub(super) fn flags(&self) -> MountFlags {
        let atime =
            if self.0.atime == Atime::Always { MountFlags::STRICTATIME } else { MountFlags::RELATIME };
        self.general()
            .into_iter()
            .filter_map(|(is_on, flag, ..)| is_on.then_some(flag))
            .chain([atime])
            .collect()
    }

    /// Those as `fusermount3` takes them.
    pub(super) fn for_helper(&self) -> String {
        self.general().map(|(is_on, _, on, off)| if is_on { on } else { off }).join(",")
    }

    /// The options of FUSE itself.
    pub(super) fn for_fuse(&self) -> &'static str {
        if self.0.allows_others == Some(true) {
            "default_permissions,allow_other"
        } else {
            "default_permissions"
        }
    }
}
