//! The operations that the simulator performs: choosing one, and running it on a pool.

use fastrand::Rng;

use super::Verdict;
use super::files::Edit;
use super::keys::KeyChange;
use super::model::{Model, ROOT, dataset_of, secret};
use super::recrypt::{Reencryption, is_busy};
use super::replication::Delivery;
use crate::{
    Cipher, DatasetOptions, DestroyOptions, Error, Fault, Pool, Progress, Result, ScrubOptions, Setting,
    SnapshotName, SnapshotSelector,
};

/// How large a simulated pool's contents get.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scale {
    pub datasets: usize,
    pub snapshots: usize,
    pub file_bytes: usize,
    pub edits: usize,
}

#[derive(Clone, Debug)]
pub(super) enum Operation {
    /// `encryption` is `off`, a cipher for a new encryption root, or inherited.
    Create {
        name: String,
        encryption: Option<&'static str>,
    },
    Destroy {
        name: String,
        options: DestroyOptions,
    },
    Rename {
        old: String,
        new: String,
    },
    /// No value clears the property.
    Set {
        name: String,
        property: &'static str,
        value: Option<String>,
    },
    Edit {
        name: String,
        edits: Vec<Edit>,
    },
    Snapshot {
        name: String,
        recursive: bool,
    },
    /// From one snapshot to another of the same dataset.
    DestroySnapshots {
        first: String,
        last: String,
        dependents: bool,
    },
    Rollback {
        name: String,
        options: DestroyOptions,
    },
    Clone {
        origin: String,
        name: String,
    },
    Promote {
        name: String,
    },
    Hold {
        name: String,
        is_placed: bool,
    },
    Bookmark {
        snapshot: String,
        is_placed: bool,
    },
    Scrub,
    /// `following.rs` chooses these two. The first renames the namesakes in descendants too.
    RenameSnapshots {
        old: String,
        short: String,
    },
    DeferDestroy {
        name: String,
    },
    /// These two take a look at the pool's keys, so files of their own choose them.
    Key(KeyChange),
    Recrypt(Reencryption),
    /// These two take a second pool, so `replication.rs` chooses them.
    Receive(Box<Delivery>),
    AbortReceive {
        name: String,
    },
}

pub(super) const HOLD_TAG: &str = "keep";
pub(super) const BOOKMARK: &str = "mark";

pub(super) fn random_setting(rng: &mut Rng) -> (&'static str, Option<String>) {
    let size = rng.u64(64 << 10..600 << 10).to_string();
    let (property, value) = match rng.u32(..16) {
        0..2 => ("sim:note", (0..rng.usize(1..700)).map(|_| rng.alphabetic()).collect()),
        2..5 => ("compression", ["off", "lz4", "zstd-1"][rng.usize(..3)].into()),
        5 => ("readonly", ["on", "off", "off"][rng.usize(..3)].into()),
        6 => ("quota", size),
        7 => ("refquota", size),
        8..11 => ("dedup", ["on", "off"][rng.usize(..2)].into()),
        11..14 => ("copies", rng.u32(1..=3).to_string()),
        14 => ("refreservation", size),
        _ => ("reservation", size),
    };
    (property, Some(value).filter(|_| rng.u32(..3) > 0))
}

pub(super) fn random_edits(
    rng: &mut Rng,
    model: &Model,
    name: String,
    file_bytes: usize,
    most: usize,
) -> Operation {
    let (mut files, mut edits) = (model.objects[&name].files.clone(), Vec::new());
    let (count, only_removes) = (rng.usize(1..=most), !files.is_empty() && rng.u32(..4) == 0);
    while edits.len() < count && !(only_removes && files.is_empty()) {
        let edit = Edit::random(rng, &files, file_bytes);
        if (edit.is_removal() || !only_removes) && (edit.predict(&mut files).is_some() || rng.u32(..30) == 0)
        {
            edits.push(edit);
        }
    }
    Operation::Edit { name, edits }
}

impl Operation {
    /// Any operation that needs no second pool. All of `pool` must have been read.
    pub(super) fn any(rng: &mut Rng, pool: &Pool, model: &Model, scale: &Scale) -> Self {
        let luck = rng.u32(..16);
        let recrypt = (luck < 5).then(|| Reencryption::random(rng, pool, model, luck == 0));
        let recrypt = recrypt.and_then(|recrypt| recrypt.expect("the pool has been read"));
        recrypt.map_or_else(|| Self::ordinary(rng, pool, model, scale), Self::Recrypt)
    }

