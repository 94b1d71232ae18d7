//! Sorting files into the pools that their labels say they belong to.

use std::collections::BTreeSet;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use cenote_store::{MemberState, Pool};

use crate::failure::{About, Failure, Result};
use crate::{dialect, text};

/// The files at hand of one pool.
#[derive(Clone)]
pub struct PoolFiles {
    pub name: String,
    pub files: Vec<PathBuf>,
    pub guid: u64,
    /// Whether the labels give several names, as they do if a member was away during a rename.
    has_several_names: bool,
}

impl PoolFiles {
    /// Takes the name from the pool itself, if it opens.
    fn look_up_name(&mut self) {
        if let Ok(pool) = Pool::open_read_only(&self.files) {
            self.name = pool.name().to_string();
        }
    }

    fn lacks_members(&self) -> bool {
        Pool::examine(&self.files).is_ok_and(|pool| pool.in_state(MemberState::Missing).next().is_some())
    }
}

/// Files by pool, the pool with the most first, and why each of the rest is no member of any.
pub struct Sorted {
    pub pools: Vec<PoolFiles>,
    pub unusable: Vec<(PathBuf, Failure)>,
}

impl Sorted {
    pub fn new(files: &[PathBuf]) -> Self {
        let mut sorted = Self { pools: Vec::new(), unusable: Vec::new() };
        for file in files.iter().cloned() {
            match Pool::identify(&file) {
                Err(error) => sorted.unusable.push((file, error.into())),
                Ok(label) => match sorted.pools.iter_mut().find(|pool| pool.guid == label.pool) {
                    Some(pool) => {
                        pool.has_several_names |= pool.name != label.name;
                        pool.files.push(file);
                    }
                    None => sorted.pools.push(PoolFiles {
                        name: label.name,
                        files: vec![file],
                        guid: label.pool,
                        has_several_names: false,
                    }),
                },
            }
        }
        sorted.pools.iter_mut().filter(|pool| pool.has_several_names).for_each(PoolFiles::look_up_name);
        sorted.pools.sort_by_key(|pool| std::cmp::Reverse(pool.files.len()));
        sorted
    }

    /// Several pools may be given at once, if each is whole. Otherwise one's member was taken for another's.
    pub fn check_unmixed(&self, verb: &str) -> Result {
        match &self.pools[..] {
            [most, .., fewest] if self.pools.iter().any(PoolFiles::lacks_members) => {
                Pool::examine(&[&most.files[0], &fewest.files[0]]).map(drop).about(verb, &most.name)
            }
            _ => Ok(()),
        }
    }
}

/// The pools that have members among `places`, or directly in those that are directories, by name.
pub fn search(places: &[PathBuf]) -> Result<Vec<PoolFiles>> {
    let mut files = Vec::new();
    for place in places {
        if !place.metadata().about("search", place.display())?.is_dir() {
            files.push(place.clone());
            continue;
        }
        let entries = place.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let entries: BTreeSet<PathBuf> = entries.about("search", place.display())?;
        files.extend(entries);
    }
    // One disk often has several names.
    let mut seen = BTreeSet::new();
    files.retain(|file| match file.metadata() {
        Ok(it) if it.file_type().is_block_device() => seen.insert((None, it.rdev())),
        Ok(it) => it.is_file() && seen.insert((Some(it.dev()), it.ino())) && !Pool::is_link(file),
        Err(_) => false,
    });
    let Sorted { mut pools, unusable } = Sorted::new(&files);
    let denied = unusable
        .iter()
        .filter(|(file, _)| rustix::fs::access(file, rustix::fs::Access::READ_OK).is_err())
        .count();
    if denied > 0 {
        text::warn(format_args!("{denied} of the files could not be searched, for lack of permission"));
    }
    // A crash during a rename may have left every label with the old name.
    pools.iter_mut().for_each(PoolFiles::look_up_name);
    pools.sort_by(|a, b| (&a.name, a.guid).cmp(&(&b.name, b.guid)));
    Ok(pools)
}

/// The pools in the files of `--pool`. A file may be unusable only where a pool lacks a member.
pub fn given(files: &[PathBuf]) -> Result<Vec<PoolFiles>> {
    let mut sorted = Sorted::new(files);
    sorted.check_unmixed("open")?;
    if !sorted.unusable.is_empty() && !sorted.pools.iter().any(PoolFiles::lacks_members) {
        let (file, failure) = sorted.unusable.swap_remove(0);
        return Err(failure.about("open", file.display()));
    }
    sorted.unusable.into_iter().for_each(pass_over);
    Ok(sorted.pools)
}

/// Those of an imported pool's recorded files that still belong to it. If none does, the first, to fail on.
pub fn recorded(name: &str, mut files: Vec<PathBuf>) -> Vec<PathBuf> {
    if files.len() < 2 {
        return files;
    }
    let Sorted { mut pools, unusable } = Sorted::new(&files);
    let Some(own) = pools.iter().position(|pool| pool.name == name).map(|at| pools.remove(at)) else {
        files.truncate(1);
        return files;
    };
    unusable.into_iter().for_each(pass_over);
    // With two pools of one name and no majority, only the user can tell. Opening both says so.
    let rival = pools.iter().find(|pool| pool.name == name && pool.files.len() == own.files.len());
    if let Some(rival) = rival {
        return [own.files, rival.files.clone()].concat();
    }
    for pool in pools {
        for file in pool.files {
            let (file, other) = (file.display(), &pool.name);
            text::warn(format_args!("'{file}' belongs to another pool ('{other}'), and is left alone"));
        }
    }
    own.files
}

/// A file that is simply gone is named in the warning that the pool is degraded.
fn pass_over((file, failure): (PathBuf, Failure)) {
    if file.exists() {
        text::warn(failure.about("use", file.display()));
    }
}

/// Paths as they stand in a message.
pub fn quoted(paths: impl IntoIterator<Item: AsRef<Path>>) -> String {
    paths.into_iter().map(|path| format!("'{}'", path.as_ref().display())).collect::<Vec<_>>().join(", ")
}

/// Says what a user of the pool should know of its members.
pub fn warn(pool: &Pool) {
    let Ok(members) = pool.members() else { return };
    let name = pool.name();
    for file in &members.strangers {
        text::warn(format_args!("'{}' is no longer a member of '{name}', and is left alone", file.display()));
    }
    let list = |(state, what): (MemberState, &str)| {
        let paths = quoted(members.in_state(state).map(|member| &member.path));
        (!paths.is_empty()).then(|| format!("{paths} {what}"))
    };
    let lists =
        [(MemberState::Missing, "missing"), (MemberState::Stale, "stale"), (MemberState::Offline, "offline")]
            .into_iter()
            .filter_map(list);
    // The scripts of OpenZFS take a word on standard error for a failure.
    if members.is_degraded() && !dialect::is_zfs() {
        let lists = lists.collect::<Vec<_>>().join(" and ");
        text::warn(format_args!("pool '{name}' is DEGRADED, with {lists}; see 'cenote pool status'"));
    }
}
