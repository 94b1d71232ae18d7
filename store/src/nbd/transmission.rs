//! Answering one client's requests.
//!
//! Handing a request to another thread costs more than a read from memory does. So the thread that
//! receives requests answers the short ones itself, for as long as they prove quick. Workers take
//! the rest, and with them whatever waits for the disk. Replies may therefore come in any order.

use std::io::{self, BufRead, BufReader, Read};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{self, Scope};
use std::time::Instant;

use crossbeam_channel::unbounded;
use parking_lot::{Condvar, Mutex};
use rustix::io::Errno;

use super::negotiation::Agreed;
use super::replies::Replies;
use super::transport::{Incoming, Socket, Transport};
use super::wire::{Command, MAX_PAYLOAD_BYTES, Request, flag, violation};
use crate::Result;
use crate::volume::Volume;

const RECEIVE_BUFFER_BYTES: usize = 128 << 10;
/// A client's requests that workers have, or that wait for one, are at most this many.
const MAX_IN_FLIGHT: usize = 64;
const MAX_WORKERS: usize = 16;
/// A read or write up to this length is short.
const SHORT_BYTES: u32 = 64 << 10;
/// A short request that takes longer than this has waited for something.
const SLOW_NANOSECONDS: u128 = 80_000;
/// Short requests go to workers while more than this many of the last 64 were slow.
const MAX_SLOW: u32 = 16;
/// The most extents in one reply.
const MAX_EXTENTS: usize = 4096;

/// The requests that have been handed to workers and not yet answered.
#[derive(Default)]
struct InFlight {
    count: usize,
    payload_bytes: u64,
}

struct Connection<'a> {
    volume: &'a Volume,
    agreed: Agreed,
    socket: Socket,
    replies: Replies,
    in_flight: Mutex<InFlight>,
    has_landed: Condvar,
    /// A bit for each of the last short requests, which is set if that was slow.
    slow: AtomicU64,
}

/// A request's place among those in flight.
struct Flight<'a>(&'a Connection<'a>, Request);

impl Request {
    /// The memory that it takes.
    fn payload_bytes(&self) -> u32 {
        if matches!(self.command, Command::Read | Command::Write) {
            self.length.min(MAX_PAYLOAD_BYTES)
        } else {
            0
        }
    }

    fn is_short(&self) -> bool {
        (1..=SHORT_BYTES).contains(&self.payload_bytes()) && self.flags & flag::FUA == 0
    }
}

/// Answers requests until the client leaves, and then those that it has left in flight.
pub(super) fn transmit(transport: Transport, volume: &Volume, agreed: Agreed) -> io::Result<()> {
    let Transport { incoming, outgoing } = transport;
    let (socket, (in_flight, has_landed, slow)) = (outgoing.socket.clone(), Default::default());
    let replies = Replies::new(outgoing, agreed.has_structured_replies);
    let connection = Connection { volume, agreed, socket, replies, in_flight, has_landed, slow };
    let input = BufReader::with_capacity(RECEIVE_BUFFER_BYTES, incoming);
    let received =
        thread::scope(|scope| connection.receive(scope, input).inspect_err(|_| connection.socket.hang_up()));
    match (received, connection.replies.finish()) {
        // A client that took no replies has been hung up on, which is all that receiving has seen of it.
        (_, Err(error)) if error.kind() == io::ErrorKind::TimedOut => Err(error),
        (received, sent) => received.and(sent),
    }
}

