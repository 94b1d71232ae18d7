//! Raising `copies` over writes that were accepted for fewer, in a pool that has no room for more.

use fastrand::Rng;

use super::Verdict;
use super::losses::append_until_full;
use super::mount::{check, create, mount, read_files};
use super::rig::{RECORD, Rig, noise};
use super::tests::run_seed;
use crate::dataset::log;
use crate::engine::{Budget, Origin};
use crate::{DatasetName, Result};

const NAME: &str = "tank/raised";

fn raise(rig: &Rig) -> Result<()> {
    rig.pool.set(&NAME.parse()?, &["copies=3".parse()?])
}

#[test]
fn writes_in_memory_are_kept() {
    run_seed("sim::copies::writes_in_memory", 0, || -> Verdict<()> {
        let rng = &mut Rng::with_seed(0);
        let rig = Rig::with_reserve(rng, Some(300), 128)?;
        rig.create(NAME, &[])?;
        rig.pool.engine.serve_within(Budget(64 << 20));
        let (vfs, bytes) = (mount(&rig.pool, &NAME.parse()?)?, noise(rng, 180 * RECORD));
        let node = create(&vfs, "early")?;
        vfs.write(node, 0, &bytes, Origin::Program, None)?;
        raise(&rig)?;
        let late = append_until_full(&vfs, "late", rng)?;
        vfs.close()?;
        let files = read_files(&rig.pool, NAME)?;
        assert!(files["early"] == bytes && files["late"] == late);
        check(&rig.pool)
    });
}

#[test]
fn a_log_that_a_crash_has_left_is_replayed() {
    run_seed("sim::copies::a_log", 0, || -> Verdict<()> {
        let (rng, name): (_, DatasetName) = (&mut Rng::with_seed(0), NAME.parse()?);
        let rig = Rig::with_reserve(rng, Some(3000), 128)?;
        [NAME, "tank/filler"].into_iter().try_for_each(|name| rig.create(name, &[]))?;
        rig.pool.engine.serve_within(Budget(64 << 20));
        let (vfs, mut bytes) = (mount(&rig.pool, &name)?, noise(rng, 240 * RECORD));
        let node = create(&vfs, "file")?;
        vfs.write(node, 0, &bytes, Origin::Program, None)?;
        // The first `fsync` commits, and makes the log. A byte in each record then has the replay rewrite them all.
        vfs.handle.sync()?;
        for offset in (0..bytes.len()).step_by(RECORD) {
            bytes[offset] ^= 1;
            vfs.write(node, offset as u64, &bytes[offset..=offset], Origin::Program, None)?;
        }
        vfs.handle.sync()?;

        let after = rig.boot(rig.cut_power(rng))?;
        let is_pending = || after.pool.inspect(|catalog, _| log::is_pending(catalog, catalog.find(&name)?));
        assert!(is_pending()?);
        raise(&after)?;
        let filler = mount(&after.pool, &"tank/filler".parse()?)?;
        append_until_full(&filler, "file", rng)?;
        filler.close()?;
        drop(filler);
        mount(&after.pool, &name)?.close()?;
        assert!(!is_pending()?);
        assert!(read_files(&after.pool, NAME)?["file"] == bytes);
        check(&after.pool)
    });
}
