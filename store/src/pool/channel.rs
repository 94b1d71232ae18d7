//! The way from a [`Writer`](super::Writer) to its session, which is in this process or in the pool's server.

use std::fs::File;
use std::sync::Arc;

use crate::block::batch_bytes;
use crate::copy::Destination;
use crate::device::Buffer;
use crate::server::{self, Client};
use crate::session::{Fetch, Reply, Request, Session, Step, expect_reply};
use crate::txn::Holder;
use crate::{Error, Result};

pub(super) struct Channel {
    pub route: Route,
    pub holder: Arc<Holder>,
}

pub(super) enum Route {
    Here(Box<Session>),
    /// A copy's batches lie in memory that both processes map, so their bytes never cross the socket.
    There {
        client: Client,
        buffers: Vec<Buffer>,
        current: usize,
    },
}

impl Destination for Channel {
    fn ask(&mut self, request: Request) -> Result<Reply> {
        self.holder.during(|| self.route.ask(request))
    }

    fn buffer(&mut self) -> Result<&mut [u8]> {
        self.route.buffer()
    }

    fn submit(&mut self, steps: Vec<Step>, lengths: Vec<usize>, fetches: Vec<Fetch>) -> Result<Reply> {
        self.holder.during(|| self.route.submit(steps, lengths, fetches))
    }
}

impl Destination for Route {
    fn ask(&mut self, request: Request) -> Result<Reply> {
        let (client, buffers, current) = match self {
            Self::Here(session) => {
                return session.answer(request, Vec::new(), &mut |count, bytes| {
                    (0..count).map(|_| Buffer::new(bytes)).collect()
                });
            }
            Self::There { client, buffers, current } => (client, buffers, current),
        };
        let (reply, files) = client.ask_with_files(&server::Request::Session(request), &[])?;
        let reply = expect_reply!(reply, server::Reply::Session(reply) => reply)?;
        match (&reply, files.into_iter().next()) {
            (Reply::Import { record_bytes, buffers: count }, Some(memory)) => {
                (*buffers, *current) =
                    (Buffer::map_all(&File::from(memory), *count, batch_bytes(*record_bytes))?, 0);
            }
            (Reply::Report(report), _) => *current = report.buffer,
            _ => {}
        }
        Ok(reply)
    }

    fn buffer(&mut self) -> Result<&mut [u8]> {
        match self {
            Self::Here(session) => session.buffer(),
            Self::There { buffers, current, .. } => Ok(buffers.get_mut(*current).ok_or(Error::Aborted)?),
        }
    }

    fn submit(&mut self, mut steps: Vec<Step>, lengths: Vec<usize>, fetches: Vec<Fetch>) -> Result<Reply> {
        if let Self::Here(session) = self {
            return session
                .answer(Request::Batch { steps, lengths }, fetches, &mut |_, _| Err(Error::Aborted));
        }
        // The server reads no host file, since that may lie in one of its own mounts, or on a host that hangs.
        Fetch::all(fetches, self.buffer()?, &mut steps);
        self.ask(Request::Batch { steps, lengths })
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        if let Self::There { client, .. } = self {
            client.hang_up();
        }
    }
}
