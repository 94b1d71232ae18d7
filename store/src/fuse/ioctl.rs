//! The requests by which `chattr` and `lsattr` reach a file's flags.

use fuser::{INodeNo, ReplyIoctl};
use rustix::fs::IFlags;
use rustix::io::Errno;
use rustix::ioctl::opcode;

use super::adapter::Adapter;
use super::convert::{errno, node};
use super::open_files::OpenFiles;
use crate::Result;
use crate::vfs::{Caller, Node};

/// The kernel's `struct fsxattr`. Its first word is flags, and the rest is for features that cenote lacks.
type Extended = [u8; 28];

const GET_FLAGS: u32 = opcode::read::<libc::c_long>(b'f', 1) as _;
const SET_FLAGS: u32 = opcode::write::<libc::c_long>(b'f', 2) as _;
const GET_EXTENDED: u32 = opcode::read::<Extended>(b'X', 31) as _;
const SET_EXTENDED: u32 = opcode::write::<Extended>(b'X', 32) as _;

/// Each flag, with its bit in an [`Extended`].
const EXTENDED_BITS: [(IFlags, u32); 4] =
    [(IFlags::IMMUTABLE, 0x08), (IFlags::APPEND, 0x10), (IFlags::NOATIME, 0x40), (IFlags::NODUMP, 0x80)];

fn to_extended(flags: IFlags) -> u32 {
    EXTENDED_BITS.iter().filter(|(flag, _)| flags.contains(*flag)).map(|(_, bit)| bit).sum()
}

/// The flags in the argument of a request to set them.
fn given_flags(command: u32, input: &[u8]) -> Result<IFlags> {
    let (bits, rest) = input.split_first_chunk().ok_or(Errno::INVAL)?;
    let bits = u32::from_ne_bytes(*bits);
    if command == SET_FLAGS {
        return Ok(IFlags::from_bits_retain(bits));
    }
    let flags = EXTENDED_BITS.iter().filter(|(_, bit)| bits & bit != 0).map(|(flag, _)| *flag).collect();
    let is_known = to_extended(flags) == bits && rest.iter().all(|&byte| byte == 0);
    if is_known { Ok(flags) } else { Err(Errno::NOTSUP.into()) }
}

impl OpenFiles {
    /// It must not be called while a request is being answered.
    fn set_flags(&self, node: Node, flags: IFlags, caller: &Caller) -> Result<()> {
        let (ino, handle) = (node.writable()?, &self.vfs.handle);
        // The writes that have returned are kept. The kernel has the file locked against new ones.
        if self.is_open_for_writing(node) {
            self.evict(ino);
        }
        handle.pin_inodes(&[ino]).and_then(|_pinned| self.vfs.set_flags(node, flags, caller))?;
        self.note_immutable(ino, flags.contains(IFlags::IMMUTABLE));
        handle.sync_if_always()
    }
}

impl Adapter {
    /// Answers an `ioctl` with `output_bytes` bytes.
    pub(super) fn control(
        &self,
        ino: INodeNo,
        command: u32,
        input: &[u8],
        output_bytes: u32,
        caller: Caller,
        reply: ReplyIoctl,
    ) {
        let answer = move |word: Result<u32>| match word {
            Ok(word) => {
                let mut output = word.to_ne_bytes().to_vec();
                output.resize(output_bytes as usize, 0);
                reply.ioctl(0, &output)
            }
            Err(error) => reply.error(errno(error)),
        };
        match command {
            GET_FLAGS => answer(self.vfs.flags(node(ino)).map(|flags| flags.bits())),
            GET_EXTENDED => answer(self.vfs.flags(node(ino)).map(to_extended)),
            SET_FLAGS | SET_EXTENDED => {
                let flags = given_flags(command, input);
                self.files.aside(move |files| {
                    answer(flags.and_then(|flags| files.set_flags(node(ino), flags, &caller)).map(|()| 0))
                })
            }
            _ => answer(Err(Errno::NOTTY.into())),
        }
    }
}
