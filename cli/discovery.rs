//! Sorting files into the pools that their labels say they belong to.

use std::path::{Path, PathBuf};

use cenote_store::{MemberState, Pool};

use crate::failure::{About, Failure, Result};
use crate::text;

/// The files at hand of one pool.
pub struct Group {
    pub name: String,
    pub files: Vec<PathBuf>,
    guid: u64,
}

impl Group {
    fn lacks_members(&self) -> bool {
        Pool::examine(&self.files).is_ok_and(|pool| pool.in_state(MemberState::Missing).next().is_some())
    }
}

/// Files by pool, the pool with the most first, and why each of the rest is no member of any.
pub struct Sorted {
    pub groups: Vec<Group>,
    pub unusable: Vec<(PathBuf, Failure)>,
}

impl Sorted {
    pub fn new(files: &[PathBuf]) -> Self {
        let mut sorted = Self { groups: Vec::new(), unusable: Vec::new() };
        for file in files.iter().cloned() {
            match Pool::identify(&file) {
                Err(error) => sorted.unusable.push((file, error.into())),
                Ok(label) => match sorted.groups.iter_mut().find(|group| group.guid == label.pool) {
                    Some(group) => group.files.push(file),
                    None => {
                        sorted.groups.push(Group { name: label.name, files: vec![file], guid: label.pool })
                    }
                },
            }
        }
        sorted.groups.sort_by_key(|group| std::cmp::Reverse(group.files.len()));
        sorted
    }

    /// Several pools may be given at once, if each is whole. Otherwise one's member was taken for another's.
    pub fn check_unmixed(&self, verb: &str) -> Result {
        match &self.groups[..] {
            [most, .., fewest] if self.groups.iter().any(Group::lacks_members) => {
                Pool::examine(&[&most.files[0], &fewest.files[0]]).map(drop).about(verb, &most.name)
            }
            _ => Ok(()),
        }
    }
}

/// The pools in the files of `--pool`. A file may be unusable only where a pool lacks a member.
pub fn given(files: &[PathBuf]) -> Result<Vec<Group>> {
    let mut sorted = Sorted::new(files);
    sorted.check_unmixed("open")?;
    if !sorted.unusable.is_empty() && !sorted.groups.iter().any(Group::lacks_members) {
        let (file, failure) = sorted.unusable.swap_remove(0);
        return Err(failure.about("open", file.display()));
    }
    sorted.unusable.into_iter().for_each(pass_over);
    Ok(sorted.groups)
}

/// Those of an imported pool's recorded files that still belong to it. If none does, the first, to fail on.
pub fn recorded(name: &str, mut files: Vec<PathBuf>) -> Vec<PathBuf> {
    if files.len() < 2 {
        return files;
    }
    let Sorted { mut groups, unusable } = Sorted::new(&files);
    let Some(own) = groups.iter().position(|group| group.name == name).map(|at| groups.remove(at)) else {
        files.truncate(1);
        return files;
    };
    unusable.into_iter().for_each(pass_over);
    // With two pools of one name and no majority, only the user can tell. Opening both says so.
    let rival = groups.iter().find(|group| group.name == name && group.files.len() == own.files.len());
    if let Some(rival) = rival {
        return [own.files, rival.files.clone()].concat();
    }
    for group in groups {
        for file in group.files {
            let (file, other) = (file.display(), &group.name);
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
        [(MemberState::Missing, "missing"), (MemberState::Stale, "stale")].into_iter().filter_map(list);
    if members.is_degraded() {
        let lists = lists.collect::<Vec<_>>().join(" and ");
        text::warn(format_args!("pool '{name}' is DEGRADED, with {lists}; see 'cenote pool status'"));
    }
}
