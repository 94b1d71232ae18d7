//! The two directions of a client's connection, in clear or under TLS, with a bound on every wait.

use std::io::{self, IoSlice, Read, Write};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown};
use rustls::{ServerConfig, ServerConnection};

/// How much ciphertext is received at a time, and how much cleartext is sealed.
const TLS_BUFFER_BYTES: usize = 128 << 10;
/// The most slices that one `sendmsg` takes.
const MAX_SLICES: usize = 1024;

/// A connected socket. A call that makes no progress in time fails with [`io::ErrorKind::TimedOut`].
#[derive(Clone)]
pub(super) struct Socket {
    fd: Arc<OwnedFd>,
    /// When every call fails, whatever progress the client makes.
    deadline: Option<Instant>,
}

fn stalled(errno: Errno) -> io::Error {
    if errno == Errno::AGAIN {
        io::Error::new(io::ErrorKind::TimedOut, "it has stalled")
    } else {
        errno.into()
    }
}

impl Socket {
    pub(super) fn new(fd: OwnedFd, deadline: Instant) -> Self {
        // These fail for a Unix socket, which needs neither.
        let _ = (sockopt::set_tcp_nodelay(&fd, true), sockopt::set_socket_keepalive(&fd, true));
        Self { fd: Arc::new(fd), deadline: Some(deadline) }
    }

    /// Ends the connection, and wakes every thread that waits on it.
    pub(super) fn hang_up(&self) {
        let _ = rustix::net::shutdown(&self.fd, Shutdown::Both);
    }

    fn keep_deadline(&self, direction: Timeout) -> io::Result<()> {
        let Some(deadline) = self.deadline else { return Ok(()) };
        let left = deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
        Ok(sockopt::set_socket_timeout(
            &self.fd,
            direction,
            Some(left.ok_or_else(|| stalled(Errno::AGAIN))?),
        )?)
    }

    /// Lifts the deadline, and lets each call in one direction wait for `time`.
    fn wait_at_most(&mut self, direction: Timeout, time: Duration) -> io::Result<()> {
        self.deadline = None;
        Ok(sockopt::set_socket_timeout(&self.fd, direction, Some(time))?)
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.keep_deadline(Timeout::Recv)?;
        let received = retry_on_intr(|| rustix::net::recv(&self.fd, &mut *buffer, RecvFlags::empty()));
        received.map(|(count, _)| count).map_err(stalled)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.keep_deadline(Timeout::Send)?;
        let (slices, mut ancillary) =
            (&slices[..slices.len().min(MAX_SLICES)], SendAncillaryBuffer::default());
        retry_on_intr(|| rustix::net::sendmsg(&self.fd, slices, &mut ancillary, SendFlags::NOSIGNAL))
            .map_err(stalled)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The two directions share this, and neither holds it while it waits for the socket.
type Tls = Arc<Mutex<ServerConnection>>;

pub(super) struct Incoming {
    socket: Socket,
    tls: Option<Tls>,
    ciphertext: Vec<u8>,
    /// The part of that which has been received and not yet opened.
    unopened: Range<usize>,
}

pub(super) struct Outgoing {
    pub socket: Socket,
    tls: Option<Tls>,
    ciphertext: Vec<u8>,
}

pub(super) struct Transport {
    pub incoming: Incoming,
    pub outgoing: Outgoing,
}

impl Transport {
    pub(super) fn new(socket: Socket) -> Self {
        Self {
            incoming: Incoming { socket: socket.clone(), tls: None, ciphertext: Vec::new(), unopened: 0..0 },
            outgoing: Outgoing { socket, tls: None, ciphertext: Vec::new() },
        }
    }

    pub(super) fn has_tls(&self) -> bool {
        self.incoming.tls.is_some()
    }

    /// Makes the handshake. Nothing has been read ahead, so no cleartext can pass for what follows it.
    pub(super) fn start_tls(&mut self, config: Arc<ServerConfig>) -> io::Result<()> {
        let mut tls = ServerConnection::new(config).map_err(io::Error::other)?;
        while tls.is_handshaking() {
            tls.complete_io(&mut self.incoming.socket)?;
        }
        tls.set_buffer_limit(Some(TLS_BUFFER_BYTES));
        let tls = Some(Arc::new(Mutex::new(tls)));
        (self.incoming.tls, self.outgoing.tls) = (tls.clone(), tls);
        self.incoming.ciphertext = vec![0; TLS_BUFFER_BYTES];
        Ok(())
    }

    /// Lifts the deadline. From now on a call fails once it has made no progress for `time`.
    pub(super) fn wait_at_most(&mut self, time: Duration) -> io::Result<()> {
        self.incoming.socket.wait_at_most(Timeout::Recv, time)?;
        self.outgoing.socket.wait_at_most(Timeout::Send, time)
    }
}

impl Read for Incoming {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(tls) = &self.tls else { return self.socket.read(buffer) };
        loop {
            let mut tls = tls.lock();
            match tls.reader().read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return read,
            }
            if !self.unopened.is_empty() {
                self.unopened.start += tls.read_tls(&mut &self.ciphertext[self.unopened.clone()])?;
                tls.process_new_packets()
                    .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
                continue;
            }
            drop(tls);
            self.unopened = 0..self.socket.read(&mut self.ciphertext)?;
            if self.unopened.is_empty() {
                return Ok(0);
            }
        }
    }
}

impl Outgoing {
    pub(super) fn send(&mut self, mut slices: &mut [IoSlice<'_>]) -> io::Result<()> {
        IoSlice::advance_slices(&mut slices, 0);
        while !slices.is_empty() {
            let sent = match &self.tls {
                None => self.socket.write_vectored(slices)?,
                Some(tls) => {
                    let mut tls = tls.lock();
                    let sealed = tls.writer().write_vectored(slices)?;
                    self.ciphertext.clear();
                    while tls.wants_write() {
                        tls.write_tls(&mut self.ciphertext)?;
                    }
                    drop(tls);
                    if self.ciphertext.is_empty() {
                        return Err(io::ErrorKind::WriteZero.into());
                    }
                    self.socket.write_all(&self.ciphertext).map(|()| sealed)?
                }
            };
            IoSlice::advance_slices(&mut slices, sent);
        }
        Ok(())
    }
}
