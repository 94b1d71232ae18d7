//! `zfs version` and `zpool version`, from which tools learn what flags they may use.

use std::path::Path;

use clap::Command;
use serde_json::json;

use super::json::output_version;

/// The release of OpenZFS whose command lines and JSON are answered, with cenote's own as its suffix.
const RELEASE: &str = concat!("2.3.0-cenote", env!("CARGO_PKG_VERSION"));

/// Makes `-V` and `--version` other names of the command `version`.
pub(super) fn respell(program: Command) -> Command {
    program
        .disable_version_flag(true)
        .mut_subcommand("version", |version| version.short_flag('V').long_flag("version"))
}

pub fn text(is_json: bool) -> String {
    let (userland, kernel) = (format!("zfs-{RELEASE}"), format!("zfs-kmod-{RELEASE}"));
    if !is_json {
        return format!("{userland}\n{kernel}\n");
    }
    let is_zpool = std::env::args_os().next().is_some_and(|called| Path::new(&called).ends_with("zpool"));
    let version = output_version(if is_zpool { "zpool version" } else { "zfs version" });
    format!(
        "{}\n",
        json!({ "output_version": version, "zfs_version": { "userland": userland, "kernel": kernel } })
    )
}
