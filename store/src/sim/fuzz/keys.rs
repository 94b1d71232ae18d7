//! Key backups, restored into a pool whose keys are then used and changed.

use std::sync::{Arc, LazyLock};

use super::labels::forge_frame;
use super::specimen::{Running, Specimen, create_dataset};
use super::{Choices, prepare};
use crate::crypto::{MasterKey, slots};
use crate::format::geometry::Geometry;
use crate::format::layout::Layout;
use crate::format::slot::{Backup, Kdf, SlotSet};
use crate::sim::Verdict;
use crate::sim::keys::{secret_of, try_secrets};
use crate::sim::model::secret;
use crate::{DatasetName, KeyOptions, Pool, Result};

const NAME: &str = "tank/secret";

/// A pool, its master key, and the slot sets that its key has had.
static HISTORY: LazyLock<(Specimen, Arc<MasterKey>, Vec<SlotSet>)> = LazyLock::new(|| prepare(history));

fn labelled(label: &str) -> Result<KeyOptions> {
    Ok(KeyOptions { settings: vec!["keyformat=raw".parse()?], label: Some(label.into()), is_recovery: false })
}

fn change_key(pool: &Pool, name: &DatasetName, old: &str, new: &str) -> Result<()> {
    pool.change_key(name, &pool.prove(name, &secret_of(old))?, &secret_of(new), &labelled(new)?)
}

fn history() -> Verdict<(Specimen, Arc<MasterKey>, Vec<SlotSet>)> {
    let running = Running::empty(Geometry::with_units(Layout::MIRROR, 1024, 32), 1)?;
    let (pool, name, mut sets) = (&running.pool, &NAME.parse()?, Vec::new());
    let mut back_up = || -> Verdict<()> {
        sets.extend(Backup::from_file(&pool.backup_key(name)?)?.sets);
        Ok(())
    };
    create_dataset(pool, NAME, &["encryption=on", "keyformat=raw"])?;
    back_up()?;
    for label in ["a", "b", "c", "d", "e"] {
        pool.add_key(name, &secret_of(label), &labelled(label)?)?;
    }
    back_up()?;
    for (old, new) in [("a", "f"), ("b", "g")] {
        change_key(pool, name, old, new)?;
        back_up()?;
    }
    let master = pool.unlocked.get(sets[0].key).ok_or("the key is not loaded")?;
    Ok((running.freeze(), master, sets))
}

fn forge_set(choices: &mut Choices<'_>, set: &mut SlotSet) {
    match choices.below(5) {
        0 => choices.mutate_list(&mut set.slots, |choices, slot| *slot = choices.mutated(slot)),
        1 => set.retired.extend(set.slots.get(choices.below(set.slots.len())).map(|slot| slot.id)),
        2 => set.retired.extend(set.slots.iter().map(|slot| slot.id)),
        3 => set.generation = choices.number(set.generation),
        _ => *set = choices.mutated(set),
    }
}

pub(super) fn run(input: &[u8]) -> Verdict<()> {
    let (choices, (specimen, master, history)) = (&mut Choices(input), &*HISTORY);
    let (flags, steps) = (choices.below(16), [(); 3].map(|()| choices.below(8)));
    let mut sets: Vec<_> = (0..=choices.below(4)).map(|_| choices.pick(history).clone()).collect();
    choices.repeat(if flags & 12 == 12 { 0 } else { 6 }, |choices| -> Verdict<()> {
        choices.mutate_list(&mut sets, forge_set);
        Ok(())
    })?;
    if flags & 1 == 0 {
        // Whoever has had one of the secrets can do this.
        for set in &mut sets {
            *set = slots::sign(master, set.generation, set.slots.clone(), set.retired.clone());
        }
    }
    let mut file = Backup { sets }.to_file();
    if flags & 12 == 12 {
        file = forge_frame(choices, &file, false);
    }

    // A slot may ask for minutes of Argon2id or PBKDF2, so no secret is tried on one that has either.
    let is_cheap = |set: &SlotSet| set.slots.iter().all(|slot| slot.header.kdf == Kdf::HkdfSha256);
    let may_try = Backup::from_file(&file).ok().is_none_or(|backup| backup.sets.iter().all(is_cheap));
    let (pool, name) = (&specimen.open()?.pool, &NAME.parse()?);
    pool.restore_key(name, &file, (may_try && flags & 2 != 0).then(secret).as_ref())?;
    pool.slot_copies(name)?;
    try_secrets(pool, name)?;
    for step in steps.into_iter().filter(|_| may_try) {
        let _ = match step {
            0 => pool.unlock(name, &secret()),
            1 => pool.unlock(name, &secret_of("a")),
            2 => change_key(pool, name, "", "new"),
            3 => change_key(pool, name, "b", "newer"),
            4 => pool.add_key(name, &secret_of("added"), &labelled("added")?).map(drop),
            5 => pool.key_slots(name)?.last().map_or(Ok(()), |slot| pool.remove_key(name, slot)),
            6 => pool.restore_key(name, &pool.backup_key(name)?, None),
            _ => pool.check().map(drop),
        };
    }
    Ok(pool.read(&name.clone().into()).map(drop)?)
}
