//! The properties of an OpenZFS pool that only describe its insides, each with the value that is true of cenote.

use crate::failure::{Failure, Result};

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Fact {
    pub name: &'static str,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Kind {
    /// A read-only figure that cenote does not keep.
    Unmeasured,
    /// The values that it may be given, of which the first is shown, and why there are no others.
    Fixed(&'static [&'static str], &'static str),
    /// On, unless the pool is on block devices.
    Trim,
    /// Its state.
    Feature(&'static str),
}

use Kind::{Feature, Fixed, Trim, Unmeasured};

const DISABLED: Kind = Feature("disabled");
const ENABLED: Kind = Feature("enabled");
const ACTIVE: Kind = Feature("active");

const FACTS: &[(&str, Kind)] = &[
    ("version", Fixed(&["-", "5000"], "the format is extended by features")),
    ("bootfs", Fixed(&["-", ""], "no boot loader reads a pool")),
    ("delegation", Fixed(&["off"], "whoever can write a pool's files administers it")),
    ("autoreplace", Fixed(&["off"], "a member is replaced only by a command")),
    ("cachefile", Fixed(&["-", ""], "every imported pool is recorded in the registry")),
    ("failmode", Fixed(&["continue"], "I/O that a pool cannot do fails at once")),
    ("listsnapshots", Fixed(&["off"], "snapshots are listed by -t snapshot")),
    ("autoexpand", Fixed(&["on"], "a pool grows with its block devices, up to its filesize")),
    ("ashift", Fixed(&["12", "0"], "space is allocated in units of 4K")),
    ("comment", Fixed(&["-", ""], "a pool keeps no comment; set a user property on its root dataset")),
    ("expandsize", Unmeasured),
    ("freeing", Unmeasured),
    ("fragmentation", Unmeasured),
    ("leaked", Unmeasured),
    ("multihost", Fixed(&["off"], "a pool's files are locked on one host only")),
    ("checkpoint", Unmeasured),
    ("load_guid", Unmeasured),
    ("autotrim", Trim),
    ("compatibility", Fixed(&["off"], "a feature is recorded when it is first used")),
    ("bcloneused", Unmeasured),
    ("bclonesaved", Unmeasured),
    ("bcloneratio", Unmeasured),
    ("feature@async_destroy", ENABLED),
    ("feature@empty_bpobj", DISABLED),
    ("feature@lz4_compress", ACTIVE),
    ("feature@multi_vdev_crash_dump", DISABLED),
    ("feature@spacemap_histogram", DISABLED),
    ("feature@enabled_txg", DISABLED),
    ("feature@hole_birth", ACTIVE),
    // Replication tools take this one to mean that a receive can be resumed.
    ("feature@extensible_dataset", ACTIVE),
    ("feature@embedded_data", DISABLED),
    ("feature@bookmarks", ENABLED),
    ("feature@filesystem_limits", DISABLED),
    ("feature@large_blocks", ENABLED),
    ("feature@large_dnode", DISABLED),
    ("feature@sha512", DISABLED),
    ("feature@skein", DISABLED),
    ("feature@edonr", DISABLED),
    ("feature@userobj_accounting", DISABLED),
    ("feature@encryption", ENABLED),
    ("feature@project_quota", DISABLED),
    ("feature@device_removal", DISABLED),
    ("feature@obsolete_counts", DISABLED),
    ("feature@zpool_checkpoint", DISABLED),
    ("feature@spacemap_v2", DISABLED),
    ("feature@allocation_classes", DISABLED),
    ("feature@resilver_defer", DISABLED),
    ("feature@bookmark_v2", ENABLED),
    ("feature@redaction_bookmarks", DISABLED),
    ("feature@redacted_datasets", DISABLED),
    ("feature@bookmark_written", DISABLED),
    ("feature@log_spacemap", DISABLED),
    ("feature@livelist", DISABLED),
    ("feature@device_rebuild", DISABLED),
    ("feature@zstd_compress", ENABLED),
    ("feature@draid", DISABLED),
    ("feature@zilsaxattr", DISABLED),
    ("feature@head_errlog", DISABLED),
    ("feature@blake3", DISABLED),
    ("feature@block_cloning", DISABLED),
    ("feature@vdev_zaps_v2", DISABLED),
    ("feature@redaction_list_spill", DISABLED),
    ("feature@raidz_expansion", DISABLED),
    ("feature@fast_dedup", DISABLED),
    ("feature@longname", DISABLED),
    ("feature@large_microzap", DISABLED),
];

/// Short names, each with the name that it stands for.
pub const ALIASES: [(&str, &str); 6] = [
    ("frag", "fragmentation"),
    ("ckpoint", "checkpoint"),
    ("expandsz", "expandsize"),
    ("expand", "autoexpand"),
    ("replace", "autoreplace"),
    ("listsnaps", "listsnapshots"),
];

impl Fact {
    pub fn all() -> impl Iterator<Item = Self> {
        FACTS.iter().map(|&(name, kind)| Self { name, kind })
    }

    pub fn named(name: &str) -> Option<Self> {
        let name = ALIASES.iter().find(|(short, _)| short.eq_ignore_ascii_case(name)).map_or(name, |it| it.1);
        Self::all().find(|fact| fact.name.eq_ignore_ascii_case(name))
    }

    pub fn is_read_only(self) -> bool {
        self.kind == Unmeasured
    }

    pub fn is_feature(self) -> bool {
        matches!(self.kind, Feature(_))
    }

    pub fn value(self, has_block_devices: bool) -> &'static str {
        match self.kind {
            Unmeasured => "-",
            Fixed(values, _) => values[0],
            Trim if has_block_devices => "off",
            Trim => "on",
            Feature(state) => state,
        }
    }

    /// Refuses a value that would not be true.
    pub fn check(self, given: &str, has_block_devices: bool) -> Result {
        let (name, value) = (self.name, self.value(has_block_devices));
        let (values, reason) = match self.kind {
            Unmeasured => return Err(Failure::other(format_args!("'{name}' is read-only"))),
            Fixed(values, reason) => (values, reason),
            Trim => {
                (&[value][..], "freed space is punched out of files, and never discarded on block devices")
            }
            DISABLED => (&[value][..], "cenote lacks that feature"),
            Feature(_) => (&["enabled"][..], "every pool has that feature"),
        };
        if values.contains(&given) {
            return Ok(());
        }
        let allowed = if values[0] == "-" { "unset" } else { values[0] };
        Err(Failure::other(format_args!("'{name}' can only be {allowed}, not '{given}': {reason}")))
    }
}
