//! What `mount -o` takes.

use std::str::FromStr;

use rustix::mount::MountFlags;

use crate::engine::Budget;
use crate::{Error, Result, parse_size};

const MIN_MEMORY_BYTES: u64 = 16 << 20;

/// How a dataset is mounted. It parses from a list such as `ro,allow_other,memory=1G`.
///
/// | Option | Effect |
/// |---|---|
/// | `ro`, `rw` | refuse changes, or not |
/// | `allow_other` | let other users in, as permissions allow |
/// | `exec`, `noexec` | let programs run, as is the default, or not |
/// | `suid`, `nosuid`, `dev`, `nodev` | honour set-ID bits and device nodes, or not, as is the default |
/// | `memory=SIZE` | the most that the pool's server uses for changes and caches; `256M` by default. Of several mounts, the largest counts |
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct MountOptions {
    pub(crate) is_read_only: bool,
    memory_bytes: u64,
    allows_others: bool,
    allows_programs: bool,
    allows_set_id: bool,
    allows_devices: bool,
}

impl Default for MountOptions {
    fn default() -> Self {
        Self {
            is_read_only: false,
            memory_bytes: Budget::DEFAULT.0 as u64,
            allows_others: false,
            allows_programs: true,
            allows_set_id: false,
            allows_devices: false,
        }
    }
}

impl FromStr for MountOptions {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self> {
        let mut options = Self::default();
        for option in list.split(',') {
            match option {
                "ro" | "rw" => options.is_read_only = option == "ro",
                "allow_other" => options.allows_others = true,
                "exec" | "noexec" => options.allows_programs = option == "exec",
                "suid" | "nosuid" => options.allows_set_id = option == "suid",
                "dev" | "nodev" => options.allows_devices = option == "dev",
                // These are always in force.
                "" | "defaults" | "noatime" | "default_permissions" => {}
                _ => {
                    let invalid = |reason: &str| Error::InvalidProperty {
                        property: option.into(),
                        reason: reason.into(),
                    };
                    let size = option
                        .strip_prefix("memory=")
                        .ok_or_else(|| invalid("is not a mount option; see 'cenote mount --help'"))?;
                    options.memory_bytes = parse_size(size)
                        .filter(|&bytes| bytes >= MIN_MEMORY_BYTES)
                        .ok_or_else(|| invalid("must be a size of at least 16M"))?;
                }
            }
        }
        Ok(options)
    }
}

impl MountOptions {
    pub(crate) fn budget(&self) -> Budget {
        Budget(self.memory_bytes.max(MIN_MEMORY_BYTES).try_into().unwrap_or(usize::MAX))
    }

    pub(crate) fn read_only(self, is_read_only: bool) -> Self {
        Self { is_read_only, ..self }
    }

    /// The options that any file system has: each one's flag, and its spelling when it is on and when it is off.
    fn general(&self) -> [(bool, MountFlags, &'static str, &'static str); 5] {
        [
            (true, MountFlags::NOATIME, "noatime", "atime"),
            (self.is_read_only, MountFlags::RDONLY, "ro", "rw"),
            (!self.allows_programs, MountFlags::NOEXEC, "noexec", "exec"),
            (!self.allows_set_id, MountFlags::NOSUID, "nosuid", "suid"),
            (!self.allows_devices, MountFlags::NODEV, "nodev", "dev"),
        ]
    }

    pub(super) fn flags(&self) -> MountFlags {
        self.general().into_iter().filter_map(|(is_on, flag, ..)| is_on.then_some(flag)).collect()
    }

    /// Those as `fusermount3` takes them.
    pub(super) fn for_helper(&self) -> String {
        self.general().map(|(is_on, _, on, off)| if is_on { on } else { off }).join(",")
    }

    /// The options of FUSE itself.
    pub(super) fn for_fuse(&self) -> &'static str {
        if self.allows_others { "default_permissions,allow_other" } else { "default_permissions" }
    }
}
