//! `cenote bench`: measurements that anyone can rerun. Each is a ratio within one run.

mod arguments;
mod bucket;
mod chart;
mod child;
mod ciphers;
mod copy;
mod corpus;
mod data;
mod exports;
mod groups;
mod layouts;
mod measure;
mod mounted;
mod mounts;
mod nbd;
mod oltp;
mod proxy;
mod recrypt;
mod reduction;
mod remotes;
mod replication;
mod report;
mod scale;
mod scratch;
mod snapshots;
mod steps;
mod stream;
mod svg;
mod volume;
mod wide;

use std::io::{self, Write};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cenote_store::{Progress, format_size};
use rustix::fs::{Access, access};

pub use self::arguments::Command;
use self::arguments::{CopyOptions, Options, Output};
use self::chart::{Chart, Kind};
use self::copy::Workload;
use self::report::Report;
use self::steps::Steps;
use crate::context::Context;
use crate::failure::{About, Result};
use crate::table::Style;
use crate::{signals, text};

/// Each dataset and its `encryption`, or [`FIPS`]. The first is the baseline of the others.
const DATASETS: [(&str, &str); 4] =
    [("plain", "off"), ("encr", "on"), ("encr256", "aes-256-ccm"), ("fips", FIPS)];

/// Stands for `fips=on` among the values of `encryption`.
const FIPS: &str = "fips";

/// The setting that makes a dataset of [`DATASETS`].
fn setting(encryption: &str) -> String {
    if encryption == FIPS { "fips=on".into() } else { format!("encryption={encryption}") }
}

/// How long the clean-up after Ctrl-C may take. Removing a million files is slow.
const CLEANUP_GRACE: Duration = Duration::from_secs(600);

/// What the benchmarks that make pools have in common.
struct Common {
    dir: PathBuf,
    runs: u32,
    style: Style,
    threads: Option<usize>,
    progress: Arc<Progress>,
}

/// Prints what a reader needs beside the table. Where a script reads stdout, it goes to stderr.
fn note(style: Style, message: &str) {
    if style.json || style.scripted {
        text::say(message);
    } else {
        // If stdout is broken, printing the table says so.
        let _ = writeln!(io::stdout(), "{message}");
    }
}

impl Output {
    /// Runs a benchmark and shows its results. A chart that cannot be written is found out first.
    fn show(self, chart: &Chart, runs: u32, benchmark: impl FnOnce() -> io::Result<Report>) -> Result {
        let Some(file) = self.svg else { return Ok(benchmark()?.print(self.style)?) };
        check_writable(&file).about("write", file.display())?;
        let report = benchmark()?;
        let drawn = crate::output::replace(&file, chart.draw(&report, runs).as_bytes());
        report.print(self.style)?;
        drawn.about("write", file.display())
    }
}

fn check_writable(file: &Path) -> io::Result<()> {
    if file.is_dir() {
        return Err(rustix::io::Errno::ISDIR.into());
    }
    let parent = Path::new(".").join(file.parent().unwrap_or(file));
    if file.exists() {
        access(file, Access::WRITE_OK)?;
    }
    // A regular file is replaced by a new one beside it.
    match file.canonicalize() {
        Ok(real) if real.is_file() => Ok(access(real.parent().unwrap_or(&parent), Access::WRITE_OK)?),
        _ if file.exists() => Ok(()),
        _ => Ok(access(&parent, Access::WRITE_OK)?),
    }
}

impl Options {
    /// Runs a benchmark so that Ctrl-C makes it return, which removes its files.
    fn measure(
        self,
        context: &Context,
        chart: &Chart,
        benchmark: impl FnOnce(&Common) -> io::Result<Report>,
    ) -> Result {
        let (Self { dir, runs, output }, threads) = (self, context.threads.map(NonZero::get));
        let common = Common { dir, runs, style: output.style, threads, progress: Arc::default() };
        signals::cancel_on_interrupt(common.progress.clone(), CLEANUP_GRACE)?;
        output.show(chart, runs, || benchmark(&common))
    }
}

