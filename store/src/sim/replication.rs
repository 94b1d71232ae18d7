//! Two simulated pools that replicate to each other, amid all else that happens to them.

use std::collections::BTreeMap;
use std::io::Cursor;

use fastrand::Rng;

use super::Verdict;
use super::model::{Legal, Model, Object, ROOT, dataset_of};
use super::operation::Operation;
use super::tests::{run_seed, seeds};
use super::world::World;
use crate::format::ids::Guid;
use crate::{Error, Outgoing, Pool, Progress, PropertyValue, ReceiveOptions, Result, Selection, SendOptions};

const MAX_DATASETS: usize = 5;

/// A stream on its way into a pool, and what it holds.
#[derive(Clone)]
pub(super) struct Delivery {
    /// The snapshot that it is to become.
    name: String,
    /// The target's snapshot that it is an increment from.
    base: Option<String>,
    /// The files and the encryption of that snapshot.
    contents: Object,
    options: ReceiveOptions,
    stream: Vec<u8>,
    is_cut: bool,
    /// Whether one side has been re-encrypted since it had the base.
    is_across_lineages: bool,
}

impl std::fmt::Debug for Delivery {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { name, base, options, is_cut, .. } = self;
        write!(f, "{name} from {base:?}, {} bytes, cut: {is_cut}, {options:?}", self.stream.len())
    }
}

impl Delivery {
    pub(super) fn run(&self, pool: &Pool) -> Result<()> {
        pool.receive(
            &self.name.parse()?,
            &self.options,
            Cursor::new(self.stream.clone()),
            &Progress::default(),
            |_| {},
        )
    }

    /// A write that leaves the same bytes is a modification too, which the model cannot see.
    pub(super) fn may_fail_with(&self, error: &Error) -> bool {
        !self.options.force && error.to_string().contains("has been modified")
    }

    /// `None` if it must be refused.
    pub(super) fn apply(&self, model: &mut Model, steps: &mut Vec<Legal>) -> Option<()> {
        let dataset = dataset_of(&self.name);
        (!self.is_cut && !self.is_across_lineages && !model.objects.contains_key(&self.name)).then_some(())?;
        let files = self.contents.files.clone();
        if let Some(base) = &self.base {
            let is_modified = model.objects[dataset].files != model.objects[base].files;
            for later in model.snapshots_of(dataset).iter().rev().take_while(|name| *name != base) {
                let is_cloned = model.objects.values().any(|object| object.origin.as_ref() == Some(later));
                (self.options.force && !is_cloned && model.objects[later].holds.is_empty()).then_some(())?;
                model.remove(later);
                steps.push((&*model).into());
            }
            (self.options.force || !is_modified).then_some(())?;
            model.objects.get_mut(dataset)?.files = files.clone();
        } else if model.objects.insert(dataset.into(), self.contents.clone()).is_some() {
            return None;
        }
        model.objects.values_mut().for_each(|object| object.secrets.0 = None);
        model.snapshots.push(self.name.clone());
        model.objects.insert(self.name.clone(), Object { files, ..Object::default() });
        Some(())
    }
}

/// A property of every dataset and snapshot.
pub(super) fn values(pool: &Pool, property: &str) -> Result<BTreeMap<String, PropertyValue>> {
    let (mut values, property) = (BTreeMap::new(), property.parse()?);
    let everything = Selection { depth: usize::MAX, datasets: true, snapshots: true, bookmarks: false };
    pool.list(&[pool.name().clone().into()], &everything, |entry| {
        values.insert(entry.name().to_string(), entry.get(&property)?.0);
        Ok(())
    })?;
    Ok(values)
}

fn lineage(world: &World, dataset: &str) -> Result<Guid> {
    world.pool.inspect(|catalog, _| Ok(catalog.dataset(catalog.find(&dataset.parse()?)?)?.lineage))
}

fn token(world: &World, dataset: &str) -> Result<Option<String>> {
    Ok(match values(&world.pool, "receive_resume_token")?.remove(dataset) {
        Some(PropertyValue::Text(token)) => Some(token),
        _ => None,
    })
}

/// What has come about in a run.
#[derive(Debug, Default)]
pub(super) struct Counts {
    pub full: u32,
    pub incremental: u32,
    resumed: u32,
    failed: u32,
}

/// Delivers a stream, or its start. True if the snapshot has arrived.
fn deliver(to: &mut World, delivery: &Delivery, outgoing: &Outgoing, rng: &mut Rng) -> Verdict<bool> {
    let mut delivery = Delivery { is_cut: rng.u32(..3) == 0, ..delivery.clone() };
    outgoing.write_to(&mut delivery.stream, &Progress::default())?;
    if delivery.is_cut {
        delivery.stream.truncate(rng.usize(..delivery.stream.len()));
    }
    let (name, before) = (delivery.name.clone(), values(&to.pool, "guid")?);
    to.step_with(|_| Operation::Receive(Box::new(delivery)))?;
    Ok(values(&to.pool, "guid")?.get(&name).is_some_and(|guid| before.get(&name) != Some(guid)))
}

