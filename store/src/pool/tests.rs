//! Offsets too large to reach by writing that much.

use std::io::{Read, Seek, SeekFrom, Write};

use super::{Pool, PoolOptions};
use crate::Result;
use crate::format::UNIT;
use crate::space::{Priority, Stream};

fn new_pool(path: &std::path::Path) -> Result<Pool> {
    Pool::create(path, &"tank".parse()?, &PoolOptions::default(), None)
}

#[test]
fn blocks_beyond_4_gib_of_the_pool_file_read_back() -> std::io::Result<()> {
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("tank.pool");
    let pool = new_pool(&path)?;
    // Runs of a record's size leave no gap that one fits. Nothing is written, so the host stores none of it.
    let txn = pool.begin(Priority::Grow)?;
    for _ in 0..33_000 {
        txn.blocks.allocator().allocate(&[], ((128 << 10) / UNIT) as u32, Stream::Copy(0), Priority::Data)?;
    }
    txn.commit()?;

    let mut contents = vec![0; 3 << 20];
    fastrand::Rng::with_seed(1).fill(&mut contents);
    let mut writer = pool.write(pool.name())?;
    writer.create("/file")?.write_all(&contents)?;
    writer.commit()?;

    let reader = Pool::open(&path)?.read(&pool.name().clone().into())?;
    let mut furthest = 0;
    reader.blocks("/file", |block| {
        furthest = block.member_offset.max(furthest);
        Ok(())
    })?;
    assert!(furthest > 1 << 32, "{furthest}");
    let mut returned = Vec::new();
    reader.open("/file")?.read_to_end(&mut returned)?;
    assert!(returned == contents);
    Ok(())
}

#[test]
fn a_file_grows_to_the_largest_size_and_no_further() -> std::io::Result<()> {
    const LARGEST: u64 = i64::MAX as u64;
    let directory = tempfile::tempdir()?;
    let pool = new_pool(&directory.path().join("tank.pool"))?;
    let mut writer = pool.write(pool.name())?;
    let mut file = writer.create("/file")?;
    file.seek(SeekFrom::Start(LARGEST - 3))?;
    file.write_all(b"end")?;
    assert!(file.write_all(b"!").unwrap_err().to_string().contains("2^63-1"));
    drop(file);
    writer.commit()?;

    let reader = pool.read(&pool.name().clone().into())?;
    let (mut file, mut tail) = (reader.open("/file")?, Vec::new());
    assert_eq!(file.seek(SeekFrom::End(-5))?, LARGEST - 5);
    file.read_to_end(&mut tail)?;
    assert_eq!(tail, b"\0\0end");
    Ok(())
}
