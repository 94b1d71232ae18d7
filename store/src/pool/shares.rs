//! Sharing volumes over NBD, and ending that.

use std::os::fd::AsFd;

use super::Pool;
use super::serving::ServerHold;
use crate::dataset::inherited::resolve;
use crate::dataset::listing::Listening;
use crate::dataset::property::{Native, TLS_OPTION};
use crate::dataset::users;
use crate::nbd::{Bound, Endpoint, SocketFile};
use crate::server::{NewShare, Patience, Request};
use crate::txn::User;
use crate::{Condition, DatasetName, Error, Name, Result};

/// A volume or snapshot that has just been shared. It stays so until [`Pool::unshare`].
///
/// The pool's server serves it. If the pool had none, that now runs on threads of this process, and ends with it.
pub struct Share {
    uri: String,
    _server: ServerHold,
}

impl Share {
    /// The URI that clients connect to.
    pub fn uri(&self) -> &str {
        &self.uri
    }
}

/// How a share stands.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ShareStatus {
    /// The volume or snapshot, by its present name.
    pub name: Name,
    /// The URI that clients connect to.
    pub uri: String,
    /// How many connections it has.
    pub clients: usize,
}

impl Pool {
    /// Serves a volume, or a snapshot of one, over NBD. An encrypted one must be unlocked.
    ///
    /// A snapshot, and a volume with `readonly=on` or in a pool that cannot be written, is read-only.
    pub fn share(&self, name: &Name, endpoint: &Endpoint) -> Result<Share> {
        if !self.is_volume(name)? {
            return Err(Error::refused(name, Condition::NotAVolume.text()));
        }
        let (dataset, snapshot) = self.unsealed_files(name)?;
        if self.shares()?.iter().any(|share| share.name == *name) {
            return Err(users::busy(name, User::Share));
        }
        let Bound { socket, uri, file, credentials } = endpoint.bind()?;
        let (directory, socket_name) = file.as_ref().and_then(SocketFile::parts).unzip();
        let share = NewShare { name: name.to_string(), uri: uri.clone(), socket_name, credentials };
        let request = Request::Share { dataset: (&dataset).into(), snapshot, share: Box::new(share) };
        let files: Vec<_> = [socket.as_fd()].into_iter().chain(directory).collect();
        let (_, server, _) = self.with_server(|client| client.ask_with_files(&request, &files))?;
        file.into_iter().for_each(SocketFile::keep);
        Ok(Share { uri, _server: server })
    }

    /// The volumes at and beneath `top` that have a `sharenbd`, and where that says to share each.
    #[doc(hidden)]
    pub fn stored_shares(&self, top: &DatasetName) -> Result<Vec<(DatasetName, Endpoint)>> {
        self.inspect(|catalog, _| {
            let mut shares = Vec::new();
            for (name, id) in catalog.subtree(catalog.find(top)?, top, usize::MAX)? {
                let (place, _) = resolve(catalog, &[(id, catalog.dataset(id)?)], Native::ShareNbd)?;
                let endpoint = match place.split_once(TLS_OPTION) {
                    _ if place == "off" => continue,
                    _ if place.starts_with('/') => Endpoint::Socket(place.into()),
                    Some((address, tls)) => Endpoint::Tcp { address: address.into(), tls: Some(tls.into()) },
                    None => Endpoint::Tcp { address: place, tls: None },
                };
                shares.push((name, endpoint));
            }
            Ok(shares)
        })
    }

    /// Disconnects a share's clients, removes its socket, and makes every write that was answered durable.
    pub fn unshare(&self, name: &Name) -> Result<()> {
        let (dataset, snapshot) = self.inspect(|catalog, _| catalog.find_files(name))?;
        let id = snapshot.unwrap_or(dataset);
        // A server that this user may not ask is an error here, and no sign that nothing is shared.
        if self.store.vdev.is_writable() {
            self.client()?;
        }
        let mut clients = self.clients(Patience::Endless);
        let own = clients.iter_mut().position(|client| {
            client.mounts().unwrap_or_default().iter().any(|it| it.id == id && it.share.is_some())
        });
        let client =
            clients.swap_remove(own.ok_or_else(|| Error::refused(name, Condition::NotShared.text()))?);
        drop(clients);
        client.unshare(id)
    }

    /// What the pool's servers share, by name, as far as they answer this user.
    pub fn shares(&self) -> Result<Vec<ShareStatus>> {
        let served = self.mounted();
        let mut shares = self.inspect(|catalog, _| {
            let mut shares = Vec::new();
            for (id, Listening { uri, clients }) in
                served.into_iter().filter_map(|it| Some((it.id, it.share?)))
            {
                let name = match (catalog.try_dataset(id)?, catalog.try_snapshot(id)?) {
                    (Some(_), _) => catalog.name_of(id)?.into(),
                    (None, Some(_)) => catalog.snapshot_name(id)?.into(),
                    (None, None) => continue,
                };
                shares.push(ShareStatus { name, uri, clients });
            }
            Ok(shares)
        })?;
        shares.sort_by_cached_key(|share| share.name.to_string());
        Ok(shares)
    }
}
