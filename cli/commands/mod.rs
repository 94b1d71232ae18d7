//! The commands, a file for each family.

mod copy;
mod create;
mod dataset;
mod destroy;
mod diff;
mod files;
mod get;
mod inspect;
mod install;
mod keys;
mod list;
mod ls;
pub mod manual;
pub mod pool;
mod properties;
mod receive;
mod recrypt;
mod rename;
mod scope;
mod send;
mod snapshot;

use cenote_store::Setting;
use clap::Subcommand;

use crate::context::Context;
use crate::failure::Result;

#[derive(Subcommand)]
pub enum Command {
    /// Create, examine and destroy pools
    #[command(subcommand)]
    Pool(pool::Command),
    /// Create, destroy, rename and list datasets
    #[command(subcommand)]
    Dataset(dataset::Command),
    #[command(flatten)]
    ShortDataset(dataset::Command),
    #[command(flatten)]
    Properties(properties::Command),
    #[command(flatten)]
    Copy(copy::Command),
    #[command(flatten)]
    Files(files::Command),
    #[command(flatten)]
    Snapshot(snapshot::Command),
    /// List the files that differ between a snapshot and a later state
    Diff(diff::Command),
    /// Write a snapshot, or the changes up to it, to standard output; needs no key
    Send(send::Send),
    /// Make snapshots from a stream on standard input; needs no key
    #[command(visible_alias = "recv")]
    Receive(receive::Receive),
    #[command(flatten)]
    Keys(keys::Command),
    #[command(flatten)]
    Mount(crate::mount::Command),
    /// Rewrite a dataset and its snapshots under another key or cipher, while it is in use
    Recrypt(recrypt::Command),
    /// Show where things are stored in the pool's file
    #[command(subcommand)]
    Inspect(inspect::Command),
    /// Measure speed and memory on this machine
    #[command(subcommand)]
    Bench(crate::bench::Command),
    /// Install or remove the zfs and zpool links, the helpers for fstab, or the systemd units
    Install(install::Command),
    #[command(flatten)]
    Manual(manual::Command),
}

impl Command {
    pub fn run(self, context: &Context) -> Result {
        match self {
            Self::Pool(command) => command.run(context),
            Self::Dataset(command) | Self::ShortDataset(command) => command.run(context),
            Self::Properties(command) => command.run(context),
            Self::Copy(command) => command.run(context),
            Self::Files(command) => command.run(context),
            Self::Snapshot(command) => command.run(context),
            Self::Diff(command) => command.run(context),
            Self::Send(command) => command.run(context),
            Self::Receive(command) => command.run(context),
            Self::Keys(command) => command.run(context),
            Self::Mount(command) => command.run(context),
            Self::Recrypt(command) => command.run(context),
            Self::Inspect(command) => command.run(context),
            Self::Bench(command) => command.run(context),
            Self::Install(command) => command.run(context),
            Self::Manual(command) => command.run(),
        }
    }
}

/// Parses `PROPERTY=VALUE` arguments. Clap does not, as a bad one is a failure and not bad usage.
fn parse_settings(settings: &[String]) -> Result<Vec<Setting>> {
    settings.iter().map(|setting| Ok(setting.parse()?)).collect()
}

/// The end of the help of every command that takes properties.
fn properties_help() -> String {
    format!("Properties:\n{}", cenote_store::Property::help())
}
