//! What `mount -o` takes.

use std::str::FromStr;

use fuser::{Config, MountOption, SessionACL};

use crate::{Error, Name, Result, parse_size};

const DEFAULT_MEMORY_BYTES: u64 = 256 << 20;
const MIN_MEMORY_BYTES: u64 = 16 << 20;
/// Enough that a few requests waiting for the disk do not hold up the rest.
const THREADS: std::ops::RangeInclusive<usize> = 4..=16;

/// How a dataset is mounted. It parses from a list such as `ro,allow_other,memory=1G`.
///
/// | Option | Effect |
/// |---|---|
/// | `ro`, `rw` | refuse changes, or not |
/// | `allow_other` | let other users in, as permissions allow |
/// | `exec`, `noexec` | let programs run, as is the default, or not |
/// | `suid`, `nosuid`, `dev`, `nodev` | honour set-ID bits and device nodes, or not, as is the default |
/// | `memory=SIZE` | the most for changes and caches; `256M` by default |
#[derive(Clone, Debug)]
pub struct MountOptions {
    pub(crate) is_read_only: bool,
    pub(crate) memory_bytes: u64,
    allows_others: bool,
    allows_programs: bool,
    allows_set_id: bool,
    allows_devices: bool,
}

impl Default for MountOptions {
    fn default() -> Self {
        Self {
            is_read_only: false,
            memory_bytes: DEFAULT_MEMORY_BYTES,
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
    pub(super) fn for_kernel(&self, name: &Name, is_read_only: bool, threads: usize) -> Config {
        let either = |is_so, yes, no| if is_so { yes } else { no };
        let mut config = Config::default();
        config.mount_options = vec![
            MountOption::FSName(name.to_string()),
            // `MountOption::Subtype` reaches the kernel only by way of fusermount3.
            MountOption::CUSTOM("subtype=cenote".into()),
            MountOption::DefaultPermissions,
            MountOption::NoAtime,
            either(is_read_only, MountOption::RO, MountOption::RW),
            either(self.allows_programs, MountOption::Exec, MountOption::NoExec),
            either(self.allows_set_id, MountOption::Suid, MountOption::NoSuid),
            either(self.allows_devices, MountOption::Dev, MountOption::NoDev),
        ];
        config.acl = if self.allows_others { SessionACL::All } else { SessionACL::Owner };
        config.n_threads = Some((2 * threads).clamp(*THREADS.start(), *THREADS.end()));
        config
    }
}
