//! Sharing volumes over NBD, listing the shares, and ending them.

use std::path::PathBuf;

use cenote_store::{DatasetName, Endpoint, Error, Name, Pool};
use clap::{ArgGroup, Args};

use super::background::with_server;
use super::unlocking::{KeyPolicy, Unlocker};
use crate::context::Context;
use crate::failure::{About, Failure, Result};
use crate::output;
use crate::table::{Cell, Column, Style, Table, text};

const USAGE: &str = "cenote share <VOLUME[@SNAPSHOT]> <SOCKET>
       cenote share <VOLUME[@SNAPSHOT]> --listen <HOST:PORT> [--tls <DIR>]
       cenote share [-l] <-a|VOLUME>
       cenote share [-Hj]";

#[derive(Args)]
#[command(group(ArgGroup::new("endpoint").args(["socket", "listen"]).requires("name").conflicts_with("all")))]
#[command(group(ArgGroup::new("volumes").args(["all", "name"]).conflicts_with("Style")))]
#[command(override_usage = USAGE)]
pub struct Share {
    /// Share every volume that has a sharenbd property, and whose key is at hand
    #[arg(short)]
    all: bool,
    /// Load the keys that are needed, and leave them loaded
    #[arg(short, requires = "volumes")]
    loads_keys: bool,
    /// Listen on a TCP port instead of a socket; beyond loopback that needs --tls
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<String>,
    /// Require TLS and client certificates, with ca-cert.pem, server-cert.pem, server-key.pem and
    /// any ca-crl.pem from this directory
    #[arg(long, value_name = "DIR", requires = "listen", conflicts_with = "socket")]
    tls: Option<PathBuf>,
    #[command(flatten)]
    style: Style,
    #[arg(value_name = "VOLUME[@SNAPSHOT]")]
    name: Option<String>,
    /// The Unix socket to make, which clients reach as nbd+unix:///?socket=SOCKET [default: as sharenbd says]
    socket: Option<PathBuf>,
}

#[derive(Args)]
pub struct Unshare {
    /// End every share
    #[arg(short, conflicts_with = "names")]
    all: bool,
    #[arg(required_unless_present = "all", value_name = "VOLUME[@SNAPSHOT]")]
    names: Vec<String>,
}

impl Share {
    pub fn run(self, context: &Context) -> Result {
        match &self.name {
            Some(name) => self.share_named(context, name).about("share", name),
            None if self.all => {
                let keys =
                    Unlocker::new(context, if self.loads_keys { KeyPolicy::Load } else { KeyPolicy::AtHand });
                context.for_each("share the volumes of", &context.pool_names()?, |pool| {
                    share_due(context, &*context.pool_named(pool)?, &keys)
                });
                Ok(())
            }
            None => list(context, self.style),
        }
    }

    fn share_named(&self, context: &Context, name: &str) -> Result {
        let name: Name = name.parse()?;
        let pool = context.pool_holding(&name)?;
        let tcp = self.listen.clone().map(|address| Endpoint::Tcp { address, tls: self.tls.clone() });
        let endpoint = match self.socket.clone().map(Endpoint::Socket).or(tcp) {
            Some(given) => given,
            None => {
                let mut stored = pool.stored_shares(name.dataset())?.into_iter();
                let (_, endpoint) = stored.find(|(own, _)| name == own.clone().into()).ok_or_else(|| {
                    Failure::other("it has no 'sharenbd' property")
                        .with_hint("name a socket or --listen, or set that property")
                })?;
                make_directory(&endpoint).map(|()| endpoint)?
            }
        };
        if self.loads_keys {
            Unlocker::new(context, KeyPolicy::Load).unlock(&pool, name.dataset())?;
        }
        share(context, &*context.unlocked(&name)?, &name, &endpoint)
    }
}

fn share(context: &Context, pool: &Pool, name: &Name, endpoint: &Endpoint) -> Result {
    with_server(context, pool, || Ok(pool.share(name, endpoint).map(drop)?))
}

/// Makes the directory of a stored socket, since `/run` is empty after a reboot.
fn make_directory(endpoint: &Endpoint) -> Result {
    let Endpoint::Socket(socket) = endpoint else { return Ok(()) };
    socket
        .parent()
        .map_or(Ok(()), |parent| output::create_directory(parent).about("create", parent.display()))
}

/// Shares those of a pool's volumes that have a `sharenbd` and are not shared yet, whichever of them fail.
fn share_due(context: &Context, pool: &Pool, keys: &Unlocker<'_>) -> Result {
    let shared = pool.shares()?;
    let share_one = |volume: &DatasetName, endpoint: &Endpoint| {
        let name = volume.clone().into();
        if shared.iter().any(|share| share.name == name) || !keys.unlock(pool, volume)? {
            return Ok(());
        }
        make_directory(endpoint).and_then(|()| share(context, pool, &name, endpoint))
    };
    for (volume, endpoint) in pool.stored_shares(pool.name())?.iter().take_while(|_| !context.is_stopping()) {
        context.check(share_one(volume, endpoint).about("share", volume));
    }
    Ok(())
}

impl Unshare {
    pub fn run(mut self, context: &Context) -> Result {
        if self.all {
            context.for_each("list the shares of", &context.pool_names()?, |pool| {
                self.names
                    .extend(context.pool_named(pool)?.shares()?.iter().map(|share| share.name.to_string()));
                Ok(())
            });
        }
        context.for_each("unshare", &self.names, |name| {
            let name: Name = name.parse()?;
            Ok(context.pool_holding(&name)?.unshare(&name)?)
        });
        Ok(())
    }
}

fn list(context: &Context, style: Style) -> Result {
    let mut table = Table::new(style, [Column::left("name"), Column::left("uri"), Column::right("clients")]);
    context.for_each("list the shares of", &context.pool_names()?, |pool| {
        for share in context.pool_named(pool)?.shares()? {
            table.row(&[text(share.name), text(share.uri), Cell::Number(share.clients as u64)])?;
        }
        Ok(())
    });
    Ok(table.finish()?)
}

/// Ends all of a pool's shares, unless any has a client.
pub fn unshare_idle(pool: &Pool) -> Result {
    let shares = pool.shares()?;
    if let Some(share) = shares.iter().find(|share| share.clients > 0) {
        let reason = format!("'{}' is shared, and has a client; stop that, or unshare it first", share.name);
        return Err(Error::Busy { reason }.into());
    }
    shares.iter().try_for_each(|share| pool.unshare(&share.name).about("unshare", &share.name))
}
