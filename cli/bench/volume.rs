//! `bench volume`: a guest's I/O over NBD, beside `qemu-nbd`, and the time that a clone takes.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use cenote_store::format_size;
use fastrand::Rng;

use super::child::{POOL, Target};
use super::exports::{Export, has_qemu};
use super::measure::{self, Sample, Summary, check_interrupt, interleave};
use super::nbd::{Client, Request};
use super::oltp::{Latencies, NOISE_BYTES, PAGE_BYTES, READ_PERCENT, WRITES_PER_SYNC};
use super::report::{Figure, Report};
use super::scratch::Scratch;
use super::{Common, DATASETS};

const DEPTH: usize = 16;
/// The pages in one request of a sequential pass, which make 1 MiB.
const RUN_PAGES: usize = 128;
/// The size of the volume whose clone that of the full one is compared with.
const SMALL_BYTES: u64 = 1 << 20;

/// One request, in pages.
#[derive(Clone, Copy)]
enum Operation {
    Read { page: usize, pages: usize },
    Write { page: usize, pages: usize },
    Flush,
}

/// A connection to a disk of pages, each of which holds the slice of some noise that it was last given.
struct Guest<'a> {
    export: &'a Export,
    client: Client,
    noise: &'a [u8],
    starts: Vec<u32>,
    rng: Rng,
    /// The requests in flight by their cookies, each with when it was sent.
    slots: [Option<(Operation, Instant)>; DEPTH],
    buffer: Vec<u8>,
    latencies: Latencies,
    /// The reads and writes that have been answered.
    operations: u64,
}

impl<'a> Guest<'a> {
    fn new(export: &'a Export, noise: &'a [u8]) -> io::Result<Self> {
        let (client, bytes) = Client::connect(&export.socket)?;
        Ok(Self {
            export,
            client,
            noise,
            starts: vec![0; bytes as usize / PAGE_BYTES],
            rng: Rng::with_seed(0),
            slots: [None; DEPTH],
            buffer: vec![0; RUN_PAGES * PAGE_BYTES],
            latencies: Latencies::default(),
            operations: 0,
        })
    }

    /// Sends a request, and then waits until there is a slot for the next.
    fn submit(&mut self, operation: Operation) -> io::Result<()> {
        let request = match operation {
            Operation::Read { page, pages } => {
                Request::Read { offset: (page * PAGE_BYTES) as u64, length: (pages * PAGE_BYTES) as u32 }
            }
            Operation::Write { page, pages } => {
                let start = self.rng.usize(..NOISE_BYTES - pages * PAGE_BYTES);
                let starts = (start as u32..).step_by(PAGE_BYTES);
                self.starts[page..][..pages].iter_mut().zip(starts).for_each(|(own, start)| *own = start);
                Request::Write {
                    offset: (page * PAGE_BYTES) as u64,
                    bytes: &self.noise[start..][..pages * PAGE_BYTES],
                }
            }
            Operation::Flush => Request::Flush,
        };
        let slot = self.slots.iter().position(Option::is_none).expect("each request leaves a slot free");
        self.slots[slot] = Some((operation, Instant::now()));
        self.client.send(slot as u64, request)?;
        if self.slots.iter().all(Option::is_some) { self.complete() } else { Ok(()) }
    }

    /// Takes the next reply, and checks the bytes of a read.
    fn complete(&mut self) -> io::Result<()> {
        let slot = self.slots.get_mut(self.client.receive()? as usize).and_then(Option::take);
        let (operation, sent) = slot.ok_or_else(|| io::Error::other("the server has answered no request"))?;
        if let Operation::Read { page, pages } = operation {
            let bytes = &mut self.buffer[..pages * PAGE_BYTES];
            self.client.data(bytes)?;
            let is_right =
                |(found, &start): (&[u8], &u32)| *found == self.noise[start as usize..][..PAGE_BYTES];
            if !bytes.chunks(PAGE_BYTES).zip(&self.starts[page..]).all(is_right) {
                return Err(io::Error::other(format!("page {page} is not what was written to it")));
            }
        }
        if !matches!(operation, Operation::Flush) {
            self.latencies.push(sent.elapsed());
            self.operations += 1;
        }
        Ok(())
    }

