//! `cenote mount`, `unmount`, `share`, `unshare` and `serve`.

pub mod automatic;
mod background;
pub mod directories;
pub mod following;
mod helper;
mod listing;
mod logging;
mod mount_command;
pub mod mounting;
mod own_scope;
pub mod placed;
mod serving;
mod sharing;
pub mod unlocking;
mod unmounting;

use clap::Subcommand;

pub use self::helper::Helper;
pub use self::unmounting::{unmount_all, unmount_doomed, unmount_nested};
use crate::context::Context;
use crate::failure::{About, Result};

#[derive(Subcommand)]
pub enum Command {
    /// Mount a dataset or snapshot on a directory, or a volume on a file, or list what is mounted
    Mount(mount_command::Mount),
    /// Unmount, and wait until every write is durable
    #[command(visible_alias = "umount")]
    Unmount(unmounting::Unmount),
    /// Serve a volume or its snapshot over NBD, or list what is shared
    Share(sharing::Share),
    /// Disconnect the clients of a shared volume, and wait until every write is durable
    Unshare(sharing::Unshare),
    /// Run a pool's server in the foreground, for a service manager
    Serve {
        /// The most to use for changes and caches, whatever its mounts ask for
        #[arg(long, value_name = "SIZE", value_parser = cenote_store::parse_memory)]
        memory: Option<u64>,
        /// Serve for the command that has started this one
        #[arg(long, hide = true, conflicts_with = "memory")]
        background: bool,
        #[arg(value_name = "POOL")]
        name: String,
    },
}

impl Command {
    pub fn run(self, context: &Context) -> Result {
        match self {
            Self::Mount(mount) => mount.run(context),
            Self::Unmount(unmount) => unmount.run(context),
            Self::Share(share) => share.run(context),
            Self::Unshare(unshare) => unshare.run(context),
            Self::Serve { background: true, name, .. } => background::serve(context, &name),
            Self::Serve { memory, name, .. } => serving::serve(context, &name, memory).about("serve", &name),
        }
    }
}