impl Command {
    fn chart(&self) -> Chart {
        let cache = |is_cold: bool| if is_cold { "cold cache" } else { "warm cache" };
        let (kind, title) = match *self {
            Self::Copy { size, ref file, ref copy, .. } => {
                let size = file.as_ref().and_then(|file| file.metadata().ok()).map_or(size, |own| own.len());
                (Kind::Copies, format!("Copying a {} file, {}", format_size(size), cache(copy.cold)))
            }
            Self::Files { files, ref copy, .. } => {
                (Kind::Copies, format!("Copying {files} small files, {}", cache(copy.cold)))
            }
            Self::Stream { size, cold, .. } => (
                Kind::Stream,
                format!("{} through a mount, 4K at a time, {}", format_size(size), cache(cold)),
            ),
            Self::Oltp { size, recrypt, beside, .. } => (
                if recrypt || beside.is_some() { Kind::Timeline } else { Kind::Operations },
                format!("Random 8K reads and writes in a mounted {} file", format_size(size)),
            ),
            Self::Volume { size, .. } => (Kind::Volume, format!("A {} disk over NBD", format_size(size))),
            Self::Bucket { .. } => (Kind::Steps, "A pool in a bucket".into()),
            Self::Ciphers { .. } => (Kind::Ciphers, "Sealing 128K records on one core".into()),
            Self::Layouts { size, .. } => {
                (Kind::Layouts, format!("A {} file in each layout", format_size(size)))
            }
            Self::Recrypt { .. } => (Kind::Steps, "Encrypting a plain dataset".into()),
            Self::Reduction { .. } => (Kind::Steps, "Compression and dedup: space and time".into()),
            Self::Groups { .. } => (Kind::Steps, "One group, and two".into()),
            Self::Open { .. } => (Kind::Steps, "Opening a pool".into()),
            Self::Scale { .. } => (Kind::Steps, "Many files, and one large file".into()),
            Self::Wide { .. } => (Kind::Steps, "One wide directory".into()),
            Self::Mounts { .. } => (Kind::Steps, "Many mounts of one pool".into()),
            Self::Snapshots { .. } => (Kind::Steps, "Many snapshots, and replication".into()),
        };
        Chart { kind, title }
    }

    pub fn run(mut self, context: &Context) -> Result {
        if let Self::Files { files, size: Some(bytes), .. } = &mut self {
            *files = bytes.div_ceil(data::MEAN_FILE_BYTES);
        }
        if cfg!(debug_assertions) && !context.quiet {
            text::warn("this is a debug build; build with --release for figures that mean something");
        }
        let chart = self.chart();
        let (name, outcome) = match self {
            Self::Copy { size, file, copy, options } => {
                let workload =
                    file.as_deref().map_or(Workload::RandomFile { bytes: size }, Workload::OwnFile);
                ("copy", options.measure(context, &chart, |common| copy::run(&workload, common, &copy)))
            }
            Self::Files { files, copy, options, .. } => (
                "files",
                options.measure(context, &chart, |common| {
                    copy::run(&Workload::SmallFiles { files }, common, &copy)
                }),
            ),
            Self::Stream { size, cold, options } => {
                ("stream", options.measure(context, &chart, |common| stream::run(size, cold, common)))
            }
            Self::Oltp { size, recrypt, beside, options, .. }
                if let Some(job) = beside.or(recrypt.then_some(oltp::Job::Recrypt)) =>
            {
                ("oltp", options.measure(context, &chart, |common| oltp::run_beside(job, size, common)))
            }
            Self::Oltp { size, seconds, options, .. } => {
                ("oltp", options.measure(context, &chart, |common| oltp::run(size, seconds, common)))
            }
            Self::Volume { size, volblocksize, seconds, options } => (
                "volume",
                options.measure(context, &chart, |common| volume::run([size, volblocksize], seconds, common)),
            ),
            Self::Bucket { url, size, files, seconds, options } => (
                "bucket",
                options.measure(context, &chart, |common| bucket::run(&url, [size, files], seconds, common)),
            ),
            Self::Ciphers { runs, dir, size, output: output @ Output { style, .. } } => {
                if dir.is_some() || size.is_some() {
                    text::warn("--dir and --size have no effect here: ciphers seal 128K records in memory");
                }
                ("ciphers", output.show(&chart, 1, || ciphers::run(Duration::from_millis(100) * runs, style)))
            }
            Self::Recrypt { size, files, options } => {
                ("recrypt", options.measure(context, &chart, |common| recrypt::run(size, files, common)))
            }
            Self::Reduction { corpus, size, entries, options } => (
                "reduction",
                options.measure(context, &chart, |common| reduction::run(&corpus, size, entries, common)),
            ),
            Self::Layouts { size, options } => {
                ("layouts", options.measure(context, &chart, |common| layouts::run(size, common)))
            }
            Self::Groups { size, second_dir, options } => (
                "groups",
                options.measure(context, &chart, |common| groups::run(size, second_dir.as_deref(), common)),
            ),
            Self::Open { size, options } => {
                ("open", options.measure(context, &chart, |common| groups::run_open(size, common)))
            }
            Self::Scale { files, size, options } => {
                ("scale", options.measure(context, &chart, |common| scale::run(files, size, common)))
            }
            Self::Wide { files, options } => {
                ("wide", options.measure(context, &chart, |common| wide::run(files, common)))
            }
            Self::Mounts { mounts, many, size, options } => (
                "mounts",
                options.measure(context, &chart, |common| mounts::run([mounts, many], size, common)),
            ),
            Self::Snapshots { snapshots, size, options } => {
                let benchmark = |common: &Common| {
                    let mut steps = Steps::begin(common.style);
                    snapshots::run(snapshots, common, &mut steps)?;
                    replication::run(size, common, &mut steps)?;
                    Ok(steps.0)
                };
                ("snapshots", options.measure(context, &chart, benchmark))
            }
        };
        match outcome {
            Err(_) if signals::is_interrupted() => Err(cenote_store::Error::Interrupted.into()),
            outcome => outcome.about("run the benchmark", name),
        }
    }
}
