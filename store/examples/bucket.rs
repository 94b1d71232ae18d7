//! Makes a pool in an S3 bucket, writes a file, and reads that back as another host would.
//! The `AWS_*` variables give the server and the credentials. DIRECTORY takes each host's link and cache.
//!
//!     cargo run -p cenote-store --example bucket -- s3://BUCKET/PREFIX DIRECTORY

use std::io::Write;
use std::path::Path;

use cenote_store::{BucketOptions, Condition, Pool, PoolOptions};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, url, directory] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: bucket s3://BUCKET/PREFIX DIRECTORY".into());
    };
    let (url, options, directory) = (url.parse()?, BucketOptions::default(), Path::new(directory));
    let pool = Pool::create_in_bucket(
        &url,
        directory.join("first"),
        &"cloud".parse()?,
        &options,
        &PoolOptions::default(),
        None,
    )?;
    let mut writer = pool.write(pool.name())?;
    writer.create("/greeting")?.write_all(b"hello from the first host\n")?;
    writer.commit()?;
    pool.sync()?;
    let link = pool.members()?.members[0].path.clone();
    drop(pool);

    // One host writes the pool at a time, so the first has to export it.
    let import = || Pool::import_bucket(&url, directory.join("second"), &options, |_, _| Ok(()));
    let pool = match import() {
        Err(error) if error.condition() == Some(Condition::OwnedByAnotherHost) => {
            Pool::export_bucket(link, false)?;
            import()?
        }
        imported => imported?,
    };
    std::io::copy(&mut pool.read(&pool.name().clone().into())?.open("/greeting")?, &mut std::io::stdout())?;
    Ok(())
}
