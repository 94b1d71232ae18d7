//! The one file of a volume.

use super::{DirEntry, Fs};
use crate::Result;
use crate::format::Malformed;
use crate::format::ids::Ino;
use crate::format::inode::{Attributes, FileType, Inode};
use crate::format::volume::{IMAGE_NAME, VolumeSize};

impl DirEntry {
    pub(crate) fn of_image() -> Self {
        Self { directory: Ino::ROOT, name: IMAGE_NAME.as_bytes().into() }
    }
}

impl Inode {
    /// An image that is all holes, and that nothing names yet.
    pub(crate) fn of_image(size: VolumeSize, attributes: Attributes) -> Self {
        let inode = Self::new(FileType::File, Attributes { mode: 0o600, ..attributes }, size.block_bytes);
        Self { size: size.bytes, ..inode }
    }
}

impl Fs {
    /// Makes a volume of a file system that is empty.
    pub(crate) fn add_image(&mut self, size: VolumeSize) -> Result<()> {
        let mut inode = Inode::of_image(size, self.inode(Ino::ROOT)?.attributes);
        let ino = self.allocate_ino(&mut inode)?;
        self.link(&DirEntry::of_image(), ino, inode)
    }

    /// A volume's image. Copying another in gives it a new inode.
    pub(crate) fn image(&self) -> Result<(Ino, Inode)> {
        let ino = self.lookup(Ino::ROOT, IMAGE_NAME.as_bytes())?.ok_or(Malformed("volume"))?.ino;
        Ok((ino, self.regular_file(ino)?))
    }
}
