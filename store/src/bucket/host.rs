//! What a pool in a bucket needs of its host: a connection, and files for its cache.

use std::fs::DirBuilder;
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::client::Persistence;
use super::credentials::variable;
use super::objects::Objects;
use super::s3;
use crate::device::{Device, FileDevice};
use crate::format::link::Settings;

/// The simulator has a host of its own.
pub(crate) trait Host: Send + Sync {
    /// It makes no request.
    fn connect(&self, settings: &Settings) -> Result<(Box<dyn Objects>, Persistence), String>;

    /// What other hosts are to call it.
    fn name(&self) -> String;

    /// The least `cachesize`. A smaller cache would be emptied by a few records.
    fn min_cache_bytes(&self) -> u64 {
        16 << 20
    }

    /// Makes a directory, and those above it, durably and for this user alone.
    fn create_directory(&self, path: &Path) -> io::Result<()>;

    /// Removes a directory with all that it holds, if it exists.
    fn remove_directory(&self, path: &Path) -> io::Result<()>;

    fn remove_file(&self, path: &Path) -> io::Result<()>;

    /// The names in a directory.
    fn list(&self, directory: &Path) -> io::Result<Vec<String>>;

    /// Opens a file, and with `creates` makes it if it is missing.
    fn open(&self, path: &Path, creates: bool) -> io::Result<Arc<dyn Device>>;
}

/// The machine that this process runs on.
pub(crate) struct ThisHost;

const PATIENCE: &str = "CENOTE_BUCKET_PATIENCE";
const DEFAULT_PATIENCE_SECONDS: u32 = 60;

/// How long a command goes on retrying.
pub(super) fn patience() -> Result<Duration, String> {
    let seconds = variable(PATIENCE).map_or(Ok(DEFAULT_PATIENCE_SECONDS), |text| text.parse());
    seconds
        .map(|it| Duration::from_secs(it.into()))
        .map_err(|_| format!("{PATIENCE} must be a whole number of seconds"))
}

impl Host for ThisHost {
    fn connect(&self, settings: &Settings) -> Result<(Box<dyn Objects>, Persistence), String> {
        let persistence =
            Persistence { patience: patience()?, first_pause: Duration::from_millis(60), uploads: 4 };
        Ok((s3::connect(settings)?, persistence))
    }

    fn name(&self) -> String {
        rustix::system::uname().nodename().to_string_lossy().into()
    }

    fn create_directory(&self, path: &Path) -> io::Result<()> {
        let new_levels = path.ancestors().take_while(|it| !it.exists()).count();
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        path.ancestors()
            .skip(1)
            .take(new_levels)
            .try_for_each(|parent| std::fs::File::open(parent)?.sync_all())
    }

    fn remove_directory(&self, path: &Path) -> io::Result<()> {
        std::fs::remove_dir_all(path)
            .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        std::fs::remove_file(path)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        directory.read_dir()?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
    }

    fn open(&self, path: &Path, creates: bool) -> io::Result<Arc<dyn Device>> {
        Ok(Arc::new(if creates { FileDevice::create(path) } else { FileDevice::open(path) }?))
    }
}
