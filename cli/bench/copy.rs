//! `bench copy` and `bench files`: the same data into and out of three datasets, beside the host's `cp`.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use cenote_store::{Copy, DatasetName, DatasetOptions, Notice, Pool, Progress, Secret, format_size};
use fastrand::Rng;

use super::child::{POOL, Target};
use super::measure::{self, Sample, Summary, interleave, time};
use super::report::{Figure, Report};
use super::scratch::{self, Scratch, about};
use super::{Common, CopyOptions, data};

/// Each dataset and its `encryption`. The first is the baseline of the others.
const DATASETS: [(&str, &str); 3] = [("plain", "off"), ("encr", "on"), ("encr256", "aes-256-ccm")];
const STORED: &str = "/copy";

/// What is copied.
pub enum Workload<'a> {
    RandomFile { bytes: u64 },
    OwnFile(&'a Path),
    SmallFiles { files: u64 },
}

enum Arm {
    Host,
    Dataset { name: DatasetName, encryption: &'static str, unlock_seconds: Option<f64> },
}

struct Bench<'a> {
    progress: &'a Progress,
    pool: Pool,
    pool_file: PathBuf,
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

    let target = Target::create_empty(&home, "bench", None)?;
    let (mut pool, arms) = make_datasets(&target.file)?;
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
        pool_file: target.file,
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
fn make_datasets(file: &Path) -> io::Result<(Pool, Vec<Arm>)> {
    // The pool may hold the user's own file, so nobody gets to know the passphrase.
    let secret = Secret::new(std::iter::repeat_with(fastrand::alphanumeric).take(32).collect::<String>());
    let (creator, pool) = (Pool::open(file)?, Pool::open(file)?);
    let mut arms = vec![Arm::Host];
    for (name, encryption) in DATASETS {
        let name: DatasetName = format!("{POOL}/{name}").parse()?;
        let secret = (encryption != "off").then_some(&secret);
        let setting = secret.map(|_| format!("encryption={encryption}").parse()).transpose()?;
        creator.create_dataset(
            &name,
            &DatasetOptions { settings: setting.into_iter().collect(), ..Default::default() },
            secret,
        )?;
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
            false => "warm: what a run reads was just written or read",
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
        let inward = time(|| match arm {
            Arm::Host => self.host_copy(&self.source, &on_host).and_then(|()| match self.is_tree {
                true => self.home.sync(),
                false => File::open(&on_host)?.sync_all(),
            }),
            Arm::Dataset { name, .. } => {
                let mut writer = self.pool.write(name)?;
                self.store_copy(|copy| writer.copy_in(std::slice::from_ref(&self.source), STORED, copy))?;
                Ok(writer.commit()?)
            }
        })?;

        scratch::remove(&returned)?;
        self.settle(if matches!(arm, Arm::Host) { &on_host } else { &self.pool_file })?;
        let outward = time(|| match arm {
            Arm::Host => self.host_copy(&on_host, &returned),
            Arm::Dataset { name, .. } => {
                let reader = self.pool.read(&name.clone().into())?;
                self.store_copy(|copy| reader.copy_out(&[STORED.into()], &returned, copy))
            }
        })?;
        data::verify(&self.source, &returned)?;
        Ok([inward, outward])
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

    fn store_copy(&self, work: impl FnOnce(&mut Copy<'_>) -> cenote_store::Result<()>) -> io::Result<()> {
        strictly(self.is_tree, self.progress, work)
    }
}

/// Runs a copy that fails if any of its files does.
pub fn strictly(
    recursive: bool,
    progress: &Progress,
    work: impl FnOnce(&mut Copy<'_>) -> cenote_store::Result<()>,
) -> io::Result<()> {
    let mut failure = None;
    let mut report = |notice| {
        if let Notice::Failed { path, error } = notice {
            failure.get_or_insert(about(&path)(error.into()));
        }
    };
    work(&mut Copy { recursive, no_clobber: false, progress, report: &mut report })?;
    failure.map_or(Ok(()), Err)
}

fn report(arms: &[Arm], summaries: &[[Summary; 2]], bytes: u64) -> Report {
    let mut report = Report::new(&[
        "copy",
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
    let (host, plain) = (&summaries[0], &summaries[1]);
    for (step, direction) in ["in", "out"].into_iter().enumerate() {
        for (arm, summaries) in arms.iter().zip(summaries) {
            let summary = &summaries[step];
            let (label, against_plain, unlock) = match *arm {
                Arm::Host => ("(host cp)", None, None),
                Arm::Dataset { encryption, unlock_seconds, .. } => {
                    (encryption, Some(summary.over(&plain[step])), unlock_seconds)
                }
            };
            report.push([
                direction.into(),
                label.into(),
                Figure::Seconds(summary.typical.seconds),
                Figure::Seconds(summary.fastest_seconds),
                Figure::Seconds(summary.slowest_seconds),
                Figure::Rate(bytes as f64 / summary.typical.seconds),
                Figure::Seconds(summary.typical.cpu_seconds),
                against_plain.map_or(Figure::Absent, Figure::Ratio),
                Figure::Ratio(summary.over(&host[step])),
                unlock.map_or(Figure::Absent, Figure::Seconds),
            ]);
        }
    }
    report
}
