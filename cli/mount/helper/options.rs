//! Sorting the options of a line in fstab by whom they are meant for.

use std::ffi::OsString;
use std::path::PathBuf;

use cenote_store::MountOptions;

use crate::failure::{Exit, Failure, Result};
use crate::{advice, text};

/// Options that `mount(8)` or systemd has acted on, but still passes along. The last few, of ZFS and of the kernel, ask for what is always so.
const FOR_OTHERS: [&str; 21] = [
    "auto",
    "noauto",
    "user",
    "users",
    "nouser",
    "owner",
    "noowner",
    "group",
    "nogroup",
    "_netdev",
    "comment",
    "zfsutil",
    "xattr",
    "posixacl",
    "casesensitive",
    "async",
    "diratime",
    "nomand",
    "nolazytime",
    "noiversion",
    "loud",
];

/// What the kernel lists for every FUSE mount, and `mount(8)` repeats for a remount.
const FROM_KERNEL: [&str; 2] = ["user_id", "group_id"];

#[derive(Default)]
pub struct Options {
    /// From `pool=`: the members of a pool that need not be imported.
    pub pool_files: Vec<OsString>,
    /// From `keyfile=`.
    pub key_file: Option<PathBuf>,
    pub is_remount: bool,
    /// From `nofail`: whether a pool that is not there is no error.
    pub may_be_absent: bool,
    /// All the rest.
    for_mount: Vec<String>,
}

/// Splits at commas, but not at those between double quotes.
fn split(list: &str) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    list.split(move |character| {
        is_quoted ^= character == '"';
        character == ',' && !is_quoted
    })
}

impl Options {
    pub fn sort(lists: &[String]) -> Self {
        let mut options = Self::default();
        let all = || lists.iter().flat_map(|list| split(list));
        options.is_remount = all().any(|option| option == "remount");
        for option in all() {
            match option
                .split_once('=')
                .map_or((option, None), |(name, it)| (name, Some(it.trim_matches('"'))))
            {
                ("pool", Some(file)) if !file.is_empty() => options.pool_files.push(file.into()),
                ("keyfile", Some(file)) => options.key_file = Some(file.into()),
                ("nofail", None) => options.may_be_absent = true,
                ("remount", None) => {}
                (name, _)
                    if FOR_OTHERS.contains(&name) || name.starts_with("x-") || name.starts_with("X-") => {}
                (name, _) if options.is_remount && FROM_KERNEL.contains(&name) => {}
                _ => options.for_mount.push(option.into()),
            }
        }
        options
    }

    /// The options of the mount itself. One that is wrong is an error, or if `is_sloppy` is left out with a warning.
    pub fn for_mount(&self, is_sloppy: bool) -> Result<MountOptions> {
        let mut valid = Vec::new();
        for option in &self.for_mount {
            match option.parse::<MountOptions>() {
                Ok(_) => valid.push(option.as_str()),
                Err(error) if is_sloppy => text::warn(advice::cause(&error)),
                Err(error) => return Err(Failure::new(Exit::Usage, advice::cause(&error))),
            }
        }
        Ok(valid.join(",").parse::<MountOptions>()?.automatic())
    }
}
