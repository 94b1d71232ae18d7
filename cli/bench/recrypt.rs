//! `bench recrypt`: re-encrypting a dataset in place, against copying its files out and in again.

use std::ffi::OsString;
use std::io;
use std::path::Path;

use cenote_store::format_size;
use fastrand::Rng;

use super::child::{Target, write_key};
use super::measure::{Sample, interleave};
use super::report::Report;
use super::scratch::{self, Scratch};
use super::steps::Steps;
use super::{Common, data};

const PLAIN: &str = "bench/data";
const COPY: &str = "bench/copy";
const LEGEND: &str = "A plain dataset becomes one with encryption=on and a raw key; the cache is warm. The copy goes by way of\n\
    --dir, and leaves the plain dataset in place. recrypt includes freeing and erasing that.\n\
    Times are in seconds. RSS is the peak resident size. RATIO is over the copy.\n";

pub fn run(bytes: u64, files: u64, common: &Common) -> io::Result<Report> {
    // The source, the copy on its way, and the pool with both datasets.
    let home = Scratch::new(&common.dir, bytes.max(files << 13).saturating_mul(4))?;
    let (large, tree, mut rng) = (home.join("large"), home.join("tree"), Rng::with_seed(0));
    let mut steps = Steps::with_legend(common.style, LEGEND);
    data::write_file(&large, bytes, &mut rng)?;
    compare(&format!("a file of {}", format_size(bytes)), &large, &home, common, &mut steps)?;
    scratch::remove(&large)?;
    data::write_tree(&tree, files, &mut rng)?;
    compare(&format!("{files} small files"), &tree, &home, common, &mut steps)?;
    Ok(steps.0)
}

fn compare(step: &str, source: &Path, home: &Scratch, common: &Common, steps: &mut Steps) -> io::Result<()> {
    let (between, stored) = (home.join("between"), |dataset| format!("{dataset}:/it"));
    let summaries = interleave(&[false, true], common.runs, |&is_in_place| {
        let pool = Target::create_empty(home, "pool", common.threads)?;
        let mut key = OsString::from("keysource=raw,");
        key.push(pool.key_file());
        write_key(&pool.key_file())?;
        let encrypt =
            |verb, dataset| pool.command([verb, "-o", "encryption=on", "-o"]).arg(&key).arg(dataset).run();
        let copy_out = |dataset| pool.command(["cp-out", "-r", &stored(dataset)]).arg(&between).run();
        pool.command(["create", PLAIN]).run()?;
        pool.command(["cp-in", "-r"]).arg(source).arg(stored(PLAIN)).run()?;
        encrypt("create", COPY)?;
        home.sync()?;

        let sample = if is_in_place {
            encrypt("recrypt", PLAIN)?
        } else {
            let outward = copy_out(PLAIN)?;
            let inward = pool.command(["cp-in", "-r"]).arg(&between).arg(stored(COPY)).run()?;
            scratch::remove(&between)?;
            Sample {
                seconds: outward.seconds + inward.seconds,
                cpu_seconds: outward.cpu_seconds + inward.cpu_seconds,
                peak_resident_bytes: outward.peak_resident_bytes.max(inward.peak_resident_bytes),
                output_bytes: None,
            }
        };
        copy_out(if is_in_place { PLAIN } else { COPY })?;
        data::verify(source, &between)?;
        scratch::remove(&between)?;
        scratch::remove(&pool.file).map(|()| [sample])
    })?;
    steps.compare([step], &["cp-out, cp-in", "recrypt"], &summaries);
    Ok(())
}
