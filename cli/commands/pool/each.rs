//! Running a command on each pool that it names, or on all pools.

use std::path::PathBuf;

use cenote_store::{Members, Pool};
use rustix::fs::Access;
use rustix::io::Errno;

use crate::context::{Context, parse_pool_name};
use crate::failure::{Exit, Failure, Result};
use crate::{dialect, registry, text};

/// Visits the named pools, or all, whichever of them fail.
pub fn for_each_pool(context: &Context, names: &[String], mut visit: impl FnMut(&Pool) -> Result) -> Result {
    let names = if names.is_empty() { &context.pool_names()? } else { names };
    context.for_each("read", names, |name| visit(&*context.pool_named(name)?));
    Ok(())
}

/// As [`for_each_pool`], and a pool that lacks the members to be opened is visited as those.
pub fn for_each_pool_or_faulted(
    context: &Context,
    names: &[String],
    mut visit: impl FnMut(&str, Result<&Pool, &Members>) -> Result,
) -> Result {
    let names = if names.is_empty() { &context.pool_names()? } else { names };
    context.for_each("read", names, |name| match context.pool_named(name) {
        Ok(pool) => visit(name, Ok(&pool)),
        Err(failure) => {
            let members = match context.faulted(name) {
                Some(members) => members,
                // A monitor that reads what `zpool` prints would take a pool that is left out for sound.
                None if dialect::is_zfs() => unreadable(name, failure)?,
                None => return Err(failure),
            };
            if !dialect::is_zfs() {
                context.raise(Exit::Failure);
            }
            visit(name, Err(&members))
        }
    });
    Ok(())
}

/// The members of an imported pool that has met with `failure`, which is told unless their files are simply gone.
fn unreadable(name: &str, failure: Failure) -> Result<Members> {
    let files = if parse_pool_name(name).is_ok() { registry::find(name)? } else { Vec::new() };
    // That this user may not read a pool says nothing of its state.
    let is_denied = |file: &PathBuf| rustix::fs::access(file, Access::READ_OK) == Err(Errno::ACCESS);
    if files.is_empty() || files.iter().any(is_denied) {
        return Err(failure);
    } else if files.iter().any(|file| !matches!(file.try_exists(), Ok(false))) {
        text::say(failure);
    }
    Ok(Members::all_missing(files))
}
