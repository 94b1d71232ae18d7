//! Copying between the host and a dataset.
//!
//! One thread walks the source and fills batches of records, and workers carry each batch between the
//! host and the pool. The results are applied in the order of the batches, which is when a file gets its name.

mod export;
mod export_batches;
mod host;
mod image;
mod import;
mod import_batches;
mod publish;
mod stream;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub(crate) use export::export;
pub(crate) use image::{Image, check_is_whole, export_image, import_image};
pub(crate) use import::{import, import_stream};
pub(crate) use import_batches::Destination;
pub(crate) use stream::export_stream;

use crate::{Condition, Error, Progress, Result};

const NEEDS_RECURSIVE: Error = Error::InvalidPath { reason: Condition::NeedsRecursion.text() };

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
            Err(error) if error.ends_copy() => return Err(error),
            Err(error) => self.fail(path, error),
            Ok(()) => {}
        }
        Ok(())
    }
}

/// The last name in a source path. `dir/.`, `..` and `/` have none: their contents are what is copied.
fn base_name(path: &Path) -> Option<&[u8]> {
    let last = path.as_os_str().as_bytes().rsplit(|&byte| byte == b'/').find(|name| !name.is_empty());
    last.filter(|name| !matches!(*name, b"." | b".."))
}

fn ends_in_slash(path: &Path) -> bool {
    path.as_os_str().as_bytes().ends_with(b"/")
}
