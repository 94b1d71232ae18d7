//! Mounting a dataset without a kernel, and looking at what a crash has left of it.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Arc;

use super::Verdict;
use super::model::open_reader;
use crate::engine::{Access, Kernel, Stale};
use crate::format::ids::Ino;
use crate::format::inode::FileType;
use crate::txn::User;
use crate::vfs::{Creation, Node, Vfs};
use crate::{DatasetName, Pool, Result};

/// The contents of the files in a dataset's top directory, by name.
pub(super) type Seen = BTreeMap<String, Vec<u8>>;

/// A kernel that caches nothing.
struct NoCache;

impl Kernel for NoCache {
    fn invalidate(&self, _: Stale) {}

    fn stop_caching(&self) {}
}

/// Opens a dataset as a server does for a mount, and unlocks it if need be.
pub(crate) fn mount(pool: &Pool, name: &DatasetName) -> Result<Vfs> {
    open_reader(pool, &name.clone().into())?;
    let dataset = pool.inspect(|catalog, _| pool.unsealed(catalog, catalog.find(name)?))?;
    let vfs = Vfs::new(pool.engine.open_dataset(dataset, Access::Write, User::Mount)?, false, None)?;
    vfs.handle.head.set_kernel(Some(Arc::new(NoCache)));
    Ok(vfs)
}

pub(super) const EMPTY_FILE: Creation<'_> = Creation {
    file_type: FileType::File,
    mode: 0o644,
    umask: 0,
    uid: 0,
    gid: 0,
    device: (0, 0),
    target: &[],
};

/// Makes an empty file in the top directory.
pub(super) fn create(vfs: &Vfs, name: &str) -> Result<Node> {
    Ok(vfs.create(Node::ROOT, Some(name.as_bytes()), &EMPTY_FILE)?.node)
}

/// All of a file, as the mount shows it.
pub(super) fn contents(vfs: &Vfs, node: Node) -> Result<Vec<u8>> {
    let mut found = Vec::new();
    vfs.read(node, 0, 1 << 30, |slices| slices.iter().for_each(|slice| found.extend_from_slice(slice)))?;
    Ok(found)
}

/// Looks a file up in the top directory, and holds it while `call` runs.
pub(super) fn with_file<T>(vfs: &Vfs, name: &str, call: impl FnOnce(Node) -> Result<T>) -> Result<T> {
    let node = vfs.lookup(Node::ROOT, name.as_bytes())?.node;
    let outcome = call(node);
    vfs.forget(node, 1);
    outcome
}

/// The files that a mount shows.
pub(super) fn read_mount(vfs: &Vfs) -> Result<Seen> {
    let mut nodes = Vec::new();
    // The first two entries are `.` and `..`.
    vfs.list(Node::ROOT, 2, false, |_, name, stat| {
        nodes.push((String::from_utf8_lossy(name).into_owned(), stat.node));
        true
    })?;
    nodes.into_iter().map(|(name, node)| Ok((name, contents(vfs, node)?))).collect()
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
