//! `bench scale`: whether small commands stay quick, and copies small, as a pool grows.

use std::io;
use std::path::Path;

use cenote_store::format_size;
use fastrand::Rng;

use super::child::Target;
use super::measure::interleave;
use super::report::Report;
use super::scratch::{self, Scratch};
use super::steps::Steps;
use super::{Common, data};

const DATASET: &str = "bench/data";

pub fn run(files: u64, bytes: u64, common: &Common) -> io::Result<Report> {
    let tree_room = files.saturating_mul(data::ROOM_PER_SMALL_FILE);
    // The tree is gone before the large file is made. Each exists as source, stored copy and copy out.
    let home = Scratch::new(&common.dir, tree_room.max(bytes).saturating_mul(3))?;
    let mut steps = Steps::begin(common.style);
    many_files(files, &home, common, &mut steps)?;
    large_file(bytes, &home, common, &mut steps)?;
    Ok(steps.0)
}

/// Copies a file or tree in and out again, verifies it, and leaves only the stored copy.
fn round_trip(pool: &Target, source: &Path, home: &Scratch, case: &str, steps: &mut Steps) -> io::Result<()> {
    let (stored, returned) = (format!("{DATASET}:/copy"), home.join("returned"));
    let flag = if source.is_dir() { " -r" } else { "" };
    let [inward, outward] = ["cp-in", "cp-out"].map(|command| format!("{command}{flag}"));
    home.sync()?;
    steps.once(&inward, case, pool.command(inward.split(' ')).arg(source).arg(&stored).run()?);
    steps.once(&outward, case, pool.command(outward.split(' ')).arg(&stored).arg(&returned).run()?);
    data::verify(source, &returned)?;
    scratch::remove(&returned)
}

fn many_files(files: u64, home: &Scratch, common: &Common, steps: &mut Steps) -> io::Result<()> {
    let room = files.saturating_mul(data::ROOM_PER_SMALL_FILE);
    let sources = Scratch::new(scratch::in_memory(room, files).unwrap_or(&common.dir), room)?;
    let (tree, case) = (sources.join("tree"), format!("{files} files"));
    data::write_tree(&tree, files, &mut Rng::with_seed(0))?;
    let full = Target::create(home, "full", DATASET, common.threads)?;
    round_trip(&full, &tree, home, &case, steps)?;

    // Both pools hold the same file at the same path; one holds nothing else.
    let path = data::tree_path(files / 2);
    let (original, stored) = (tree.join(&path), format!("{DATASET}:/copy/{path}"));
    let bare = Target::create(home, "bare", DATASET, common.threads)?;
    bare.command(["mkdir", "-p", stored.rsplit_once('/').map_or("", |(directory, _)| directory)]).run()?;
    bare.command(["cp-in"]).arg(&original).arg(&stored).run()?;
    home.sync()?;

    let returned = sources.join("returned");
    let summaries = interleave(&[&bare, &full], common.runs, |pool| {
        let get = pool.command(["get", "all", DATASET]).run()?;
        let copy = pool.command(["cp-out", &stored]).arg(&returned).run()?;
        data::verify(&original, &returned)?;
        scratch::remove(&returned).map(|()| [get, copy])
    })?;
    steps.compare(["get all", "cp-out of one file"], &["1 file", &case], &summaries);
    scratch::remove(&full.file)
}

fn large_file(bytes: u64, home: &Scratch, common: &Common, steps: &mut Steps) -> io::Result<()> {
    let source = home.join("large");
    data::write_file(&source, bytes, &mut Rng::with_seed(1))?;
    let pool = Target::create(home, "large", DATASET, common.threads)?;
    round_trip(&pool, &source, home, &format!("{} file", format_size(bytes)), steps)
}
