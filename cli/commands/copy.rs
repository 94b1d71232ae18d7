//! `cenote cp-in` and `cp-out`.

use std::ffi::OsString;
use std::io::{self, BufRead, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use cenote_store::{Copier, Error, Name, Notice, Progress, Reader, format_size};
use clap::{Args, Subcommand};
use rustix::time::{ClockId, clock_gettime};
use serde_json::json;

use super::files::{commit_after_failure, split_destination};
use crate::context::Context;
use crate::failure::{About, Exit, Failure, Result};
use crate::location::{Location, spell, writable};
use crate::output;
use crate::progress::Job;
use crate::signals;
use crate::text::warn;

/// Time enough, after Ctrl-C, to take a half-written file off a slow disk.
const HOST_CLEANUP: Duration = Duration::from_secs(30);

#[derive(Subcommand)]
pub enum Command {
    /// Copy files, trees or standard input into a dataset, or a raw image into a volume
    #[command(override_usage = "cenote cp-in [OPTIONS] <SOURCE>... <DATASET[:/PATH]>")]
    CpIn {
        #[command(flatten)]
        options: Options,
        /// Files on the host, or - for standard input; then a directory to copy them into, or the name
        /// for the copy
        #[arg(required = true, value_name = "OPERAND")]
        operands: Vec<OsString>,
    },
    /// Copy files or trees out of a dataset or snapshot, or the raw image out of a volume
    #[command(override_usage = "cenote cp-out [OPTIONS] <DATASET[@SNAPSHOT]:/PATH>... <DESTINATION>")]
    CpOut {
        #[command(flatten)]
        options: Options,
        /// Files in the dataset; then a directory to copy them into, the name for the copy, or - for
        /// standard output
        #[arg(required = true, value_name = "OPERAND")]
        operands: Vec<OsString>,
    },
}

#[derive(Args)]
pub struct Options {
    /// Copy directories, and all in them
    #[arg(short, short_aliases = ['R', 'a'])]
    recursive: bool,
    /// Leave files that exist as they are
    #[arg(short)]
    no_clobber: bool,
    /// Print bytes, files, times and throughput at the end
    #[arg(long)]
    stats: bool,
    /// Print those figures as JSON
    #[arg(short, long)]
    json: bool,
}

impl Command {
    pub fn run(self, context: &Context) -> Result {
        match self {
            Self::CpIn { options, operands } => {
                let (sources, destination) = split_destination(&operands)?;
                let sources: Vec<_> = sources.iter().map(PathBuf::from).collect();
                copy_in(context, &options, &sources, &Location::find(context, destination)?)
            }
            Self::CpOut { options, operands } => {
                let (sources, destination) = split_destination(&operands)?;
                copy_out(context, &options, sources, destination.as_ref())
            }
        }
    }
}

fn is_stream(path: &Path) -> bool {
    path.as_os_str() == "-"
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

/// A copy that is under way. Its clocks start once the keys are in hand.
struct Transfer<'a> {
    context: &'a Context,
    options: &'a Options,
    job: Job,
    start: Instant,
    start_cpu: Duration,
}

impl<'a> Transfer<'a> {
    fn new(context: &'a Context, options: &'a Options, job: Job) -> Self {
        Self { context, options, job, start: Instant::now(), start_cpu: cpu_time() }
    }

    /// Runs one of the store's copies, and passes on what it has to say of single files.
    fn run(
        &self,
        spell: impl Fn(&Path) -> String,
        copy: impl FnOnce(&mut Copier<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut report = |notice| {
            self.job.suspend(|| match notice {
                Notice::Failed { path, error, .. } => {
                    self.context.report(Failure::from(error).about("copy", spell(&path)))
                }
                Notice::Warning { path, message, .. } => warn(format_args!("'{}': {message}", spell(&path))),
            });
        };
        let mut copier = Copier::new(self.job.progress(), &mut report);
        copier.recursive = self.options.recursive;
        copier.no_clobber = self.options.no_clobber;
        copy(&mut copier)
    }

    fn finish(self, out: &mut dyn Write) -> Result {
        let progress: &Progress = self.job.progress();
        let (bytes, files) = (progress.bytes(), progress.files());
        let [unlock, copy, cpu] =
            [self.context.keys.unlock_time(), self.start.elapsed(), cpu_time() - self.start_cpu]
                .map(|time| time.as_secs_f64());
        let rate = (bytes as f64 / copy) as u64;
        drop(self.job);
        if self.context.is_stopping() {
            return Ok(());
        }
        if self.options.json {
            let stats = json!({
                "bytes": bytes, "files": files, "unlock_seconds": unlock, "copy_seconds": copy,
                "bytes_per_second": rate, "cpu_seconds": cpu,
            });
            writeln!(out, "{stats}")?;
        } else if self.options.stats {
            writeln!(out, "bytes        {bytes} ({})", format_size(bytes))?;
            writeln!(out, "files        {files}")?;
            writeln!(out, "unlock time  {unlock:.3} s")?;
            writeln!(out, "copy time    {copy:.3} s")?;
            writeln!(out, "throughput   {:.1} MiB/s", rate as f64 / f64::from(1 << 20))?;
            writeln!(out, "CPU time     {cpu:.3} s")?;
        }
        Ok(())
    }
}

/// A stream whose end does not count after Ctrl-C, which has probably killed its writer.
struct Interruptible<R>(R);

impl<R: Read> Read for Interruptible<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if signals::is_interrupted() => Err(io::Error::other("interrupted")),
            length => Ok(length),
        }
    }
}

