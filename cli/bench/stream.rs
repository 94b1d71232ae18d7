//! `bench stream`: what `dd bs=4K` does, through a mount and on the host.

use std::fs::File;
use std::io::{self, Read, Write};

use cenote_store::format_size;
use fastrand::Rng;

use super::measure::{Sample, check_interrupt, interleave};
use super::mounted::{Arm, Site, arms, label};
use super::report::{Figure, Report};
use super::{Common, data, scratch};

const BLOCK_BYTES: usize = 4096;
/// The data repeats after this many blocks, far beyond a compressor's reach.
const PERIOD: usize = 1021;

fn trial(site: &Site, arm: Arm, blocks: usize, noise: &[u8], is_cold: bool) -> io::Result<[Sample; 2]> {
    let data = || noise.chunks(BLOCK_BYTES).cycle().take(blocks);
    let place = site.open(arm)?;
    let path = place.directory().join("stream");
    site.home.sync()?;
    let write = place.time(|| {
        let mut file = File::create(&path)?;
        data().try_for_each(|block| file.write_all(block))?;
        file.sync_all()
    })?;

    drop(place);
    if is_cold {
        data::evict(if arm.is_some() { &site.target.file } else { &path })?;
    }
    let (place, mut buffer) = (site.open(arm)?, [0; BLOCK_BYTES]);
    let read = place.time(|| {
        let mut file = File::open(&path)?;
        (0..blocks).try_for_each(|_| file.read_exact(&mut buffer))
    })?;

    let mut file = File::open(&path)?;
    for block in data() {
        check_interrupt()?;
        file.read_exact(&mut buffer)?;
        if buffer != block {
            return Err(io::Error::other("other bytes came back than were written"));
        }
    }
    drop(file);
    scratch::remove(&path).map(|()| [write, read])
}

pub fn run(bytes: u64, is_cold: bool, common: &Common) -> io::Result<Report> {
    let (site, arms, blocks) =
        (Site::new(common, bytes, "128K")?, arms(), (bytes as usize).div_ceil(BLOCK_BYTES));
    let mut noise = vec![0; PERIOD * BLOCK_BYTES];
    Rng::with_seed(0).fill(&mut noise);
    let cache = match is_cold {
        true => "cold: the file, or the pool's, is evicted from the page cache before the read",
        false => {
            "warm: the host's file, or the pool's, is in the page cache; a new mount's own cache is empty"
        }
    };
    super::note(
        common.style,
        &format!(
            "data:   {blocks} writes of 4K ({}) in {}, fsync, remount, then reads of 4K; verified\n\
             cache:  {cache}\n\
             times:  seconds, the median of {} interleaved runs after a warm-up; CPU includes the server's\n",
            format_size(bytes),
            site.home.parent().display(),
            common.runs
        ),
    );
    let summaries = interleave(&arms, common.runs, |&arm| trial(&site, arm, blocks, &noise, is_cold))?;

    let mut report =
        Report::new(&["step", "encryption", "seconds", "min", "max", "mb_per_s", "cpu", "vs_off", "vs_host"]);
    for (step, name) in ["write", "read"].into_iter().enumerate() {
        for (&arm, own) in arms.iter().zip(&summaries) {
            let mut row = vec![name.into(), label(arm).into()];
            row.extend(Figure::of_transfer(
                &own[step],
                bytes,
                arm.map(|_| &summaries[1][step]),
                &summaries[0][step],
            ));
            report.push(row);
        }
    }
    Ok(report)
}
