//! The imported pools: a directory with a file for each name, holding the absolute paths of
//! that pool's members, with a zero byte between each two.
//!
//! An entry is replaced by a rename, so concurrent commands need no lock.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use cenote_store::Pool;

use crate::failure::{About, Failure, Result};
use crate::output;

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The directory of the registry and of the servers' logs.
pub fn home() -> Option<PathBuf> {
    let config = || variable("XDG_CONFIG_HOME").or_else(|| Some(env::home_dir()?.join(".config")));
    variable("CENOTE_HOME").or_else(|| Some(config()?.join("cenote")))
}

/// The directory of the links that stand for pools in buckets.
pub fn links() -> Result<PathBuf> {
    Ok(home().ok_or_else(no_home)?.join("buckets"))
}

/// Where caches go by default. With `CENOTE_HOME` set, nothing is put outside that.
pub fn caches() -> Result<PathBuf> {
    let usual =
        || Some(variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))?.join("cenote"));
    variable("CENOTE_HOME").map(|home| home.join("cache")).or_else(usual).ok_or_else(no_home)
}

fn no_home() -> Failure {
    Failure::other("there is no home directory; set CENOTE_HOME")
}

fn directory() -> Option<PathBuf> {
    Some(home()?.join("pools"))
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Waits for the other commands that have called this, until they drop what it returns. One that is stopped is
/// waited for only ten seconds.
pub fn await_turn() -> Option<fs::File> {
    let turn = fs::File::open(directory()?).ok()?;
    for _ in 0..2000 {
        match turn.try_lock() {
            Err(fs::TryLockError::WouldBlock) => std::thread::sleep(std::time::Duration::from_millis(5)),
            locked => return locked.ok().map(|()| turn),
        }
    }
    None
}

/// The names of the imported pools, in order.
pub fn names() -> Result<Vec<String>> {
    let Some(directory) = directory() else { return Ok(Vec::new()) };
    let mut names = Vec::new();
    for entry in
        unless_missing(fs::read_dir(&directory)).about("read", directory.display())?.into_iter().flatten()
    {
        let name = entry.about("read", directory.display())?.file_name();
        names.extend(name.into_string().ok().filter(|name| !name.starts_with('.')));
    }
    names.sort();
    Ok(names)
}

/// Where an imported pool's members were last known to be. Empty if there is no such pool.
pub fn find(name: &str) -> Result<Vec<PathBuf>> {
    let Some(entry) = directory().map(|directory| directory.join(name)) else { return Ok(Vec::new()) };
    let bytes = unless_missing(fs::read(&entry)).about("read", entry.display())?.unwrap_or_default();
    let paths = bytes.split(|&byte| byte == 0).filter(|path| !path.is_empty());
    Ok(paths.map(|path| OsStr::from_bytes(path).into()).collect())
}

/// A path as it is recorded. A block device keeps its links: /dev/disk/by-id lasts, and /dev/sdb does not.
pub fn stable(file: &Path) -> io::Result<PathBuf> {
    if file.is_file() { file.canonicalize() } else { std::path::absolute(file) }
}

/// Whether two paths are equal, or lead to the same file.
pub fn is_same(one: &Path, other: &Path) -> bool {
    one == other || one.canonicalize().is_ok_and(|one| other.canonicalize().is_ok_and(|other| one == other))
}

/// Records a pool in the place of any with the same name, and takes its `files` from
/// any other that has them. Its `missing` members will be looked for too.
pub fn add(name: &str, files: &[PathBuf], missing: &[PathBuf]) -> Result {
    let mut paths = files.iter().map(|file| stable(file)).collect::<io::Result<Vec<_>>>()?;
    forget_files(&paths, Some(name))?;
    for path in missing {
        if !paths.iter().any(|other| is_same(other, path)) {
            paths.push(path.clone());
        }
    }
    let label = files.iter().find_map(|file| Pool::identify(file).ok());
    relocate(name, &paths, label.map(|label| label.pool))
}

/// Records a pool's guid, and the paths of its members. Other pools keep those paths, as two disks may have swapped names.
pub fn relocate(name: &str, paths: &[PathBuf], guid: Option<u64>) -> Result {
    set_note(GUID, name, guid.map(|guid| guid.to_string()).as_deref().map(str::as_bytes))?;
    write(name, paths)
}

/// The guid of an imported pool, unless it was last recorded by a release that did not note that.
pub fn guid(name: &str) -> Option<u64> {
    fs::read_to_string(note(GUID, name)?).ok()?.parse().ok()
}

fn write(name: &str, paths: &[PathBuf]) -> Result {
    let directory = directory().ok_or_else(no_home)?;
    let paths: Vec<_> = paths.iter().map(|path| path.as_os_str().as_bytes()).collect();
    output::create_directory(&directory)
        .and_then(|()| output::replace(&directory.join(name), &paths.join(&0)))
        .about("record the pool in", directory.display())
}

/// The directories of the notes on how pools are imported.
const READ_ONLY: &str = ".readonly";
const ALTERNATE_ROOT: &str = ".altroot";
const GUID: &str = ".guid";

fn note(kind: &str, name: &str) -> Option<PathBuf> {
    Some(directory()?.join(kind).join(name))
}

fn set_note(kind: &str, name: &str, contents: Option<&[u8]>) -> Result {
    let Some(note) = note(kind, name).filter(|note| contents.is_some() || note.exists()) else {
        return Ok(());
    };
    let changed = match note.parent().zip(contents) {
        Some((notes, contents)) => {
            output::create_directory(notes).and_then(|()| output::replace(&note, contents))
        }
        None => fs::remove_file(&note).and_then(|()| output::sync_name(&note)),
    };
    changed.about("write", note.display())
}

pub fn is_read_only(name: &str) -> bool {
    note(READ_ONLY, name).is_some_and(|note| note.exists())
}

pub fn set_read_only(name: &str, is_on: bool) -> Result {
    set_note(READ_ONLY, name, is_on.then_some(b""))
}

/// The directory that a pool's mounts are put beneath.
pub fn alternate_root(name: &str) -> Result<Option<PathBuf>> {
    let Some(note) = note(ALTERNATE_ROOT, name) else { return Ok(None) };
    Ok(unless_missing(fs::read(&note))
        .about("read", note.display())?
        .map(|path| OsStr::from_bytes(&path).into()))
}

pub fn set_alternate_root(name: &str, root: Option<&Path>) -> Result {
    set_note(ALTERNATE_ROOT, name, root.map(|root| root.as_os_str().as_bytes()))
}

/// Forgets a pool, and says whether it was known.
pub fn remove(name: &str) -> Result<bool> {
    let Some(entry) = directory().map(|directory| directory.join(name)) else { return Ok(false) };
    let removed = fs::remove_file(&entry).and_then(|()| output::sync_name(&entry));
    let was_known = unless_missing(removed).about("remove", entry.display())?.is_some();
    [READ_ONLY, ALTERNATE_ROOT, GUID]
        .into_iter()
        .try_for_each(|kind| set_note(kind, name, None))
        .map(|()| was_known)
}

/// Takes `files` from whichever pools have them, but for one. A pool left with none that exists is forgotten.
pub fn forget_files(files: &[PathBuf], except: Option<&str>) -> Result {
    for name in names()?.iter().filter(|name| Some(name.as_str()) != except) {
        let is_kept = |recorded: &PathBuf| !files.iter().any(|file| is_same(file, recorded));
        match find(name)?.into_iter().partition::<Vec<_>, _>(is_kept) {
            (_, taken) if taken.is_empty() => {}
            (kept, _) if kept.iter().any(|file| file.exists()) => write(name, &kept)?,
            _ => drop(remove(name)?),
        }
    }
    Ok(())
}
