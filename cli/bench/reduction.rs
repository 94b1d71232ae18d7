//! `bench reduction`: what compression and dedup save, and what they cost in time and memory.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use fastrand::Rng;

use super::child::{POOL, Target};
use super::measure::{Sample, Summary, interleave};
use super::report::{Figure, Report};
use super::scratch::{self, Scratch};
use super::{Common, corpus, data};

const DATASET: &str = "bench/data";
const SMALLEST_RECORD_BYTES: u64 = 4096;
const LEGEND: &str = "Each step is a whole command. Datasets have encryption=on and a raw key, unless they say off.\n\
    SPACE is what the pool grew by, metadata included. Times are in seconds. RSS is the peak resident size.\n\
    RATIO is over the step's first row: of space where that is shown, and else of time.\n";

struct Bench<'a> {
    home: Scratch,
    common: &'a Common,
    report: Report,
}

pub fn run(paths: &[PathBuf], bytes: u64, entries: u64, common: &Common) -> io::Result<Report> {
    let room = entries.saturating_mul(SMALLEST_RECORD_BYTES).saturating_add(bytes.saturating_mul(3));
    let mut bench = Bench {
        home: Scratch::new(&common.dir, room)?,
        common,
        report: Report::new(&["step", "case", "space", "seconds", "min", "max", "cpu", "rss", "ratio"]),
    };
    bench.corpus(paths)?;
    let file = bench.home.join("unique");
    data::write_file(&file, bytes, &mut Rng::with_seed(0))?;
    bench.second_copy(&file)?;
    bench.unique(&file)?;
    if entries > 0 {
        bench.large_table(&file, entries)?;
    }
    Ok(bench.report)
}

fn allocated(pool: &Target) -> io::Result<u64> {
    let printed = pool.command(["pool", "get", "-Hp", "-o", "value", "allocated", POOL]).output()?;
    printed.trim().parse().map_err(io::Error::other)
}

/// Runs a step, and says what it cost and what it made the pool grow by.
fn grow(pool: &Target, step: impl FnOnce() -> io::Result<Sample>) -> io::Result<(Summary, u64)> {
    let (before, sample) = (allocated(pool)?, step()?);
    Ok((Summary::of(&[sample]), allocated(pool)?.saturating_sub(before)))
}

