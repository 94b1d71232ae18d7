//! Mounting a dataset without a kernel, and looking at what a crash has left of it.

use std::collections::BTreeMap;
use std::io::Read;

use super::Verdict;
use super::model::open_reader;
use crate::engine::Access;
use crate::format::ids::Ino;
use crate::format::inode::FileType;
use crate::txn::User;
use crate::vfs::{Creation, Node, Vfs};
use crate::{DatasetName, Pool, Result};

/// The contents of the files in a dataset's top directory, by name.
pub(super) type Seen = BTreeMap<String, Vec<u8>>;

/// Opens a dataset as a server does for a mount, and unlocks it if need be.
pub(crate) fn mount(pool: &Pool, name: &DatasetName) -> Result<Vfs> {
    open_reader(pool, &name.clone().into())?;
    let dataset = pool.inspect(|catalog, _| pool.unsealed(catalog, catalog.find(name)?))?;
    Vfs::new(pool.engine.open_dataset(dataset, Access::Write, User::Mount)?, false)
}

/// Makes an empty file in the top directory.
pub(super) fn create(vfs: &Vfs, name: &str) -> Result<Node> {
    let new = Creation {
        file_type: FileType::File,
        mode: 0o644,
        umask: 0,
        uid: 0,
        gid: 0,
        device: (0, 0),
        target: &[],
    };
    Ok(vfs.create(Node::ROOT, Some(name.as_bytes()), &new)?.node)
}

/// All of a file, as the mount shows it.
pub(super) fn contents(vfs: &Vfs, node: Node) -> Result<Vec<u8>> {
    let mut found = Vec::new();
    vfs.read(node, 0, 1 << 30, |slices| slices.iter().for_each(|slice| found.extend_from_slice(slice)))?;
    Ok(found)
}

/// The files of a dataset or snapshot as a reader finds them, which includes what a log holds.
pub(super) fn read_files(pool: &Pool, name: &str) -> Verdict<Seen> {
    let (reader, mut seen) = (open_reader(pool, &name.parse()?)?, Seen::new());
    for entry in reader.read_dir("/")? {
        let name = entry?.name.to_string_lossy().into_owned();
        reader.open(&name)?.read_to_end(seen.entry(name).or_default())?;
    }
    Ok(seen)
}

pub(super) fn has_orphans(pool: &Pool, name: &DatasetName) -> Verdict<bool> {
    Ok(pool.read(&name.clone().into())?.fs.orphans(Ino::ROOT).next().is_some())
}

pub(super) fn check(pool: &Pool) -> Verdict<()> {
    let report = pool.check()?;
    if report.is_clean() { Ok(()) } else { Err(format!("the check found {report:?}").into()) }
}
