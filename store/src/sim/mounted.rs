//! A mounted dataset under power cuts: its intent log, its orphans and its commits.
//!
//! After a crash the files must be as they were after some operation, no earlier than the last `fsync`.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::Verdict;
use super::disk::{Call, Disk, Failure};
use super::image::Image;
use super::model::{ROOT, secret};
use super::mount::{Seen, check, contents, create, has_orphans, mount, read_files};
use super::tests::{number_from_env, run_seed, seeds};
use super::world::World;
use crate::dataset::catalog::Catalog;
use crate::dataset::log;
use crate::engine::{Budget, Origin, Seek};
use crate::vfs::{Changes, Node, Rename, Vfs};
use crate::{DatasetName, DatasetOptions, Error, Pool, Result};

const STEPS: usize = 120;
const NAMES: [&str; 4] = ["a", "b", "c", "d"];
const RECORD: u64 = 4096;

/// The files by node, some of them open and nameless, and their names.
#[derive(Clone, Default)]
struct Files {
    contents: BTreeMap<u64, Vec<u8>>,
    names: BTreeMap<&'static str, u64>,
}

impl Files {
    fn seen(&self) -> Seen {
        self.names.iter().map(|(name, node)| (name.to_string(), self.contents[node].clone())).collect()
    }

    fn write(&mut self, node: Node, offset: u64, bytes: &[u8]) {
        let (file, start) = (self.contents.entry(node.0).or_default(), offset as usize);
        file.resize(file.len().max(start + bytes.len()), 0);
        file[start..][..bytes.len()].copy_from_slice(bytes);
    }
}

#[derive(Debug, Default)]
struct Tally {
    crashes: u64,
    /// Those that had a log to replay, and orphans to remove.
    logs: u64,
    orphans: u64,
    out_of_space: u64,
    shared_bytes: u64,
}

struct Run<'a> {
    world: World,
    name: DatasetName,
    vfs: Vfs,
    files: Files,
    /// The states since the last one that was made durable.
    legal: Vec<Seen>,
    tally: &'a mut Tally,
}

impl<'a> Run<'a> {
    fn new(seed: u64, tally: &'a mut Tally) -> Verdict<Self> {
        let mut world = World::new(seed)?;
        let name: DatasetName = format!("{ROOT}/mounted").parse()?;
        let settings: &[&str] = match world.rng.u32(..6) {
            0 => &[],
            1 => &["dedup=on"],
            4 => &["copies=2"],
            5 => &["copies=3", "dedup=on"],
            2 => &["encryption=on", "keyformat=raw"],
            _ => &["encryption=aes-256-ccm", "keyformat=raw"],
        };
        let options = DatasetOptions {
            settings: settings.iter().map(|it| it.parse()).collect::<Result<_>>()?,
            ..Default::default()
        };
        world.pool.create_dataset(&name, &options, (settings.len() > 1).then(secret).as_ref())?;
        world.pool.engine.serve_within(Budget(128 << (10 + world.rng.u32(..4))));
        let vfs = mount(&world.pool, &name)?;
        world.disk.take_points();
        Ok(Self { world, name, vfs, files: Files::default(), legal: vec![Seen::new()], tally })
    }

