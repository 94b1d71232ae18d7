//! The imported pools: a directory with a file for each name, holding that pool's absolute path.
//!
//! An entry is replaced by a rename, so concurrent commands need no lock.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{env, fs, io, process};

use crate::failure::{About, Failure, Result};

fn directory() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let config = || variable("XDG_CONFIG_HOME").or_else(|| Some(env::home_dir()?.join(".config")));
    Some(variable("CENOTE_HOME").or_else(|| Some(config()?.join("cenote")))?.join("pools"))
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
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

/// Where an imported pool's file was last known to be.
pub fn find(name: &str) -> Result<Option<PathBuf>> {
    let Some(entry) = directory().map(|directory| directory.join(name)) else { return Ok(None) };
    let path = unless_missing(fs::read(&entry)).about("read", entry.display())?;
    Ok(path.map(|bytes| OsString::from_vec(bytes).into()))
}

/// Records a pool, in the place of any entry with the same name or the same file.
pub fn add(name: &str, file: &Path) -> Result {
    let directory =
        directory().ok_or_else(|| Failure::other("there is no home directory; set CENOTE_HOME"))?;
    let file = file.canonicalize()?;
    forget_file(&file)?;
    let draft = directory.join(format!(".{}", process::id()));
    fs::create_dir_all(&directory)
        .and_then(|()| fs::write(&draft, file.as_os_str().as_bytes()))
        .and_then(|()| fs::rename(&draft, directory.join(name)))
        .about("record the pool in", directory.display())
}

/// Forgets a pool, and says whether it was known.
pub fn remove(name: &str) -> Result<bool> {
    let Some(entry) = directory().map(|directory| directory.join(name)) else { return Ok(false) };
    Ok(unless_missing(fs::remove_file(&entry)).about("remove", entry.display())?.is_some())
}

/// Forgets whichever pool is recorded at a canonical path.
pub fn forget_file(file: &Path) -> Result {
    for name in names()? {
        if find(&name)?.is_some_and(|recorded| recorded == file) {
            remove(&name)?;
        }
    }
    Ok(())
}
