//! Copying between the host and a dataset.
//!
//! One thread walks the source and fills batches of records; workers carry each
//! batch between the host and the pool; the walking thread then applies the
//! results in the order that it made them, which is when a file gets its name.

mod egress;
mod export;
mod host;
mod import;
mod ingest;
mod intake;
mod publish;
mod stream;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub(crate) use export::export;
pub(crate) use import::{import, import_stream};
pub(crate) use stream::export_stream;

use crate::{Error, Progress, Result};

/// The least that a batch holds: about a core's own cache. It also holds enough records to fill the cipher.
const MIN_BATCH_BYTES: usize = 1 << 20;
const MIN_BATCH_RECORDS: usize = 8;
/// The most that all batches in flight hold.
const WINDOW_BYTES: usize = 48 << 20;

const NEEDS_RECURSIVE: Error = Error::InvalidPath { reason: "it is a directory; use -r to copy it" };

/// How a copy behaves, and where it reports.
#[non_exhaustive]
pub struct Copier<'a> {
    /// Copy directories, with all beneath them.
    pub recursive: bool,
    /// Leave files that exist alone.
    pub no_clobber: bool,
    /// Counts the work, and can cancel it.
    pub progress: &'a Progress,
    /// Hears of each file that was not copied in full. The copy goes on with the rest.
    pub report: &'a mut dyn FnMut(Notice),
}

/// Something that happened to one file of a copy.
#[derive(Debug)]
pub enum Notice {
    /// It was not copied.
    #[non_exhaustive]
    Failed {
        /// Its path at the source.
        path: PathBuf,
        /// The cause.
        error: Error,
    },
    /// It was skipped on purpose, or copied without some attribute.
    #[non_exhaustive]
    Warning {
        /// Its path at the source.
        path: PathBuf,
        /// What happened.
        message: String,
    },
}

impl<'a> Copier<'a> {
    /// One that refuses directories, and replaces files that exist.
    pub fn new(progress: &'a Progress, report: &'a mut dyn FnMut(Notice)) -> Self {
        Self { recursive: false, no_clobber: false, progress, report }
    }

    fn fail(&mut self, path: &Path, error: Error) {
        (self.report)(Notice::Failed { path: path.into(), error });
    }

    fn warn(&mut self, path: &Path, message: impl Into<String>) {
        (self.report)(Notice::Warning { path: path.into(), message: message.into() });
    }

    /// Reports one file's failure, unless it is the kind that ends the whole copy.
    fn tolerate(&mut self, path: &Path, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error) if ends_copy(&error) => return Err(error),
            Err(error) => self.fail(path, error),
            Ok(()) => {}
        }
        Ok(())
    }
}

/// Whether an error is the kind that no later file could escape.
fn ends_copy(error: &Error) -> bool {
    matches!(error, Error::Interrupted | Error::Aborted | Error::Device { .. }) || error.is_out_of_space()
}

fn batch_bytes(record_bytes: u32) -> usize {
    MIN_BATCH_BYTES.max(MIN_BATCH_RECORDS * record_bytes as usize)
}

/// The last name in a source path. `dir/.`, `..` and `/` have none: their contents are what is copied.
fn base_name(path: &Path) -> Option<&[u8]> {
    let last = path.as_os_str().as_bytes().rsplit(|&byte| byte == b'/').find(|name| !name.is_empty());
    last.filter(|name| !matches!(*name, b"." | b".."))
}

fn ends_in_slash(path: &Path) -> bool {
    path.as_os_str().as_bytes().ends_with(b"/")
}
