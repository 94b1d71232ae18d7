//! The least of an NBD client: a Unix socket, simple replies, and any number of requests in flight.

use std::io::{self, BufReader, IoSlice, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

const REQUEST_MAGIC: u32 = 0x2560_9513;
const REPLY_MAGIC: u32 = 0x6744_6698;

#[derive(Clone, Copy)]
pub enum Request<'a> {
    Read { offset: u64, length: u32 },
    Write { offset: u64, bytes: &'a [u8] },
    Flush,
}

pub struct Client(BufReader<UnixStream>);

impl Client {
    /// Connects to the default export, and returns its size too.
    pub fn connect(socket: &Path) -> io::Result<(Self, u64)> {
        const FIXED_NEWSTYLE_WITHOUT_ZEROES: u32 = 3;
        const EXPORT_NAME: u32 = 1;
        let mut client = Self(BufReader::with_capacity(128 << 10, UnixStream::connect(socket)?));
        if !client.take::<18>()?.starts_with(b"NBDMAGICIHAVEOPT") {
            return Err(io::Error::other("the server does not speak NBD"));
        }
        let [flags, option, length] = [FIXED_NEWSTYLE_WITHOUT_ZEROES, EXPORT_NAME, 0].map(u32::to_be_bytes);
        client.0.get_mut().write_all(&[&flags[..], b"IHAVEOPT", &option, &length].concat())?;
        let (size, _flags) = (u64::from_be_bytes(client.take()?), client.take::<2>()?);
        Ok((client, size))
    }

    fn take<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact(&mut bytes).map(|()| bytes)
    }

    pub fn send(&mut self, cookie: u64, request: Request<'_>) -> io::Result<()> {
        let (command, offset, length, payload): (u32, _, _, &[u8]) = match request {
            Request::Read { offset, length } => (0, offset, length, &[]),
            Request::Write { offset, bytes } => (1, offset, bytes.len() as u32, bytes),
            Request::Flush => (3, 0, 0, &[]),
        };
        let [magic, command, length] = [REQUEST_MAGIC, command, length].map(u32::to_be_bytes);
        let header = [&magic[..], &command, &cookie.to_be_bytes(), &offset.to_be_bytes(), &length].concat();
        let mut slices = &mut [IoSlice::new(&header), IoSlice::new(payload)][..];
        while !slices.is_empty() {
            match self.0.get_mut().write_vectored(slices) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                sent => IoSlice::advance_slices(&mut slices, sent?),
            }
        }
        Ok(())
    }

    /// The cookie of the next reply. If that is to a read, [`Self::data`] must follow.
    pub fn receive(&mut self) -> io::Result<u64> {
        let (magic, error) = (u32::from_be_bytes(self.take()?), i32::from_be_bytes(self.take()?));
        match (magic, error, u64::from_be_bytes(self.take()?)) {
            (REPLY_MAGIC, 0, cookie) => Ok(cookie),
            (REPLY_MAGIC, error, _) => Err(io::Error::from_raw_os_error(error)),
            _ => Err(io::Error::other("the server's reply is malformed")),
        }
    }

    pub fn data(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        self.0.read_exact(buffer)
    }
}
