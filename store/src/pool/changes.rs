//! The files that differ between a snapshot and a later state of its dataset.

use std::path::{Path, PathBuf};

use super::Pool;
use crate::dataset::inherited::Reduction;
use crate::dataset::ledger::open_fs;
use crate::dataset::{snapshots, volume};
use crate::format::ids::{Ino, Txg};
use crate::format::inode::{FileType, Link, Timestamp};
use crate::fs::{Follow, Fs};
use crate::tree::{Difference, NodeReader, diff};
use crate::{Error, Name, Result, SnapshotName};

/// What has become of a file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ChangeKind {
    /// It is new.
    Added,
    /// It is gone.
    Removed,
    /// Its contents or attributes differ, or a new file has replaced it.
    Modified,
    /// It has this many more hard links.
    Linked(i64),
    /// It has this path now.
    Renamed(PathBuf),
}

/// One file that differs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// How.
    pub kind: ChangeKind,
    /// Its path from the dataset's root; the old one if it was renamed.
    pub path: PathBuf,
    /// Its type.
    pub file_type: FileType,
    /// When its inode last changed, in seconds since the Unix epoch and nanoseconds.
    pub changed: (i64, u32),
}

/// The most changed inodes that wait for their paths.
const BATCH_INODES: usize = 64 << 10;

/// What matters here of an inode that has a name.
#[derive(Clone, Copy)]
struct Inode {
    first_link: Option<Link>,
    file_type: FileType,
    links: u32,
    changed: Timestamp,
}

fn named(fs: &Fs, ino: Ino) -> Result<Option<Inode>> {
    let inode = fs.try_inode(ino)?.filter(|inode| inode.first_link.is_some() || ino == Ino::ROOT);
    Ok(inode.map(|it| Inode {
        first_link: it.first_link,
        file_type: it.file_type,
        links: it.links,
        changed: it.changed,
    }))
}

/// Whether a file that only `own` has and one that only `other` has are alike
/// in path and type. Copying onto a file leaves such a pair.
fn has_counterpart(own: &Fs, other: &Fs, inode: &Inode, path: &Path) -> Result<bool> {
    let entry = match other.resolve(path, Follow::No) {
        Err(Error::NotFound | Error::NotADirectory | Error::InvalidPath { .. } | Error::Limit { .. }) => {
            return Ok(false);
        }
        entry => entry?,
    };
    Ok(entry.file_type == inode.file_type
        && named(own, entry.ino)?.is_none()
        && other.path_of(entry.ino)? == path)
}

/// Visits the changes to a batch of inodes, in the batch's order, and empties it. Their names are
/// looked up in the order in which directories keep them, so that each leaf of a wide one is read once.
fn visit_batch(
    (old, new): (&Fs, &Fs),
    batch: &mut Vec<[Option<Inode>; 2]>,
    visit: &mut impl FnMut(Change) -> Result<()>,
) -> Result<()> {
    let mut inodes: Vec<_> = batch.drain(..).enumerate().collect();
    let place = |inode: Option<Inode>| inode?.first_link.map(|link| (link.directory, link.index));
    inodes.sort_unstable_by_key(|(_, [before, after])| place(after.or(*before)));
    let mut changes: Vec<_> = inodes.into_iter().map(|(at, pair)| (at, change_of(old, new, pair))).collect();
    changes.sort_unstable_by_key(|(at, _)| *at);
    changes.into_iter().try_for_each(|(_, change)| change?.map_or(Ok(()), &mut *visit))
}

fn change_of(old: &Fs, new: &Fs, [before, after]: [Option<Inode>; 2]) -> Result<Option<Change>> {
    let with_path = |fs: &Fs, inode: Option<Inode>| {
        inode.map(|inode| fs.path_to(inode.first_link).map(|path| (inode, path))).transpose()
    };
    let (kind, (inode, path)) = match (with_path(old, before)?, with_path(new, after)?) {
        (None, None) => return Ok(None),
        (Some((inode, path)), None) if has_counterpart(old, new, &inode, &path)? => return Ok(None),
        (Some(before), None) => (ChangeKind::Removed, before),
        (None, Some(after)) if has_counterpart(new, old, &after.0, &after.1)? => {
            (ChangeKind::Modified, after)
        }
        (None, Some(after)) => (ChangeKind::Added, after),
        (Some(before), Some((inode, path))) => match i64::from(inode.links) - i64::from(before.0.links) {
            more if more != 0 && inode.file_type != FileType::Directory => (ChangeKind::Linked(more), before),
            _ if path == before.1 => (ChangeKind::Modified, before),
            _ => (ChangeKind::Renamed(path), before),
        },
    };
    let Timestamp { seconds, nanos } = after.unwrap_or(inode).changed;
    Ok(Some(Change { kind, path, file_type: inode.file_type, changed: (seconds, nanos) }))
}

impl Pool {
    /// Visits the files that differ between a snapshot and a later snapshot, or
    /// the dataset, or a clone. The time that it takes follows the difference.
    ///
    /// An encrypted dataset must be unlocked.
    pub fn diff(
        &self,
        from: &SnapshotName,
        to: &Name,
        mut visit: impl FnMut(Change) -> Result<()>,
    ) -> Result<()> {
        if let Name::Dataset(name) = to {
            self.bring_up_to_date(name)?;
        }
        self.inspect(|catalog, view| {
            let earlier = catalog.find_snapshot(from)?;
            let (before, id) = (catalog.snapshot(earlier)?, catalog.find(to.dataset())?);
            volume::check_is_file_system(catalog, id, "has no files to compare")?;
            let dataset = catalog.dataset(id)?;
            let (txg, after): (Txg, _) = match to {
                Name::Dataset(_) => (view.root.txg, dataset.version.clone()),
                Name::Snapshot(name) => catalog
                    .find_snapshot(name)
                    .and_then(|id| Ok((id.txg(), catalog.snapshot(id)?.version)))?,
                Name::Bookmark(_) => return Err(Error::refused(to, "a bookmark holds no files")),
            };
            if !snapshots::is_in_history(catalog, before.dataset, earlier.txg(), id, txg)? {
                return Err(Error::refused(
                    from,
                    format!("it is not an earlier snapshot of '{to}' or of its origin"),
                ));
            }
            let seal = self.unlocked.seal(catalog, id, &dataset)?;
            let open = |version| open_fs(&self.store, version, seal.clone(), Reduction::NONE);
            let (old, new) = (open(&before.version)?, open(&after)?);
            // Items come in key order, and inode 0 holds only a counter.
            let (mut done, mut batch) = (0, Vec::new());
            let reader = NodeReader::new(self.store.vdev.clone(), Some(seal.clone()));
            let walked =
                diff(
                    &reader,
                    Some(&before.version.root),
                    Some(&after.root),
                    |_, difference| match difference {
                        Difference::Item(item) if item.key.object > done => {
                            done = item.key.object;
                            batch.push([named(&old, Ino(done))?, named(&new, Ino(done))?]);
                            if batch.len() < BATCH_INODES {
                                Ok(())
                            } else {
                                visit_batch((&old, &new), &mut batch, &mut visit)
                            }
                        }
                        _ => Ok(()),
                    },
                );
            visit_batch((&old, &new), &mut batch, &mut visit).and(walked)
        })
    }
}
