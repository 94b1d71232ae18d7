//! The requests by which `chattr` and `lsattr` reach a file's flags.

use fuser::INodeNo;
use rustix::fs::IFlags;
use rustix::io::Errno;
use rustix::ioctl::opcode;

use super::adapter::Adapter;
use super::convert::node;
use crate::Result;
use crate::vfs::Caller;

/// The kernel's `struct fsxattr`. Its first word is flags, and the rest is for features that cenote lacks.
type Extended = [u8; 28];

const GET_FLAGS: u32 = opcode::read::<libc::c_long>(b'f', 1) as _;
const SET_FLAGS: u32 = opcode::write::<libc::c_long>(b'f', 2) as _;
const GET_EXTENDED: u32 = opcode::read::<Extended>(b'X', 31) as _;
const SET_EXTENDED: u32 = opcode::write::<Extended>(b'X', 32) as _;

/// Each flag, with its bit in an [`Extended`].
const EXTENDED_BITS: [(IFlags, u32); 3] =
    [(IFlags::IMMUTABLE, 0x08), (IFlags::APPEND, 0x10), (IFlags::NODUMP, 0x80)];

fn to_extended(flags: IFlags) -> u32 {
    EXTENDED_BITS.iter().filter(|(flag, _)| flags.contains(*flag)).map(|(_, bit)| bit).sum()
}

impl Adapter {
    /// Answers an `ioctl` with `output_bytes` bytes.
    pub(super) fn control(
        &self,
        ino: INodeNo,
        command: u32,
        input: &[u8],
        output_bytes: u32,
        caller: &Caller,
    ) -> Result<Vec<u8>> {
        let given = || input.first_chunk().map(|bytes| u32::from_ne_bytes(*bytes)).ok_or(Errno::INVAL);
        let set = |flags| self.change([ino], |vfs| vfs.set_flags(node(ino), flags, caller)).map(|()| 0);
        let word = match command {
            GET_FLAGS => self.vfs.flags(node(ino))?.bits(),
            GET_EXTENDED => to_extended(self.vfs.flags(node(ino))?),
            SET_FLAGS => set(IFlags::from_bits_retain(given()?))?,
            SET_EXTENDED => {
                let bits = given()?;
                let flags =
                    EXTENDED_BITS.iter().filter(|(_, bit)| bits & bit != 0).map(|(flag, _)| *flag).collect();
                if to_extended(flags) != bits || input[4..].iter().any(|&byte| byte != 0) {
                    return Err(Errno::NOTSUP.into());
                }
                set(flags)?
            }
            _ => return Err(Errno::NOTTY.into()),
        };
        let mut output = word.to_ne_bytes().to_vec();
        output.resize(output_bytes as usize, 0);
        Ok(output)
    }
}
