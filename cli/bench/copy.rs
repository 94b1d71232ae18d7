//! `bench copy` and `bench files`: the same data into and out of four datasets, beside the host's `cp`.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use cenote_store::{Copier, DatasetName, DatasetOptions, Notice, Pool, Progress, Secret, format_size};
use fastrand::Rng;

use super::child::{POOL, Target};
use super::measure::{self, Sample, Summary, interleave, time};
use super::mounted::Mounted;
use super::report::{Figure, Report};
use super::scratch::{self, Scratch, about};
use super::{Common, CopyOptions, DATASETS, data};

const STORED: &str = "copy";

/// What is copied.
pub enum Workload<'a> {
    RandomFile { bytes: u64 },
    OwnFile(&'a Path),
    SmallFiles { files: u64 },
}

enum Arm {
    Host,
    Dataset {
        name: DatasetName,
        encryption: &'static str,
        unlock_seconds: Option<f64>,
    },
    /// The host's `cp`, through a mount.
    Mount {
        name: &'static str,
        encryption: &'static str,
    },
}

struct Bench<'a> {
    progress: &'a Progress,
    pool: Pool,
    target: Target,
    passphrase: String,
    source: PathBuf,
    is_tree: bool,
    is_cold: bool,
    home: Scratch,
    out: Scratch,
}

pub fn run(workload: &Workload<'_>, common: &Common, options: &CopyOptions) -> io::Result<Report> {
    // The room that one copy takes, and how many stand in `--dir` at once.
    let (room, files, copies) = match *workload {
        Workload::RandomFile { bytes } => (bytes, 1, 2),
        Workload::OwnFile(path) => (regular_file_bytes(path)?, 1, 1),
        Workload::SmallFiles { files } => (files.saturating_mul(data::ROOM_PER_SMALL_FILE), files, 2),
    };
    let out_parent = options.out_dir.as_deref().or_else(|| scratch::in_memory(room, files));
    let home = Scratch::new(&common.dir, room.saturating_mul(copies + u64::from(out_parent.is_none())))?;
    let out = Scratch::new(out_parent.unwrap_or(&common.dir), room)?;

    let target = Target::create_empty(&home, "bench", common.threads)?;
    // The pool may hold the user's own file, so nobody gets to know the passphrase.
    let passphrase: String = std::iter::repeat_with(fastrand::alphanumeric).take(32).collect();
    let (mut pool, mut arms) = make_datasets(&target.file, &Secret::new(passphrase.as_str()))?;
    match (!options.no_mount).then(|| Mounted::new(&target, POOL, home.join("mount"), "")) {
        Some(Ok(_)) => arms.extend(DATASETS.map(|(name, encryption)| Arm::Mount { name, encryption })),
        Some(Err(error)) => crate::text::warn(format_args!("the arms that mount are left out: {error}")),
        None => {}
    }
    if let Some(threads) = common.threads {
        pool.set_threads(threads);
    }
    let names = DATASETS.map(|(name, _)| format!("{POOL}/{name}"));
    super::note(
        common.style,
        &target
            .command(["get", "encryption"].into_iter().chain(names.iter().map(|name| &**name)))
            .output()?,
    );

    let (mut source, mut rng) = (home.join("source"), Rng::with_seed(0));
    let bytes = match *workload {
        Workload::RandomFile { bytes } => data::write_file(&source, bytes, &mut rng).map(|()| bytes)?,
        Workload::SmallFiles { files } => data::write_tree(&source, files, &mut rng)?,
        Workload::OwnFile(path) => {
            source = path.canonicalize()?;
            room
        }
    };
    let bench = Bench {
        progress: &common.progress,
        pool,
        target,
        passphrase,
        is_tree: source.is_dir(),
        source,
        is_cold: options.cold,
        home,
        out,
    };
    super::note(common.style, &bench.describe(bytes, files, common.runs));
    let summaries = interleave(&arms, common.runs, |arm| bench.trial(arm))?;
    Ok(report(&arms, &summaries, bytes))
}

fn regular_file_bytes(path: &Path) -> io::Result<u64> {
    match path.metadata().map_err(about(path))? {
        metadata if metadata.is_file() => Ok(metadata.len()),
        _ => Err(io::Error::other(format!("'{}' is not a regular file", path.display()))),
    }
}

/// Creates the datasets, then unlocks them through a new handle, as a user's next command would.
fn make_datasets(file: &Path, secret: &Secret) -> io::Result<(Pool, Vec<Arm>)> {
    let (creator, pool) = (Pool::open(file)?, Pool::open(file)?);
    let mut arms = vec![Arm::Host];
    for (name, encryption) in DATASETS {
        let name: DatasetName = format!("{POOL}/{name}").parse()?;
        let secret = (encryption != "off").then_some(secret);
        let setting = secret.map(|_| super::setting(encryption).parse()).transpose()?;
        let mut options = DatasetOptions::default();
        options.settings.extend(setting);
        creator.create_dataset(&name, &options, secret)?;
        let unlock = secret.map(|secret| time(|| Ok(pool.unlock(&name, secret)?))).transpose()?;
        arms.push(Arm::Dataset { name, encryption, unlock_seconds: unlock.map(|sample| sample.seconds) });
    }
    Ok((pool, arms))
}

