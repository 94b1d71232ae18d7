//! The flags that `chattr` sets, and the changes that they forbid.
//!
//! The tree has a mark once any file has had flags, so a dataset that uses none never looks any up.

use rustix::fs::IFlags;
use rustix::io::Errno;

use super::{DirEntry, Fs};
use crate::Result;
use crate::format::ids::Ino;
use crate::format::inode::Kind;

/// The flags that keep a file from being changed or removed.
pub(crate) const PROTECTIVE_FLAGS: IFlags = IFlags::IMMUTABLE.union(IFlags::APPEND);
const KNOWN_FLAGS: IFlags = PROTECTIVE_FLAGS.union(IFlags::NODUMP).union(IFlags::NOATIME);

/// A damaged leaf counts as having no flags, since its files must stay removable.
fn unless_damaged<T>(item: Result<Option<T>>) -> Result<Option<T>> {
    item.or_else(|error| if error.is_damage() { Ok(None) } else { Err(error) })
}

impl Fs {
    fn uses_flags(&self) -> Result<bool> {
        if let Some(&known) = self.uses_flags.get() {
            return Ok(known);
        }
        let is_marked = unless_damaged(self.tree.get(Kind::flags_mark()))?.is_some();
        Ok(*self.uses_flags.get_or_init(|| is_marked))
    }

    /// Whether the tree's mark has been seen or made. This reads nothing.
    pub(crate) fn is_known_to_use_flags(&self) -> bool {
        self.uses_flags.get() == Some(&true)
    }

    pub(crate) fn flags(&self, ino: Ino) -> Result<IFlags> {
        let bits =
            if self.uses_flags()? { unless_damaged(self.tree.get_as(Kind::Flags.of(ino)))? } else { None };
        Ok(IFlags::from_bits_retain(bits.unwrap_or(0u32)) & KNOWN_FLAGS)
    }

    pub(crate) fn set_flags(&mut self, ino: Ino, flags: IFlags) -> Result<()> {
        if !KNOWN_FLAGS.contains(flags) {
            return Err(Errno::NOTSUP.into());
        }
        if !self.uses_flags()? {
            self.tree.put(Kind::flags_mark(), &())?;
            self.uses_flags = true.into();
        }
        match flags.is_empty() {
            true => self.tree.remove(Kind::Flags.of(ino)).map(drop),
            false => self.tree.put(Kind::Flags.of(ino), &flags.bits()),
        }
    }

    /// Refuses an immutable file. A directory that passes can be given entries, and a file more bytes.
    pub(crate) fn check_mutable(&self, ino: Ino) -> Result<()> {
        if self.flags(ino)?.contains(IFlags::IMMUTABLE) { Err(Errno::PERM.into()) } else { Ok(()) }
    }

    /// Refuses an append-only file too.
    pub(crate) fn check_unprotected(&self, ino: Ino) -> Result<()> {
        if self.flags(ino)?.intersects(PROTECTIVE_FLAGS) { Err(Errno::PERM.into()) } else { Ok(()) }
    }

    /// Refuses a write at `offset` to an immutable file, or within an append-only one.
    pub(crate) fn check_may_write(&self, ino: Ino, offset: u64) -> Result<()> {
        if self.flags(ino)?.contains(IFlags::APPEND) && offset < self.inode(ino)?.size {
            return Err(Errno::PERM.into());
        }
        self.check_mutable(ino)
    }

    /// Refuses to make, replace or remove a name, if the flags of its directory or its file forbid that.
    pub(crate) fn check_may_change_name(&self, dirent: &DirEntry) -> Result<()> {
        if !self.uses_flags()? {
            return Ok(());
        }
        match self.lookup(dirent.directory, &dirent.name)? {
            Some(entry) => {
                [dirent.directory, entry.ino].into_iter().try_for_each(|it| self.check_unprotected(it))
            }
            None => self.check_mutable(dirent.directory),
        }
    }
}
