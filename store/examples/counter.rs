//! Keeps a counter in the first sector of a volume. The pool and the volume are made if they are missing.
//!
//!     cargo run -p cenote-store --example counter -- disks.pool

use std::path::Path;

use cenote_store::{DatasetName, DatasetOptions, Pool, PoolOptions, Result};

fn count(path: &Path) -> Result<u64> {
    let pool = match path.exists() {
        true => Pool::open(path)?,
        false => Pool::create(path, &"disks".parse()?, &PoolOptions::default(), None)?,
    };
    let name: DatasetName = format!("{}/counter", pool.name()).parse()?;
    if !pool.exists(&name.clone().into())? {
        let mut options = DatasetOptions::default();
        options.settings.push("volsize=1M".parse()?);
        pool.create_dataset(&name, &options, None)?;
    }

    let (volume, mut bytes) = (pool.open_volume(&name)?, [0; 8]);
    volume.read_at(&mut bytes, 0)?;
    let count = u64::from_le_bytes(bytes) + 1;
    volume.write_at(&count.to_le_bytes(), 0)?;
    volume.close().map(|()| count)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: counter POOL_FILE")?;
    println!("{}", count(path.as_ref())?);
    Ok(())
}

#[test]
fn each_run_counts_one_more() -> std::io::Result<()> {
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("disks.pool");
    assert_eq!([count(&path)?, count(&path)?], [1, 2]);
    Ok(())
}
