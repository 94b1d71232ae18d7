//! Finding datasets and snapshots in the catalog.

use crate::crypto::NameHasher;
use crate::format::catalog::{Bookmark, Dataset, Kind, Snapshot};
use crate::format::ids::ObjectId;
use crate::format::{Malformed, Wire};
use crate::name::MAX_LEVELS;
use crate::tree::{Item, Names, Tree};
use crate::{BookmarkName, DatasetName, Error, Name, Result, SnapshotName};

/// The named items of one kind under a catalog object.
pub(crate) fn names<T: Wire>(kind: Kind, object: ObjectId) -> Names<T> {
    Names::new(kind.of(object), NameHasher::public())
}

pub(crate) fn missing(name: &impl ToString) -> Error {
    Error::NoSuchDataset { name: name.to_string() }
}

/// The catalog tree, read as datasets and snapshots.
#[derive(Clone, Copy)]
pub(crate) struct Catalog<'a>(pub &'a Tree);

impl<'a> Catalog<'a> {
    pub(crate) fn try_dataset(self, id: ObjectId) -> Result<Option<Dataset>> {
        self.0.get_as(Kind::Dataset.of(id.checked()?))
    }

    pub(crate) fn dataset(self, id: ObjectId) -> Result<Dataset> {
        Ok(self.try_dataset(id)?.ok_or(Malformed("reference to a dataset"))?)
    }

    pub(crate) fn try_snapshot(self, id: ObjectId) -> Result<Option<Snapshot>> {
        self.0.get_as(Kind::Snapshot.of(id.checked()?))
    }

    pub(crate) fn snapshot(self, id: ObjectId) -> Result<Snapshot> {
        Ok(self
            .try_snapshot(id)?
            .filter(|snapshot| snapshot.previous < Some(id))
            .ok_or(Malformed("reference to a snapshot"))?)
    }

    pub(crate) fn pool_name(self) -> Result<DatasetName> {
        self.name_of(ObjectId::ROOT)
    }

    pub(crate) fn try_find(self, name: &DatasetName) -> Result<Option<ObjectId>> {
        let mut id = ObjectId::ROOT;
        if self.dataset(id)?.name != name.pool() {
            return Ok(None);
        }
        for component in name.components().skip(1) {
            match self.child_called(id, component)? {
                Some(child) => id = child,
                None => return Ok(None),
            }
        }
        Ok(Some(id))
    }

    pub(crate) fn find(self, name: &DatasetName) -> Result<ObjectId> {
        self.try_find(name)?.ok_or_else(|| missing(name))
    }

    pub(crate) fn snapshot_called(self, dataset: ObjectId, short: &str) -> Result<Option<ObjectId>> {
        names(Kind::SnapshotName, dataset).get(self.0, short.as_bytes())
    }

    pub(crate) fn find_snapshot(self, name: &SnapshotName) -> Result<ObjectId> {
        let dataset = self.try_find(name.dataset())?.ok_or_else(|| missing(name))?;
        self.snapshot_called(dataset, name.short())?.ok_or_else(|| missing(name))
    }

    /// The dataset whose files `name` stands for, and which snapshot of it, if any.
    pub(crate) fn find_files(self, name: &Name) -> Result<(ObjectId, Option<ObjectId>)> {
        let snapshot = match name {
            Name::Dataset(_) => None,
            Name::Snapshot(name) => Some(self.find_snapshot(name)?),
            Name::Bookmark(_) => return Err(Error::refused(name, "a bookmark holds no files")),
        };
        Ok((self.find(name.dataset())?, snapshot))
    }

    pub(crate) fn find_bookmark(self, name: &BookmarkName) -> Result<Bookmark> {
        let dataset = self.try_find(name.dataset())?.ok_or_else(|| missing(name))?;
        names(Kind::Bookmark, dataset).get(self.0, name.short().as_bytes())?.ok_or_else(|| missing(name))
    }

    /// A dataset, and then each of its ancestors.
    pub(crate) fn lineage(self, id: ObjectId) -> Result<Vec<(ObjectId, Dataset)>> {
        let (mut lineage, mut next) = (Vec::new(), Some(id));
        while let Some(id) = next {
            if lineage.len() == MAX_LEVELS {
                return Err(Malformed("dataset hierarchy").into());
            }
            let dataset = self.dataset(id)?;
            next = dataset.parent;
            lineage.push((id, dataset));
        }
        Ok(lineage)
    }

