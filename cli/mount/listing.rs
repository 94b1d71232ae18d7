//! The list of mounts.

use cenote_store::{MountPoint, MountState, Servers};

use crate::context::Context;
use crate::failure::Result;
use crate::table::{Column, Style, Table, text};
use crate::{dialect, zfs};

/// Lists the mounts. Scripts that read two fields get two, and only the mounts that are on a directory, unless `is_verbose`.
pub fn list(context: &Context, style: Style, is_verbose: bool) -> Result {
    if dialect::is_zfs() {
        return zfs::reports::print_mounts(context, style);
    }
    let has_state = is_verbose || !style.scripted;
    let columns = &["name", "mountpoint", "state"][..2 + usize::from(has_state)];
    let mut table = Table::new(style, columns.iter().copied().map(Column::left));
    let row = |point: &MountPoint| vec![text(&point.name), text(point.directory.display())];
    if !has_state {
        MountPoint::all()?.iter().try_for_each(|point| table.row(&row(point)))?;
        return Ok(table.finish()?);
    }
    for (point, state) in Servers::survey(|what| crate::text::say(format_args!("no answer from {what}")))? {
        let state = match state {
            MountState::Live => "live",
            MountState::Lingering if style.json && !is_verbose => continue,
            MountState::Lingering => "lingering",
            MountState::Dead => "dead",
        };
        table.row(&[row(&point), vec![text(state)]].concat())?;
    }
    Ok(table.finish()?)
}
