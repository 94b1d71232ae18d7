//! A replica that follows a seeded history of its sender, through recursive increments that are cut and crash.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Cursor;
use std::sync::Arc;

use fastrand::Rng;

use super::Verdict;
use super::disk::Disk;
use super::files::is_within;
use super::model::{Model, Object, ROOT, dataset_of};
use super::operation::{Operation, random_edits, random_setting};
use super::replication::values;
use super::tests::{number_from_env, run_seed, seeds};
use super::world::World;
use crate::tree::Limits;
use crate::{
    DestroyOptions, Pool, Progress, PropertyValue, ReceiveEvent, ReceiveOptions, Result, SendOptions,
};

/// The dataset that is replicated. It has the same name in both pools.
const TOP: &str = "tank/top";
const ROUNDS: usize = 6;
const MAX_DATASETS: usize = 8;

/// What a history keeps to, and so how closely the replica can follow it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Regime {
    /// Every increment has its intermediates, and nothing crosses the edge of the tree. The replica equals the sender.
    Complete,
    /// Increments may leave out intermediates, and those are never cloned. The replica lacks them, and nothing else.
    Sparse,
    /// Anything goes. The replica has the sender's datasets, files and properties, and only snapshots of the sender's.
    Open,
}

/// What has come about in a run, by the name of its event.
type Counts = BTreeMap<String, u32>;

struct Replica {
    disk: Arc<Disk>,
    pool: Pool,
    limits: Limits,
    /// The guid and the `createtxg` of each dataset on which `sim:note` has been set locally. A dataset changes
    /// its guid, and keeps its local values, when it comes to stand for a clone that the sender has promoted.
    overridden: Vec<(u64, Option<u64>)>,
}

impl Replica {
    /// The `createtxg` of the dataset called `name`, if there is one.
    fn created(&self, name: &str) -> Option<u64> {
        let name = name.parse().ok()?;
        self.pool.inspect(|catalog, _| catalog.try_find(&name)).ok()?.map(|id| id.0)
    }

    fn find_override(&self, name: &str, guid: u64) -> Option<usize> {
        let txg = self.created(name);
        self.overridden.iter().position(|it| it.0 == guid || it.1 == txg)
    }
}

struct Run {
    rng: Rng,
    regime: Regime,
    sender: World,
    replica: Replica,
    /// The guid of the top's snapshot that was last replicated.
    base: Option<u64>,
    /// The guids of the snapshots that an increment has passed over.
    passed_over: BTreeSet<u64>,
}

fn guids(pool: &Pool) -> Result<BTreeMap<String, u64>> {
    let number = |value| if let PropertyValue::Number(guid) = value { guid } else { 0 };
    Ok(values(pool, "guid")?.into_iter().map(|(name, value)| (name, number(value))).collect())
}

fn is_replicated(name: &str) -> bool {
    is_within(dataset_of(name), TOP)
}

impl Replica {
    fn boot(&mut self, disk: Arc<Disk>) -> Verdict<()> {
        self.pool = Pool::open_on(disk.share(), self.limits)?;
        self.pool.set_threads(1);
        self.disk = disk;
        self.check()
    }

    fn check(&self) -> Verdict<()> {
        let report = self.pool.check()?;
        if report.is_clean() { Ok(()) } else { Err(format!("the check found {report:?}").into()) }
    }

    fn receive(&self, options: &ReceiveOptions, stream: &[u8]) -> (Vec<String>, Result<()>) {
        let (mut events, target) = (Vec::new(), TOP.parse().expect("a name"));
        // The id in a name that is set aside is not the same in a dry run.
        let note = |event: ReceiveEvent| {
            let text = format!("{event:?}");
            let parts =
                text.split("-replaced-").map(|part| part.trim_start_matches(|c: char| c.is_ascii_digit()));
            events.push(parts.collect::<Vec<_>>().join("-replaced"));
        };
        let outcome = self.pool.receive_reporting(
            &target,
            options,
            Cursor::new(stream.to_vec()),
            &Progress::default(),
            note,
        );
        (events, outcome)
    }
}

