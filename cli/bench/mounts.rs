//! `bench mounts`: what many mounts of one pool cost, and what they and other commands cost each other.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use procfs::process::FDTarget;

use super::child::Target;
use super::measure::{self, Sample, Summary, interleave};
use super::mounted::Mounted;
use super::report::Report;
use super::scratch::Scratch;
use super::steps::Steps;
use super::{Common, data};

const DATASET: &str = "bench/data";
/// A writer for each mount opens a file, appends this much, closes it and pauses.
const WRITE_BYTES: usize = 4 << 10;
const PAUSE: Duration = Duration::from_millis(50);
/// How long the writers run before a snapshot is taken.
const WINDOW: Duration = Duration::from_millis(500);

const LEGEND: &str = "The datasets have encryption=on and a raw key. Times are in seconds. RATIO is over the step's first row.\n\
    The time to mount or unmount is for each mount, and RSS beside it is that of the idle server.\n";

pub fn run(counts: [u32; 2], bytes: u64, common: &Common) -> io::Result<Report> {
    let home = Scratch::new(&common.dir, bytes.saturating_mul(3))?;
    let mut steps = Steps::with_legend(common.style, LEGEND);
    let [few, many] = [idle(&home, "few", counts[0], common)?, idle(&home, "many", counts[1], common)?];
    steps.compare(["mount", "unmount"], &[&few.0, &many.0], &[few.1, many.1]);

    let [alone, served] = [
        with_children(&home, "alone", counts[0], common)?,
        with_children(&home, "served", counts[0], common)?,
    ];
    let mounts = mount_children(&home, &served, counts[0])?;
    snapshots([&alone, &served], &mounts, common, &mut steps)?;

    let source = home.join("large");
    data::write_file(&source, bytes, &mut Rng::with_seed(0))?;
    let summaries = interleave(&[&alone, &served], common.runs, |pool| {
        home.sync()?;
        let copy = pool.command(["cp-in"]).arg(&source).arg(DATASET).run()?;
        pool.command(["rm", &format!("{DATASET}:/large")]).run().map(|_| [copy])
    })?;
    steps.compare(["cp-in"], &["alone", "beside a server"], &summaries);
    Ok(steps.0)
}

fn with_children(home: &Scratch, name: &str, count: u32, common: &Common) -> io::Result<Target> {
    let pool = Target::create(home, name, DATASET, common.threads)?;
    (0..count)
        .try_for_each(|number| pool.command(["create", &format!("{DATASET}/{number}")]).run().map(drop))?;
    Ok(pool)
}

fn mount_children(home: &Scratch, pool: &Target, count: u32) -> io::Result<Vec<Mounted>> {
    let mount =
        |number| Mounted::new(pool, &format!("{DATASET}/{number}"), home.join(&format!("m{number}")), "");
    (0..count).map(mount).collect()
}

/// The resident size of each process that has a file open.
fn holders(file: &Path) -> io::Result<Vec<u64>> {
    let processes = procfs::process::all_processes().map_err(io::Error::other)?.flatten();
    let holders = processes.filter(|process| {
        let mut open = process.fd().into_iter().flatten().flatten();
        open.any(|open| matches!(open.target, FDTarget::Path(path) if path == file))
    });
    Ok(holders.filter_map(|process| Some(process.statm().ok()?.resident * procfs::page_size())).collect())
}

/// Mounts and unmounts `count` datasets. Returns the case's name, and the time that each took.
fn idle(home: &Scratch, name: &str, count: u32, common: &Common) -> io::Result<(String, [Summary; 2])> {
    let (pool, mut mounts) = (with_children(home, name, count, common)?, Vec::new());
    let mounting = measure::time(|| mount_children(home, &pool, count).map(|all| mounts = all))?;
    mounts.iter().try_for_each(|mount| std::fs::write(mount.directory.join("file"), "written"))?;
    mounts.iter().try_for_each(|mount| File::open(&mount.directory)?.sync_all())?;
    let sizes = holders(&pool.file)?;
    let unmounting = measure::time(|| {
        mounts.clear();
        Ok(())
    })?;
    let each = |all: Sample, peak_resident_bytes| {
        let (seconds, cpu_seconds) = (all.seconds / f64::from(count), all.cpu_seconds / f64::from(count));
        Summary::of(&[Sample { seconds, cpu_seconds, peak_resident_bytes, ..all }])
    };
    let case = format!("{count} mounts, {} process{}", sizes.len(), if sizes.len() == 1 { "" } else { "es" });
    Ok((case, [each(mounting, sizes.iter().sum()), each(unmounting, 0)]))
}

/// Runs `work` while every mount is lightly written to. Also returns the time of the slowest write.
fn under_writes(mounts: &[Mounted], work: impl FnOnce() -> io::Result<Sample>) -> io::Result<[Sample; 2]> {
    let is_done = AtomicBool::new(false);
    let write = |mount: &Mounted| {
        let (path, mut worst) = (mount.directory.join("log"), Duration::ZERO);
        // The writers must not all wake at once.
        thread::sleep(PAUSE.mul_f64(fastrand::f64()));
        while !is_done.load(SeqCst) {
            let start = Instant::now();
            File::options().create(true).append(true).open(&path)?.write_all(&[1; WRITE_BYTES])?;
            worst = worst.max(start.elapsed());
            thread::sleep(PAUSE);
        }
        Ok::<_, io::Error>(worst)
    };
    thread::scope(|scope| {
        let writers: Vec<_> = mounts.iter().map(|mount| scope.spawn(|| write(mount))).collect();
        thread::sleep(WINDOW);
        let sample = work();
        thread::sleep(PAUSE);
        is_done.store(true, SeqCst);
        let mut worst = Duration::ZERO;
        for writer in writers {
            worst = worst.max(writer.join().map_err(|_| io::Error::other("a writer has panicked"))??);
        }
        Ok([sample?, Sample { seconds: worst.as_secs_f64(), ..Sample::default() }])
    })
}

/// Times `snapshot -r` of the unmounted pool and of the mounted one, and writes without and with a snapshot.
fn snapshots(pools: [&Target; 2], mounts: &[Mounted], common: &Common, steps: &mut Steps) -> io::Result<()> {
    let mut names = (0..).map(|number| format!("{DATASET}@{number}"));
    let summaries = interleave(&pools, common.runs, |pool| {
        let snapshot = pool.command(["snapshot", "-r"]).arg(names.next().unwrap_or_default());
        if pool.file == pools[1].file {
            return under_writes(mounts, || snapshot.run());
        }
        Ok([snapshot.run()?, under_writes(mounts, || Ok(Sample::default()))?[1]])
    })?;
    let mounted = format!("{} mounts", mounts.len());
    steps.compare(["snapshot -r"], &["unmounted", &mounted], &[[summaries[0][0]], [summaries[1][0]]]);
    steps.compare(["worst write"], &["no snapshot", "snapshot -r"], &[[summaries[0][1]], [summaries[1][1]]]);
    Ok(())
}