    /// The ids of a dataset and of each of its ancestors.
    pub(crate) fn ancestry(self, id: ObjectId) -> Result<Vec<ObjectId>> {
        Ok(self.lineage(id)?.into_iter().map(|(id, _)| id).collect())
    }

    pub(crate) fn child_called(self, parent: ObjectId, component: &str) -> Result<Option<ObjectId>> {
        names(Kind::Child, parent).get(self.0, component.as_bytes())
    }

    pub(crate) fn name_of(self, id: ObjectId) -> Result<DatasetName> {
        let lineage = self.lineage(id)?;
        let components: Vec<_> = lineage.iter().rev().map(|(_, dataset)| dataset.name.as_str()).collect();
        Ok(components.join("/").parse().map_err(|_| Malformed("dataset name"))?)
    }

    pub(crate) fn snapshot_name(self, id: ObjectId) -> Result<SnapshotName> {
        let snapshot = self.snapshot(id)?;
        Ok(self
            .name_of(snapshot.dataset)?
            .snapshot(&snapshot.name)
            .map_err(|_| Malformed("snapshot name"))?)
    }

    /// A dataset and its descendants down to `depth`, parents first.
    pub(crate) fn subtree(
        self,
        id: ObjectId,
        name: &DatasetName,
        depth: usize,
    ) -> Result<Vec<(DatasetName, ObjectId)>> {
        let mut found = vec![(name.clone(), id)];
        let mut seen = std::collections::HashSet::from([id]);
        let (deepest, mut at) = (name.components().count().saturating_add(depth), 0);
        while let Some((name, id)) =
            found.get(at).filter(|(name, _)| name.components().count() < deepest).cloned()
        {
            for child in names::<ObjectId>(Kind::Child, id).all(self.0) {
                let child = child?;
                let name = str::from_utf8(&child.name).ok().and_then(|component| name.child(component).ok());
                let name = name.filter(|_| seen.insert(child.value)).ok_or(Malformed("dataset hierarchy"))?;
                found.push((name, child.value));
            }
            at += 1;
        }
        Ok(found)
    }

    /// The dataset called `name` and, if `recursive`, all below it.
    pub(crate) fn find_all(
        self,
        name: &DatasetName,
        recursive: bool,
    ) -> Result<Vec<(DatasetName, ObjectId)>> {
        self.subtree(self.find(name)?, name, if recursive { usize::MAX } else { 0 })
    }

    /// The ids in an index, from `first` on.
    fn ids(
        self,
        kind: Kind,
        object: ObjectId,
        first: u64,
    ) -> impl Iterator<Item = Result<ObjectId>> + use<'a> {
        let id = |item: Item| ObjectId(item.key.index.min(1 << 60));
        self.0.range(kind.of(object).at(first).onwards()).map(move |item| item.map(id))
    }

    /// A dataset's snapshots, oldest first, after an optional one.
    pub(crate) fn snapshots(
        self,
        dataset: ObjectId,
        after: Option<ObjectId>,
    ) -> impl Iterator<Item = Result<ObjectId>> + use<'a> {
        self.ids(Kind::SnapshotOrder, dataset, after.map_or(0, |id| id.0 + 1))
    }

    pub(crate) fn clones(self, snapshot: ObjectId) -> impl Iterator<Item = Result<ObjectId>> + use<'a> {
        self.ids(Kind::Clone, snapshot, 0)
    }

    /// The encryption root of an encrypted dataset.
    pub(crate) fn encryption_root(self, id: ObjectId, dataset: &Dataset) -> Result<Option<ObjectId>> {
        let Some(encryption) = dataset.encryption else { return Ok(None) };
        let root = self.try_dataset(encryption.root)?.and_then(|root| root.encryption);
        Ok(Some(if root.is_some_and(|root| root.key == encryption.key) { encryption.root } else { id }))
    }

    /// The value of a property that is set on this very object.
    pub(crate) fn local_property(self, object: ObjectId, property: &str) -> Result<Option<String>> {
        names(Kind::Property, object).get(self.0, property.as_bytes())
    }

    /// The nearest setting of a property along a lineage, and how many levels up it is.
    pub(crate) fn inherited_property(
        self,
        lineage: &[(ObjectId, Dataset)],
        property: &str,
    ) -> Result<Option<(usize, String)>> {
        for (levels, (id, _)) in lineage.iter().enumerate() {
            if let Some(value) = self.local_property(*id, property)? {
                return Ok(Some((levels, value)));
            }
        }
        Ok(None)
    }
}
