//! `bench groups` and `bench open`: what a second group costs, and what a pool's size costs.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use cenote_store::{Copier, Layout, Pool, PoolOptions, format_size};
use fastrand::Rng;

use super::child::{POOL, Target};
use super::copy::strictly;
use super::measure::{Sample, interleave, time};
use super::report::Report;
use super::scratch::{self, Scratch};
use super::steps::Steps;
use super::{Common, data};

const STORED: &str = "/copy";

fn create(files: &[PathBuf], common: &Common) -> io::Result<Pool> {
    let groups: Vec<_> = files.iter().map(|file| (Layout::Single, vec![file.clone()])).collect();
    let mut pool = Pool::create_in_groups(&groups, &POOL.parse()?, &PoolOptions::default(), None)?;
    common.threads.into_iter().for_each(|threads| pool.set_threads(threads));
    Ok(pool)
}

fn copy(common: &Common, work: impl FnOnce(&mut Copier<'_>) -> cenote_store::Result<()>) -> io::Result<()> {
    strictly(false, &common.progress, work)
}

fn store(pool: &Pool, source: &Path, common: &Common) -> io::Result<()> {
    let mut writer = pool.write(pool.name())?;
    copy(common, |copier| writer.copy_in(&[source.into()], STORED, copier))?;
    Ok(writer.commit()?)
}

/// Writes `source` to a new pool with a group in each of `files`, and reads it back.
fn trial(files: &[PathBuf], source: &Path, homes: &[Scratch], common: &Common) -> io::Result<[Sample; 2]> {
    let pool = create(files, common)?;
    homes.iter().try_for_each(Scratch::sync)?;
    let write = time(|| store(&pool, source, common))?;
    for file in files {
        rustix::fs::fadvise(std::fs::File::open(file)?, 0, None, rustix::fs::Advice::DontNeed)?;
    }
    let reader = pool.read(&pool.name().clone().into())?;
    let read = time(|| copy(common, |copier| reader.copy_to_stream(STORED, &mut io::sink(), copier)))?;
    let returned = homes[0].join("returned");
    copy(common, |copier| reader.copy_out(&[STORED.into()], &returned, copier))?;
    data::verify(source, &returned)?;
    files.iter().chain([&returned]).try_for_each(|file| scratch::remove(file)).map(|()| [write, read])
}

pub fn run(bytes: u64, second: Option<&Path>, common: &Common) -> io::Result<Report> {
    let homes = [
        Scratch::new(&common.dir, bytes.saturating_mul(3))?,
        Scratch::new(second.unwrap_or(&common.dir), bytes)?,
    ];
    let source = homes[0].join("source");
    data::write_file(&source, bytes, &mut Rng::with_seed(0))?;
    let legend = format!(
        "One plain file of {} is written durably, and read with a cold cache. A is in {}, and B is in {}.\n\
         Times are in seconds. RATIO is over one group on A.\n",
        format_size(bytes),
        homes[0].parent().display(),
        homes[1].parent().display(),
    );
    let mut steps = Steps::with_legend(common.style, &legend);
    let [a, b] = homes.each_ref().map(|home| home.join("member"));
    let arms = [vec![a.clone()], vec![b.clone()], vec![a, b]];
    let summaries = interleave(&arms, common.runs, |files| trial(files, &source, &homes, common))?;
    steps.compare(["write", "read"], &["one group on A", "one group on B", "groups on A and B"], &summaries);
    Ok(steps.0)
}

/// Times commands that do little but open a pool of two groups, with next to nothing in it and with `bytes`.
pub fn run_open(bytes: u64, common: &Common) -> io::Result<Report> {
    /// The large pool has this many copies of one file.
    const COPIES: u64 = 16;
    /// Each sample is the sum of this many commands.
    const REPEATS: u32 = 20;
    let home = Scratch::new(&common.dir, bytes.saturating_add(bytes / COPIES))?;
    let legend = "Each step is a whole command on a plain pool of two groups; the cache is warm.\n\
        Times are in seconds for 20 commands. RSS is the peak resident size. RATIO is over the empty pool.\n";
    let mut steps = Steps::with_legend(common.style, legend);
    let source = home.join("source");
    data::write_file(&source, bytes.div_ceil(COPIES), &mut Rng::with_seed(0))?;
    // A child's peak resident size starts from this process's, so children do the filling too.
    let run = |(first, second): &(Target, PathBuf), arguments: &[&OsStr]| {
        first.command([OsStr::new("--pool"), second.as_os_str()].iter().chain(arguments)).run()
    };
    let mut pools = Vec::new();
    for (name, copies) in [("empty", 0), ("full", COPIES)] {
        let pool = (Target::create_empty(&home, name, common.threads)?, home.join(&format!("{name}.second")));
        Pool::open(&pool.0.file)?.add_groups(&[(Layout::Single, vec![pool.1.clone()])], false)?;
        for copy in 0..copies {
            run(&pool, &["cp-in".as_ref(), source.as_ref(), format!("{POOL}:/{copy}").as_ref()])?;
        }
        pools.push(pool);
    }
    home.sync()?;
    let summaries = interleave(&pools, common.runs, |pool| {
        let repeat = |arguments: &[&str]| {
            let once = || run(pool, &arguments.iter().map(OsStr::new).collect::<Vec<_>>());
            (1..REPEATS).try_fold(once()?, |sum, _| Ok::<_, io::Error>(sum.then(once()?)))
        };
        Ok([repeat(&["pool", "list"])?, repeat(&["set", "bench:mark=1", POOL])?])
    })?;
    steps.compare(["pool list", "set"], &["empty", &format_size(bytes)], &summaries);
    Ok(steps.0)
}
