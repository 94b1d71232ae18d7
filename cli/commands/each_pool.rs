//! Running a command on each pool that it names, or on all pools.

use cenote_store::{Members, Pool};

use crate::context::Context;
use crate::dialect;
use crate::failure::{Exit, Result};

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
            let members = context.faulted(name).ok_or(failure)?;
            if !dialect::is_zfs() {
                context.raise(Exit::Failure);
            }
            visit(name, Err(&members))
        }
    });
    Ok(())
}
