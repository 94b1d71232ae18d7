//! Sending replies, from any thread. Short ones wait in a buffer, so that several share a system call.

use std::io::{self, IoSlice};

use parking_lot::Mutex;

use super::transport::Outgoing;
use super::wire::{
    ALLOCATION_ID, Command, HOLE_OF_ZEROS, Request, SIMPLE_REPLY_MAGIC, STRUCTURED_REPLY_MAGIC, chunk,
    error_number,
};
use crate::Error;
use crate::volume::Extent;

/// Replies are sent once there is this much of them, so that the client works while the next are made.
const BUFFER_BYTES: usize = 32 << 10;

struct Sender {
    outgoing: Outgoing,
    buffer: Vec<u8>,
    /// Why nothing more can be sent.
    failure: Option<io::Error>,
}

impl Sender {
    /// Sends the buffer, and then `more`. A failure ends the connection.
    fn send(&mut self, more: &[IoSlice<'_>]) {
        let mut slices = [&[IoSlice::new(&self.buffer)], more].concat();
        if self.failure.is_none() {
            self.failure =
                self.outgoing.send(&mut slices).inspect_err(|_| self.outgoing.socket.hang_up()).err();
        }
        self.buffer.clear();
    }
}

pub(super) struct Replies {
    sender: Mutex<Sender>,
    is_structured: bool,
}

impl Replies {
    pub(super) fn new(outgoing: Outgoing, is_structured: bool) -> Self {
        Self { sender: Mutex::new(Sender { outgoing, buffer: Vec::new(), failure: None }), is_structured }
    }

    /// Sends those that are waiting.
    pub(super) fn flush(&self) {
        self.sender.lock().send(&[]);
    }

    /// Flushes, and says whether all has been sent.
    pub(super) fn finish(self) -> io::Result<()> {
        self.flush();
        self.sender.into_inner().failure.map_or(Ok(()), Err)
    }

    fn push(&self, header: &[&[u8]], body: &[IoSlice<'_>]) {
        let mut sender = self.sender.lock();
        header.iter().for_each(|field| sender.buffer.extend_from_slice(field));
        if sender.buffer.len() + length_of(body) >= BUFFER_BYTES {
            sender.send(body);
        } else {
            body.iter().for_each(|slice| sender.buffer.extend_from_slice(slice));
        }
    }

    fn simple(&self, request: &Request, error: u32, body: &[IoSlice<'_>]) {
        self.push(&[&SIMPLE_REPLY_MAGIC.to_be_bytes(), &error.to_be_bytes(), &request.cookie], body);
    }

    /// A structured reply of one chunk, whose payload is `fields` and then `body`.
    fn structured(&self, request: &Request, kind: u16, fields: &[u8], body: &[IoSlice<'_>]) {
        let [magic, length] =
            [STRUCTURED_REPLY_MAGIC, (fields.len() + length_of(body)) as u32].map(u32::to_be_bytes);
        self.push(
            &[&magic, &chunk::DONE.to_be_bytes(), &kind.to_be_bytes(), &request.cookie, &length, fields],
            body,
        );
    }

    /// Answers a request that has succeeded, and returns nothing.
    pub(super) fn done(&self, request: &Request) {
        self.simple(request, 0, &[]);
    }

    pub(super) fn data(&self, request: &Request, bytes: &[IoSlice<'_>]) {
        match (self.is_structured, request.length) {
            (false, _) => self.simple(request, 0, bytes),
            (true, 0) => self.structured(request, chunk::NONE, &[], &[]),
            (true, _) => self.structured(request, chunk::DATA, &request.offset.to_be_bytes(), bytes),
        }
    }

    /// The extents lie within the request, so their lengths fit 32 bits.
    pub(super) fn extents(&self, request: &Request, extents: &[Extent]) {
        let state = |extent: &Extent| [extent.bytes as u32, if extent.is_hole { HOLE_OF_ZEROS } else { 0 }];
        let fields =
            [ALLOCATION_ID].into_iter().chain(extents.iter().flat_map(state)).flat_map(u32::to_be_bytes);
        self.structured(request, chunk::BLOCK_STATUS, &fields.collect::<Vec<_>>(), &[]);
    }

    pub(super) fn error(&self, request: &Request, error: &Error) {
        let number = error_number(error.errno());
        if self.is_structured && matches!(request.command, Command::Read | Command::BlockStatus) {
            // The error's own text can name the host's files, which are none of a guest's business.
            self.structured(
                request,
                chunk::ERROR,
                &[&number.to_be_bytes()[..], &0u16.to_be_bytes()].concat(),
                &[],
            );
        } else {
            self.simple(request, number, &[]);
        }
    }
}

fn length_of(slices: &[IoSlice<'_>]) -> usize {
    slices.iter().map(|slice| slice.len()).sum()
}
