//! `bench snapshots`: whether commands stay quick in a pool with very many snapshots.

use std::fs::File;
use std::io::{self, BufRead, BufReader};

use fastrand::Rng;

use super::child::Target;
use super::measure::interleave;
use super::scratch::Scratch;
use super::steps::Steps;
use super::{Common, data};

const DATASET: &str = "bench/data";
/// Few enough to fit in a command line anywhere.
const NAMES_PER_COMMAND: u64 = 2000;
const ROOM_PER_SNAPSHOT: u64 = 4 << 10;
const SMALL_FILE_BYTES: u64 = 16 << 10;

pub fn run(snapshots: u64, common: &Common, steps: &mut Steps) -> io::Result<()> {
    let home = Scratch::new(&common.dir, snapshots.saturating_mul(ROOM_PER_SNAPSHOT))?;
    let bare = Target::create(&home, "bare", DATASET, common.threads)?;
    let full = Target::create(&home, "full", DATASET, common.threads)?;
    for first in (0..snapshots).step_by(NAMES_PER_COMMAND as usize) {
        let names =
            (first..snapshots.min(first + NAMES_PER_COMMAND)).map(|index| format!("{DATASET}@s{index}"));
        full.command(std::iter::once("snapshot".into()).chain(names)).run()?;
    }
    let small = home.join("small");
    data::write_file(&small, SMALL_FILE_BYTES, &mut Rng::with_seed(0))?;
    home.sync()?;

    // The copy replaces a file that the snapshot holds, so the destroy has something to free.
    let (probe, case) = (format!("{DATASET}@probe"), format!("{snapshots} snapshots"));
    let summaries = interleave(&[&bare, &full], common.runs, |pool| {
        Ok([
            pool.command(["snapshot", &probe]).run()?,
            pool.command(["cp-in"]).arg(&small).arg(DATASET).run()?,
            pool.command(["destroy", &probe]).run()?,
        ])
    })?;
    steps.compare(["snapshot", "cp-in of 16K", "destroy"], &["no snapshots", &case], &summaries);

    let listing = home.join("listing");
    let list = full.command(["list", "-H", "-r", "-t", "snapshot", DATASET]);
    steps.once("list -H", &case, list.run_into(&listing)?);
    let listed =
        BufReader::new(File::open(&listing)?).lines().try_fold(0, |count, line| line.map(|_| count + 1))?;
    if listed != snapshots {
        return Err(io::Error::other(format!("{listed} snapshots were listed, of {snapshots}")));
    }
    Ok(())
}
