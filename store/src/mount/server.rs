//! Answering the other commands of the same user.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use fuser::{INodeNo, Notifier};
use parking_lot::Mutex;

use super::seek::evict;
use super::table::MountPoint;
use crate::Result;
use crate::live::{Live, Node, Stale};
use crate::txn::protocol::{Connection, OpenFile, Reply, Request};
use crate::txn::{NextKey, TURN};

pub(super) struct Server {
    pub live: std::sync::Arc<Live>,
    pub kernel: Notifier,
    /// The mount's `st_dev`.
    pub device: u64,
    /// Held from the start of a pause until the kernel has been told its outcome.
    pub pausing: Mutex<()>,
}

impl Server {
    /// Answers requests until the connection ends.
    pub(super) fn converse(&self, mut connection: Connection) -> io::Result<()> {
        loop {
            let reply = match connection.receive()? {
                Request::Directory => Reply::Directory {
                    path: self.directory().map(|path| path.into_os_string().into_vec().into()),
                },
                Request::Key => {
                    self.live.master_key().map_or(Reply::Done, |key| Reply::Key { bytes: *key.to_bytes() })
                }
                Request::OpenFiles => self.open_files(),
                Request::Evict { files } => {
                    files.into_iter().for_each(|ino| drop(evict(&self.kernel, Node(ino.0))));
                    Reply::Done
                }
                Request::Sync => self.reply(self.live.publish()),
                Request::Commit => self.reply(self.live.commit_now()),
                Request::Pause { next } => self.reply(self.pause(&mut connection, next)),
                Request::Resume => Reply::Done,
            };
            // A command that is hung up on waits for the server to go, and carries on without it.
            if matches!(reply, Reply::Failed { .. }) && self.directory().is_none() {
                return Ok(());
            }
            connection.send(&reply)?;
        }
    }

    fn reply(&self, outcome: Result<()>) -> Reply {
        outcome.map_or_else(|error| Reply::Failed { reason: self.live.explain(&error) }, |()| Reply::Done)
    }

    fn directory(&self) -> Option<std::path::PathBuf> {
        let mut mounts = MountPoint::all().unwrap_or_default().into_iter();
        mounts.find(|mount| mount.device == self.device).map(|mount| mount.directory)
    }

    fn open_files(&self) -> Reply {
        let directory = self.directory().unwrap_or_default();
        let file = |(ino, path): (_, std::path::PathBuf)| OpenFile {
            ino,
            path: [directory.as_os_str().as_bytes(), path.as_os_str().as_bytes()].concat().into(),
        };
        Reply::Files { device: self.device, files: self.live.open_files().into_iter().map(file).collect() }
    }

    /// Stands still until the next message, or until the command is gone.
    fn pause(&self, connection: &mut Connection, next: NextKey) -> Result<()> {
        let _pausing = self.pausing.lock();
        if self.live.was_held_up() {
            // The programs that the last pause held up get a turn of their own.
            std::thread::sleep(TURN);
        }
        let paused = self.live.pause(next)?;
        let _ = connection.send(&Reply::Done).and_then(|()| connection.receive::<Request>());
        // The kernel takes locks for these that a waiting program may hold, so the pause must be over.
        let Stale { attributes, contents, names } = paused.resume();
        // It refuses to forget what it has forgotten already.
        contents.into_iter().for_each(|node| drop(evict(&self.kernel, node)));
        attributes.iter().for_each(|node| drop(self.kernel.inval_inode(INodeNo(node.0), -1, 0)));
        names.iter().for_each(|slot| {
            drop(self.kernel.inval_entry(INodeNo(slot.directory.0), OsStr::from_bytes(&slot.name)))
        });
        Ok(())
    }
}