impl Bench<'_> {
    fn describe(&self, bytes: u64, files: u64, runs: u32) -> String {
        let (what, host) = match self.is_tree {
            true => (format!("{files} files of {} in all", format_size(bytes)), "cp -a, then syncfs"),
            false => (format!("one file of {}", format_size(bytes)), "cp, then fsync"),
        };
        let cache = match self.is_cold {
            true => "cold: what a run reads is first evicted from the page cache",
            false => {
                "warm: what a run reads was just written or read, though a pool may bypass the page cache"
            }
        };
        format!(
            "data:   {what}, verified after every copy out\n\
             in:     to {}, durable (host: {host})\n\
             out:    to {}, not synced\n\
             cache:  {cache}\n\
             times:  seconds, the median of {runs} interleaved runs after a warm-up; UNLOCK is not in them\n",
            self.home.parent().display(),
            self.out.parent().display(),
        )
    }

    /// One copy in and one copy out. Each follows the removal of the copy before it, whichever arm
    /// made that, so every arm finds the same free disk and the same recently used memory.
    fn trial(&self, arm: &Arm) -> io::Result<[Sample; 2]> {
        let (on_host, returned) = (self.home.join("copy"), self.out.join("copy"));
        scratch::remove(&on_host)?;
        self.empty_datasets()?;
        self.settle(&self.source)?;
        let inward = match arm {
            Arm::Host => time(|| {
                self.host_copy(&self.source, &on_host)?;
                if self.is_tree { self.home.sync() } else { File::open(&on_host)?.sync_all() }
            }),
            Arm::Dataset { name, .. } => time(|| {
                let mut writer = self.pool.write(name)?;
                self.store_copy(|copy| writer.copy_in(std::slice::from_ref(&self.source), STORED, copy))?;
                Ok(writer.commit()?)
            }),
            // An `fsync` of anything on a mount covers every file that has been closed.
            Arm::Mount { name, .. } => self.on_mount(name, |copy| {
                self.host_copy(&self.source, copy).and_then(|()| File::open(copy)?.sync_all())
            }),
        }?;

        scratch::remove(&returned)?;
        self.settle(if matches!(arm, Arm::Host) { &on_host } else { &self.target.file })?;
        let outward = match arm {
            Arm::Host => time(|| self.host_copy(&on_host, &returned)),
            Arm::Dataset { name, .. } => time(|| {
                let reader = self.pool.read(&name.clone().into())?;
                self.store_copy(|copy| reader.copy_out(&[STORED.into()], &returned, copy))
            }),
            Arm::Mount { name, .. } => self.on_mount(name, |copy| self.host_copy(copy, &returned)),
        }?;
        data::verify(&self.source, &returned)?;
        Ok([inward, outward])
    }

    /// Times `work` on the copy's path in a new mount.
    fn on_mount(&self, name: &str, work: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<Sample> {
        let mounted =
            Mounted::new(&self.target, &format!("{POOL}/{name}"), self.home.join("mount"), &self.passphrase)?;
        mounted.time(|| work(&mounted.directory.join(STORED)))
    }

    fn empty_datasets(&self) -> io::Result<()> {
        for (name, _) in DATASETS {
            let mut writer = self.pool.write_to_remove(&format!("{POOL}/{name}").parse()?)?;
            if writer.metadata(STORED).is_ok() {
                writer.remove_all(STORED)?;
                writer.commit()?;
            }
        }
        Ok(())
    }

    /// Leaves nothing for the next run to write back, and evicts what it will read if it is to be cold.
    fn settle(&self, input: &Path) -> io::Result<()> {
        self.home.sync()?;
        self.out.sync()?;
        if self.is_cold { data::evict(input) } else { Ok(()) }
    }

    fn host_copy(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut cp = Command::new("cp");
        // A reflink moves no data, and so would measure nothing.
        cp.arg("--reflink=never").args(self.is_tree.then_some("-a")).arg(from).arg(to);
        measure::output(&mut cp).map(drop)
    }

    fn store_copy(&self, work: impl FnOnce(&mut Copier<'_>) -> cenote_store::Result<()>) -> io::Result<()> {
        strictly(self.is_tree, self.progress, work)
    }
}

/// Runs a copy that fails if any of its files does.
pub fn strictly(
    recursive: bool,
    progress: &Progress,
    work: impl FnOnce(&mut Copier<'_>) -> cenote_store::Result<()>,
) -> io::Result<()> {
    let mut failure = None;
    let mut report = |notice| {
        if let Notice::Failed { path, error, .. } = notice {
            failure.get_or_insert(about(&path)(error.into()));
        }
    };
    let mut copier = Copier::new(progress, &mut report);
    copier.recursive = recursive;
    work(&mut copier)?;
    failure.map_or(Ok(()), Err)
}

fn report(arms: &[Arm], summaries: &[[Summary; 2]], bytes: u64) -> Report {
    let mut report = Report::new(&[
        "copy",
        "by",
        "encryption",
        "seconds",
        "min",
        "max",
        "mb_per_s",
        "cpu",
        "vs_off",
        "vs_host",
        "unlock",
    ]);
    for (step, direction) in ["in", "out"].into_iter().enumerate() {
        let mut plain = None;
        for (arm, own) in arms.iter().zip(summaries) {
            let (by, encryption, unlock) = match *arm {
                Arm::Host => ("cp", "(host)", None),
                Arm::Dataset { encryption, unlock_seconds, .. } => {
                    (["cp-in", "cp-out"][step], encryption, unlock_seconds)
                }
                Arm::Mount { encryption, .. } => ("mount", encryption, None),
            };
            plain = Some(&own[step]).filter(|_| encryption == "off").or(plain);
            let mut row = vec![direction.into(), by.into(), encryption.into()];
            row.extend(Figure::of_transfer(&own[step], bytes, plain, &summaries[0][step]));
            row.push(unlock.map_or(Figure::Absent, Figure::Seconds));
            report.push(row);
        }
    }
    report
}
