//! The flags that `chattr` sets, and the changes that they forbid.
//!
//! A file's flags are an extended attribute that no program can name. The root directory has that attribute
//! too, once any file has had it, so a dataset that uses no flags never looks one up.

use rustix::fs::IFlags;
use rustix::io::Errno;

use super::{DirEntry, Fs};
use crate::Result;
use crate::format::ids::Ino;

pub(super) const FLAGS_XATTR: &[u8] = b"system.cenote.flags";

/// The flags that keep a file from being changed or removed.
pub(crate) const PROTECTIVE_FLAGS: IFlags = IFlags::IMMUTABLE.union(IFlags::APPEND);
const KNOWN_FLAGS: IFlags = PROTECTIVE_FLAGS.union(IFlags::NODUMP);

impl Fs {
    /// A damaged leaf counts as having none, since its files must stay removable.
    fn stored_flags(&self, ino: Ino) -> Result<Option<IFlags>> {
        let value = match self.xattr(ino, FLAGS_XATTR) {
            Err(error) if error.is_damage() => None,
            value => value?,
        };
        let bits = value.and_then(|bytes| Some(u32::from_le_bytes(*bytes.first_chunk()?)));
        Ok(bits.map(|bits| IFlags::from_bits_retain(bits) & KNOWN_FLAGS))
    }

    fn uses_flags(&self) -> Result<bool> {
        if let Some(&known) = self.uses_flags.get() {
            return Ok(known);
        }
        let is_marked = self.stored_flags(Ino::ROOT)?.is_some();
        Ok(*self.uses_flags.get_or_init(|| is_marked))
    }

    pub(crate) fn flags(&self, ino: Ino) -> Result<IFlags> {
        Ok(if self.uses_flags()? { self.stored_flags(ino)? } else { None }.unwrap_or(IFlags::empty()))
    }

    pub(crate) fn set_flags(&mut self, ino: Ino, flags: IFlags) -> Result<()> {
        if !KNOWN_FLAGS.contains(flags) {
            return Err(Errno::NOTSUP.into());
        }
        let xattr = |flags: IFlags| (FLAGS_XATTR.into(), flags.bits().to_le_bytes().into());
        if !self.uses_flags()? {
            self.set_xattr(Ino::ROOT, &xattr(IFlags::empty()))?;
            self.uses_flags = true.into();
        }
        match flags.is_empty() && ino != Ino::ROOT {
            true => self.remove_xattr(ino, FLAGS_XATTR),
            false => self.set_xattr(ino, &xattr(flags)),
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