impl Run {
    fn new(seed: u64, is_verbose: bool) -> Verdict<Self> {
        let (mut sender, World { disk, pool, limits, .. }) =
            (World::roomy(2 * seed)?, World::roomy(2 * seed + 1)?);
        (sender.crashes_per_flush, sender.is_verbose) = (0, is_verbose);
        let encryption = (seed % 2 == 1).then_some("aes-128-gcm");
        sender.perform(&Operation::Create { name: TOP.into(), encryption }, None, false)?;
        Ok(Self {
            rng: Rng::with_seed(seed),
            regime: [Regime::Complete, Regime::Sparse, Regime::Open][seed as usize % 3],
            sender,
            replica: Replica { disk, pool, limits, overridden: Vec::new() },
            base: None,
            passed_over: BTreeSet::new(),
        })
    }

    /// Names come from a small set, so that they are swapped and used again.
    fn choose(&mut self, guids: &BTreeMap<String, u64>) -> Option<Operation> {
        let (rng, model) = (&mut self.rng, &self.sender.model);
        let is_allowed = |name: &&String| self.regime == Regime::Open || is_replicated(name);
        let datasets: Vec<_> = model.datasets().filter(is_allowed).cloned().collect();
        let (name, parent) = (rng.choice(&datasets)?.clone(), rng.choice(&datasets)?.clone());
        let snapshot = rng.choice(model.snapshots.iter().filter(is_allowed).collect::<Vec<_>>()).cloned();
        let new = format!("{}/{}", if rng.bool() { TOP } else { &parent }, rng.char('p'..='r'));
        let (short, has_room) = (rng.char('0'..='3'), datasets.len() < MAX_DATASETS);
        let (is_movable, options) = (
            name != TOP && name != ROOT,
            DestroyOptions { dependents: rng.bool(), recursive: true, ..Default::default() },
        );
        Some(match rng.u32(..32) {
            0..5 => random_edits(rng, model, name, 9000, 3),
            5..8 if has_room => Operation::Create {
                name: new,
                encryption: [None, None, Some("off"), Some("aes-256-ccm")][rng.usize(..4)],
            },
            8 if is_movable => Operation::Destroy { name, options },
            9..13 if is_movable => Operation::Rename { old: name, new },
            13 => Operation::Rename {
                new: format!("{}@{short}", dataset_of(snapshot.as_ref()?)),
                old: snapshot?,
            },
            14 => Operation::RenameSnapshots { old: snapshot?, short: short.into() },
            15..18 => {
                let (property, value) = random_setting(rng);
                // A dataset that takes no writes, or has no room for a snapshot, would end the history.
                let value =
                    value.map(|value| if property.ends_with("quota") { format!("{value}0") } else { value });
                Operation::Set { name, property, value }
            }
            18..21 => Operation::Snapshot { name: format!("{name}@{short}"), recursive: rng.u32(..4) == 0 },
            21 => {
                Operation::DestroySnapshots { first: snapshot.clone()?, last: snapshot?, dependents: false }
            }
            22 => Operation::DeferDestroy { name: snapshot? },
            23 => Operation::Rollback { name: snapshot?, options },
            24..27 if has_room => {
                let is_clonable =
                    |name: &String| self.regime != Regime::Sparse || !self.passed_over.contains(&guids[name]);
                Operation::Clone { origin: snapshot.filter(is_clonable)?, name: new }
            }
            27..31 => {
                let clones = datasets.iter().filter(|name| model.objects[*name].origin.is_some());
                Operation::Promote { name: rng.choice(clones.collect::<Vec<_>>())?.clone() }
            }
            31 => {
                let name = snapshot.filter(|name| Some(guids[name]) != self.base)?;
                Operation::Hold { is_placed: model.objects[&name].holds.is_empty(), name }
            }
            _ => return None,
        })
    }