    /// The same, but never a `recrypt`.
    pub(super) fn ordinary(rng: &mut Rng, pool: &Pool, model: &Model, scale: &Scale) -> Self {
        let key_change = (rng.u32(..10) == 0).then(|| KeyChange::random(rng, pool));
        match key_change.and_then(|change| change.expect("the pool has been read")) {
            Some(change) => Self::Key(change),
            None => Self::random(rng, model, scale),
        }
    }

    /// Names come from a small set, so that some operations collide and must be refused.
    pub(super) fn random(rng: &mut Rng, model: &Model, scale: &Scale) -> Self {
        let datasets: Vec<_> = model.datasets().cloned().collect();
        let (has_room, is_crowded) =
            (datasets.len() < scale.datasets, model.snapshots.len() >= scale.snapshots);
        loop {
            let [name, parent] = [(); 2].map(|()| datasets[rng.usize(..datasets.len())].clone());
            let new = format!("{}/{}", if rng.bool() { ROOT } else { &parent }, rng.char('p'..='s'));
            let short = rng.char('0'..='7');
            let options = DestroyOptions {
                recursive: rng.u32(..4) > 0,
                dependents: rng.bool(),
                dry_run: false,
                defer: false,
            };
            let is_clone = model.objects[&name].origin.is_some();
            return match (rng.u32(..41), rng.choice(&model.snapshots).cloned()) {
                (0..14, _) => random_edits(rng, model, name, scale.file_bytes, scale.edits),
                (14..17, _) if has_room => {
                    let cipher = Cipher::ALL[rng.usize(..Cipher::ALL.len())].name();
                    Self::Create { name: new, encryption: [None, Some("off"), Some(cipher)][rng.usize(..3)] }
                }
                (17..19, _) if name != ROOT || rng.u32(..8) == 0 => Self::Destroy { name, options },
                (19, _) if name != ROOT => Self::Rename { old: name, new },
                (20, Some(old)) => Self::Rename { new: format!("{}@{short}", dataset_of(&old)), old },
                (21..23, _) => {
                    let (property, value) = random_setting(rng);
                    Self::Set { name, property, value }
                }
                (23..29, _) if !is_crowded => {
                    Self::Snapshot { name: format!("{name}@{short}"), recursive: rng.u32(..4) == 0 }
                }
                (29..32, Some(first)) => {
                    let last = rng.choice(model.snapshots_of(dataset_of(&first))).filter(|_| rng.bool());
                    let last = last.unwrap_or_else(|| first.clone());
                    Self::DestroySnapshots { first, last, dependents: rng.u32(..4) == 0 }
                }
                (32, Some(name)) => Self::Rollback { name, options },
                (33..36, Some(origin)) if has_room => Self::Clone { origin, name: new },
                (36..38, _) if is_clone => Self::Promote { name },
                (38, Some(name)) => {
                    let held = model.objects.iter().find(|(_, object)| !object.holds.is_empty());
                    Self::Hold {
                        name: held.map_or(name, |(held, _)| held.clone()),
                        is_placed: held.is_none(),
                    }
                }
                (39, Some(snapshot)) => Self::Bookmark { snapshot, is_placed: rng.bool() },
                (40, _) => Self::Scrub,
                _ => continue,
            };
        }
    }

    /// Whether it must work in a pool that is full.
    pub(super) fn frees_space(&self) -> bool {
        match self {
            Self::Edit { edits, .. } => edits.iter().all(Edit::is_removal),
            Self::AbortReceive { .. } => true,
            Self::Key(change) => change.must_fit(),
            Self::Recrypt(recrypt) => recrypt.must_fit(),
            Self::Hold { is_placed, .. } | Self::Bookmark { is_placed, .. } => !is_placed,
            _ => matches!(self, Self::Destroy { .. } | Self::DestroySnapshots { .. } | Self::Rollback { .. }),
        }
    }

    /// Whether `error` is a fair refusal, by a sound pool that has room. `is_valid` is the model's view.
    pub(super) fn may_be_refused(&self, pool: &Pool, error: &Error, is_valid: bool) -> Verdict<bool> {
        Ok(match error {
            Error::Damaged(_)
            | Error::Aborted
            | Error::Device { .. }
            | Error::Truncated { .. }
            | Error::Bucket { .. } => false,
            _ => !is_valid || is_busy(pool, error)? || self.may_fail_with(error),
        })
    }

