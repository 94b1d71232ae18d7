//! Whether a pool is sound, and what is damaged if not.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, SystemTime};

use cenote_store::{Damaged, DatasetName, Health, Loss, Pool, PoolStatus};

use super::{bucket, parts};
use crate::context::Context;
use crate::text::{self, escape_bytes};

pub const REMEDY: &str = "Restore or remove the damaged files, and destroy the snapshots that have them.";
/// For this long after a scrub, `pool status` does not advise another for a member's errors.
const RECENT_SCRUB: Duration = Duration::from_secs(24 * 60 * 60);

fn bucket_trouble(pool: &Pool) -> Option<(String, &'static str)> {
    bucket::trouble(&pool.bucket_status().ok()??)
}

/// A pool's `health` property.
pub fn state(pool: &Pool, status: &PoolStatus, health: &Health) -> &'static str {
    let is_damaged = !health.damaged.is_empty()
        || health.unlisted_blocks > 0
        || !health.losses.is_empty()
        || health.has_unlisted_losses
        || bucket_trouble(pool).is_some();
    match pool.members().map(|members| parts::state(&members)) {
        Ok(state) if !is_damaged && status.truncated.is_none() && pool.warning().is_none() => state,
        _ => "DEGRADED",
    }
}

/// The damaged files of a dataset, if its key is at hand.
pub fn files(context: &Context, pool: &Pool, damaged: &Damaged) -> Option<Vec<String>> {
    context.keys.unlock_unasked(pool, damaged.dataset.as_ref()?.dataset());
    let paths = pool.damaged_files(damaged).ok().filter(|paths| !paths.is_empty())?;
    Some(paths.iter().map(|path| escape_bytes(path.as_os_str().as_bytes())).collect())
}

/// A line for each damaged file, or for the dataset where files cannot be named.
pub fn damage_lines(context: &Context, pool: &Pool, damaged: &Damaged) -> Vec<String> {
    let name = &damaged.name;
    if let Some(files) = files(context, pool, damaged) {
        return files.iter().map(|file| format!("{name}:{file}")).collect();
    }
    let inodes = damaged.inodes().into_iter().map(|inodes| match inodes.into_inner() {
        (first, last) if first == last => first.to_string(),
        (first, u64::MAX) => format!("{first} and up"),
        (first, last) => format!("{first} to {last}"),
    });
    match inodes.collect::<Vec<_>>().join(", ") {
        inodes if inodes.is_empty() => vec![name.clone()],
        inodes => vec![format!("{name} (inode {inodes})")],
    }
}

/// The path of a file that has lost writes, if its key is at hand.
pub fn lost_file(context: &Context, pool: &Pool, loss: &Loss) -> Option<String> {
    loss.inode?;
    context.keys.unlock_unasked(pool, &loss.dataset);
    Some(escape_bytes(pool.lost_file(loss).ok()??.as_os_str().as_bytes()))
}

pub fn loss_line(context: &Context, pool: &Pool, loss: &Loss) -> String {
    let Loss { dataset, inode, cause, .. } = loss;
    match (lost_file(context, pool, loss), inode) {
        (Some(file), _) => format!("{dataset}:{file}: {cause}"),
        (None, Some(inode)) => format!("{dataset} (inode {inode}): {cause}"),
        (None, None) => format!("{dataset} (unknown files): {cause}"),
    }
}

/// Warns of the lost writes of the datasets that `is_covered` picks, which a snapshot of them lacks.
pub fn warn_of_losses(pool: &Pool, is_covered: impl Fn(&DatasetName) -> bool) {
    let losses = pool.health().map(|health| health.losses).unwrap_or_default();
    let names: BTreeSet<_> =
        losses.iter().filter(|loss| is_covered(&loss.dataset)).map(|loss| loss.dataset.as_str()).collect();
    for name in names {
        text::warn(format_args!(
            "'{name}' has lost writes, which the snapshot lacks; 'cenote pool status {}' lists them",
            pool.name()
        ));
    }
}

pub fn is_just_scrubbed(health: &Health) -> bool {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
    health.last_scrub.as_ref().is_some_and(|scrub| now.abs_diff(scrub.finished) < RECENT_SCRUB.as_secs())
}

pub fn unlisted(blocks: u64) -> Option<String> {
    (blocks > 0)
        .then(|| format!("{blocks} more damaged blocks are not listed; scrub again once these are gone"))
}

/// What is wrong with a pool, each with what to do about it.
pub fn troubles(pool: &Pool, status: &PoolStatus, health: &Health) -> Vec<(String, &'static str)> {
    let mut troubles = Vec::from_iter(bucket_trouble(pool));
    let restore = "Put a whole copy of the file in its place, or copy the data out to a new pool.";
    troubles.extend(status.truncated.as_ref().map(|error| (error.to_string(), restore)));
    troubles.extend(
        pool.warning().map(|warning| (warning, "Run 'cenote pool scrub', and repeat the last change.")),
    );
    let (datasets, own): (Vec<_>, Vec<_>) =
        health.damaged.iter().partition(|damaged| damaged.dataset.is_some());
    troubles.extend(own.iter().map(|damaged| {
        let remedy = match damaged.name.as_str() {
            "<unfinished receive>" => "Discard it with 'cenote receive -A', and send the stream again.",
            _ => restore,
        };
        (format!("the pool's {} is damaged", damaged.name), remedy)
    }));
    if !datasets.is_empty() {
        let count = datasets.len();
        troubles.push((format!("datasets and snapshots with damaged data: {count} (listed by -v)"), REMEDY));
    }
    let remedy = match health.damaged.is_empty() {
        true => "Run 'cenote pool scrub'.",
        false => "Deal with the listed damage first.",
    };
    troubles.extend(unlisted(health.unlisted_blocks).map(|text| (text, remedy)));
    troubles
}

/// The same for lost writes.
pub fn loss_trouble(health: &Health) -> Option<(String, &'static str)> {
    let more = if health.has_unlisted_losses { ", and not all of them are listed" } else { "" };
    (!health.losses.is_empty() || health.has_unlisted_losses).then(|| {
        let remedy = "Check the files or write them again, and then run 'cenote pool clear'.";
        (format!("writes that had been accepted were lost{more}"), remedy)
    })
}
