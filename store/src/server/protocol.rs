//! What a client and the pool's server say to each other.
//!
//! A frame is its length, in 4 bytes little-endian, and a message in `postcard`'s encoding. It may carry
//! descriptors. The server speaks first, with [`Reply::Hello`], and then answers each request once.
//! The protocol is private to one version of cenote, and a client refuses a server of another.

use std::ffi::OsString;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::crypto::{MasterKey, Seal};
use crate::dataset::listing::Mounted;
use crate::engine::Unsealed;
use crate::format::Suite;
use crate::format::ids::{Ino, KeyId, ObjectId};
use crate::nbd::{Credentials, SocketName};
use crate::{Error, MountOptions, session};

/// Rises whenever a message changes.
pub(super) const VERSION: u32 = 5;
pub(super) const MAX_FRAME_BYTES: usize = 32 << 20;
/// A frame can carry every member of a pool.
const MAX_DESCRIPTORS: usize = 64;

pub(crate) type KeyBytes = Zeroizing<[u8; 32]>;

/// A dataset, with the key and suite that the client takes it to have.
#[derive(Serialize, Deserialize)]
pub(crate) struct KeyedDataset(ObjectId, Option<(KeyBytes, Suite)>);

impl From<&Unsealed> for KeyedDataset {
    fn from(dataset: &Unsealed) -> Self {
        Self(
            dataset.id,
            dataset.seal.master().zip(dataset.suite).map(|(master, (_, suite))| (master.to_bytes(), suite)),
        )
    }
}

impl From<KeyedDataset> for Unsealed {
    fn from(KeyedDataset(id, key): KeyedDataset) -> Self {
        let key = key.map(|(bytes, suite)| (Arc::new(MasterKey::from_bytes(&bytes)), suite));
        let suite = key.as_ref().map(|(master, suite)| (master.id(), *suite));
        Self { id, seal: key.map_or(Seal::PLAIN, |(master, suite)| Seal::keyed(master, suite)), suite }
    }
}

/// A change to the pool. What it is, is the business of the [`Service`](super::Service).
#[derive(Serialize, Deserialize)]
pub(crate) struct Call {
    #[serde(with = "serde_bytes")]
    pub operation: Vec<u8>,
    /// The master keys that it may need.
    pub keys: Vec<KeyBytes>,
    pub threads: usize,
    /// Whether it reports its progress, takes input, and is cancelled when the client stops sending.
    pub is_job: bool,
}

