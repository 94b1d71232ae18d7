//! A host file that a copy reads once, in long pieces.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use memmap2::MmapOptions;

use super::direct::{BULK_BYTES, Direct};
use super::host;

/// Reads from the page cache what is there already, and the rest past it.
pub(crate) struct Source {
    pub file: File,
    /// It is opened when it is first needed.
    direct: OnceLock<Option<Direct>>,
}

impl Source {
    pub(crate) fn new(file: File) -> Self {
        Self { file, direct: OnceLock::new() }
    }

    /// Fills `buffer`, or fails with `UnexpectedEof` past the end.
    pub(crate) fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        // The last byte stands for the piece, since the kernel's read-ahead is least likely to have reached it.
        if buffer.len() >= BULK_BYTES
            && let Some(direct) = self.direct()
            && is_cached(&self.file, offset + buffer.len() as u64 - 1).is_ok_and(|is_cached| !is_cached)
            && direct.read(offset, buffer)?
        {
            return Ok(());
        }
        self.file.read_exact_at(buffer, offset)
    }

    fn direct(&self) -> Option<&Direct> {
        let reopen = || File::open(host::descriptor_path(&self.file)).ok();
        self.direct.get_or_init(|| Direct::new(&self.file, reopen)).as_ref()
    }
}

/// Whether the page cache has a file's byte. To a user who neither owns the file nor may write it, the kernel always says yes.
///
/// `cachestat` would need no mapping, but it does not see through overlayfs.
#[expect(unsafe_code, reason = "neither rustix nor nix wraps mincore")]
pub(super) fn is_cached(file: &File, offset: u64) -> io::Result<bool> {
    let page = offset - offset % procfs::page_size();
    let (map, mut state) = (MmapOptions::new().offset(page).len(1).map_raw_read_only(file)?, 0);
    // SAFETY: the range lies in one mapped page, so the kernel writes one byte, to `state`.
    let outcome = unsafe { libc::mincore(map.as_mut_ptr().cast(), 1, &mut state) };
    if outcome == 0 { Ok(state & 1 == 1) } else { Err(io::Error::last_os_error()) }
}
