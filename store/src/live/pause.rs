//! Standing still while another command changes the dataset, and finding out what it did.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::RwLockWriteGuard;

use super::state::State;
use super::{Live, Node};
use crate::crypto::{MasterKey, Seal};
use crate::dataset::books::Books;
use crate::dataset::catalog::Catalog;
use crate::dataset::lease::Unsealed;
use crate::dataset::log;
use crate::format::ids::Ino;
use crate::format::inode::{Entry, FileType, Kind};
use crate::fs::{Fs, Slot};
use crate::tree::{Difference, Named, NodeReader, Side, diff_past_damage};
use crate::txn::{NextKey, View};
use crate::{Error, Result};

/// What the kernel has cached, and is no longer so.
#[derive(Debug, Default)]
pub(crate) struct Stale {
    pub attributes: Vec<Node>,
    pub contents: Vec<Node>,
    pub names: Vec<Slot>,
}

/// Reads go on meanwhile, and see the files as they were.
pub(crate) struct Paused<'a> {
    live: &'a Live,
    next: NextKey,
    /// The pool as it was.
    view: View,
    _gate: RwLockWriteGuard<'a, ()>,
}

impl Live {
    /// Commits, and holds back every change until [`Paused::resume`].
    pub(crate) fn pause(&self, next: NextKey) -> Result<Paused<'_>> {
        let _gate = self.gate.write();
        self.commit(&mut self.keeper.lock())?;
        Ok(Paused { live: self, next, view: self.store.view()?, _gate })
    }

    /// Whether a change has waited for a pause since this was last asked.
    pub(crate) fn was_held_up(&self) -> bool {
        self.was_held_up.swap(false, SeqCst)
    }

    /// The master key, for another command of the same user.
    pub(crate) fn master_key(&self) -> Option<Arc<MasterKey>> {
        self.state.read().dataset.seal.master()
    }

    /// Works out what the kernel must forget, now that the files are `new`.
    fn compare(&self, old: &State, new: &State) -> Result<Stale> {
        let (mut nodes, mut stale) = (self.nodes.lock(), Stale::default());
        let (mut touched, mut rewritten) = (BTreeSet::new(), BTreeSet::new());
        let reader = NodeReader::new(self.store.volume.clone(), Some(new.dataset.seal.clone()));
        diff_past_damage(&reader, Some(&old.base), Some(&new.base), |side, difference, _| {
            let Difference::Item(item) = difference else { return Ok(()) };
            let ino = Ino(item.key.object);
            if ino != Ino::ROOT && !nodes.known.contains_key(&ino) {
                return Ok(());
            }
            touched.insert(ino);
            if item.key.kind == Kind::Record as u64 {
                rewritten.insert(ino);
            } else if item.key.kind == Kind::Entry as u64 && side == Side::Old {
                let Named { name, value, .. } = Named::<Entry>::decode(item)?;
                stale
                    .names
                    .extend(nodes.known.contains_key(&value.ino).then_some(Slot { directory: ino, name }));
            }
            Ok(())
        })?;
        for ino in touched {
            // With its write-back cache, the kernel trusts its own idea of these for as long as it knows the file.
            let trusted = |fs: &Fs| {
                let inode =
                    fs.try_inode(ino).ok().flatten().filter(|inode| inode.file_type == FileType::File);
                inode.map(|inode| (inode.size, inode.attributes.modified))
            };
            if rewritten.contains(&ino) || trusted(&old.files.fs) != trusted(&new.files.fs) {
                nodes.known.entry(ino).or_default().generation += 1;
                stale.contents.push(Node::new(0, ino)?);
                stale.names.extend(new.files.fs.names_of(ino).unwrap_or_default());
            } else {
                stale.attributes.push(Node::new(0, ino)?);
            }
        }
        Ok(stale)
    }
}

impl Paused<'_> {
    /// Takes up the dataset as it now is, and lets changes go on.
    pub(crate) fn resume(self) -> Stale {
        self.reload().unwrap_or_else(|error| {
            self.live.fail(error);
            Stale::default()
        })
    }

    /// The seal of a dataset that `recrypt` may have changed.
    fn unseal(&self, old: &Unsealed, books: &Books) -> Result<Unsealed> {
        let record = &books.ledger.record;
        let seal = match (&self.next, record.encryption) {
            _ if old.fits(record) => return Ok(old.clone()),
            (NextKey::Plain, None) => Seal::PLAIN,
            (NextKey::Master { bytes }, Some(now)) => {
                Seal::keyed(Arc::new(MasterKey::from_bytes(bytes)), now.cipher)
            }
            _ => return Err(Error::Busy { reason: "its encryption was changed under its mount".into() }),
        };
        Ok(Unsealed::new(old.id, record, seal))
    }

    fn reload(&self) -> Result<Stale> {
        let (live, view) = (self.live, self.live.store.view()?);
        let tree = live.store.pool_tree(view.root.catalog.clone());
        let (catalog, mut stale) = (Catalog(&tree), Stale::default());
        let books = Books::open(catalog, live.dataset)?;
        let (mut chain, mut state) = (live.log.lock(), live.state.write());
        if live.snapshot.is_none() && books.ledger.record.version.root != state.base {
            let dataset = self.unseal(&state.dataset, &books)?;
            let mut new = State::load(&live.store, catalog, dataset, None, live.budget)?;
            let old = live.store.pool_tree(self.view.root.catalog.clone());
            if Catalog(&old).dataset(live.dataset)?.lineage != books.ledger.record.lineage {
                live.snapshots.lock().follow(Catalog(&old), catalog, live.dataset)?;
            } else {
                stale = live.compare(&state, &new)?;
            }
            new.files.begin_journal(live.budget.journal_bytes());
            new.pin = state.pin.is_some().then_some(view);
            *state = new;
        }
        state.configure(&live.store, books.settings);
        let promised_bytes = log::of(catalog, live.dataset)?.map_or(0, |log| log.promised_bytes);
        state.room_bytes = promised_bytes.min(books.quota_room(catalog, 0).unwrap_or(0));
        *chain = log::chain(catalog, live.dataset)?;
        live.nodes.lock().has_strays = books.is_modified(catalog)?;
        live.snapshots.lock().expire(true);
        live.wake();
        Ok(stale)
    }
}