    /// Performs a random operation on the mount and, if that succeeds, on `files`. True if all is then durable.
    fn operate(&mut self, files: &mut Files) -> Result<bool> {
        let (rng, vfs, root) = (&mut self.world.rng, &self.vfs, Node::ROOT);
        let pick = |rng: &mut Rng| rng.choice(files.contents.keys()).map(|&node| Node(node));
        let span = |rng: &mut Rng| if rng.bool() { RECORD * rng.u64(..6) } else { rng.u64(..6 * RECORD) };
        let (name, other) = (NAMES[rng.usize(..4)], NAMES[rng.usize(..4)]);
        let (offset, length) = (span(rng), span(rng).max(1));
        match (rng.u32(..24), pick(rng), pick(rng)) {
            (0..3, ..) | (_, None, _) if !files.names.contains_key(name) => {
                let node = create(vfs, name)?;
                files.contents.insert(node.0, Vec::new());
                files.names.insert(name, node.0);
            }
            (0..9, Some(node), _) => {
                let mut bytes = vec![rng.u8(..2); length as usize];
                if rng.bool() {
                    rng.fill(&mut bytes);
                }
                vfs.write(node, offset, &bytes, Origin::Cache, None)?;
                files.write(node, offset, &bytes);
            }
            (9, Some(node), _) => {
                vfs.set_attributes(node, &Changes { size: Some(offset), ..Default::default() })?;
                files.contents.entry(node.0).or_default().resize(offset as usize, 0);
            }
            (10, Some(node), _) => {
                vfs.zero(node, offset, length, false)?;
                files.write(node, offset, &vec![0; length as usize]);
            }
            (11..14, Some(from), Some(to)) if from != to => {
                let (start, at) = (offset / RECORD / 2 * RECORD, RECORD * rng.u64(..4));
                let shared = vfs.share((from, start), (to, at), length)?;
                if shared > 0 {
                    let bytes = files.contents[&from.0][start as usize..][..shared as usize].to_vec();
                    files.write(to, at, &bytes);
                }
                self.tally.shared_bytes += shared;
            }
            (14, ..) if files.names.contains_key(name) => {
                vfs.remove(root, name.as_bytes(), false)?;
                files.names.remove(name);
            }
            (15, Some(node), _) if !files.names.contains_key(name) => {
                vfs.link(node, root, name.as_bytes())?;
                files.names.insert(name, node.0);
            }
            (16, ..) if files.names.contains_key(name) && files.names.get(name) != files.names.get(other) => {
                let swaps = files.names.contains_key(other) && rng.bool();
                vfs.rename(
                    (root, name.as_bytes()),
                    (root, other.as_bytes()),
                    if swaps { Rename::Exchange } else { Rename::Replace },
                    None,
                )?;
                let replaced = files.names.remove(name).and_then(|moved| files.names.insert(other, moved));
                files.names.extend(replaced.filter(|_| swaps).map(|node| (name, node)));
            }
            (17, Some(node), _) if !files.names.values().any(|&named| named == node.0) => {
                vfs.forget(node, u64::MAX);
                files.contents.remove(&node.0);
            }
            (18, ..) => return vfs.handle.commit().map(|()| true),
            (19, ..) => _ = vfs.usage()?,
            _ => return vfs.handle.sync().map(|()| true),
        }
        Ok(false)
    }

    /// The mount itself must show the model, with no hole where a byte is not zero.
    fn compare(&self) -> Verdict<()> {
        for (&node, expected) in &self.files.contents {
            let found = contents(&self.vfs, Node(node))?;
            let hole = self.vfs.seek(Node(node), 0, Seek::Hole).unwrap_or(0);
            let data = self.vfs.seek(Node(node), hole, Seek::Data).unwrap_or(found.len() as u64);
            if found != *expected || found[hole as usize..data as usize].iter().any(|&byte| byte != 0) {
                return Err(format!("the mount shows other bytes or holes in file {node}").into());
            }
        }
        Ok(())
    }

    /// Reads a crash state, and now and then has the next writer recover it, with the power failing again.
    fn judge(&mut self, image: Image, legal: &[Seen], may_recover: bool) -> Verdict<()> {
        let disk = Disk::new(image);
        let pool = Pool::open_on(disk.clone(), self.world.limits)?;
        let seen = read_files(&pool, self.name.as_str())?;
        if !legal.contains(&seen) {
            return Err("after a crash, the files are in no legal state".into());
        }
        let is_pending = |catalog: Catalog<'_>| log::is_pending(catalog, catalog.find(&self.name)?);
        self.tally.crashes += 1;
        self.tally.logs += u64::from(pool.inspect(|catalog, _| is_pending(catalog))?);
        if !may_recover || self.world.rng.u32(..6) > 0 {
            return Ok(());
        }
        self.tally.orphans += u64::from(has_orphans(&pool, &self.name)?);
        pool.write_to_remove(&self.name)?.commit()?;
        if read_files(&pool, self.name.as_str())? != seen || has_orphans(&pool, &self.name)? {
            return Err("recovery changed the files, or left an orphan".into());
        }
        check(&pool)?;
        for point in disk.take_points().0 {
            let image = point.crash(&mut self.world.rng);
            self.judge(image, std::slice::from_ref(&seen), false)?;
        }
        Ok(())
    }

