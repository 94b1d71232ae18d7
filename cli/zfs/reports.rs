//! What `zfs mount` and `zfs receive -v` print.

use std::io::{self, Write};
use std::time::Instant;

use cenote_store::{MountPoint, ResumeToken, SnapshotName, format_size};
use serde_json::json;

use super::json::Document;
use crate::context::Context;
use crate::failure::Result;
use crate::table::Style;
use crate::text::escape;

/// Lists the mounted file systems of the imported pools, by their present names.
pub fn print_mounts(context: &Context, style: Style) -> Result {
    let (points, mut mounts) = (MountPoint::all()?, Vec::new());
    context.for_each("open", &context.pool_names()?, |name| {
        // A pool with nothing mounted need not be in a state to be opened.
        if points.iter().any(|point| point.name.split(['/', '@']).next() == Some(name)) {
            let pool = context.pool_named(name)?;
            let placements = pool.placements(pool.name(), usize::MAX)?.into_iter();
            mounts.extend(placements.filter_map(|it| Some((it.name, it.mounted?.directory))));
        }
        Ok(())
    });
    let mut mounts = mounts.iter().map(|(name, directory)| (name.as_str(), directory.to_string_lossy()));
    let Some(mut document) = Document::begin("zfs mount", "datasets", style) else {
        return Ok(mounts.try_for_each(|(name, directory)| {
            writeln!(io::stdout(), "{name:30}  {}", escape(&directory))
        })?);
    };
    mounts.try_for_each(|(name, directory)| {
        document.add(&(name.into(), json!({ "filesystem": name, "mountpoint": directory })))
    })?;
    Ok(document.finish()?)
}

/// When the last snapshot of a stream had arrived, and how many bytes had by then.
pub struct ReceiveLap(Instant, u64);

impl ReceiveLap {
    pub fn start() -> Self {
        Self(Instant::now(), 0)
    }

    /// The two lines for a snapshot that has arrived, when the whole stream has brought `bytes`.
    pub fn finish(
        &mut self,
        source: &SnapshotName,
        name: &SnapshotName,
        is_incremental: bool,
        bytes: u64,
    ) -> String {
        let Self(start, before) = std::mem::replace(self, Self(Instant::now(), bytes));
        let (bytes, seconds) = (bytes.saturating_sub(before), start.elapsed().as_secs_f64());
        format!(
            "receiving {} stream of {source} into {name}\nreceived {} stream in {seconds:.2} seconds ({}/sec)",
            if is_incremental { "incremental" } else { "full" },
            format_size(bytes),
            format_size((bytes as f64 / seconds) as u64),
        )
    }
}

/// What `zfs send -v -t` says of its token, which tools read to find the snapshot that is to be resumed.
pub fn describe_token(token: &ResumeToken, is_encrypted: bool) -> String {
    let (guid, base) = token.guids();
    let base = base.map(|guid| format!("\tfromguid = {guid:#x}\n")).unwrap_or_default();
    let raw = if is_encrypted { "\tcompressok = 1\n\trawok = 1\n" } else { "" };
    format!(
        "resume token contents:\nnvlist version: 0\n{base}\ttoguid = {guid:#x}\n\ttoname = {}\n{raw}",
        token.snapshot()
    )
}
