//! The benchmarks' command lines.

use std::path::PathBuf;
use std::time::Duration;

use cenote_store::BucketUrl;
use clap::{Args, Subcommand, value_parser};

use super::oltp;
use crate::table::Style;

#[derive(Subcommand)]
pub enum Command {
    /// Time a large file into and out of plain and encrypted datasets, beside the host's cp
    Copy {
        /// The size of the random file
        #[arg(long, default_value = "1.3G", value_name = "N", value_parser = size)]
        size: u64,
        /// Copy this file instead of random data
        #[arg(long, value_name = "F", conflicts_with = "size")]
        file: Option<PathBuf>,
        #[command(flatten)]
        copy: CopyOptions,
        #[command(flatten)]
        options: Options,
    },
    /// Time a tree of small files in the same way, beside the host's cp -a
    Files {
        /// The number of files; their median size is 2.4K
        #[arg(long, default_value_t = 20_000, value_name = "N", value_parser = value_parser!(u64).range(1..))]
        files: u64,
        /// As many files as hold about this much
        #[arg(long, value_name = "N", value_parser = size, conflicts_with = "files")]
        size: Option<u64>,
        #[command(flatten)]
        copy: CopyOptions,
        #[command(flatten)]
        options: Options,
    },
    /// Time small sequential writes and reads through a mount, beside the host's file system
    Stream {
        /// How much to write, 4K at a time
        #[arg(long, default_value = "800000K", value_name = "N", value_parser = size)]
        size: u64,
        /// Evict what each run reads from the page cache first
        #[arg(long)]
        cold: bool,
        #[command(flatten)]
        options: Options,
    },
    /// Measure a database's random reads and writes through a mount, beside the host's file system
    Oltp {
        /// The size of the file
        #[arg(long, default_value = "1G", value_name = "N", value_parser = size)]
        size: u64,
        /// The length of each run
        #[arg(long, default_value = "5", value_name = "N", value_parser = seconds)]
        seconds: Duration,
        /// The same as --beside recrypt, whatever --runs and --seconds say
        #[arg(long)]
        recrypt: bool,
        /// Show the rate over time while this job runs once in the same pool
        #[arg(long, value_name = "JOB", conflicts_with_all = ["recrypt", "runs", "seconds"])]
        beside: Option<oltp::Job>,
        #[command(flatten)]
        options: Options,
    },
    /// Measure a volume's random and sequential I/O over NBD, beside qemu-nbd if it is installed, and time a clone
    Volume {
        /// The size of each disk
        #[arg(long, default_value = "1G", value_name = "N", value_parser = size)]
        size: u64,
        /// The volumes' block size
        #[arg(long, default_value = "16K", value_name = "N", value_parser = size)]
        volblocksize: u64,
        /// The length of each run of random I/O
        #[arg(long, default_value = "5", value_name = "N", value_parser = seconds)]
        seconds: Duration,
        #[command(flatten)]
        options: Options,
    },
    /// Time a pool in a bucket, beside rclone and restic if they are installed, and count its requests
    Bucket {
        /// Where to make temporary prefixes, on the server at $AWS_ENDPOINT_URL
        url: BucketUrl,
        /// The size of the large file, and of the database
        #[arg(long, default_value = "512M", value_name = "N", value_parser = size)]
        size: u64,
        /// The number of small files
        #[arg(long, default_value_t = 5000, value_name = "N", value_parser = value_parser!(u64).range(1..))]
        files: u64,
        /// The length of each run of the database
        #[arg(long, default_value = "5", value_name = "N", value_parser = seconds)]
        seconds: Duration,
        #[command(flatten)]
        options: Options,
    },
    /// Time every cipher and kernel on one core, beside OpenSSL if it is installed
    Ciphers {
        /// Measure each for this many tenths of a second
        #[arg(long, default_value_t = 3, value_name = "N", value_parser = value_parser!(u32).range(1..))]
        runs: u32,
        /// Accepted as by the other benchmarks; this one uses no files
        #[arg(long)]
        dir: Option<PathBuf>,
        /// Accepted as by the other benchmarks; this one always seals 128K records
        #[arg(long, value_name = "N", value_parser = size)]
        size: Option<u64>,
        #[command(flatten)]
        output: Output,
    },
    /// Time re-encrypting a dataset, beside copying its files out and in
    Recrypt {
        /// The size of the large file
        #[arg(long, default_value = "1.3G", value_name = "N", value_parser = size)]
        size: u64,
        /// The number of small files
        #[arg(long, default_value_t = 20_000, value_name = "N", value_parser = value_parser!(u64).range(1..))]
        files: u64,
        #[command(flatten)]
        options: Options,
    },
    /// Measure the space that compression and dedup save, and the time and memory that dedup takes
    Reduction {
        /// Store these files and trees [default: source code, programs and disk images from this machine]
        #[arg(long, value_name = "PATH", num_args = 1..)]
        corpus: Vec<PathBuf>,
        /// The size of the random file
        #[arg(long, default_value = "1.3G", value_name = "N", value_parser = size)]
        size: u64,
        /// The entries of the large table, each 4K of data; 0 leaves it out
        #[arg(long, default_value_t = 10_000_000, value_name = "N")]
        entries: u64,
        #[command(flatten)]
        options: Options,
    },
    /// Time a large file into and out of a single file, a mirror and raidz2, also with members missing
    Layouts {
        /// The size of the random file
        #[arg(long, default_value = "1G", value_name = "N", value_parser = size)]
        size: u64,
        #[command(flatten)]
        options: Options,
    },
    /// Time a large file into and out of a pool of two groups, beside a pool of each one alone
    Groups {
        /// The size of the random file
        #[arg(long, default_value = "1G", value_name = "N", value_parser = size)]
        size: u64,
        /// Put the second group in this directory, which should be on another disk [default: --dir]
        #[arg(long, value_name = "DIR")]
        second_dir: Option<PathBuf>,
        #[command(flatten)]
        options: Options,
    },
    /// Time opening an empty pool, and one that holds much
    Open {
        /// How much the large pool holds
        #[arg(long, default_value = "8G", value_name = "N", value_parser = size)]
        size: u64,
        #[command(flatten)]
        options: Options,
    },
    /// Measure the time and memory of commands with very many files, and with one very large
    Scale {
        /// The number of small files
        #[arg(long, default_value_t = 1_000_000, value_name = "N", value_parser = value_parser!(u64).range(1..))]
        files: u64,
        /// The size of the large file
        #[arg(long, default_value = "4G", value_name = "N", value_parser = size)]
        size: u64,
        #[command(flatten)]
        options: Options,
    },
    /// Time diff and cp-out of files that a mount has made in one directory, beside the same in 200
    Wide {
        /// The number of files
        #[arg(long, default_value_t = 200_000, value_name = "N", value_parser = value_parser!(u64).range(1..1 << 40))]
        files: u64,
        #[command(flatten)]
        options: Options,
    },
    /// Measure the memory of many mounts, and what they and other commands cost each other
    Mounts {
        /// The number of mounts that are written to
        #[arg(long, default_value_t = 50, value_name = "N", value_parser = value_parser!(u32).range(1..))]
        mounts: u32,
        /// The number of idle mounts in the large case
        #[arg(long, default_value_t = 1000, value_name = "N", value_parser = value_parser!(u32).range(1..))]
        many: u32,
        /// The size of the random file
        #[arg(long, default_value = "1.3G", value_name = "N", value_parser = size)]
        size: u64,
        #[command(flatten)]
        options: Options,
    },
    /// Measure the time and memory of commands with very many snapshots, and of send, receive and diff
    Snapshots {
        /// The number of snapshots
        #[arg(long, default_value_t = 1_000_000, value_name = "N", value_parser = value_parser!(u64).range(1..))]
        snapshots: u64,
        /// The size of the dataset that is sent
        #[arg(long, default_value = "1.3G", value_name = "N", value_parser = size)]
        size: u64,
        #[command(flatten)]
        options: Options,
    },
}

#[derive(Args)]
pub struct Options {
    /// Make the temporary pool in this directory
    #[arg(long, default_value = ".")]
    pub(super) dir: PathBuf,
    /// Time each case this many times, after one run to warm up
    #[arg(long, default_value_t = 5, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(super) runs: u32,
    #[command(flatten)]
    pub(super) output: Output,
}

#[derive(Args)]
pub struct Output {
    #[command(flatten)]
    pub(super) style: Style,
    /// Also draw the results as a chart in this file
    #[arg(long, value_name = "FILE")]
    pub(super) svg: Option<PathBuf>,
}

#[derive(Args)]
pub struct CopyOptions {
    /// Copy out to this directory [default: /dev/shm if it has room, else --dir]
    #[arg(long, value_name = "DIR")]
    pub(super) out_dir: Option<PathBuf>,
    /// Evict what each run reads from the page cache first
    #[arg(long)]
    pub(super) cold: bool,
    /// Leave out the arms that use cp through a mount
    #[arg(long)]
    pub(super) no_mount: bool,
}

fn size(text: &str) -> Result<u64, &'static str> {
    cenote_store::parse_size(text).filter(|&bytes| bytes > 0).ok_or("expected a size such as 512M")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("expected a number of seconds")
}
