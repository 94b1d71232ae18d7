//! The second half of `bench snapshots`: streams against copies, and increments against the dataset's size.

use std::fs::File;
use std::io;
use std::path::Path;

use cenote_store::format_size;
use fastrand::Rng;

use super::child::Target;
use super::measure::interleave;
use super::scratch::{self, Scratch};
use super::steps::Steps;
use super::{Common, data};

const DATASET: &str = "bench/data";
const BEFORE: &str = "bench/data@before";
const AFTER: &str = "bench/data@after";
const INCREMENT_BYTES: u64 = 1 << 20;

pub fn run(bytes: u64, common: &Common, steps: &mut Steps) -> io::Result<()> {
    // The source, its pool, a stream or a copy of it, and the pool that takes that in.
    let home = Scratch::new(&common.dir, bytes.saturating_mul(4))?;
    let (source, case) = (home.join("large"), format!("{} dataset", format_size(bytes)));
    data::write_file(&source, bytes, &mut Rng::with_seed(0))?;
    let bare = Target::create(&home, "bare", DATASET, common.threads)?;
    let full = Target::create(&home, "full", DATASET, common.threads)?;
    full.command(["cp-in"]).arg(&source).arg(DATASET).run()?;

    let added = home.join("added");
    data::write_file(&added, INCREMENT_BYTES, &mut Rng::with_seed(1))?;
    for pool in [&bare, &full] {
        pool.command(["snapshot", BEFORE]).run()?;
        pool.command(["cp-in"]).arg(&added).arg(DATASET).run()?;
        pool.command(["snapshot", AFTER]).run()?;
    }
    increments(&[&bare, &full], &["empty dataset", &case], &home, common, steps)?;
    whole(&full, &source, &home, common, steps)
}

fn increments(
    pools: &[&Target],
    cases: &[&str],
    home: &Scratch,
    common: &Common,
    steps: &mut Steps,
) -> io::Result<()> {
    home.sync()?;
    let summaries = interleave(pools, common.runs, |pool| {
        let send = pool.command(["send", "-i", BEFORE, AFTER]).run_into(&home.join("increment"))?;
        Ok([send, pool.command(["diff", BEFORE, AFTER]).run()?])
    })?;
    steps.compare(["send -i of 1M", "diff of 1M"], cases, &summaries);
    Ok(())
}

/// Moves the large file to a new pool, by way of a plain copy or of a stream.
fn whole(pool: &Target, source: &Path, home: &Scratch, common: &Common, steps: &mut Steps) -> io::Result<()> {
    let (between, stored) = (home.join("between"), format!("{DATASET}:/large"));
    let summaries = interleave(&[false, true], common.runs, |&is_stream| {
        home.sync()?;
        let outward = match is_stream {
            true => pool.command(["send", BEFORE]).run_into(&between)?,
            false => pool.command(["cp-out", &stored]).arg(&between).run()?,
        };
        let replica = match is_stream {
            true => Target::create_empty(home, "replica", common.threads)?,
            false => Target::create(home, "replica", DATASET, common.threads)?,
        };
        home.sync()?;
        let inward = match is_stream {
            true => replica.command(["receive", DATASET]).stdin(File::open(&between)?).run()?,
            false => replica.command(["cp-in"]).arg(&between).arg(&stored).run()?,
        };

        // A stream carries the sender's key with it; a copy is under the new dataset's.
        let key = if is_stream { pool.key_file() } else { replica.key_file() };
        scratch::remove(&between)?;
        replica.command(["cp-out", "--key-file"]).arg(key).arg(&stored).arg(&between).run()?;
        data::verify(source, &between)?;
        scratch::remove(&between)?;
        scratch::remove(&replica.file).map(|()| [outward, inward])
    })?;
    steps.compare(["all out", "all in"], &["cp-out, cp-in", "send, receive"], &summaries);
    Ok(())
}