    fn drain(&mut self) -> io::Result<()> {
        while self.slots.iter().any(Option::is_some) {
            self.complete()?;
        }
        Ok(())
    }

    /// Reads or writes the whole disk in order. Writing ends with a flush.
    fn pass(&mut self, is_write: bool) -> io::Result<()> {
        for page in (0..self.starts.len()).step_by(RUN_PAGES) {
            let pages = RUN_PAGES.min(self.starts.len() - page);
            check_interrupt()?;
            self.submit(if is_write {
                Operation::Write { page, pages }
            } else {
                Operation::Read { page, pages }
            })?;
        }
        self.drain()?;
        is_write.then(|| self.submit(Operation::Flush)).transpose()?;
        self.drain()
    }

    /// A database's mix. A flush takes a slot as any request does, and the others go on beside it.
    fn mix(&mut self, duration: Duration) -> io::Result<()> {
        let (start, mut writes) = (Instant::now(), 0u64);
        while start.elapsed() < duration {
            let page = self.rng.usize(..self.starts.len());
            // Two requests for one page could be carried out in either order.
            let is_of_page = |it: &(Operation, _)| matches!(it.0, Operation::Read { page: own, .. } | Operation::Write { page: own, .. } if own == page);
            if self.slots.iter().flatten().any(is_of_page) {
                continue;
            } else if self.rng.u32(..100) < READ_PERCENT {
                self.submit(Operation::Read { page, pages: 1 })?;
                continue;
            }
            self.submit(Operation::Write { page, pages: 1 })?;
            writes += 1;
            if writes.is_multiple_of(WRITES_PER_SYNC) {
                check_interrupt().and_then(|()| self.submit(Operation::Flush))?;
            }
        }
        self.drain()
    }

    /// Times `work`, and returns the cost of one of its operations, with the server's CPU time.
    fn time(&mut self, work: impl FnOnce(&mut Self) -> io::Result<()>) -> io::Result<Sample> {
        let (export, before) = (self.export, (self.operations, self.export.cpu_seconds()?));
        let seconds = measure::time(|| work(self))?.seconds;
        let (count, cpu_seconds) =
            ((self.operations - before.0).max(1) as f64, export.cpu_seconds()? - before.1);
        Ok(Sample { seconds: seconds / count, cpu_seconds: cpu_seconds / count, ..Sample::default() })
    }
}

const COLUMNS: &[&str] = &[
    "step",
    "case",
    "iops",
    "min",
    "max",
    "cpu_per_op",
    "p50",
    "p99",
    "p99_9",
    "slowest",
    "vs_first",
    "vs_raw",
    "vs_luks",
];

/// `baselines` are the first arm of the step, and qemu's two.
fn row(
    step: &str,
    case: &str,
    own: &Summary,
    latencies: &mut Latencies,
    baselines: [Option<&Summary>; 3],
) -> Vec<Figure> {
    let mut row = vec![step.into(), case.into()];
    row.extend(own.rates().map(Figure::Number));
    row.push(Figure::Number(own.typical.cpu_seconds * 1e6));
    row.extend(latencies.figures([0.5, 0.99, 0.999, 1.0]));
    row.extend(baselines.map(|baseline| baseline.map_or(Figure::Absent, |it| Figure::Ratio(it.over(own)))));
    row
}

