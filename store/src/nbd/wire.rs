//! The numbers and messages of the NBD protocol. Every integer is big-endian.

use std::io::{self, Read};

pub(super) const SERVER_MAGIC: &[u8; 8] = b"NBDMAGIC";
pub(super) const OPTION_MAGIC: &[u8; 8] = b"IHAVEOPT";
pub(super) const OPTION_REPLY_MAGIC: u64 = 0x0003_e889_0455_65a9;
pub(super) const REQUEST_MAGIC: u32 = 0x2560_9513;
pub(super) const SIMPLE_REPLY_MAGIC: u32 = 0x6744_6698;
pub(super) const STRUCTURED_REPLY_MAGIC: u32 = 0x668e_33ef;

/// The most that one read or write may carry. It is what clients assume unless they ask.
pub(super) const MAX_PAYLOAD_BYTES: u32 = 32 << 20;

/// The one metadata context, which tells holes from data, and the id that it is given.
pub(super) const ALLOCATION: &[u8] = b"base:allocation";
pub(super) const ALLOCATION_ID: u32 = 1;
/// The state of an extent that is a hole, and reads as zeros.
pub(super) const HOLE_OF_ZEROS: u32 = 0b11;

/// The flags that open a connection, in both directions.
pub(super) mod handshake {
    pub const FIXED_NEWSTYLE: u16 = 1 << 0;
    pub const NO_ZEROES: u16 = 1 << 1;
}

pub(super) mod option {
    pub const EXPORT_NAME: u32 = 1;
    pub const ABORT: u32 = 2;
    pub const LIST: u32 = 3;
    pub const STARTTLS: u32 = 5;
    pub const INFO: u32 = 6;
    pub const GO: u32 = 7;
    pub const STRUCTURED_REPLY: u32 = 8;
    pub const LIST_META_CONTEXT: u32 = 9;
    pub const SET_META_CONTEXT: u32 = 10;
}

/// The types of a reply to an option.
pub(super) mod answer {
    const ERROR: u32 = 1 << 31;

    pub const ACK: u32 = 1;
    pub const SERVER: u32 = 2;
    pub const INFO: u32 = 3;
    pub const META_CONTEXT: u32 = 4;
    pub const UNSUPPORTED: u32 = ERROR + 1;
    pub const POLICY: u32 = ERROR + 2;
    pub const INVALID: u32 = ERROR + 3;
    pub const TLS_REQUIRED: u32 = ERROR + 5;
    pub const UNKNOWN_EXPORT: u32 = ERROR + 6;
}

/// What an [`answer::INFO`] describes.
pub(super) mod info {
    pub const EXPORT: u16 = 0;
    pub const NAME: u16 = 1;
    pub const BLOCK_SIZE: u16 = 3;
}

/// The transmission flags, which say what an export can do.
pub(super) mod ability {
    pub const HAS_FLAGS: u16 = 1 << 0;
    pub const READ_ONLY: u16 = 1 << 1;
    pub const FLUSH: u16 = 1 << 2;
    pub const FUA: u16 = 1 << 3;
    pub const TRIM: u16 = 1 << 5;
    pub const WRITE_ZEROES: u16 = 1 << 6;
    pub const DONT_FRAGMENT: u16 = 1 << 7;
    pub const MULTI_CONN: u16 = 1 << 8;
    pub const FAST_ZERO: u16 = 1 << 11;
}

/// The flags of a request.
pub(super) mod flag {
    pub const FUA: u16 = 1 << 0;
    pub const NO_HOLE: u16 = 1 << 1;
    pub const DONT_FRAGMENT: u16 = 1 << 2;
    pub const ONE_EXTENT: u16 = 1 << 3;
    pub const FAST_ZERO: u16 = 1 << 4;
}

/// The types of a structured reply's chunk, and the flag of its last.
pub(super) mod chunk {
    pub const DONE: u16 = 1 << 0;

    pub const NONE: u16 = 0;
    pub const DATA: u16 = 1;
    pub const BLOCK_STATUS: u16 = 5;
    pub const ERROR: u16 = (1 << 15) + 1;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Command {
    Read,
    Write,
    Disconnect,
    Flush,
    Trim,
    WriteZeroes,
    BlockStatus,
    Unknown,
}

impl Command {
    fn numbered(number: u16) -> Self {
        match number {
            0 => Self::Read,
            1 => Self::Write,
            2 => Self::Disconnect,
            3 => Self::Flush,
            4 => Self::Trim,
            6 => Self::WriteZeroes,
            7 => Self::BlockStatus,
            _ => Self::Unknown,
        }
    }

    /// The flags that it may carry.
    pub(super) fn flags(self) -> u16 {
        let own = match self {
            Self::Read => flag::DONT_FRAGMENT,
            Self::WriteZeroes => flag::NO_HOLE | flag::FAST_ZERO,
            Self::BlockStatus => flag::ONE_EXTENT,
            _ => 0,
        };
        own | flag::FUA
    }
}

/// A request, without the bytes that follow a write's.
#[derive(Clone, Copy, Debug)]
pub(super) struct Request {
    pub flags: u16,
    pub command: Command,
    /// The client's name for it, which the reply repeats.
    pub cookie: [u8; 8],
    pub offset: u64,
    pub length: u32,
}

impl Request {
    pub(super) const BYTES: usize = 28;

    pub(super) fn read(input: &mut impl Read) -> io::Result<Self> {
        if u32::from_be_bytes(take(input)?) != REQUEST_MAGIC {
            return Err(violation("a request does not start with the magic number"));
        }
        Ok(Self {
            flags: u16::from_be_bytes(take(input)?),
            command: Command::numbered(u16::from_be_bytes(take(input)?)),
            cookie: take(input)?,
            offset: u64::from_be_bytes(take(input)?),
            length: u32::from_be_bytes(take(input)?),
        })
    }
}

/// The error that a client is dropped with when it breaks the protocol.
pub(super) fn violation(reason: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason)
}

pub(super) fn take<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).map(|()| bytes)
}

/// Splits a string that follows its length off an option's data.
pub(super) fn take_string<'a>(data: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = u32::from_be_bytes(take(data).ok()?);
    data.split_off(..length as usize)
}

/// The nearest of the errors that NBD has. Their numbers are the protocol's own, whatever the host's are.
pub(super) fn error_number(errno: i32) -> u32 {
    match errno {
        libc::EPERM | libc::EROFS => 1,
        libc::EINVAL => 22,
        libc::ENOSPC | libc::EDQUOT | libc::EFBIG => 28,
        _ => 5,
    }
}