impl<'a> Connection<'a> {
    fn receive<'s>(&'a self, scope: &'s Scope<'s, 'a>, mut input: BufReader<Incoming>) -> io::Result<()> {
        let ((jobs, queue), mut workers) = (unbounded::<(Flight<'a>, Vec<u8>)>(), 0);
        while let Some(request) = self.next_request(&mut input)? {
            if request.is_short() && self.slow.load(Relaxed).count_ones() <= MAX_SLOW {
                self.answer(&request, &self.payload(&request, &mut input)?);
                continue;
            }
            let (flight, count) = self.take_off(request);
            let _ = jobs.send((flight, self.payload(&request, &mut input)?));
            if workers < count.min(MAX_WORKERS) {
                let queue = queue.clone();
                let work = move || {
                    for (flight, payload) in queue {
                        self.answer(&flight.1, &payload);
                        self.replies.flush();
                    }
                };
                thread::Builder::new().name("nbd-worker".into()).spawn_scoped(scope, work)?;
                workers += 1;
            }
        }
        Ok(())
    }

    /// `None` once the client has left.
    fn next_request(&self, input: &mut BufReader<Incoming>) -> io::Result<Option<Request>> {
        if input.buffer().len() < Request::BYTES {
            self.replies.flush();
        }
        loop {
            match input.fill_buf() {
                Ok([]) => return Ok(None),
                Ok(_) => {
                    return Ok(Some(Request::read(input)?).filter(|it| it.command != Command::Disconnect));
                }
                Err(error) if error.kind() == io::ErrorKind::TimedOut => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// The bytes that follow a request.
    fn payload(&self, request: &Request, input: &mut BufReader<Incoming>) -> io::Result<Vec<u8>> {
        if request.command != Command::Write {
            return Ok(Vec::new());
        } else if request.length > MAX_PAYLOAD_BYTES {
            return Err(violation("a write is over the limit of 32 MiB"));
        } else if input.buffer().len() < request.length as usize {
            self.replies.flush();
        }
        let mut payload = vec![0; request.length as usize];
        input.read_exact(&mut payload).map(|()| payload)
    }

    /// Waits until a request is within the bounds of those in flight, and returns how many those are with it.
    fn take_off(&'a self, request: Request) -> (Flight<'a>, usize) {
        let bytes = u64::from(request.payload_bytes());
        let mut in_flight = self.in_flight.lock();
        // A worker that lands one sends the replies that are waiting.
        self.has_landed.wait_while(&mut in_flight, |it| {
            it.count == MAX_IN_FLIGHT || it.payload_bytes + bytes > MAX_PAYLOAD_BYTES.into()
        });
        in_flight.count += 1;
        in_flight.payload_bytes += bytes;
        (Flight(self, request), in_flight.count)
    }

    fn answer(&self, request: &Request, payload: &[u8]) {
        if let Err(error) = self.perform(request, payload) {
            if error.is_damage() {
                log::error!("a request to {} has failed: {error}", self.volume.handle.name);
            }
            self.replies.error(request, &error);
        }
    }

    /// Carries a request out, and replies to it unless that fails.
    fn perform(&self, request: &Request, payload: &[u8]) -> Result<()> {
        let (&Request { flags, command, offset, .. }, volume) = (request, self.volume);
        let (length, began) = (u64::from(request.length), Instant::now());
        let note_speed = || {
            if request.is_short() {
                let is_slow = began.elapsed().as_nanos() > SLOW_NANOSECONDS;
                // Two threads may overwrite each other's bit, which does no harm.
                self.slow.store(self.slow.load(Relaxed) << 1 | u64::from(is_slow), Relaxed);
            }
        };
        match command {
            _ if flags & !command.flags() != 0 => return Err(Errno::INVAL.into()),
            Command::Read if request.length <= MAX_PAYLOAD_BYTES => {
                return volume.read(offset, length, |bytes| {
                    note_speed();
                    self.replies.data(request, bytes);
                });
            }
            Command::BlockStatus if self.agreed.has_block_status && length > 0 => {
                let most = if flags & flag::ONE_EXTENT == 0 { MAX_EXTENTS } else { 1 };
                return volume
                    .extents(offset, length, most)
                    .map(|extents| self.replies.extents(request, &extents));
            }
            Command::Write => volume.write(offset, payload).map(|()| note_speed())?,
            Command::Trim => volume.zero(offset, length, Errno::INVAL)?,
            // No block of zeros is ever stored. The room that `NO_HOLE` asks for is that of a `refreservation`.
            Command::WriteZeroes => volume.zero(offset, length, Errno::NOSPC)?,
            Command::Flush => {}
            _ => return Err(Errno::INVAL.into()),
        }
        if command == Command::Flush || flags & flag::FUA != 0 {
            volume.flush()?;
        }
        self.replies.done(request);
        Ok(())
    }
}

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        let Self(connection, request) = self;
        if thread::panicking() {
            // The client would wait for this reply for ever.
            connection.socket.hang_up();
        }
        let mut in_flight = connection.in_flight.lock();
        in_flight.count -= 1;
        in_flight.payload_bytes -= u64::from(request.payload_bytes());
        connection.has_landed.notify_one();
    }
}
