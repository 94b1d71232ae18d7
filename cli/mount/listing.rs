//! The list of mounts.

use cenote_store::{MountPoint, MountState, Servers};

use crate::context::Context;
use crate::failure::Result;
use crate::table::{Column, Style, Table, text};
use crate::{dialect, zfs};

/// The servers in this network namespace that answer.
pub fn servers_nearby() -> Servers {
    Servers::in_namespace(|what| crate::text::say(format_args!("no answer from {what}")))
}

/// Lists the mounts. Scripts that read two fields get two, and only the mounts that are on a directory, unless `is_verbose`.
pub fn list(context: &Context, style: Style, is_verbose: bool) -> Result {
    if dialect::is_zfs() {
        return zfs::reports::print_mounts(context, style);
    }
    let (servers, has_state) = (servers_nearby(), is_verbose || !style.scripted);
    let columns = &["name", "mountpoint", "state"][..2 + usize::from(has_state)];
    let mut table = Table::new(style, columns.iter().copied().map(Column::left));
    let attached = MountPoint::all()?.into_iter().map(|point| (servers.state_of(&point), point));
    let lingering =
        servers.mounts().filter(|(_, is_here)| !is_here && (is_verbose || (has_state && !style.json)));
    for (state, point) in attached.chain(lingering.map(|(point, _)| (MountState::Lingering, point))) {
        let state = match state {
            MountState::Live => "live",
            MountState::Lingering => "lingering",
            MountState::Dead => "dead",
        };
        table.row(&[text(point.name), text(point.directory.display()), text(state)][..columns.len()])?;
    }
    Ok(table.finish()?)
}
