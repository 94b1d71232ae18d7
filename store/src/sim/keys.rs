//! Changes to keys, alone and amid replication.
//!
//! Every secret is new, and is made from its slot's label.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::Verdict;
use super::model::{Model, ROOT, secret};
use super::operation::Operation;
use super::replication::{Counts, replicate};
use super::tests::{run_seed, seeds};
use super::world::World;
use crate::format::ids::KeyId;
use crate::{DatasetName, Error, KeyOptions, Pool, Result, Secret};

type Labels = BTreeSet<String>;

/// The secrets that open a dataset. Once a stream has come they are not predicted, and compare equal to any.
#[derive(Clone, Debug, Default, Eq)]
pub(super) struct Secrets(pub Option<Labels>);

impl PartialEq for Secrets {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_ref().zip(other.0.as_ref()).is_none_or(|(own, other)| own == other)
    }
}

impl Secrets {
    /// Those of a new encryption root.
    pub(super) fn first() -> Self {
        Self(Some([String::new()].into()))
    }
}

pub(super) fn secret_of(label: &str) -> Secret {
    if label.is_empty() { secret() } else { Secret::new(format!("{label:32}")) }
}

/// Unlocks a dataset with each of its secrets in turn, and says which worked. It writes nothing.
pub(super) fn try_secrets(pool: &Pool, name: &DatasetName) -> Result<Labels> {
    let (mut working, slots) = (Labels::new(), pool.key_slots(name)?);
    // Only a forged slot stretches its secret, and that may take minutes.
    if slots.iter().any(|slot| slot.kdf_cost.is_some() || slot.pbkdf2_iterations.is_some()) {
        return Ok(working);
    }
    for slot in slots {
        match pool.prove(name, &secret_of(&slot.label)) {
            Err(Error::WrongKey { .. }) => {}
            proof => working.extend(proof.map(|_| Some(slot.label))?),
        }
    }
    Ok(working)
}

/// The encrypted datasets, by key.
fn by_key(pool: &Pool) -> Result<BTreeMap<[u8; 16], Vec<DatasetName>>> {
    pool.inspect(|catalog, _| {
        let mut found = BTreeMap::<_, Vec<_>>::new();
        for (name, id) in catalog.find_all(pool.name(), true)? {
            if let Some(KeyId(key)) = catalog.dataset(id)?.encryption.map(|encryption| encryption.key) {
                found.entry(key).or_default().push(name);
            }
        }
        Ok(found)
    })
}

#[derive(Clone, Debug)]
enum Action {
    Change { old: String, new: String },
    Add { new: String },
    Remove { old: String },
    Unlock { with: String },
    Restore,
}

#[derive(Clone, Debug)]
pub(super) struct KeyChange {
    root: DatasetName,
    /// Every dataset under its key.
    sharers: Vec<DatasetName>,
    action: Action,
}

impl KeyChange {
    /// `None` if nothing is encrypted.
    pub(super) fn random(rng: &mut Rng, pool: &Pool) -> Result<Option<Self>> {
        let Some(sharers) = rng.choice(by_key(pool)?.into_values()) else { return Ok(None) };
        let root = pool.encryption_root(&sharers[rng.usize(..sharers.len())])?.expect("it is encrypted");
        let old = rng.choice(try_secrets(pool, &root)?).expect("the dataset has been read");
        let new = format!("{:x}", rng.u64(..));
        let action = match rng.u32(..10) {
            0..3 => Action::Change { old, new },
            3..6 => Action::Add { new },
            6 => Action::Remove { old },
            7 => Action::Restore,
            _ => Action::Unlock { with: old },
        };
        Ok(Some(Self { root, sharers, action }))
    }

    fn revoked(&self) -> Option<&String> {
        match &self.action {
            Action::Change { old, .. } | Action::Remove { old } => Some(old),
            _ => None,
        }
    }

    /// A secret must be revocable in a pool that is full.
    pub(super) fn must_fit(&self) -> bool {
        self.revoked().is_some()
    }

    /// Where secrets are not predicted, neither are these limits.
    pub(super) fn may_fail_with(error: &Error) -> bool {
        ["the last key slot", "slots are in use"].iter().any(|limit| error.to_string().contains(limit))
    }

