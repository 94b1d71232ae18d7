//! `bench oltp`: a database's random reads and writes, through a mount and on the host.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use cenote_store::format_size;
use fastrand::Rng;

use super::Common;
use super::child::{Invocation, POOL};
use super::measure::{Sample, Summary, check_interrupt, interleave};
use super::mounted::{Place, Site, arms, encrypt, label};
use super::report::{Figure, Report};

pub const PAGE_BYTES: usize = 8192;
pub const READ_PERCENT: u32 = 70;
pub const WRITES_PER_SYNC: u64 = 32;
pub const NOISE_BYTES: usize = 4 << 20;
/// The resolution of the timeline beside a job, and how many intervals come before and after.
const INTERVAL: Duration = Duration::from_millis(500);
const MARGIN: u32 = 4;

/// How long operations took, in nanoseconds. A write that is followed by `fdatasync` includes that.
#[derive(Default)]
pub struct Latencies(Vec<u64>);

impl Latencies {
    pub fn push(&mut self, latency: Duration) {
        self.0.push(latency.as_nanos().try_into().unwrap_or(u64::MAX));
    }

    pub fn figures<const N: usize>(&mut self, fractions: [f64; N]) -> [Figure; N] {
        self.0.sort_unstable();
        let at = |fraction: f64| self.0.get((self.0.len().saturating_sub(1) as f64 * fraction) as usize);
        fractions
            .map(|fraction| at(fraction).map_or(Figure::Absent, |&nanos| Figure::Number(nanos as f64 / 1e3)))
    }
}

/// A file of pages, each of which holds the slice of some noise that it was last given.
struct Table<'a> {
    file: File,
    place: &'a Place,
    noise: &'a [u8],
    starts: Vec<u32>,
    rng: Rng,
    writes: u64,
}

impl<'a> Table<'a> {
    fn new(place: &'a Place, bytes: u64, noise: &'a [u8]) -> io::Result<Self> {
        let file =
            File::options().read(true).write(true).create_new(true).open(place.directory().join("table"))?;
        let pages = (bytes as usize).div_ceil(PAGE_BYTES);
        let mut table =
            Self { file, place, noise, starts: vec![0; pages], rng: Rng::with_seed(0), writes: 0 };
        (0..pages).try_for_each(|page| check_interrupt().and_then(|()| table.write(page)))?;
        table.file.sync_all()?;
        table.place.settle().map(|()| table)
    }

    fn write(&mut self, page: usize) -> io::Result<()> {
        let start = self.rng.usize(..NOISE_BYTES - PAGE_BYTES);
        self.starts[page] = start as u32;
        self.file.write_all_at(&self.noise[start..][..PAGE_BYTES], (page * PAGE_BYTES) as u64)
    }

    /// Reads it all, since the host may have evicted it during the other arms' runs.
    fn warm(&self) -> io::Result<()> {
        io::copy(&mut File::open(self.place.directory().join("table"))?, &mut io::sink()).map(drop)
    }

    /// Works for `duration`, and returns how many operations that came to.
    fn work(&mut self, duration: Duration, latencies: &mut Latencies) -> io::Result<u64> {
        let (start, mut buffer, mut operations) = (Instant::now(), [0; PAGE_BYTES], 0);
        let mut now = start;
        while now - start < duration {
            let page = self.rng.usize(..self.starts.len());
            if self.rng.u32(..100) < READ_PERCENT {
                self.file.read_exact_at(&mut buffer, (page * PAGE_BYTES) as u64)?;
            } else {
                self.write(page)?;
                self.writes += 1;
                if self.writes.is_multiple_of(WRITES_PER_SYNC) {
                    check_interrupt()?;
                    self.file.sync_data()?;
                }
            }
            let before = std::mem::replace(&mut now, Instant::now());
            latencies.push(now - before);
            operations += 1;
        }
        Ok(operations)
    }