    /// Whether `error` rests on something that the model leaves out: sizes and encryption roots.
    pub(super) fn may_fail_with(&self, error: &Error) -> bool {
        match (self, error) {
            (Self::Set { property, value, .. }, Error::InvalidProperty { .. }) => {
                is_limit(property) && value.is_some()
            }
            (Self::Snapshot { .. }, Error::Refused { reason, .. }) => reason.contains("refreservation"),
            (Self::Recrypt(_), _) => Reencryption::may_fail_with(error),
            (Self::Key(_), _) => KeyChange::may_fail_with(error),
            (Self::Receive(delivery), _) => delivery.may_fail_with(error),
            (Self::Rename { .. }, Error::Refused { reason, .. }) => reason.contains("encryption root"),
            _ => false,
        }
    }

    pub(super) fn run(&self, pool: &Pool) -> Result<()> {
        match self {
            Self::Create { name, encryption } => {
                let mut settings = Vec::<Setting>::new();
                if let Some(value) = encryption {
                    settings.push(format!("encryption={value}").parse()?);
                    settings.extend((*value != "off").then_some("keyformat=raw".parse()?));
                }
                let options = DatasetOptions { settings, ..Default::default() };
                pool.create_dataset(&name.parse()?, &options, Some(&secret()))
            }
            Self::Destroy { name, options } => pool.destroy_dataset(&name.parse()?, options).map(drop),
            Self::Rename { old, new } => pool.rename(&old.parse()?, &new.parse()?, false),
            Self::Set { name, property, value: None } if !is_limit(property) => {
                pool.inherit(&name.parse()?, &property.parse()?, false)
            }
            Self::Set { name, property, value } => {
                let setting = format!("{property}={}", value.as_deref().unwrap_or("none"));
                pool.set(&name.parse()?, &[setting.parse()?])
            }
            Self::Edit { name, edits } => {
                let open = if self.frees_space() { Pool::write_to_remove } else { Pool::write };
                let mut writer = open(pool, &name.parse()?)?;
                for edit in edits {
                    if let Err(error) = edit.run(&mut writer) {
                        // A failed call changes nothing, so what came before it may be committed.
                        let _ = (!edit.is_piecemeal()).then(|| writer.commit());
                        return Err(error);
                    }
                }
                writer.commit()
            }
            Self::Snapshot { name, recursive } => pool.snapshot(&[name.parse()?], *recursive, &[]),
            Self::DestroySnapshots { first, last, dependents } => {
                let (first, last): (SnapshotName, SnapshotName) = (first.parse()?, last.parse()?);
                let range = SnapshotSelector::Range {
                    first: Some(first.short().into()),
                    last: Some(last.short().into()),
                };
                let options = DestroyOptions { dependents: *dependents, ..Default::default() };
                pool.destroy_snapshots(first.dataset(), &[range], &options).map(drop)
            }
            Self::Rollback { name, options } => pool.rollback(&name.parse()?, options),
            Self::Clone { origin, name } => {
                pool.clone_snapshot(&origin.parse()?, &name.parse()?, &DatasetOptions::default())
            }
            Self::Scrub => match pool.scrub(&ScrubOptions { decrypt: true }, &Progress::default())? {
                report if report.has_damage() => Err(Fault::Checksum.into()),
                report => report.unsaved.map_or(Ok(()), Err),
            },
            Self::RenameSnapshots { old, short } => {
                pool.rename_snapshots(&old.parse()?, &format!("{}@{short}", dataset_of(old)).parse()?)
            }
            Self::DeferDestroy { name } => {
                let (name, options): (SnapshotName, _) =
                    (name.parse()?, DestroyOptions { defer: true, ..Default::default() });
                pool.destroy_snapshots(
                    name.dataset(),
                    &[SnapshotSelector::One(name.short().into())],
                    &options,
                )
                .map(drop)
            }
            Self::Key(change) => change.run(pool),
            Self::Recrypt(recrypt) => recrypt.run(pool),
            Self::Receive(delivery) => delivery.run(pool),
            Self::AbortReceive { name } => pool.abort_receive(&name.parse()?),
            Self::Promote { name } => pool.promote(&name.parse()?),
            Self::Hold { name, is_placed: true } => pool.hold(HOLD_TAG, &name.parse()?, false),
            Self::Hold { name, is_placed: false } => pool.release(HOLD_TAG, &name.parse()?, false),
            Self::Bookmark { snapshot, is_placed } => {
                let name = format!("{}#{BOOKMARK}", dataset_of(snapshot)).parse()?;
                if *is_placed {
                    pool.bookmark(&snapshot.parse()?, &name)
                } else {
                    pool.destroy_bookmark(&name)
                }
            }
        }
    }
}

fn is_limit(property: &str) -> bool {
    matches!(property, "quota" | "refquota" | "reservation" | "refreservation")
}
