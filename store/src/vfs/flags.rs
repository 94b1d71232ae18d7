//! Reading and setting the flags of `chattr`. The kernel enforces none of them on a FUSE mount.

use rustix::fs::IFlags;
use rustix::io::Errno;

use super::{Caller, Node, Vfs};
use crate::Result;
use crate::engine::{Need, inode_of};
use crate::format::UNIT;
use crate::format::inode::{Inode, Timestamp};
use crate::fs::PROTECTIVE_FLAGS;

impl Vfs {
    pub(crate) fn flags(&self, node: Node) -> Result<IFlags> {
        if node.is_hidden() {
            Ok(IFlags::empty())
        } else {
            self.with_files(node, |files| files.fs.flags(node.ino()))
        }
    }

    pub(crate) fn set_flags(&self, node: Node, flags: IFlags, caller: &Caller) -> Result<()> {
        let ino = node.writable()?;
        self.change(|state| {
            let inode = Inode { changed: Timestamp::for_files(), ..inode_of(&state.files.fs, ino)? };
            let old = state.files.fs.flags(ino)?;
            if old == flags {
                return Ok(());
            }
            // Before Linux 5.13 the kernel passes the request on without a look at who makes it.
            let is_for_root =
                (old ^ flags).intersects(PROTECTIVE_FLAGS) || caller.uid != inode.attributes.uid;
            if is_for_root && caller.uid != 0 {
                return Err(Errno::PERM.into());
            }
            // Flags can be cleared in a full pool, so that the file can be removed.
            if !old.contains(flags) {
                state.admit(Need::bytes(UNIT as u64))?;
            }
            let is_first = !state.files.fs.is_known_to_use_flags();
            state.edit(|fs| fs.set_flags(ino, flags).and_then(|()| fs.put_inode(ino, &inode)))?;
            if is_first {
                // Only a commit lists the feature, so the log must not bring flags into a pool that lacks it.
                state.files.abandon_journal();
            }
            Ok(())
        })
    }

    pub(crate) fn is_immutable(&self, node: Node) -> bool {
        self.flags(node).is_ok_and(|flags| flags.contains(IFlags::IMMUTABLE))
    }

    /// Refuses to open a file for writing if its flags forbid that. True if it is append-only.
    pub(crate) fn check_may_open(&self, node: Node, appends: bool) -> Result<bool> {
        match self.flags(node)? & PROTECTIVE_FLAGS {
            flags if flags.is_empty() => Ok(false),
            IFlags::APPEND if appends => Ok(true),
            _ => Err(Errno::PERM.into()),
        }
    }
}
