//! Where a pool's server says what it has started, and what has failed or been lost.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;

use env_logger::{Builder, Target};
use log::LevelFilter;

use crate::text::{self, escape};
use crate::{output, registry};

/// A server that starts moves a log that has grown past this aside, in the place of the last such.
const MAX_LOG_BYTES: u64 = 1 << 20;

fn start(target: Target) {
    // The FUSE library's messages name files, which may be encrypted ones.
    let _ = Builder::new()
        .filter_module("cenote_store", LevelFilter::Info)
        .format(|out, record| {
            let time = jiff::Zoned::now();
            let message = record.args().to_string();
            writeln!(out, "{} {:5} {}", time.strftime("%FT%T%:z"), record.level(), escape(&message))
        })
        .target(target)
        .try_init();
}

/// Logs to standard error, which a service manager collects.
pub fn to_stderr() {
    start(Target::Stderr);
}

/// Logs to `log/POOL.log` in cenote's home. A mount is worth more than its log, so a failure is only a warning.
pub fn to_file(pool: &str) {
    let Some(directory) = registry::home().map(|home| home.join("log")) else { return };
    let path = directory.join(format!("{pool}.log"));
    let open = || -> io::Result<File> {
        output::create_directory(&directory)?;
        if path.metadata().is_ok_and(|file| file.len() > MAX_LOG_BYTES) {
            fs::rename(&path, path.with_extension("log.old"))?;
        }
        File::options().append(true).create(true).mode(0o600).open(&path)
    };
    match open() {
        Ok(file) => start(Target::Pipe(Box::new(file))),
        Err(error) => {
            text::warn(format_args!("cannot log to '{}': {}", path.display(), crate::failure::host(error)))
        }
    }
}
