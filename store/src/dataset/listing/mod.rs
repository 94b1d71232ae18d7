//! Listing datasets, snapshots and bookmarks.

mod context;
mod entry;
mod written;

use std::collections::{BTreeMap, BTreeSet};

pub(crate) use context::{Listening, Listing, Mounted};
pub use entry::{Entry, PropertyValue, Source};

use super::catalog::names;
use crate::format::catalog::{Bookmark, Kind};
use crate::format::ids::ObjectId;
use crate::{DatasetName, Error, Name, Result};
use entry::Object;

/// What a listing takes in, beneath the names that it is given.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Selection {
    /// How many levels to descend. A snapshot is one level below its dataset.
    pub depth: usize,
    /// Whether to list datasets, which are file systems and volumes.
    pub datasets: bool,
    /// Whether to list snapshots.
    pub snapshots: bool,
    /// Whether to list bookmarks.
    pub bookmarks: bool,
}

/// What is to be listed of one dataset.
#[derive(Default)]
struct Wanted {
    itself: bool,
    all_snapshots: bool,
    all_bookmarks: bool,
    snapshots: BTreeSet<ObjectId>,
    bookmarks: Vec<String>,
}

impl Listing<'_> {
    /// Visits datasets bytewise by name, each followed by its snapshots and then its bookmarks, oldest first.
    pub(crate) fn visit(
        self,
        names: &[Name],
        selection: &Selection,
        visit: &mut dyn FnMut(&Entry<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut wanted: BTreeMap<(DatasetName, ObjectId), Wanted> = BTreeMap::new();
        for name in names {
            let own = || Ok::<_, Error>((name.dataset().clone(), self.catalog.find(name.dataset())?));
            match name {
                Name::Snapshot(snapshot) => {
                    let id = self.catalog.find_snapshot(snapshot)?;
                    wanted.entry(own()?).or_default().snapshots.insert(id);
                }
                Name::Bookmark(bookmark) => {
                    self.catalog.find_bookmark(bookmark)?;
                    wanted.entry(own()?).or_default().bookmarks.push(bookmark.short().into());
                }
                Name::Dataset(top) => {
                    for found in self.catalog.subtree(own()?.1, top, selection.depth)? {
                        let has_room_below =
                            found.0.components().count() - top.components().count() < selection.depth;
                        let wanted = wanted.entry(found).or_default();
                        wanted.itself |= selection.datasets;
                        wanted.all_snapshots |= selection.snapshots && has_room_below;
                        wanted.all_bookmarks |= selection.bookmarks && has_room_below;
                    }
                }
            }
        }
        wanted.iter().try_for_each(|((name, id), wanted)| self.visit_dataset(name, *id, wanted, visit))
    }

    fn visit_dataset(
        self,
        name: &DatasetName,
        id: ObjectId,
        wanted: &Wanted,
        visit: &mut dyn FnMut(&Entry<'_>) -> Result<()>,
    ) -> Result<()> {
        let lineage = self.catalog.lineage(id)?;
        let mut visit = |name, object| visit(&Entry { listing: self, lineage: &lineage, name, object });
        if wanted.itself {
            visit(name.clone().into(), Object::Dataset)?;
        }
        let snapshots: Box<dyn Iterator<Item = Result<ObjectId>>> = match wanted.all_snapshots {
            true => Box::new(self.catalog.snapshots(id, None)),
            false => Box::new(wanted.snapshots.iter().copied().map(Ok)),
        };
        for id in snapshots {
            let id = id?;
            let snapshot = self.catalog.snapshot(id)?;
            if snapshot.is_hidden {
                continue;
            }
            visit(name.snapshot(&snapshot.name)?.into(), Object::Snapshot(id, Box::new(snapshot)))?;
        }
        if wanted.all_bookmarks || !wanted.bookmarks.is_empty() {
            let mut bookmarks =
                names::<Bookmark>(Kind::Bookmark, id).all(self.catalog.0).collect::<Result<Vec<_>>>()?;
            bookmarks.sort_by(|a, b| (a.value.txg, &a.name).cmp(&(b.value.txg, &b.name)));
            for bookmark in bookmarks {
                let short = String::from_utf8_lossy(&bookmark.name).into_owned();
                if wanted.all_bookmarks || wanted.bookmarks.contains(&short) {
                    visit(
                        Name::Bookmark(format!("{name}#{short}").parse()?),
                        Object::Bookmark(bookmark.value),
                    )?;
                }
            }
        }
        Ok(())
    }
}
