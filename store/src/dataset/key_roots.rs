//! Passing the role of encryption root, with its `keylocation`, from one dataset to another.

use std::collections::HashMap;

use super::accounting;
use super::catalog::{Catalog, names};
use super::property::Native;
use crate::Result;
use crate::format::catalog::Kind;
use crate::format::ids::ObjectId;
use crate::txn::Txn;

/// The datasets in the hierarchy that name `root` as their encryption root, parents first.
fn users(catalog: Catalog<'_>, root: ObjectId) -> Result<Vec<ObjectId>> {
    let mut users = Vec::new();
    for (_, id) in catalog.find_all(&catalog.pool_name()?, true)? {
        users.extend(catalog.dataset(id)?.encryption.filter(|it| it.root == root).map(|_| id));
    }
    Ok(users)
}

/// Changes a dataset's encryption root from `old` to `new`. If the dataset is `new` itself, it takes over
/// the `keylocation` of `old`.
fn reassign(txn: &mut Txn, id: ObjectId, old: ObjectId, new: ObjectId) -> Result<()> {
    let mut dataset = Catalog(&txn.catalog).dataset(id)?;
    dataset.encryption.iter_mut().for_each(|encryption| encryption.root = new);
    dataset.encryption_is_local = id == new || (dataset.encryption_is_local && id != old);
    accounting::save(txn, id, &dataset)?;
    if id != new {
        return Ok(());
    }
    let (properties, name) = (names(Kind::Property, new), Native::KeyLocation.definition().name);
    match Catalog(&txn.catalog).local_property(old, name)? {
        Some(location) => properties.set(&mut txn.catalog, name.as_bytes(), &location).map(drop),
        None => properties.remove(&mut txn.catalog, name.as_bytes()).map(drop),
    }
}

/// Makes `new` the encryption root of every dataset whose root is `old`.
pub(crate) fn transfer(txn: &mut Txn, old: ObjectId, new: ObjectId) -> Result<()> {
    users(Catalog(&txn.catalog), old)?.into_iter().try_for_each(|id| reassign(txn, id, old, new))
}

/// Has the children of `parent` that are encryption roots of its key inherit that key instead.
pub(crate) fn gather_children(txn: &mut Txn, parent: ObjectId) -> Result<()> {
    let catalog = Catalog(&txn.catalog);
    let above = catalog.dataset(parent)?;
    let Some((above, root)) = above.encryption.zip(catalog.encryption_root(parent, &above)?) else {
        return Ok(());
    };
    for (_, child) in catalog.subtree(parent, &catalog.name_of(parent)?, 1)?.into_iter().skip(1) {
        let catalog = Catalog(&txn.catalog);
        let is_root =
            catalog.dataset(child)?.encryption.is_some_and(|it| it.key == above.key && it.root == child);
        let location = catalog.local_property(child, Native::KeyLocation.definition().name)?;
        if is_root && child != root && location.is_none() {
            transfer(txn, child, root)?;
        }
    }
    Ok(())
}

/// Finds new encryption roots for the datasets that outlive their root `old`, as a promoted clone can. Each
/// one whose parent is not among them becomes a root, and the others take their parent's.
pub(crate) fn bequeath(txn: &mut Txn, old: ObjectId) -> Result<()> {
    let mut roots = HashMap::new();
    for id in users(Catalog(&txn.catalog), old)? {
        let parent = Catalog(&txn.catalog).dataset(id)?.parent;
        let new = parent.and_then(|parent| roots.get(&parent).copied()).unwrap_or(id);
        roots.insert(id, new);
        reassign(txn, id, old, new)?;
    }
    Ok(())
}
