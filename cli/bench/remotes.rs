//! What `bench bucket` stores into: a pool, an rclone `crypt` remote or a restic repository, each beneath a prefix of its own.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use cenote_store::BucketUrl;

use super::child::{Invocation, POOL, Target};
use super::measure::{Sample, output};
use super::scratch::{self, Scratch};

pub const DATASET: &str = "bench/data";

/// A prefix of a bucket, on the server that the environment names.
#[derive(Clone)]
pub struct Bucket {
    /// `BUCKET/PREFIX`.
    path: String,
    pub endpoint: String,
}

fn variable(name: &str) -> io::Result<String> {
    let value = std::env::var(name).ok().filter(|value| !value.is_empty());
    value.ok_or_else(|| io::Error::other(format!("it needs {name}, which the other tools read too")))
}

impl Bucket {
    pub fn new(url: &BucketUrl) -> io::Result<Self> {
        // Without a key the other tools would ask a cloud's metadata service for one.
        variable("AWS_ACCESS_KEY_ID").and(variable("AWS_SECRET_ACCESS_KEY"))?;
        let path = url.to_string().trim_start_matches("s3://").into();
        Ok(Self { path, endpoint: variable("AWS_ENDPOINT_URL")?.trim_end_matches('/').into() })
    }

    /// `HOST:PORT`, for a proxy to connect to.
    pub fn address(&self) -> io::Result<&str> {
        let address =
            self.endpoint.strip_prefix("http://").filter(|it| it.contains(':') && !it.contains('/'));
        address.ok_or_else(|| {
            io::Error::other("AWS_ENDPOINT_URL must be http://HOST:PORT, so that requests can be counted")
        })
    }

    pub fn through(&self, endpoint: &str) -> Self {
        Self { endpoint: endpoint.into(), ..self.clone() }
    }

    fn fresh_prefix(&self) -> Self {
        Self { path: format!("{}/cenote-bench-{:016x}", self.path, fastrand::u64(..)), ..self.clone() }
    }

    fn rclone(&self, password: &str) -> Command {
        let mut command = Command::new("rclone");
        command.args(["--config", "/dev/null", "--s3-no-check-bucket"]).env_remove("AWS_CA_BUNDLE");
        let sealed = format!("plain:{}", self.path);
        let settings = [
            ("PLAIN_TYPE", "s3"),
            ("PLAIN_PROVIDER", "Other"),
            ("PLAIN_ENV_AUTH", "true"),
            ("PLAIN_ENDPOINT", &self.endpoint),
            ("SEALED_TYPE", "crypt"),
            ("SEALED_REMOTE", &sealed),
            ("SEALED_PASSWORD", password),
        ];
        command.envs(settings.map(|(name, value)| (format!("RCLONE_CONFIG_{name}"), value)));
        command
    }
}

/// An encrypted dataset in a new pool, which is destroyed when this is dropped.
pub struct PoolInBucket {
    pub target: Target,
    bucket: Bucket,
    home: Scratch,
}

impl PoolInBucket {
    pub fn create(
        bucket: &Bucket,
        directory: &Path,
        threads: Option<usize>,
        cache_bytes: u64,
    ) -> io::Result<Self> {
        let (bucket, home) = (bucket.fresh_prefix(), Scratch::new(directory, 0)?);
        let arguments =
            ["create", &format!("-ocachesize={cache_bytes}"), POOL, &format!("s3://{}", bucket.path)];
        let (target, _) = Target::link(&home, &bucket.endpoint, &arguments, threads)?;
        let pool = Self { target, bucket, home };
        pool.target.create_encrypted(DATASET).map(|()| pool)
    }

    pub fn copy_in(&self, source: &Path) -> io::Result<Sample> {
        self.target.command(["cp-in", "-r"]).arg(source).arg(format!("{DATASET}:/copy")).run()
    }

    pub fn delete_cache(&self) -> io::Result<()> {
        scratch::remove(&self.home.join(Target::CACHE))
    }

    /// Copies out with an empty cache.
    pub fn copy_out(&self, to: &Path) -> io::Result<Sample> {
        self.delete_cache()?;
        self.target.command(["cp-out", "-r", &format!("{DATASET}:/copy")]).arg(to).run()
    }

    /// Imports the pool as a host that has never seen it, and lists the dataset.
    pub fn import_and_list(&self) -> io::Result<Sample> {
        let (home, url) = (Scratch::new(self.home.parent(), 0)?, format!("s3://{}", self.bucket.path));
        let (target, import) =
            Target::link(&home, &self.bucket.endpoint, &["import", "-oreadonly=on", &url], None)?;
        Ok(import.then(target.command(["ls", "-l", DATASET]).run()?))
    }
}

impl Drop for PoolInBucket {
    fn drop(&mut self) {
        let _ = self.target.command(["pool", "destroy", POOL]).spawn().and_then(|mut it| it.wait());
    }
}

/// A prefix for rclone or restic, which is emptied when this is dropped.
pub struct Peer {
    bucket: Bucket,
    /// rclone's own disguise of the password, which restic takes as it is.
    password: String,
    cache: PathBuf,
}

impl Peer {
    pub fn are_installed() -> bool {
        ["rclone", "restic"].iter().all(|program| output(Command::new(program).arg("version")).is_ok())
    }

    pub fn new(bucket: &Bucket, home: &Scratch) -> io::Result<Self> {
        let password = output(Command::new("rclone").args(["obscure", "benchmark"]))?.trim().into();
        Ok(Self { bucket: bucket.fresh_prefix(), password, cache: home.join("restic") })
    }

    /// Copies one file to or from `sealed:NAME`.
    pub fn rclone(&self, from: impl AsRef<OsStr>, to: impl AsRef<OsStr>) -> io::Result<Sample> {
        Invocation::of(self.bucket.rclone(&self.password)).arg("copyto").arg(from).arg(to).run()
    }

    pub fn restic(&self, verb: &str) -> Invocation {
        let mut command = Command::new("restic");
        command.env("RESTIC_PASSWORD", &self.password).arg("--cache-dir").arg(&self.cache);
        command.args(["-r", &format!("s3:{}/{}", self.bucket.endpoint, self.bucket.path), verb]);
        Invocation::of(command)
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.bucket.rclone("").args(["delete", &format!("plain:{}", self.bucket.path)]).output();
    }
}