    fn change_sender(&mut self) -> Verdict<()> {
        let (mut left, mut known) = (self.rng.usize(1..14), guids(&self.sender.pool)?);
        while left > 0 {
            let Some(operation) = self.choose(&known) else { continue };
            // The base is held, which keeps the top too, unless a promotion has given the base to another dataset.
            let outcome = self.sender.model.predict(&operation).outcome;
            if outcome.is_some_and(|model| model.objects.contains_key(TOP)) {
                // The other simulations crash the other operations.
                let is_crashed =
                    matches!(operation, Operation::DeferDestroy { .. } | Operation::RenameSnapshots { .. })
                        || self.sender.model.objects.values().any(|object| object.is_deferred);
                self.sender.crashes_per_flush = is_crashed.into();
                self.sender.perform(&operation, None, false)?;
                self.sender.crashes_per_flush = 0;
                (left, known) = (left - 1, guids(&self.sender.pool)?);
            }
        }
        Ok(())
    }

    /// Takes the next snapshot, and returns the stream up to it.
    fn next_stream(&mut self, round: usize) -> Verdict<Vec<u8>> {
        let name = format!("{TOP}@r{round}");
        self.sender.perform(&Operation::Snapshot { name: name.clone(), recursive: true }, None, false)?;
        let known = guids(&self.sender.pool)?;
        let from = known.iter().find(|(_, guid)| Some(**guid) == self.base).map(|(name, _)| name.clone());
        let options = SendOptions {
            from: from.as_ref().map(|name| name.parse()).transpose()?,
            intermediates: from.is_some() && (self.regime == Regime::Complete || self.rng.u32(..3) == 0),
            replicate: true,
            holds: true,
            ..Default::default()
        };
        let (outgoing, mut stream) = (self.sender.pool.send(&name.parse()?, &options)?, Vec::new());
        outgoing.write_to(&mut stream, &Progress::default())?;
        let describe = |it: &crate::Transfer| {
            self.sender.is_verbose.then(|| {
                println!("  sends {} from {:?}", it.snapshot, it.from.as_ref().map(ToString::to_string))
            });
            Ok(())
        };
        assert_eq!(outgoing.measure(describe)?, stream.len() as u64);
        self.base = Some(known[&name]);
        Ok(stream)
    }

    /// Holds the new base in the place of the one `before`, as replication tools do.
    fn move_hold(&mut self, before: Option<u64>) -> Verdict<()> {
        for (name, guid) in guids(&self.sender.pool)? {
            if [before, self.base].contains(&Some(guid)) {
                self.sender.perform(
                    &Operation::Hold { name, is_placed: Some(guid) == self.base },
                    None,
                    false,
                )?;
            }
        }
        Ok(())
    }

    /// What the replica's owner does between two streams: releasing the holds that have come, and overriding a property.
    fn tend_replica(&mut self) -> Verdict<()> {
        let (pool, known) = (&self.replica.pool, guids(&self.replica.pool)?);
        for name in known.keys().filter(|name| name.contains('@')) {
            pool.holds(&name.parse()?)?
                .iter()
                .try_for_each(|hold| pool.release(&hold.tag, &name.parse()?, false))?;
        }
        let datasets = known.iter().filter(|(name, _)| is_replicated(name) && !name.contains('@'));
        if let Some((name, &guid)) =
            self.rng.choice(datasets.collect::<Vec<_>>()).filter(|_| self.regime != Regime::Open)
        {
            match self.replica.find_override(name, guid) {
                None => {
                    self.replica.overridden.push((guid, self.replica.created(name)));
                    pool.set(&name.parse()?, &["sim:note=local".parse()?])?;
                }
                Some(at) => {
                    self.replica.overridden.remove(at);
                    pool.revert_to_received(&name.parse()?, &"sim:note".parse()?, false)?;
                }
            }
        }
        Ok(())
    }