    pub(super) fn run(&self, pool: &Pool) -> Result<()> {
        let root = &self.root;
        let settings = vec!["keyformat=raw".parse()?];
        let labelled =
            |label: &String| KeyOptions { settings, label: Some(label.clone()), is_recovery: false };
        match &self.action {
            Action::Change { old, new } => {
                pool.change_key(root, &pool.prove(root, &secret_of(old))?, &secret_of(new), &labelled(new))
            }
            Action::Add { new } => pool.add_key(root, &secret_of(new), &labelled(new)).map(drop),
            Action::Remove { old } => {
                let slot = pool.key_slots(root)?.into_iter().find(|slot| slot.label == *old);
                pool.remove_key(root, &slot.ok_or_else(|| Error::refused(root, "the slot is gone"))?)
            }
            Action::Unlock { with } => pool.unlock(root, &secret_of(with)),
            Action::Restore => pool.restore_key(root, &pool.backup_key(root)?, None),
        }
    }

    /// `None` if it must be refused.
    pub(super) fn apply(&self, model: &mut Model) -> Option<()> {
        self.sharers.iter().try_for_each(|name| {
            let Some(labels) = &mut model.objects.get_mut(name.as_str())?.secrets.0 else { return Some(()) };
            labels.retain(|label| Some(label) != self.revoked());
            if let Action::Change { new, .. } | Action::Add { new } = &self.action {
                labels.insert(new.clone());
            }
            (1..=8).contains(&labels.len()).then_some(())
        })
    }
}

/// What opens the one key of a world.
fn working(world: &World) -> Result<Labels> {
    let name = by_key(&world.pool)?.into_values().flatten().next();
    name.map_or(Ok(Labels::new()), |name| try_secrets(&world.pool, &name))
}

/// Both pools change one key at will. Every step also reads every snapshot with a secret that works.
#[test]
fn replication_keeps_every_current_secret_and_revives_none() {
    let (mut counts, mut changes) = (Counts::default(), 0);
    for seed in seeds(8) {
        run_seed("sim::keys", seed, || -> Verdict<()> {
            let (mut rng, mut revoked) = (Rng::with_seed(seed), Labels::new());
            let mut sides =
                [(World::new(2 * seed)?, Labels::new()), (World::new(2 * seed + 1)?, Labels::new())];
            sides.iter_mut().for_each(|(world, _)| world.crashes_per_flush = 1);
            for (name, encryption) in [("p", Some("aes-256-gcm")), ("p/q", None)] {
                let create = Operation::Create { name: format!("{ROOT}/{name}"), encryption };
                sides[0].0.perform(&create, None, false)?;
            }
            for _ in 0..50 {
                sides.swap(0, rng.usize(..2));
                let [(from, _), (to, gone)] = &mut sides;
                let (before, mut due) = (working(to)?, Labels::new());
                let change = KeyChange::random(&mut rng, &to.pool)?;
                // A restore revives secrets on purpose.
                if let Some(change) =
                    change.filter(|it| rng.u32(..3) > 0 && !matches!(it.action, Action::Restore))
                {
                    revoked.extend(change.revoked().cloned());
                    if let Action::Unlock { with } = &change.action {
                        due.insert(with.clone());
                    }
                    to.step_with(|_| Operation::Key(change))?;
                    changes += u32::from(working(to)? != before);
                } else if let Some(dataset) =
                    rng.choice(by_key(&from.pool)?.into_values().flatten().collect::<Vec<_>>())
                {
                    let name = format!("{dataset}@{}", rng.char('0'..='3'));
                    from.perform(&Operation::Snapshot { name, recursive: false }, None, false)?;
                    if replicate(from, to, &mut rng, &mut counts)? {
                        due.extend(&working(from)? - &revoked);
                    }
                }
                let after = working(to)?;
                due.extend(&before - &revoked);
                assert!(after.is_superset(&due), "{due:?} should open it, and {after:?} do");
                assert!(after.is_disjoint(gone), "{gone:?} were gone, and {after:?} open it");
                gone.extend(&before - &after);
            }
            Ok(())
        });
    }
    assert!(
        seeds(8).count() == 1 || (changes > 50 && counts.full > 0 && counts.incremental > 0),
        "{changes}, {counts:?}"
    );
}
