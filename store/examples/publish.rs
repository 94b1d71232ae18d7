//! Publishes a release in one atomic step, and reads it back. The pool is made if it is missing.
//!
//!     cargo run -p cenote-store --example publish -- site.pool 1.0

use std::io::{Read, Write};
use std::path::Path;

use cenote_store::{Pool, PoolOptions};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn publish(path: &Path, version: &str) -> Result<String> {
    let pool = match path.exists() {
        true => Pool::open(path)?,
        false => Pool::create(path, &"site".parse()?, &PoolOptions::default(), None)?,
    };

    let (mut writer, script) = (pool.write(pool.name())?, format!("/{version}/run"));
    writer.create_dir(version)?;
    writeln!(writer.create(&script)?, "echo {version}")?;
    writer.set_mode(&script, 0o755)?;
    writer.set_xattr(&script, "user.version", version.as_bytes())?;
    if writer.read_dir("/")?.iter().any(|entry| entry.name == "current") {
        writer.remove("/current")?;
    }
    writer.symlink(version, "/current")?;
    // Readers and mounts have seen none of this so far.
    writer.commit()?;

    let mut contents = String::new();
    pool.read(&pool.name().clone().into())?.open("/current/run")?.read_to_string(&mut contents)?;
    Ok(contents)
}

fn main() -> Result<()> {
    let [_, path, version] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: publish POOL_FILE VERSION".into());
    };
    print!("{}", publish(path.as_ref(), version)?);
    Ok(())
}

#[test]
fn the_link_leads_to_the_newest_release() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("site.pool");
    assert_eq!([publish(&path, "1.0")?, publish(&path, "1.1")?], ["echo 1.0\n", "echo 1.1\n"]);
    Ok(())
}
