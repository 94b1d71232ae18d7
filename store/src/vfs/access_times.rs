//! Keeping access times, as the `atime` and `relatime` properties ask.

use rustix::fs::IFlags;

use super::{Node, Vfs};
use crate::dataset::inherited::Atime;
use crate::engine::{Need, inode_of};
use crate::format::UNIT;
use crate::format::inode::{Inode, Timestamp};

/// Under `relatime`, an access time is renewed once it is this old.
const DAY_SECONDS: i64 = 24 * 3600;

fn is_outdated(inode: &Inode, atime: Atime, now: Timestamp) -> bool {
    let accessed = inode.attributes.accessed;
    accessed != now
        && (atime == Atime::Always
            || accessed <= inode.attributes.modified.max(inode.changed)
            || now.seconds.saturating_sub(accessed.seconds) >= DAY_SECONDS)
}

impl Vfs {
    /// When reading a node is to change its access time.
    fn atime_of(&self, node: Node) -> Atime {
        if self.is_read_only || !node.is_live() {
            return Atime::Never;
        }
        let settings = self.handle.settings().ok().filter(|settings| !settings.is_read_only);
        let is_exempt = || self.flags(node).is_ok_and(|flags| flags.contains(IFlags::NOATIME));
        let atime = settings.map_or(Atime::Never, |settings| self.atime.unwrap_or(settings.atime));
        if atime == Atime::Never || is_exempt() { Atime::Never } else { atime }
    }

    /// Whether the next read of a node may change its access time, and so must not be answered from the kernel's cache.
    pub(crate) fn awaits_access(&self, node: Node) -> bool {
        match self.atime_of(node) {
            Atime::Never => false,
            Atime::Always => true,
            atime => self.stat(node).is_ok_and(|stat| {
                // The read comes after this instant.
                let soon = Timestamp { seconds: Timestamp::for_files().seconds + 1, nanos: 0 };
                is_outdated(&stat.inode, atime, soon)
            }),
        }
    }

    /// Notes that a node is being read. A read does not fail for want of that.
    pub(crate) fn note_access(&self, node: Node) {
        let atime = self.atime_of(node);
        if atime == Atime::Never {
            return;
        }
        let (ino, now) = (node.ino(), Timestamp::for_files());
        if self
            .handle
            .read(|state| inode_of(&state.files.fs, ino))
            .is_ok_and(|it| is_outdated(&it, atime, now))
            // It is not worth a commit to make room for this, nor the room that is kept for removing files.
            && let Ok(Some(_room)) = self.handle.find_room(Need::bytes(UNIT as u64))
        {
            let _ = self.change(|state| {
                let mut inode = inode_of(&state.files.fs, ino)?;
                inode.attributes.accessed = now;
                state.edit(|fs| fs.put_inode(ino, &inode))
            });
        }
    }
}
