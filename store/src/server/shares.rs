//! The volumes that a server shares over NBD.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;

use super::protocol::NewShare;
use super::served::{Served, loss};
use crate::dataset::listing::{Listening, Mounted};
use crate::engine::Handle;
use crate::format::ids::ObjectId;
use crate::nbd::{Listener, SocketFile};
use crate::volume::Volume;
use crate::{Error, Result};

struct Share {
    name: String,
    uri: String,
    volume: Arc<Volume>,
    /// The user who shared it, and who may be given its key.
    user: u32,
    listener: Listener,
    file: Option<SocketFile>,
    /// Keeps the server from ending.
    _alive: Box<dyn Send>,
}

/// By the id of the volume or snapshot.
#[derive(Default)]
pub(super) struct Shares(Mutex<BTreeMap<ObjectId, Share>>);

impl Shares {
    /// Starts to serve a volume. `files` are its socket and, for a Unix socket, the directory that holds that.
    pub(super) fn add(
        &self,
        handle: Handle,
        new: NewShare,
        files: Vec<OwnedFd>,
        user: u32,
        alive: impl Send + 'static,
    ) -> Result<()> {
        let (NewShare { name, uri, socket_name, credentials }, mut files) = (new, files.into_iter());
        let is_listening = |socket: &OwnedFd| rustix::net::sockopt::socket_acceptconn(socket) == Ok(true);
        let socket = files.next().filter(is_listening);
        let socket = socket.ok_or(Error::InvalidPath { reason: "a share needs a socket that listens" })?;
        let id = handle.head.id;
        let volume = Arc::new(Volume::new(handle, false)?);
        let listener = Listener::serve(socket, volume.clone(), name.clone(), credentials.as_ref())?;
        let file = files.next().zip(socket_name).map(|(directory, name)| SocketFile::new(directory, name));
        log::info!("shared {name} (dataset {}) at {uri}", id.0);
        self.0.lock().insert(id, Share { name, uri, volume, user, listener, file, _alive: Box::new(alive) });
        Ok(())
    }

    /// Disconnects a share's clients, and commits. Returns what could not be kept, if anything.
    pub(super) fn remove(&self, id: ObjectId) -> Result<Option<String>> {
        let Share { name, volume, listener, file, _alive, .. } =
            self.0.lock().remove(&id).ok_or(Error::NotFound)?;
        drop((file, listener));
        let loss = loss(&volume.handle, volume.handle.close(), volume.has_lost_writes());
        match &loss {
            Some(cause) => log::error!("unshared {name}, and writes are lost: {cause}"),
            None => log::info!("unshared {name}"),
        }
        Ok(loss)
    }

    pub(super) fn all(&self) -> Vec<Served> {
        let describe = |(&id, share): (_, &Share)| {
            let listening = Listening { uri: share.uri.clone(), clients: share.listener.clients() };
            let info = Mounted { share: Some(listening), ..Mounted::new(id, share.name.clone()) };
            Served { info, user: share.user, head: share.volume.handle.head.clone() }
        };
        self.0.lock().iter().map(describe).collect()
    }
}
