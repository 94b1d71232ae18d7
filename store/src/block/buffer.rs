//! Page-aligned working memory for batches of records.

use std::fs::File;
use std::ops::{Deref, DerefMut};

use memmap2::{MmapMut, MmapOptions};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::{Error, Result};

/// Pages that are never touched cost nothing.
pub(crate) struct Buffer(MmapMut);

impl Buffer {
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        MmapMut::map_anon(bytes).map(Self).map_err(Error::host)
    }

    /// Memory for `count` buffers, which another process can map too. Neither can change its length.
    pub(crate) fn shared_memory(count: usize, bytes: usize) -> Result<File> {
        let file =
            File::from(memfd_create("cenote-batches", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        file.set_len((count * bytes) as u64).map_err(Error::host)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    }

    /// The buffers in [`Self::shared_memory`].
    #[expect(unsafe_code, reason = "no safe wrapper can map memory that another process may write")]
    pub(crate) fn map_all(memory: &File, count: usize, bytes: usize) -> Result<Vec<Self>> {
        let map = |at: usize| {
            // SAFETY: the memory is sealed against shrinking, so every page stays mapped. The two processes
            // hand each buffer back and forth, and only one that may write the pool anyway is given it.
            unsafe { MmapOptions::new().offset((at * bytes) as u64).len(bytes).map_mut(memory) }
        };
        (0..count).map(|at| map(at).map(Self).map_err(Error::host)).collect()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}