    /// Cuts the power at each flush since the last call, and now.
    fn crash(&mut self, is_durable: bool) -> Verdict<()> {
        let (points, last) = self.world.disk.take_points();
        let during = self.legal.clone();
        if is_durable {
            self.legal = vec![self.files.seen()];
        }
        for point in &points {
            let image = point.crash(&mut self.world.rng);
            self.judge(image, &during, true)?;
        }
        if is_durable || !points.is_empty() {
            let image = last.crash(&mut self.world.rng);
            self.judge(image, &self.legal.clone(), true)?;
        }
        Ok(())
    }

    /// False once a failing write or flush has stopped the mount.
    fn step(&mut self) -> Verdict<bool> {
        let rng = &mut self.world.rng;
        let failure = (rng.u32(..STEPS as u32) == 0).then(|| Failure {
            call: if rng.bool() { Call::Write } else { Call::Flush },
            after: rng.u32(..2),
        });
        self.world.disk.state().failure = failure;
        let mut files = self.files.clone();
        let outcome = self.operate(&mut files);
        if self.world.disk.state().failure.take().is_none() && failure.is_some() {
            self.legal.push(files.seen());
            self.crash(false)?;
            return Ok(false);
        }
        let is_durable = match outcome {
            Err(error) if error.is_out_of_space() => {
                self.tally.out_of_space += 1;
                false
            }
            outcome => outcome.inspect(|_| self.files = files)?,
        };
        self.legal.push(self.files.seen());
        self.compare()?;
        self.crash(is_durable).map(|()| true)
    }
}

fn simulate(seed: u64, tally: &mut Tally, prepare: impl FnOnce(&World)) -> Verdict<()> {
    let mut run = Run::new(seed, tally)?;
    prepare(&run.world);
    for _ in 0..STEPS {
        if !run.step()? {
            let new = Changes { mode: Some(0o700), ..Default::default() };
            return match run.vfs.set_attributes(Node::ROOT, &new).and_then(|_| run.vfs.handle.sync()) {
                Err(Error::Aborted | Error::Host { .. }) => Ok(()),
                outcome => Err(format!("an fsync after a failed write or flush gave {outcome:?}").into()),
            };
        }
    }
    run.vfs.close()?;
    run.crash(true)?;
    let Run { world, name, vfs, .. } = run;
    drop(vfs);
    if has_orphans(&world.pool, &name)?
        || world.pool.inspect(|catalog, _| Ok(log::all(catalog).next().is_some()))?
    {
        return Err("unmounting left an orphan or a log".into());
    }
    check(&world.pool)
}

#[test]
fn a_crash_keeps_all_that_was_synced() {
    let (mut tally, count) = (Tally::default(), number_from_env("CENOTE_SIM_MOUNTED_SEEDS").unwrap_or(40));
    for seed in seeds(count) {
        run_seed("sim::mounted::a_crash", seed, || simulate(seed, &mut tally, |_| {}));
    }
    println!("{tally:?}");
    assert!(
        tally.logs > 0 && tally.orphans > 0 && tally.shared_bytes > 0 && tally.out_of_space > 0,
        "{tally:?}"
    );
}

#[test]
fn a_log_that_is_not_flushed_is_caught() {
    let sabotage = |world: &World| world.disk.state().skips_flush_before_root = true;
    let is_caught =
        |seed| run_seed("", seed, || Ok(simulate(seed, &mut Tally::default(), sabotage).is_err()));
    assert!((0..4).any(is_caught));
}
