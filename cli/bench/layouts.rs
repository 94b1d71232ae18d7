//! `bench layouts`: one file into and out of a single file, a mirror and raidz2, whole and with members missing.

use std::io;
use std::path::{Path, PathBuf};

use cenote_store::{Copier, DatasetName, Layout, Pool, PoolOptions, Secret, format_size};
use fastrand::Rng;

use super::child::POOL;
use super::copy::strictly;
use super::measure::{Sample, Summary, interleave, time};
use super::report::{Figure, Report};
use super::scratch::{self, Scratch};
use super::{Common, data};

const STORED: &str = "/copy";

struct Arm {
    layout: Layout,
    members: usize,
    /// How many are left out for the second read.
    missing: usize,
}

/// The first is the baseline of the others.
const ARMS: [Arm; 3] = [
    Arm { layout: Layout::Single, members: 1, missing: 0 },
    Arm { layout: Layout::Mirror, members: 2, missing: 1 },
    Arm { layout: Layout::Raidz2, members: 6, missing: 2 },
];

struct Bench<'a> {
    common: &'a Common,
    home: Scratch,
    source: PathBuf,
    name: DatasetName,
    secret: Secret,
}

pub fn run(bytes: u64, common: &Common) -> io::Result<Report> {
    // The source, a mirror of it, and the copy that is verified.
    let home = Scratch::new(&common.dir, bytes.saturating_mul(4))?;
    let source = home.join("source");
    data::write_file(&source, bytes, &mut Rng::with_seed(0))?;
    let description = format!(
        "data:   one file of {}, with encryption=on, verified after every run\n\
         write:  to members in {}, durable\n\
         read:   warm, checked and decrypted, and then discarded; the members left out held data, not parity\n\
         times:  seconds, the median of {} interleaved runs after a warm-up\n",
        format_size(bytes),
        home.parent().display(),
        common.runs,
    );
    super::note(common.style, &description);
    let secret = Secret::new(std::array::from_fn::<u8, 32, _>(|_| fastrand::u8(..)));
    let bench = Bench { common, home, source, name: POOL.parse()?, secret };
    Ok(report(&interleave(&ARMS, common.runs, |arm| bench.trial(arm))?, bytes))
}

impl Bench<'_> {
    fn open(&self, files: &[PathBuf]) -> io::Result<Pool> {
        let mut pool = Pool::open_over(files)?;
        self.common.threads.into_iter().for_each(|threads| pool.set_threads(threads));
        pool.unlock(&self.name, &self.secret)?;
        Ok(pool)
    }

    fn copy(&self, work: impl FnOnce(&mut Copier<'_>) -> cenote_store::Result<()>) -> io::Result<()> {
        strictly(false, &self.common.progress, work)
    }

    fn read(&self, pool: &Pool) -> io::Result<Sample> {
        time(|| {
            let reader = pool.read(&self.name.clone().into())?;
            self.copy(|copy| reader.copy_to_stream(STORED, &mut io::sink(), copy))
        })
    }

    /// Writes to a new pool, and reads from it with all members and then with too few.
    fn trial(&self, arm: &Arm) -> io::Result<[Sample; 3]> {
        let files: Vec<_> = (0..arm.members).map(|at| self.home.join(&format!("member-{at}"))).collect();
        let settings = vec!["encryption=on".parse()?, "keyformat=raw".parse()?];
        let mut options = PoolOptions::default();
        options.settings = settings;
        Pool::create_over(arm.layout, &files, &self.name, &options, Some(&self.secret))?;
        let whole = self.open(&files)?;
        self.home.sync()?;
        let write = time(|| {
            let mut writer = whole.write(&self.name)?;
            self.copy(|copy| writer.copy_in(std::slice::from_ref(&self.source), STORED, copy))?;
            Ok(writer.commit()?)
        })?;

        // The first pieces of a record are its content.
        let mut lost: Vec<PathBuf> = Vec::new();
        whole.read(&self.name.clone().into())?.blocks(STORED, |block| {
            lost.extend((lost.len() < arm.missing && !lost.contains(&block.member)).then_some(block.member));
            Ok(())
        })?;
        let degraded =
            self.open(&files.iter().filter(|file| !lost.contains(file)).cloned().collect::<Vec<_>>())?;
        let samples = [write, self.read(&whole)?, self.read(&degraded)?];
        self.verify(&degraded, &self.home.join("returned"))?;
        files.iter().try_for_each(|file| scratch::remove(file)).map(|()| samples)
    }

    fn verify(&self, pool: &Pool, returned: &Path) -> io::Result<()> {
        let reader = pool.read(&self.name.clone().into())?;
        self.copy(|copy| reader.copy_out(&[STORED.into()], returned, copy))?;
        data::verify(&self.source, returned).and_then(|()| scratch::remove(returned))
    }
}

fn report(summaries: &[[Summary; 3]], bytes: u64) -> Report {
    let mut report = Report::new(&[
        "step",
        "layout",
        "members",
        "seconds",
        "min",
        "max",
        "mb_per_s",
        "cpu",
        "vs_single",
        "vs_whole",
    ]);
    for (step, label) in ["write", "read", "read"].into_iter().enumerate() {
        let is_degraded = step == 2;
        for (arm, own) in ARMS.iter().zip(summaries).filter(|(arm, _)| !is_degraded || arm.missing > 0) {
            let (summary, present) = (&own[step], arm.members - if is_degraded { arm.missing } else { 0 });
            report.push([
                label.into(),
                Figure::Label(arm.layout.to_string()),
                Figure::Label(format!("{present} of {}", arm.members)),
                Figure::Seconds(summary.typical.seconds),
                Figure::Seconds(summary.fastest_seconds),
                Figure::Seconds(summary.slowest_seconds),
                Figure::Rate(bytes as f64 / summary.typical.seconds),
                Figure::Seconds(summary.typical.cpu_seconds),
                Figure::Ratio(summary.over(&summaries[0][step.min(1)])),
                if is_degraded { Figure::Ratio(summary.over(&own[1])) } else { Figure::Absent },
            ]);
        }
    }
    report
}
