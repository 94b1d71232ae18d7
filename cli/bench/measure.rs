//! Timing: samples, their medians, and the order in which the arms of a comparison run.

use std::io;
use std::process::{Command, Stdio};
use std::time::Instant;

use nix::sys::resource::{UsageWho, getrusage};

/// What one timed run cost.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    pub seconds: f64,
    /// User and system time, of all threads and children.
    pub cpu_seconds: f64,
    /// Known only for a run that had a process to itself.
    pub peak_resident_bytes: u64,
    /// What it wrote to its standard output, where that was kept.
    pub output_bytes: Option<u64>,
}

impl Sample {
    /// The cost of this run and another after it.
    pub fn then(self, next: Self) -> Self {
        Self {
            seconds: self.seconds + next.seconds,
            cpu_seconds: self.cpu_seconds + next.cpu_seconds,
            peak_resident_bytes: self.peak_resident_bytes.max(next.peak_resident_bytes),
            ..next
        }
    }
}

/// Several runs of one arm.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    /// The median times, and the largest sizes.
    pub typical: Sample,
    pub fastest_seconds: f64,
    pub slowest_seconds: f64,
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

impl Summary {
    /// There must be at least one sample.
    pub fn of(samples: &[Sample]) -> Self {
        let seconds = || samples.iter().map(|sample| sample.seconds);
        let typical = Sample {
            seconds: median(seconds()),
            cpu_seconds: median(samples.iter().map(|sample| sample.cpu_seconds)),
            peak_resident_bytes: samples.iter().map(|sample| sample.peak_resident_bytes).max().unwrap_or(0),
            output_bytes: samples.iter().filter_map(|sample| sample.output_bytes).max(),
        };
        Self {
            typical,
            fastest_seconds: seconds().fold(f64::INFINITY, f64::min),
            slowest_seconds: seconds().fold(0.0, f64::max),
        }
    }

    /// How many times a second it ran: the median, the least and the most.
    pub fn rates(&self) -> [f64; 3] {
        [self.typical.seconds, self.slowest_seconds, self.fastest_seconds].map(f64::recip)
    }

    /// The cost of doing the same `count` times.
    pub fn times(&self, count: f64) -> Self {
        let Sample { seconds, cpu_seconds, .. } = self.typical;
        Self {
            typical: Sample { seconds: seconds * count, cpu_seconds: cpu_seconds * count, ..self.typical },
            fastest_seconds: self.fastest_seconds * count,
            slowest_seconds: self.slowest_seconds * count,
        }
    }

    /// Its median time over another's.
    pub fn over(&self, baseline: &Self) -> f64 {
        self.typical.seconds / baseline.typical.seconds
    }
}

/// Fails once the user has asked to stop, so that the benchmark unwinds and cleans up.
pub fn check_interrupt() -> io::Result<()> {
    if crate::signals::is_interrupted() { Err(cenote_store::Error::Interrupted.into()) } else { Ok(()) }
}

pub fn cpu_seconds(usage: &libc::rusage) -> f64 {
    [usage.ru_utime, usage.ru_stime].iter().map(|time| time.tv_sec as f64 + time.tv_usec as f64 / 1e6).sum()
}

/// The CPU time of this process, and of the children that it has waited for.
fn cpu_seconds_so_far() -> f64 {
    let of = |who| getrusage(who).map_or(0.0, |usage| cpu_seconds(usage.as_ref()));
    of(UsageWho::RUSAGE_SELF) + of(UsageWho::RUSAGE_CHILDREN)
}

pub fn time(work: impl FnOnce() -> io::Result<()>) -> io::Result<Sample> {
    check_interrupt()?;
    let (cpu_before, start) = (cpu_seconds_so_far(), Instant::now());
    work()?;
    let seconds = start.elapsed().as_secs_f64();
    Ok(Sample { seconds, cpu_seconds: cpu_seconds_so_far() - cpu_before, ..Sample::default() })
}

/// Runs a program to its end, and returns what it printed.
pub fn output(command: &mut Command) -> io::Result<String> {
    let program = command.get_program().to_owned();
    let output = command.stdin(Stdio::null()).output().map_err(super::scratch::about(program.as_ref()))?;
    check_interrupt()?;
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr);
        return Err(io::Error::other(format!("{} failed: {}", program.display(), complaint.trim_end())));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Runs a trial of each arm in turn, `runs` times after a round of warming up, and summarises
/// each arm's `STEPS` timed steps. Each round starts one arm later, so that a disk or a CPU whose
/// speed drifts favours none.
pub fn interleave<Arm, const STEPS: usize>(
    arms: &[Arm],
    runs: u32,
    mut trial: impl FnMut(&Arm) -> io::Result<[Sample; STEPS]>,
) -> io::Result<Vec<[Summary; STEPS]>> {
    let mut samples = vec![[const { Vec::new() }; STEPS]; arms.len()];
    for round in 0..=runs as usize {
        for arm in (round..round + arms.len()).map(|turn| turn % arms.len()) {
            let steps = trial(&arms[arm])?;
            if round > 0 {
                samples[arm].iter_mut().zip(steps).for_each(|(samples, sample)| samples.push(sample));
            }
        }
    }
    Ok(samples.into_iter().map(|steps| steps.map(|samples| Summary::of(&samples))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arms_rotate_and_the_warm_up_is_not_counted() {
        let mut order = String::new();
        let summaries = interleave(&['a', 'b', 'c'], 2, |&arm| {
            order.push(arm);
            Ok([Sample { seconds: order.len() as f64, ..Sample::default() }])
        });
        let [first] = summaries.unwrap()[0];
        assert_eq!(order, "abcbcacab");
        assert_eq!((first.fastest_seconds, first.typical.seconds, first.slowest_seconds), (6.0, 7.0, 8.0));
    }
}