    fn deliver(&mut self, stream: &[u8], counts: &mut Counts) -> Verdict<()> {
        let settings = vec!["encryption=off".parse()?];
        let options = ReceiveOptions { force: true, prune: true, settings, ..Default::default() };
        self.replica.disk.take_points();
        match self.rng.u32(..8) {
            0 => {
                let (events, outcome) =
                    self.replica.receive(&options, &stream[..self.rng.usize(..stream.len())]);
                self.sender.is_verbose.then(|| println!("  cut: {events:#?}"));
                let is_pruned = events.iter().any(|event| event.starts_with("Destroyed"));
                assert!(outcome.is_err() && !is_pruned, "a cut stream has led to {events:?}");
                self.replica.check()?;
                *counts.entry("cut".into()).or_default() += 1;
            }
            1 => {
                let (events, _) = self.replica.receive(&options, stream);
                self.sender.is_verbose.then(|| println!("  crashes in: {events:#?}"));
                let (points, last) = self.replica.disk.take_points();
                let image = self.rng.choice(&points).unwrap_or(&last).crash(&mut self.rng);
                self.replica.boot(Disk::new(image))?;
                // A dry run does not finish the freeing that a crash has left.
                self.replica.pool.begin(crate::space::Priority::Destroy)?;
                *counts.entry("crash".into()).or_default() += 1;
            }
            2 => {
                let (options, cut) =
                    (ReceiveOptions { resumable: true, ..options.clone() }, self.rng.usize(..stream.len()));
                let (events, _) = self.replica.receive(&options, &stream[..cut]);
                self.sender.is_verbose.then(|| println!("  cut and kept: {events:#?}"));
                self.replica.check()?;
                *counts.entry("resumed".into()).or_default() += self.resume(options)?;
            }
            3 => {
                let before = guids(&self.replica.pool)?;
                let (events, _) = self
                    .replica
                    .receive(&ReceiveOptions { force: false, prune: false, ..options.clone() }, stream);
                self.sender.is_verbose.then(|| println!("  unforced: {events:#?}"));
                let after: BTreeSet<_> = guids(&self.replica.pool)?.into_values().collect();
                let lost = before.iter().find(|(name, guid)| name.contains('@') && !after.contains(guid));
                assert_eq!(lost, None, "it was neither forced nor asked to prune");
            }
            _ => {}
        }
        let generation = self.replica.pool.store.view()?.root.generation;
        let (mut foreseen, dry) =
            self.replica.receive(&ReceiveOptions { dry_run: true, ..options.clone() }, stream);
        assert_eq!(self.replica.pool.store.view()?.root.generation, generation, "a dry run has committed");
        let (events, outcome) = self.replica.receive(&options, stream);
        self.sender.is_verbose.then(|| println!("  {events:#?}"));
        outcome.and(dry).map_err(|error| format!("{error}: {events:#?}"))?;
        // Only a dry run reports what forcing rolls back.
        foreseen.retain(|event| !event.starts_with("Destroyed") || events.contains(event));
        if foreseen != events {
            return Err(format!("the dry run foresaw {foreseen:#?}, and then came {events:#?}").into());
        }
        for event in events {
            *counts.entry(event.split(' ').next().unwrap_or_default().into()).or_default() += 1;
        }
        self.replica.check()
    }

    /// Finishes the snapshot that a cut has left, and returns how many there were.
    fn resume(&mut self, mut options: ReceiveOptions) -> Verdict<u32> {
        let mut count = 0;
        options.settings.clear();
        for (name, token) in values(&self.replica.pool, "receive_resume_token")? {
            let PropertyValue::Text(token) = token else { continue };
            let (mut rest, progress) = (Vec::new(), Progress::default());
            self.sender.pool.resume_send(&token.parse()?)?.write_to(&mut rest, &progress)?;
            self.sender.is_verbose.then(|| println!("  resumes {name}"));
            self.replica.pool.receive(&name.parse()?, &options, Cursor::new(rest), &progress, |_| {})?;
            count += 1;
        }
        Ok(count)
    }

