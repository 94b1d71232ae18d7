//! Page-aligned working memory for batches of records.

use std::fs::File;
use std::ops::{Deref, DerefMut};

use memmap2::{Advice, MmapMut, MmapOptions};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::{Error, Result};

/// The size of the host's huge pages, on the common CPUs.
pub(crate) const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Pages that are never touched cost nothing.
pub(crate) struct Buffer {
    map: MmapMut,
    is_shared: bool,
}

impl Buffer {
    /// A multiple of [`HUGE_PAGE_BYTES`] lies in huge pages where the host has them. Direct
    /// I/O is then one transfer, where it would be one for every 4 KiB.
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        let map = MmapMut::map_anon(bytes).map_err(Error::host)?;
        let _ = map.advise(Advice::HugePage);
        Ok(Self { map, is_shared: false })
    }

    /// Whether another process has it mapped.
    pub(crate) fn is_shared(&self) -> bool {
        self.is_shared
    }

    /// Makes `scratch` a buffer of at least `bytes`, unless it is one. A new one holds zeros.
    pub(crate) fn reuse(scratch: &mut Option<Self>, bytes: usize) -> Result<&mut Self> {
        let own = scratch.take().filter(|own| own.len() >= bytes);
        Ok(scratch.insert(own.map_or_else(|| Self::new(bytes.max(1).next_multiple_of(HUGE_PAGE_BYTES)), Ok)?))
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
        (0..count).map(|at| map(at).map(|map| Self { map, is_shared: true }).map_err(Error::host)).collect()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.map
    }
}