    /// Checks every page, from beneath the cache.
    fn verify(&self) -> io::Result<()> {
        self.file.sync_all()?;
        super::data::evict(&self.place.directory().join("table"))?;
        let mut buffer = [0; PAGE_BYTES];
        for (page, &start) in self.starts.iter().enumerate() {
            self.file.read_exact_at(&mut buffer, (page * PAGE_BYTES) as u64)?;
            if buffer != self.noise[start as usize..][..PAGE_BYTES] {
                return Err(io::Error::other(format!("page {page} is not what was written to it")));
            }
        }
        Ok(())
    }
}

fn noise() -> Vec<u8> {
    let mut noise = vec![0; NOISE_BYTES];
    Rng::with_seed(1).fill(&mut noise);
    noise
}

fn prepare(bytes: u64, tables: u64, common: &Common, method: &str) -> io::Result<Site> {
    let site = Site::new(common, bytes.saturating_mul(tables), "8K")?;
    super::note(
        common.style,
        &format!(
            "data:   one thread, random 8K pages of {} in {}, {READ_PERCENT}% reads, fdatasync every {WRITES_PER_SYNC} writes\n\
             cache:  warm; recordsize=8K; every page is verified at the end\n\
             times:  {method}; latencies are in microseconds\n",
            format_size(bytes),
            site.home.parent().display(),
        ),
    );
    Ok(site)
}

/// The cost of one operation in each place, and the latencies there. `settle` comes before each run.
pub fn measure(
    places: &[Place],
    bytes: u64,
    (duration, runs): (Duration, u32),
    settle: impl Fn() -> io::Result<()>,
) -> io::Result<Vec<(Summary, Latencies)>> {
    let noise = noise();
    let open = |place| Ok(RefCell::new((Table::new(place, bytes, &noise)?, Latencies::default(), true)));
    let tables: Vec<_> = places.iter().map(open).collect::<io::Result<_>>()?;
    let summaries = interleave(&tables, runs, |table| {
        let (table, latencies, is_warm_up) = &mut *table.borrow_mut();
        table.warm().and_then(|()| settle())?;
        let (mut operations, place) = (0, table.place);
        let sample = place.time(|| table.work(duration, latencies).map(|count| operations = count));
        table.file.sync_all().and_then(|()| table.place.settle())?;
        if std::mem::take(is_warm_up) {
            latencies.0.clear();
        }
        // The cost of one operation, so that the arms compare as in any other benchmark.
        let (Sample { seconds, cpu_seconds, .. }, count) = (sample?, operations.max(1) as f64);
        Ok([Sample { seconds: seconds / count, cpu_seconds: cpu_seconds / count, ..Sample::default() }])
    })?;
    let arms = tables.into_iter().map(RefCell::into_inner).zip(summaries);
    arms.map(|((table, latencies, _), [summary])| table.verify().map(|()| (summary, latencies))).collect()
}

pub fn run(bytes: u64, duration: Duration, common: &Common) -> io::Result<Report> {
    let method = format!("the median of {} interleaved runs of {duration:?} after a warm-up", common.runs);
    let (site, arms) = (prepare(bytes, 6, common, &method)?, arms());
    let places: Vec<_> = arms.iter().map(|&arm| site.open(arm)).collect::<io::Result<_>>()?;
    let mut measured = measure(&places, bytes, (duration, common.runs), || site.home.sync())?;
    let (host, plain) = (measured[0].0, measured[1].0);
    let mut report = Report::new(&[
        "encryption",
        "iops",
        "min",
        "max",
        "cpu_per_op",
        "p50",
        "p99",
        "p99_9",
        "slowest",
        "vs_off",
        "vs_host",
    ]);
    for (&arm, (own, latencies)) in arms.iter().zip(&mut measured) {
        let mut row = vec![label(arm).into()];
        row.extend(own.rates().map(Figure::Number));
        row.push(Figure::Number(own.typical.cpu_seconds * 1e6));
        row.extend(latencies.figures([0.5, 0.99, 0.999, 1.0]));
        row.push(arm.map_or(Figure::Absent, |_| Figure::Ratio(plain.over(own))));
        row.push(Figure::Ratio(host.over(own)));
        report.push(row);
    }
    Ok(report)
}

