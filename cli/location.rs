//! Operands of the form `DATASET[@SNAPSHOT][:/PATH]`.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cenote_store::{DatasetName, Name};

use crate::context::Context;
use crate::failure::{About, Failure, Result};
use crate::text::escape_bytes;

/// A path in a dataset or snapshot that exists.
pub struct Location {
    pub name: Name,
    pub path: PathBuf,
}

/// What an operand without `:/` may have been meant as: the longest dataset it starts with, and a path.
fn suggestion(context: &Context, operand: &str) -> Option<String> {
    let exists = |name: &str| name.parse().is_ok_and(|name| context.pool_holding(&name).is_ok());
    let (at, _) = operand.rmatch_indices([':', '/']).find(|&(at, _)| exists(&operand[..at]))?;
    Some(format!("did you mean '{}:/{}'?", &operand[..at], &operand[at + 1..]))
}

impl Location {
    /// Splits an operand at its first `:/`. Without a path it means the dataset's top directory.
    pub fn find(context: &Context, operand: &OsStr) -> Result<Self> {
        let bytes = operand.as_bytes();
        let split = bytes.windows(2).position(|pair| pair == b":/");
        let (name, path) = match split {
            Some(at) => (&bytes[..at], &bytes[at + 1..]),
            None => (bytes.strip_suffix(b":").unwrap_or(bytes), &b"/"[..]),
        };
        let name = String::from_utf8_lossy(name);
        let found =
            name.parse().map_err(Failure::from).and_then(|name| context.pool_holding(&name).map(|_| name));
        match found.about("open", &name) {
            Ok(name) => Ok(Self { name, path: OsStr::from_bytes(path).into() }),
            Err(failure) => Err(match split.is_none().then(|| suggestion(context, &name)).flatten() {
                Some(hint) => failure.with_hint(hint),
                None => failure,
            }),
        }
    }

    /// Finds each operand, reports those that fail, and joins neighbours that are in the same dataset.
    pub fn find_grouped(context: &Context, operands: &[impl AsRef<OsStr>]) -> Vec<(Name, Vec<PathBuf>)> {
        let mut groups: Vec<(Name, Vec<PathBuf>)> = Vec::new();
        for Self { name, path } in
            operands.iter().filter_map(|operand| context.check(Self::find(context, operand.as_ref())))
        {
            match groups.last_mut() {
                Some((last, paths)) if *last == name => paths.push(path),
                _ => groups.push((name, vec![path])),
            }
        }
        groups
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&spell(&self.name, &self.path))
    }
}

/// A location as it would be typed.
pub fn spell(name: &Name, path: &Path) -> String {
    format!("{name}:{}", escape_bytes(path.as_os_str().as_bytes()))
}

/// The dataset that a name is, if it can be written to.
pub fn writable(name: &Name) -> Result<&DatasetName> {
    match name {
        Name::Dataset(name) => Ok(name),
        _ => {
            Err(Failure::other("only a dataset can be changed; snapshots are read-only")
                .about("write to", name))
        }
    }
}
