//! `bench bucket`: a pool in a bucket, beside rclone, restic and a local pool.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use cenote_store::{BucketUrl, format_size};
use fastrand::Rng;

use super::child::Target;
use super::measure::{Sample, Summary, interleave, output};
use super::mounted::{Mounted, Place};
use super::proxy::{Proxy, Traffic};
use super::remotes::{Bucket, DATASET, Peer, PoolInBucket};
use super::report::{Figure, Report};
use super::scratch::{self, Scratch};
use super::steps::Steps;
use super::{Common, data, oltp};

/// What is added to each request, to stand for a server in another place.
const DELAY: Duration = Duration::from_millis(30);
const LARGE_CACHE_BYTES: u64 = 1 << 40;
const MIN_CACHE_BYTES: u64 = 16 << 20;
/// The database's rows give the time of this many operations.
const OPERATIONS: f64 = 100_000.0;

struct Bench<'a> {
    common: &'a Common,
    bucket: Bucket,
    proxy: Proxy,
    home: Scratch,
    /// Where copies out go.
    out: Scratch,
    file: PathBuf,
    has_peers: bool,
}

/// Runs a step, and notes its traffic if it goes through a proxy.
type Meter<'a> = &'a mut dyn FnMut(&mut dyn FnMut() -> io::Result<Sample>) -> io::Result<Sample>;

fn push(
    report: &mut Report,
    [step, case]: [&str; 2],
    own: &Summary,
    first: Option<&Summary>,
    traffic: Option<Traffic>,
) {
    let mut row = Steps::row(step, case, own, first.map(|first| own.over(first)));
    row.extend(traffic.map_or([const { Figure::Absent }; 3], |it| {
        [Figure::Count(it.requests), Figure::Bytes(it.sent_bytes), Figure::Bytes(it.received_bytes)]
    }));
    report.push(row);
}

impl Bench<'_> {
    fn pool(&self, bucket: &Bucket, cache_bytes: u64) -> io::Result<PoolInBucket> {
        PoolInBucket::create(bucket, &self.common.dir, self.common.threads, cache_bytes)
    }

    /// Has `copy` make a copy of `original`, checks that, and removes it.
    fn copy_out(
        &self,
        original: &Path,
        copy: impl FnOnce(&Path) -> io::Result<Sample>,
    ) -> io::Result<Sample> {
        let to = self.out.join("copy");
        let sample = copy(&to)?;
        data::verify(original, &to).and_then(|()| scratch::remove(&to)).map(|()| sample)
    }

    /// Times a peer's trial and cenote's against the server itself, and counts one more of each through the proxy.
    fn beside_peer<const STEPS: usize>(
        &self,
        report: &mut Report,
        (steps, peer): ([&str; STEPS], &str),
        trial: impl Fn(bool, &Bucket, Meter<'_>) -> io::Result<[Sample; STEPS]>,
    ) -> io::Result<()> {
        let arms = &[(peer, true), ("cenote", false)][usize::from(!self.has_peers)..];
        let summaries = interleave(arms, self.common.runs, |&(_, is_peer)| {
            trial(is_peer, &self.bucket, &mut |step| self.home.sync().and_then(|()| step()))
        })?;
        let mut traffic = Vec::new();
        for &(_, is_peer) in arms {
            trial(is_peer, &self.bucket.through(&self.proxy.endpoint), &mut |step| {
                self.proxy.take();
                step().inspect(|_| traffic.push(self.proxy.take()))
            })?;
        }
        for (at, step) in steps.into_iter().enumerate() {
            for (arm, ((case, _), own)) in arms.iter().zip(&summaries).enumerate() {
                push(
                    report,
                    [step, case],
                    &own[at],
                    Some(&summaries[0][at]),
                    Some(traffic[arm * STEPS + at]),
                );
            }
        }
        Ok(())
    }

    fn large_file(&self, report: &mut Report) -> io::Result<()> {
        self.beside_peer(
            report,
            (["large file in", "large file out"], "rclone crypt"),
            |is_peer, bucket, meter| {
                if is_peer {
                    let peer = Peer::new(bucket, &self.home)?;
                    let stored = meter(&mut || peer.rclone(&self.file, "sealed:copy"))?;
                    return Ok([
                        stored,
                        meter(&mut || self.copy_out(&self.file, |to| peer.rclone("sealed:copy", to)))?,
                    ]);
                }
                let pool = self.pool(bucket, LARGE_CACHE_BYTES)?;
                let stored = meter(&mut || pool.copy_in(&self.file))?;
                Ok([stored, meter(&mut || self.copy_out(&self.file, |to| pool.copy_out(to)))?])
            },
        )
    }

    fn small_files(&self, report: &mut Report, files: u64) -> io::Result<()> {
        let tree = self.home.join("tree");
        data::write_tree(&tree, files, &mut Rng::with_seed(2))?;
        self.beside_peer(report, (["small files in"], "restic"), |is_peer, bucket, meter| {
            if is_peer {
                let peer = Peer::new(bucket, &self.home)?;
                peer.restic("init").run()?;
                return Ok([meter(&mut || peer.restic("backup").arg(&tree).run())?]);
            }
            let pool = self.pool(bucket, LARGE_CACHE_BYTES)?;
            let stored = meter(&mut || pool.copy_in(&tree))?;
            self.copy_out(&tree, |to| pool.copy_out(to)).map(|_| [stored])
        })
    }

    /// The proxy's copying would count against cenote, so a pool of its own gives the traffic.
    fn database(&self, report: &mut Report, bytes: u64, duration: Duration) -> io::Result<()> {
        let mount = |target: &Target, name: &str| {
            target.command(["set", "recordsize=8K", DATASET]).run()?;
            Mounted::new(target, DATASET, self.home.join(name), "").map(Place::Mount)
        };
        // A pool that went on publishing would slow the other arm.
        let settle = |pool: &PoolInBucket| {
            pool.target.command(["pool", "sync", super::child::POOL]).run().and_then(|_| self.home.sync())
        };
        let measured = {
            let local = Target::create(&self.home, "local", DATASET, self.common.threads)?;
            let remote = self.pool(&self.bucket, LARGE_CACHE_BYTES)?;
            let places = [mount(&local, "local")?, mount(&remote.target, "remote")?];
            oltp::measure(&places, bytes, (duration, self.common.runs), || settle(&remote))?
        };
        let counted = self.pool(&self.bucket.through(&self.proxy.endpoint), LARGE_CACHE_BYTES)?;
        let place = mount(&counted.target, "counted")?;
        // The last run follows the last of these calls, so the traffic that is left is its own.
        let restart = || settle(&counted).map(|()| _ = self.proxy.take());
        oltp::measure(std::slice::from_ref(&place), bytes, (duration, 1), restart)?;
        let traffic = settle(&counted).map(|()| self.proxy.take())?;

        let summaries: Vec<_> = measured.iter().map(|(summary, _)| summary.times(OPERATIONS)).collect();
        push(report, ["database", "local pool"], &summaries[0], Some(&summaries[0]), None);
        push(report, ["database", "cenote"], &summaries[1], Some(&summaries[0]), Some(traffic));
        Ok(())
    }

    fn distance(&self, report: &mut Report) -> io::Result<()> {
        let far = Proxy::start(self.bucket.address()?, DELAY)?;
        let mut arms = Vec::new();
        for (case, proxy) in [("near".into(), &self.proxy), (format!("{DELAY:?} away"), &far)] {
            let pool = self.pool(&self.bucket.through(&proxy.endpoint), LARGE_CACHE_BYTES)?;
            pool.copy_in(&self.file)?;
            arms.push((case, proxy, pool, std::cell::Cell::new([Traffic::default(); 2])));
        }
        let summaries = interleave(&arms, self.common.runs, |(_, proxy, pool, traffic)| {
            self.home.sync()?;
            proxy.take();
            let (read, reading) = (self.copy_out(&self.file, |to| pool.copy_out(to))?, proxy.take());
            let import = pool.import_and_list()?;
            traffic.set([reading, proxy.take()]);
            Ok([read, import])
        })?;
        for (at, step) in ["cold read", "import and ls"].into_iter().enumerate() {
            for ((case, _, _, traffic), own) in arms.iter().zip(&summaries) {
                push(report, [step, case], &own[at], Some(&summaries[0][at]), Some(traffic.get()[at]));
            }
        }
        Ok(())
    }

    fn small_cache(&self, report: &mut Report, bytes: u64) -> io::Result<()> {
        let cache_bytes = (bytes / 10).max(MIN_CACHE_BYTES);
        let pool = self.pool(&self.bucket, cache_bytes)?;
        let (stored, read) = (pool.copy_in(&self.file)?, self.copy_out(&self.file, |to| pool.copy_out(to))?);
        let mounted = Mounted::new(&pool.target, DATASET, self.home.join("small"), "")?;
        let [old, new] = ["copy", "second"].map(|name| mounted.directory.join(name));
        let mut served = mounted.time(|| {
            output(Command::new("cp").arg(&self.file).arg(&new))?;
            data::verify(&self.file, &old)?;
            pool.target.command(["pool", "sync", super::child::POOL]).run().map(drop)
        })?;
        served.peak_resident_bytes =
            mounted.server()?.status().map_err(io::Error::other)?.vmhwm.unwrap_or(0) << 10;
        let step = format!("cache of {}", format_size(cache_bytes));
        for (case, sample) in [("cp-in", stored), ("cp-out", read), ("mount, in and out", served)] {
            push(report, [&step, case], &Summary::of(&[sample]), None, None);
        }
        Ok(())
    }
}