/// Sends a snapshot: as an increment where the pools have an earlier one in common, else in full.
/// True if it has arrived.
pub(super) fn replicate(from: &World, to: &mut World, rng: &mut Rng, counts: &mut Counts) -> Verdict<bool> {
    let (own, theirs) = (values(&from.pool, "guid")?, values(&to.pool, "guid")?);
    let mut increments = Vec::new();
    for snapshot in &from.model.snapshots {
        for earlier in
            from.model.snapshots_of(dataset_of(snapshot)).into_iter().take_while(|name| name != snapshot)
        {
            let copies = theirs.iter().filter(|(_, guid)| **guid == own[&earlier]);
            increments.extend(copies.map(|(copy, _)| (snapshot, Some((earlier.clone(), copy.clone())))));
        }
    }
    let full = rng.choice(&from.model.snapshots).filter(|_| to.model.datasets().count() < MAX_DATASETS);
    let Some((snapshot, bases)) = rng.choice(increments).or(full.map(|snapshot| (snapshot, None))) else {
        return Ok(false);
    };
    let (earlier, base) = bases.unzip();
    let dataset =
        base.as_ref().map_or(format!("{ROOT}/{}", rng.char('p'..='w')), |base| dataset_of(base).into());
    if token(to, &dataset)?.is_some() {
        return to.step_with(|_| Operation::AbortReceive { name: dataset }).map(|()| false);
    }

    let is_encrypted = from.model.objects[dataset_of(snapshot)].is_encrypted;
    let delivery = Delivery {
        name: format!("{dataset}@{}", rng.char('a'..='m')),
        contents: Object {
            files: from.model.objects[snapshot].files.clone(),
            is_encrypted,
            ..Object::default()
        },
        // The model has no place for the dataset that a resumable full stream leaves.
        options: ReceiveOptions {
            force: base.is_some() && rng.u32(..4) > 0,
            resumable: base.is_some() && rng.bool(),
            settings: (!is_encrypted && to.model.objects[ROOT].is_encrypted)
                .then_some("encryption=off".parse()?)
                .into_iter()
                .collect(),
            ..Default::default()
        },
        stream: Vec::new(),
        is_cut: false,
        is_across_lineages: base.is_some() && lineage(from, dataset_of(snapshot))? != lineage(to, &dataset)?,
        base,
    };
    let options = SendOptions { from: earlier.map(|name| name.parse()).transpose()?, ..Default::default() };
    let mut has_arrived = deliver(to, &delivery, &from.pool.send(&snapshot.parse()?, &options)?, rng)?;
    while let Some(token) = token(to, &dataset)?.filter(|_| rng.u32(..4) > 0) {
        has_arrived = deliver(to, &delivery, &from.pool.resume_send(&token.parse()?)?, rng)?;
        counts.resumed += u32::from(has_arrived);
    }
    *match (has_arrived, &delivery.base) {
        (true, None) => &mut counts.full,
        (true, Some(_)) => &mut counts.incremental,
        (false, _) => &mut counts.failed,
    } += 1;
    Ok(has_arrived)
}

#[test]
fn two_pools_replicate_to_each_other_through_cuts_and_crashes() {
    let (mut counts, seeds) = (Counts::default(), seeds(12));
    let is_replay = seeds.start() == seeds.end();
    for seed in seeds {
        run_seed("sim::replication", seed, || {
            let (mut rng, mut worlds) =
                (Rng::with_seed(seed), [World::new(2 * seed)?, World::new(2 * seed + 1)?]);
            for _ in 0..60 {
                worlds.swap(0, rng.usize(..2));
                let [from, to] = &mut worlds;
                (from.is_verbose, to.is_verbose) = (is_replay, is_replay);
                (from.crashes_per_flush, to.crashes_per_flush) = (1, 1);
                from.step()?;
                if rng.bool() {
                    let dataset = rng.choice(from.model.subtree(ROOT, true)).unwrap_or_default();
                    let name = format!("{dataset}@{}", rng.char('0'..='2'));
                    from.perform(&Operation::Snapshot { name, recursive: false }, None, false)?;
                    replicate(from, to, &mut rng, &mut counts)?;
                }
            }
            Ok(())
        });
    }
    println!("{counts:?}");
    let Counts { full, incremental, resumed, failed } = counts;
    assert!(is_replay || [full, incremental, resumed, failed].iter().all(|&count| count > 0));
}