/// How a volume is to be shared.
#[derive(Serialize, Deserialize)]
pub(crate) struct NewShare {
    pub name: String,
    pub uri: String,
    /// Set for a Unix socket, which the server removes when the share ends.
    pub socket_name: Option<SocketName>,
    pub credentials: Option<Credentials>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Lists the mounts and shares.
    Mounts,
    /// Asks for a master key that one of this user's mounts or shares holds.
    Key(KeyId),
    /// Lists the files of these datasets that the kernel may hold writes to.
    OpenFiles(Vec<ObjectId>),
    /// Has the server fetch such writes itself, which costs the files their cached pages.
    Evict(Vec<(u64, Ino)>),
    /// Opens a dataset or snapshot, to be mounted.
    Open {
        dataset: KeyedDataset,
        snapshot: Option<ObjectId>,
        options: MountOptions,
    },
    /// Carries the FUSE device of the mount that the client has then made.
    Attach {
        name: String,
        directory: OsString,
        device: u64,
        /// The client's group.
        group: u32,
    },
    /// Selects the mount that the next four requests are about. `Attach` does that too.
    Select {
        device: u64,
    },
    /// Asks for its FUSE device, to mount it once more. Only root may, and only for a mount of its own.
    Device,
    /// Has the kernel cache no more writes to it, since the client is about to cut it off.
    RefuseWrites,
    /// Commits after the client has unmounted it.
    Unmounted,
    /// Waits until it has ended.
    AwaitEnd,
    /// Begins a writer's session.
    Write {
        dataset: KeyedDataset,
        process: u32,
        threads: usize,
    },
    Session(session::Request),
    /// Ends the connection's requests, unless it is answered without being a job.
    Call(Call),
    /// Waits until the pool's bucket, if it is in one, has all that has been committed.
    Publish,
    /// Asks for the path of the pool's link, if it is in a bucket.
    Link,
    /// Input to a job. It has no reply.
    Input(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Shares a volume or snapshot. It carries the socket, and then the directory of a Unix socket.
    Share {
        dataset: KeyedDataset,
        snapshot: Option<ObjectId>,
        share: Box<NewShare>,
    },
    /// Ends a share, and commits. It is answered as `Unmounted` is.
    Unshare(ObjectId),
    /// Begins a volume's session.
    OpenVolume {
        dataset: KeyedDataset,
        process: u32,
    },
    Volume(session::VolumeRequest),
    /// Changes the `memory` option of the selected mount.
    Memory(u64),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    /// This variant and its first field stay the same in every version.
    Hello {
        version: u32,
        server: u64,
    },
    Failed(Error),
    Done,
    Mounts(Vec<Mounted>),
    Key(Option<KeyBytes>),
    /// Each file's mount, by its device, its inode, and its path from the mount's root.
    OpenFiles(Vec<(u64, Ino, Option<OsString>)>),
    Opened {
        is_read_only: bool,
    },
    /// `loss` says what could not be committed. If `is_last`, the connection ends when the server has.
    Unmounted {
        loss: Option<String>,
        is_last: bool,
    },
    Session(session::Reply),
    /// A job's counters: its bytes, total bytes and files. It is sent now and then before the reply.
    Progress([u64; 3]),
    /// Something that a job has to tell before its reply.
    Notice(#[serde(with = "serde_bytes")] Vec<u8>),
    Link(Option<OsString>),
    Outcome(#[serde(with = "serde_bytes")] Vec<u8>),
}

#[cfg(any(test, fuzzing))]
thread_local! {
    /// While it is set, it collects the messages that this thread sends, for the fuzz target to start from.
    pub(crate) static SENT: std::cell::RefCell<Option<Vec<Vec<u8>>>> = const { std::cell::RefCell::new(None) };
}

fn invalid(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason.into())
}

pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(message).expect("every message can be encoded")
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    match postcard::take_from_bytes(bytes) {
        Ok((message, [])) => Ok(message),
        _ => Err(invalid("the request is malformed")),
    }
}

pub(super) fn send(
    mut stream: &UnixStream,
    message: &impl Serialize,
    files: &[BorrowedFd<'_>],
) -> io::Result<()> {
    #[cfg(any(test, fuzzing))]
    SENT.with_borrow_mut(|sent| sent.iter_mut().for_each(|sent| sent.push(encode(message))));
    // The buffer never moves, and so leaves no copy of the keys that a message may hold.
    let size = postcard::serialize_with_flavor(message, postcard::ser_flavors::Size::default());
    let mut buffer = Vec::with_capacity(4 + size.unwrap_or(0));
    buffer.resize(4, 0);
    let mut frame = Zeroizing::new(
        postcard::to_extend(message, buffer).map_err(|_| invalid("the message cannot be encoded"))?,
    );
    let length = frame.len() - 4;
    if length > MAX_FRAME_BYTES {
        return Err(invalid("the request is over the limit of 32 MiB"));
    }
    frame[..4].copy_from_slice(&(length as u32).to_le_bytes());
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() && !ancillary.push(SendAncillaryMessage::ScmRights(files)) {
        return Err(invalid("the request carries too many files"));
    }
    let sent = rustix::io::retry_on_intr(|| {
        rustix::net::sendmsg(stream, &[IoSlice::new(&frame)], &mut ancillary, SendFlags::NOSIGNAL)
    })?;
    stream.write_all(&frame[sent..])
}

/// The next message and its descriptors, or `None` if the other side has stopped sending.
pub(super) fn receive<T: DeserializeOwned>(mut stream: &UnixStream) -> io::Result<Option<(T, Vec<OwnedFd>)>> {
    let (mut length, mut space) =
        ([0; 4], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))]);
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let first = rustix::io::retry_on_intr(|| {
        rustix::net::recvmsg(
            stream,
            &mut [IoSliceMut::new(&mut length)],
            &mut ancillary,
            RecvFlags::CMSG_CLOEXEC,
        )
    })?;
    if first.bytes == 0 {
        return Ok(None);
    }
    let rights = ancillary.drain().filter_map(|message| {
        if let RecvAncillaryMessage::ScmRights(files) = message { Some(files) } else { None }
    });
    let files = rights.flatten().collect();
    stream.read_exact(&mut length[first.bytes..])?;
    let length = u32::from_le_bytes(length) as usize;
    if length > MAX_FRAME_BYTES {
        return Err(invalid("the request is over the limit of 32 MiB"));
    }
    let mut body = Zeroizing::new(vec![0; length]);
    stream.read_exact(&mut body)?;
    decode(&body).map(|message| Some((message, files)))
}