    /// The sender's model of a dataset or snapshot, as the replica should have it.
    fn expected(&self, name: &str, guid: u64) -> Object {
        let own = self.sender.model.objects[name].clone();
        let mut object = Object {
            files: own.files,
            is_encrypted: own.is_encrypted,
            origin: own.origin,
            holds: own.holds,
            received: own.properties,
            ..Object::default()
        };
        if self.replica.find_override(name, guid).is_some() {
            object.received.remove("sim:note");
            object.properties.insert("sim:note".into(), "local".into());
        }
        object
    }

    fn compare(&mut self) -> Verdict<()> {
        let (own, theirs, found) =
            (guids(&self.sender.pool)?, guids(&self.replica.pool)?, Model::observe(&self.replica.pool)?);
        let present: BTreeSet<_> = theirs.values().copied().collect();
        for (name, &guid) in own.iter().filter(|(name, _)| is_replicated(name)) {
            let is_optional =
                name.contains('@') && self.regime != Regime::Complete && !guid_is_of_batch(guid, self.base);
            if is_optional && (self.regime == Regime::Open || !present.contains(&guid)) {
                self.passed_over.insert(guid);
                continue;
            }
            let (mut expected, copy) = (self.expected(name, guid), found.objects.get(name));
            if self.regime == Regime::Open {
                expected.origin = copy.and_then(|copy| copy.origin.clone());
            }
            if copy != Some(&expected) || theirs[name] != guid {
                return Err(format!("{name} should be {expected:?}, and is {copy:?}").into());
            }
        }
        for (name, guid) in theirs.iter().filter(|(name, _)| is_replicated(name)) {
            let original = match self.regime {
                Regime::Open if name.contains('@') => {
                    own.iter().find(|(_, it)| *it == guid).map(|(name, _)| name)
                }
                _ => own.get_key_value(name).map(|(name, _)| name),
            };
            match original.and_then(|original| self.sender.model.objects.get(original)) {
                Some(original) if original.files == found.objects[name].files => {}
                // What the sender has moved out of the tree stays for as long as the tree rests on it.
                None if self.regime == Regime::Open => {}
                _ => return Err(format!("the replica has {name}, and the sender has not").into()),
            }
        }
        Ok(())
    }
}

fn guid_is_of_batch(guid: u64, base: Option<u64>) -> bool {
    let as_guid = |number: u64| crate::format::ids::Guid(number.to_le_bytes());
    base.is_some_and(|base| as_guid(base).is_of_same_batch(as_guid(guid)))
}

#[test]
fn a_replica_follows_any_history_of_its_sender() {
    let (mut counts, seeds) =
        (Counts::new(), seeds(number_from_env("CENOTE_SIM_FOLLOWING_SEEDS").unwrap_or(18)));
    let is_replay = seeds.start() == seeds.end();
    for seed in seeds.skip(number_from_env("CENOTE_SIM_FIRST_SEED").unwrap_or(0) as usize) {
        run_seed("sim::following", seed, || {
            let mut run = Run::new(seed, is_replay)?;
            for round in 0..ROUNDS {
                run.change_sender()?;
                let (before, stream) = (run.base, run.next_stream(round)?);
                run.tend_replica()?;
                run.deliver(&stream, &mut counts)?;
                run.compare()?;
                run.move_hold(before)?;
            }
            Ok(())
        });
    }
    println!("{counts:?}");
    let wanted = ["Received", "Renamed", "Promoted", "Destroyed", "SetAside", "cut", "resumed", "crash"];
    assert!(is_replay || wanted.iter().all(|kind| counts.get(*kind) > Some(&0)), "{counts:?}");
}