impl Bench<'_> {
    fn row(&mut self, step: &str, case: &str, summary: &Summary, space: Option<u64>, ratio: Option<f64>) {
        self.report.push([
            step.into(),
            case.into(),
            space.map_or(Figure::Absent, Figure::Bytes),
            Figure::Seconds(summary.typical.seconds),
            Figure::Seconds(summary.fastest_seconds),
            Figure::Seconds(summary.slowest_seconds),
            Figure::Seconds(summary.typical.cpu_seconds),
            Figure::Bytes(summary.typical.peak_resident_bytes),
            ratio.map_or(Figure::Absent, Figure::Ratio),
        ]);
    }

    fn spaces(&mut self, step: &str, cases: [(&str, (Summary, u64)); 2]) {
        let first = cases[0].1.1.max(1);
        for (case, (summary, space)) in cases {
            self.row(step, case, &summary, Some(space), Some(space as f64 / first as f64));
        }
    }

    /// A new pool, in the place of the last one.
    fn pool(&self, settings: &[&str]) -> io::Result<Target> {
        scratch::remove(&self.home.join("reduction.pool"))?;
        let pool = Target::create(&self.home, "reduction", DATASET, self.common.threads)?;
        pool.command(["set"].iter().chain(settings)).arg(POOL).run()?;
        self.home.sync().map(|()| pool)
    }

    fn corpus(&mut self, paths: &[PathBuf]) -> io::Result<()> {
        let (corpus, description) = corpus::gather(paths, &self.home)?;
        super::note(self.common.style, &format!("corpus: {description}\n{LEGEND}"));
        for settings in [
            &["compression=off"][..],
            &["compression=lz4"],
            &["compression=zstd"],
            &["compression=zstd", "dedup=on"],
        ] {
            let store = |dataset: &str| {
                let pool = self.pool(settings)?;
                let copy = pool
                    .command(["cp-in", "-r"].map(Path::new).into_iter().chain(corpus.iter().map(|it| &**it)));
                grow(&pool, || copy.arg(format!("{dataset}:/")).run())
            };
            let cases = [("encryption=off", store(POOL)?), ("encryption=on", store(DATASET)?)];
            self.spaces(&format!("corpus, {}", settings.join(" ")), cases);
        }
        scratch::remove(&self.home.join(corpus::IMAGES))
    }

    fn verify(&self, pool: &Target, stored: &str, file: &Path) -> io::Result<()> {
        let returned = self.home.join("returned");
        pool.command(["cp-out", stored]).arg(&returned).run()?;
        data::verify(file, &returned).and_then(|()| scratch::remove(&returned))
    }

    fn second_copy(&mut self, file: &Path) -> io::Result<()> {
        let pool = self.pool(&["dedup=on"])?;
        let [first, second] = ["first", "second"].map(|name| format!("{DATASET}:/{name}"));
        let copy = |stored| grow(&pool, || pool.command(["cp-in"]).arg(file).arg(stored).run());
        let cases = [("first copy", copy(&first)?), ("second copy", copy(&second)?)];
        self.spaces("one file, dedup=on", cases);
        pool.command(["rm", &first]).run()?;
        self.verify(&pool, &second, file)
    }

    /// Times a copy of `file` with `dedup` off and on. `prepare` readies a pool that lacks it.
    fn compare(
        &mut self,
        step: &str,
        file: &Path,
        prepare: impl Fn(&Self, &str) -> io::Result<Target>,
    ) -> io::Result<()> {
        let (cases, stored) = (["dedup=off", "dedup=on"], format!("{DATASET}:/unique"));
        let mut last = None;
        let summaries = interleave(&cases, self.common.runs, |setting| {
            let pool = last.insert(prepare(self, setting)?);
            Ok([pool.command(["cp-in"]).arg(file).arg(&stored).run()?])
        })?;
        for (case, [summary]) in cases.into_iter().zip(&summaries) {
            self.row(step, case, summary, None, Some(summary.over(&summaries[0][0])));
        }
        last.map_or(Ok(()), |pool| self.verify(&pool, &stored, file))
    }

    fn unique(&mut self, file: &Path) -> io::Result<()> {
        self.compare("unique data", file, |bench, setting| bench.pool(&[setting]))
    }

    /// Fills the table with real records, as small as they come, and then runs all that must read it.
    fn large_table(&mut self, file: &Path, entries: u64) -> io::Result<()> {
        let (pool, step) = (self.pool(&["dedup=on", "recordsize=4K"])?, format!("{entries} entries"));
        let (reader, writer) = io::pipe()?;
        let filled = std::thread::scope(|scope| {
            // If the copy fails, so does the feed, and the copy says why.
            scope.spawn(move || feed(writer, entries));
            pool.command(["cp-in", "-", &format!("{DATASET}:/many")]).stdin(reader).run()
        })?;
        self.row(&step, "cp-in", &Summary::of(&[filled]), None, None);

        let stored = format!("{DATASET}:/unique");
        pool.command(["inherit", "recordsize", POOL]).run()?;
        pool.command(["cp-in", "-", &stored]).run()?;
        self.compare(&format!("unique data, {step}"), file, |bench, setting| {
            pool.command(["rm", &stored]).run()?;
            pool.command(["set", setting, POOL]).run()?;
            bench.home.sync().map(|()| pool.clone())
        })?;
        for (case, arguments) in
            [("pool check", ["pool", "check", POOL]), ("destroy", ["destroy", "-r", DATASET])]
        {
            let sample = pool.command(arguments).run()?;
            self.row(&step, case, &Summary::of(&[sample]), None, None);
        }
        Ok(())
    }
}

/// Writes records that neither compress nor repeat.
fn feed(mut pipe: io::PipeWriter, records: u64) -> io::Result<()> {
    const PER_WRITE: u64 = 256;
    let mut buffer = vec![0; (PER_WRITE * SMALLEST_RECORD_BYTES) as usize];
    Rng::with_seed(1).fill(&mut buffer);
    let _ = rustix::pipe::fcntl_setpipe_size(&pipe, buffer.len());
    for first in (0..records).step_by(PER_WRITE as usize) {
        let chunk = &mut buffer[..((records - first).min(PER_WRITE) * SMALLEST_RECORD_BYTES) as usize];
        for (number, record) in (first..).zip(chunk.chunks_mut(SMALLEST_RECORD_BYTES as usize)) {
            record[..8].copy_from_slice(&number.to_le_bytes());
        }
        pipe.write_all(chunk)?;
    }
    Ok(())
}
