//! `cenote mount`, `unmount`, `share`, `unshare` and `serve`.

pub mod automatic;
mod background;
pub mod directories;
pub mod following;
mod listing;
mod logging;
mod mount_command;
pub mod mounting;
mod serving;
mod sharing;
mod unmounting;

use std::path::PathBuf;

use cenote_store::Endpoint;
use clap::{ArgGroup, Subcommand};

pub use self::unmounting::{unmount_all, unmount_doomed, unmount_nested};
use crate::context::Context;
use crate::failure::{About, Result};
use crate::table::Style;

const SHARE_USAGE: &str = "cenote share <VOLUME[@SNAPSHOT]> <SOCKET>
       cenote share <VOLUME[@SNAPSHOT]> --listen <HOST:PORT> [--tls <DIR>]
       cenote share [-Hj]";

fn memory(text: &str) -> Result<u64, &'static str> {
    cenote_store::parse_size(text).filter(|&bytes| bytes >= 16 << 20).ok_or("expected a size of at least 16M")
}

#[derive(Subcommand)]
pub enum Command {
    /// Mount a dataset or snapshot on a directory, or a volume on a file, or list what is mounted
    Mount(mount_command::Mount),
    /// Unmount, and wait until every write is durable
    #[command(visible_alias = "umount")]
    Unmount(unmounting::Unmount),
    /// Serve a volume or its snapshot over NBD, or list what is shared
    #[command(group(ArgGroup::new("endpoint").args(["socket", "listen"]).requires("name")))]
    #[command(override_usage = SHARE_USAGE)]
    Share {
        /// Listen on a TCP port instead of a socket; beyond loopback that needs --tls
        #[arg(long, value_name = "HOST:PORT")]
        listen: Option<String>,
        /// Require TLS and client certificates, with ca-cert.pem, server-cert.pem, server-key.pem and
        /// any ca-crl.pem from this directory
        #[arg(long, value_name = "DIR", requires = "listen", conflicts_with = "socket")]
        tls: Option<PathBuf>,
        #[command(flatten)]
        style: Style,
        #[arg(value_name = "VOLUME[@SNAPSHOT]", requires = "endpoint", conflicts_with = "Style")]
        name: Option<String>,
        /// The Unix socket to make, which clients reach as nbd+unix:///?socket=SOCKET
        socket: Option<PathBuf>,
    },
    /// Disconnect the clients of a shared volume, and wait until every write is durable
    Unshare {
        #[arg(required = true, value_name = "VOLUME[@SNAPSHOT]")]
        names: Vec<String>,
    },
    /// Run a pool's server in the foreground, for a service manager
    Serve {
        /// The most to use for changes and caches, whatever its mounts ask for
        #[arg(long, value_name = "SIZE", value_parser = memory)]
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
            Self::Share { name, socket, listen, tls, style } => {
                let endpoint =
                    socket.map(Endpoint::Socket).or(listen.map(|address| Endpoint::Tcp { address, tls }));
                match name.zip(endpoint) {
                    Some((name, endpoint)) => sharing::share(context, &name, &endpoint).about("share", &name),
                    None => sharing::list(context, style),
                }
            }
            Self::Unshare { names } => {
                context.for_each("unshare", &names, |name| sharing::unshare(context, name));
                Ok(())
            }
            Self::Serve { background: true, name, .. } => background::serve(context, &name),
            Self::Serve { memory, name, .. } => serving::serve(context, &name, memory).about("serve", &name),
        }
    }
}