fn copy_in(context: &Context, options: &Options, sources: &[PathBuf], destination: &Location) -> Result {
    let dataset = writable(&destination.name)?;
    let from_stdin = sources.iter().any(|source| is_stream(source));
    if from_stdin && sources.len() > 1 {
        return Err(Failure::new(
            Exit::Usage,
            "- must be the only source; write ./- for a file of that name",
        ));
    }
    if from_stdin {
        context.keys.reserve_stdin();
    }
    let pool = context.unlocked(&destination.name)?;
    let transfer = Transfer::new(context, options, Job::start(context, "copying")?);
    let mut stdin = io::stdin().lock();
    if from_stdin {
        // Whatever feeds the pipe may itself have to write to this pool before it has anything to send.
        stdin.fill_buf().about("read", "-")?;
    }
    let mut writer = pool.write(dataset).about("copy to", destination)?;
    let copied = transfer.run(
        |path| path.display().to_string(),
        |copy| match from_stdin {
            true => writer.copy_from_stream(&mut Interruptible(stdin), &destination.path, copy),
            false => writer.copy_in(sources, &destination.path, copy),
        },
    );
    match copied {
        _ if signals::is_interrupted() => return Err(Error::Interrupted.into()),
        Ok(()) => writer.commit().about("copy to", destination)?,
        Err(error) => {
            transfer.job.suspend(|| context.report(Failure::from(error).about("copy to", destination)));
            commit_after_failure(writer).about("keep the files already copied to", destination)?;
        }
    }
    transfer.finish(&mut io::stdout())
}

fn copy_out(context: &Context, options: &Options, sources: &[OsString], destination: &Path) -> Result {
    if sources.len() > 1 && !is_stream(destination) && !destination.is_dir() {
        return Err(Failure::other("not a directory").about("copy to", destination.display()));
    }
    let open = |name: &Name| context.unlocked(name)?.read(name).about("open", name);
    let groups: Vec<(Reader, Name, Vec<PathBuf>)> = Location::find_grouped(context, sources)
        .into_iter()
        .filter_map(|(name, paths)| Some((context.check(open(&name))?, name, paths)))
        .collect();
    if groups.is_empty() {
        return Ok(());
    }
    if !is_stream(destination) {
        let transfer = Transfer::new(context, options, Job::with_grace(context, "copying", HOST_CLEANUP)?);
        for (reader, name, paths) in groups.iter().take_while(|_| !context.is_stopping()) {
            let copied =
                transfer.run(|path| spell(name, path), |copy| reader.copy_out(paths, destination, copy));
            transfer.job.suspend(|| context.check(copied.about("copy to", destination.display())));
        }
        return transfer.finish(&mut io::stdout());
    }
    // The standard library's stdout would search every record for line endings.
    let mut stdout = output::stdout()?;
    let transfer = Transfer::new(context, options, Job::start(context, "copying")?);
    for (reader, name, paths) in &groups {
        for path in paths.iter().take_while(|_| !context.is_stopping()) {
            let copied =
                transfer.run(|path| spell(name, path), |copy| reader.copy_to_stream(path, &mut stdout, copy));
            transfer.job.suspend(|| context.check(copied.about("copy", spell(name, path))));
        }
    }
    output::close(stdout).about("write to", "standard output")?;
    transfer.finish(&mut io::stderr())
}
