//! `bench wide`: whether files cost more in one directory than in many.

use std::io;

use super::Common;
use super::child::Target;
use super::measure::{check_interrupt, interleave};
use super::mounted::Mounted;
use super::report::Report;
use super::scratch::{self, Scratch};
use super::steps::Steps;

const DATASET: &str = "bench/data";
const BEFORE: &str = "bench/data@empty";
/// The directories of the baseline.
const DIRECTORIES: u64 = 200;
/// What a file takes when it has been copied out.
const ROOM_PER_FILE: u64 = 4096;

/// A pool in which a mount has made `files`, each of which holds its number.
fn fill(home: &Scratch, files: u64, directories: u64, common: &Common) -> io::Result<Target> {
    let pool = Target::create(home, &format!("in{directories}"), DATASET, common.threads)?;
    pool.command(["snapshot", BEFORE]).run()?;
    let mounted = Mounted::new(&pool, DATASET, home.join("mount"), "")?;
    for number in 0..files {
        check_interrupt()?;
        let path = mounted.directory.join(path_of(number, files, directories));
        let write = || std::fs::write(&path, number.to_string());
        write().or_else(|_| path.parent().map_or(Ok(()), std::fs::create_dir).and_then(|()| write()))?;
    }
    Ok(pool)
}

fn path_of(number: u64, files: u64, directories: u64) -> String {
    format!("{}/file-{number}", number * directories / files)
}

pub fn run(files: u64, common: &Common) -> io::Result<Report> {
    let room = files.saturating_mul(ROOM_PER_FILE);
    let home = Scratch::new(&common.dir, room)?;
    let out = Scratch::new(scratch::in_memory(room, files).unwrap_or(&common.dir), room)?;
    let mut steps = Steps::begin(common.style);
    let arms = [(fill(&home, files, DIRECTORIES, common)?, DIRECTORIES), (fill(&home, files, 1, common)?, 1)];
    let (listing, returned) = (out.join("listing"), out.join("returned"));
    let summaries = interleave(&arms, common.runs, |(pool, directories)| {
        let diff = pool.command(["diff", BEFORE]).run_into(&listing)?;
        let copy = pool.command(["cp-out", "-r", &format!("{DATASET}:/")]).arg(&returned).run()?;
        for number in 0..files {
            if std::fs::read_to_string(returned.join(path_of(number, files, *directories)))?
                != number.to_string()
            {
                return Err(io::Error::other("other bytes came back than were written"));
            }
        }
        scratch::remove(&returned).map(|()| [diff, copy])
    })?;
    steps.compare(["diff", "cp-out -r"], &[&format!("{DIRECTORIES} directories"), "1 directory"], &summaries);
    Ok(steps.0)
}