pub fn run(
    url: &BucketUrl,
    [bytes, files]: [u64; 2],
    duration: Duration,
    common: &Common,
) -> io::Result<Report> {
    let bucket = Bucket::new(url)?;
    let small_bytes = files.saturating_mul(data::ROOM_PER_SMALL_FILE);
    let home = Scratch::new(&common.dir, bytes.saturating_mul(5).saturating_add(small_bytes))?;
    let copied = bytes.max(small_bytes);
    let out = Scratch::new(scratch::in_memory(copied, files).unwrap_or(&common.dir), copied)?;
    let (proxy, file) = (Proxy::start(bucket.address()?, Duration::ZERO)?, home.join("file"));
    let bench = Bench { common, bucket, proxy, home, out, file, has_peers: Peer::are_installed() };
    super::note(
        common.style,
        &format!(
            "data:   a file and a table of {}, and {files} small files, with encryption=on; copies out start with no cache\n\
             times:  seconds, the median of {} interleaved runs; for the database, of {OPERATIONS} operations\n\
             other:  RATIO is over the step's first row. Traffic is that of one run\n{}",
            format_size(bytes),
            common.runs,
            if bench.has_peers {
                ""
            } else {
                "peers:  left out, since rclone and restic are not both installed\n"
            }
        ),
    );
    data::write_file(&bench.file, bytes, &mut Rng::with_seed(1))?;
    let mut report = Report::new(&[
        "step", "case", "seconds", "min", "max", "cpu", "rss", "ratio", "requests", "sent", "received",
    ]);
    // A child's peak size starts at this process's, which the database's noise and latencies enlarge.
    bench.large_file(&mut report)?;
    bench.small_files(&mut report, files)?;
    bench.distance(&mut report)?;
    bench.small_cache(&mut report, bytes)?;
    bench.database(&mut report, bytes, duration).map(|()| report)
}