/// What runs beside the load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Job {
    /// Encrypt the dataset
    Recrypt,
    /// Verify the pool
    Scrub,
    /// Fill a new mirror of the pool
    Resilver,
    /// Copy a file of the same size into another dataset
    Copy,
}

impl Job {
    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    fn command(self, site: &Site, dataset: &str, source: &Path) -> Invocation {
        let target = &site.target;
        match self {
            Self::Recrypt => encrypt(target, target.command(["recrypt", &format!("{POOL}/{dataset}")]), "on"),
            Self::Scrub => target.command(["pool", "scrub", POOL]),
            Self::Resilver => {
                target.command(["pool", "attach", POOL]).arg(&target.file).arg(site.home.join("mirror"))
            }
            Self::Copy => target.command(["cp-in"]).arg(source).arg(format!("{POOL}:/copy")),
        }
    }
}

/// The same load on one dataset, before, during and after a job.
pub fn run_beside(job: Job, bytes: u64, common: &Common) -> io::Result<Report> {
    let name = job.name();
    let (site, noise) =
        (prepare(bytes, 4, common, &format!("a row for each half second, around one {name}"))?, noise());
    let (arm, source) = (arms()[if job == Job::Recrypt { 1 } else { 2 }], site.home.join("source"));
    if job == Job::Copy {
        super::data::write_file(&source, bytes, &mut Rng::with_seed(2)).and_then(|()| site.home.sync())?;
    }
    let place = site.open(arm)?;
    let mut table = Table::new(&place, bytes, &noise)?;
    // The dataset's log grows to its full size in the first seconds.
    table.warm().and_then(|()| table.work(INTERVAL * MARGIN, &mut Latencies::default()))?;
    let (mut report, start) =
        (Report::new(&["seconds", "phase", "iops", "p50", "p99", "slowest"]), Instant::now());
    let mut phase = |phase: &str, is_over: &dyn Fn(u32) -> bool| {
        let (phase_began, mut intervals, mut all) = (Instant::now(), 0, 0);
        while intervals == 0 || !is_over(intervals) {
            let (began, mut latencies) = (Instant::now(), Latencies::default());
            let operations = table.work(INTERVAL, &mut latencies)?;
            let mut row = vec![Figure::Number((began - start).as_secs_f64()), phase.into()];
            row.push(Figure::Number(operations as f64 / began.elapsed().as_secs_f64()));
            row.extend(latencies.figures([0.5, 0.99, 1.0]));
            report.push(row);
            (intervals, all) = (intervals + 1, all + operations);
        }
        io::Result::Ok(all as f64 / phase_began.elapsed().as_secs_f64())
    };
    let alone = phase(label(arm), &|intervals| intervals == MARGIN)?;
    let (beside, sample) = std::thread::scope(|scope| {
        let running = scope.spawn(|| job.command(&site, arm.unwrap_or_default().0, &source).run());
        let rate = phase(&name, &|_| running.is_finished())?;
        running.join().expect("running a command does not panic").map(|sample| (rate, sample))
    })?;
    let alone = alone.midpoint(phase("on", &|intervals| intervals == MARGIN)?);
    let kept = 100.0 * beside / alone;
    super::note(
        common.style,
        &format!(
            "The {name} took {:.1} s, and the load kept {kept:.0}% of its rate before and after.\n",
            sample.seconds
        ),
    );
    table.verify().map(|()| report)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_stall_is_reported_in_full() {
        let mut latencies = Latencies::default();
        latencies.push(Duration::from_secs(8));
        assert!(matches!(latencies.figures([1.0]), [Figure::Number(8e6)]));
    }
}