/// Clones a small volume and the full one, both written throughout.
fn clones(
    home: &Scratch,
    (target, full): (&Target, &str),
    bytes: u64,
    runs: u32,
) -> io::Result<Vec<Vec<Figure>>> {
    let (small, image) = (format!("{POOL}/small"), home.join("small"));
    super::data::write_file(&image, SMALL_BYTES, &mut Rng::with_seed(2))?;
    super::mounted::encrypt(target, target.command(["create", &format!("-V{SMALL_BYTES}"), &small]), "on")
        .run()?;
    target.command(["cp-in"]).arg(image).arg(&small).run()?;
    let arms = [(format!("{small}@full"), SMALL_BYTES), (format!("{full}@full"), bytes)];
    target.command(["snapshot", &arms[0].0, &arms[1].0]).run()?;
    let summaries = interleave(&arms, runs, |(snapshot, _)| {
        let sample = target.command(["clone", snapshot, &format!("{POOL}/clone")]).run()?;
        target.command(["destroy", &format!("{POOL}/clone")]).run().map(|_| [sample])
    })?;
    let row = |((_, bytes), [own]): (&(_, u64), &[Summary; 1])| {
        row(
            "clone",
            &format_size(*bytes),
            own,
            &mut Latencies::default(),
            [Some(&summaries[0][0]), None, None],
        )
    };
    Ok(arms.iter().zip(&summaries).map(row).collect())
}

pub fn run([bytes, block_bytes]: [u64; 2], duration: Duration, common: &Common) -> io::Result<Report> {
    let bytes = bytes.checked_next_multiple_of((RUN_PAGES * PAGE_BYTES) as u64).unwrap_or(u64::MAX);
    let (home, has_qemu) = (Scratch::new(&common.dir, bytes.saturating_mul(8))?, has_qemu());
    let mut noise = vec![0; NOISE_BYTES];
    Rng::with_seed(1).fill(&mut noise);
    super::note(
        common.style,
        &format!(
            "data:   {} disks in {}, volblocksize={}; one connection, {DEPTH} requests in flight; every read is verified\n\
             mix:    random 8K pages for {duration:?}, {READ_PERCENT}% reads, a flush every {WRITES_PER_SYNC} writes\n\
             cache:  each disk's file is read into the host's cache before a run that reads\n\
             times:  the median of {} interleaved runs after a warm-up; latencies and the server's CPU are in microseconds\n{}",
            format_size(bytes),
            home.parent().display(),
            format_size(block_bytes),
            common.runs,
            if has_qemu { "" } else { "peers:  none, since qemu-img and qemu-nbd are not installed\n" },
        ),
    );
    let volumes =
        DATASETS[..2].iter().map(|&arm| Export::of_volume(&home, common, arm, [bytes, block_bytes]));
    let peers =
        ["raw", "luks"].into_iter().filter(|_| has_qemu).map(|format| Export::of_qemu(&home, format, bytes));
    let exports: Vec<_> = volumes.chain(peers).collect::<io::Result<_>>()?;
    let guests: Vec<_> =
        exports.iter().map(|it| Guest::new(it, &noise).map(RefCell::new)).collect::<io::Result<_>>()?;

    let mut report = Report::new(COLUMNS);
    let mut step = |name: &str, reads: bool, work: &dyn Fn(&mut Guest<'_>) -> io::Result<()>| {
        let mut trials = 0;
        let summaries = interleave(&guests, common.runs, |guest| {
            let guest = &mut *guest.borrow_mut();
            reads.then(|| io::copy(&mut File::open(&guest.export.file)?, &mut io::sink())).transpose()?;
            let sample = home.sync().and_then(|()| guest.time(work))?;
            trials += 1;
            if trials <= guests.len() {
                guest.latencies = Latencies::default();
            }
            guest.export.settle().map(|()| [sample])
        })?;
        let baselines = [0, 2, 3].map(|arm| summaries.get(arm).map(|[summary]| summary));
        for (guest, [own]) in guests.iter().zip(&summaries) {
            let guest = &mut *guest.borrow_mut();
            report.push(row(name, &guest.export.label, own, &mut guest.latencies, baselines));
        }
        io::Result::Ok(())
    };
    step("write 1M in order", false, &|guest| guest.pass(true))?;
    step("read 1M in order", true, &|guest| guest.pass(false))?;
    step("mix", true, &|guest| guest.mix(duration))?;
    if let Some(volume) = exports[1].volume() {
        clones(&home, volume, bytes, common.runs)?.into_iter().for_each(|row| report.push(row));
    }
    Ok(report)
}
