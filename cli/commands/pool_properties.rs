//! The properties of pools, and `cenote pool list` and `get`, which show them.

use cenote_store::{BucketStatus, Pool, PoolStatus, Source};
use clap::{Args, ValueEnum};

use super::each_pool::{for_each_pool, for_each_pool_or_faulted};
use super::health::state;
use super::properties::Fields;
use crate::context::Context;
use crate::failure::{Exit, Failure, Result};
use crate::table::{Cell, Column, Style, Table, text, word};

#[derive(Clone, Copy, PartialEq, PartialOrd, ValueEnum)]
#[value(rename_all = "lower")]
pub enum PoolProperty {
    Name,
    Size,
    #[value(alias = "alloc")]
    Allocated,
    Free,
    #[value(alias = "cap")]
    Capacity,
    #[value(alias = "dedup")]
    DedupRatio,
    Health,
    Guid,
    // The rest belong to pools in buckets.
    Bucket,
    CacheDir,
    CacheSize,
    BucketKey,
    Credentials,
    Fsync,
    ReadOnly,
}

impl PoolProperty {
    fn column(&self) -> Column {
        let key = word(self);
        match self {
            Self::Size | Self::Free | Self::Guid | Self::CacheSize => Column::right(&key),
            Self::Allocated => Column { heading: "ALLOC".into(), ..Column::right(&key) },
            Self::Capacity => Column { heading: "CAP".into(), ..Column::right(&key) },
            Self::DedupRatio => Column { heading: "DEDUP".into(), ..Column::right(&key) },
            _ => Column::left(&key),
        }
    }

    fn value(self, pool: &Pool, status: &PoolStatus, style: Style) -> Cell {
        let percent = (u128::from(status.allocated) * 100 / u128::from(status.size.max(1))) as u64;
        match self {
            Self::Name => text(pool.name()),
            Self::Size => Cell::Bytes(status.cap.unwrap_or(status.size)),
            Self::Allocated => Cell::Bytes(status.allocated),
            Self::Free => Cell::Bytes(status.free),
            Self::Capacity if style.exact || style.json => Cell::Number(percent),
            Self::Capacity => text(format_args!("{percent}%")),
            Self::DedupRatio => Cell::Ratio(status.dedup_ratio),
            Self::Health => text(pool.health().map_or("DEGRADED", |health| state(pool, status, &health))),
            Self::Guid => Cell::Number(status.guid),
            _ => pool.bucket_status().ok().flatten().map_or(Cell::Absent, |bucket| self.of_bucket(&bucket)),
        }
    }

    fn of_bucket(self, bucket: &BucketStatus) -> Cell {
        match self {
            Self::CacheDir => text(bucket.cache_directory.display()),
            Self::CacheSize => Cell::Bytes(bucket.cache_bytes),
            Self::BucketKey => bucket.key_file.as_ref().map_or(text("none"), |path| text(path.display())),
            Self::Credentials => text(&bucket.credentials),
            Self::Fsync => text(if bucket.syncs_to_bucket { "bucket" } else { "cache" }),
            Self::ReadOnly => text(if bucket.is_follower || bucket.fenced.is_some() { "on" } else { "off" }),
            _ => text(&bucket.url),
        }
    }

    fn source(self, status: &PoolStatus) -> Source {
        match self {
            Self::Size if status.cap.is_some() => Source::Local,
            Self::Size => Source::Default,
            _ => Source::None,
        }
    }

    pub fn parse(name: &str) -> Result<Self, String> {
        Self::from_str(name, true).map_err(|_| format!("invalid pool property '{name}'"))
    }
}

#[derive(Args)]
pub struct List {
    #[command(flatten)]
    style: Style,
    /// The columns to show
    #[arg(short = 'o', value_name = "PROPERTY,...", value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "name,size,allocated,free,capacity,dedupratio,health")]
    properties: Vec<PoolProperty>,
    #[arg(value_name = "NAME")]
    names: Vec<String>,
}

impl List {
    pub fn run(&self, context: &Context) -> Result {
        let mut table = Table::new(self.style, self.properties.iter().map(PoolProperty::column));
        for_each_pool_or_faulted(context, &self.names, |name, pool| {
            let Ok(pool) = pool else {
                let cell = |property: &PoolProperty| match property {
                    PoolProperty::Name => text(name),
                    PoolProperty::Health => text("FAULTED"),
                    _ => Cell::Absent,
                };
                return Ok(table.row(&self.properties.iter().map(cell).collect::<Vec<_>>())?);
            };
            // The property caps each member, and the list shows what the pool can hold.
            let (mut status, members) = (pool.status()?, pool.members()?);
            status.cap = status.cap.map(|cap| cap.saturating_mul(members.data_members.into()));
            let cells: Vec<_> =
                self.properties.iter().map(|property| property.value(pool, &status, self.style)).collect();
            Ok(table.row(&cells)?)
        })?;
        super::list::finish(context, table, self.style, "no pools available")
    }
}

#[derive(Args)]
pub struct Get {
    #[command(flatten)]
    style: Style,
    #[command(flatten)]
    fields: Fields,
    /// all, or some of size, allocated, free, capacity, dedupratio, health and guid; in a bucket also
    /// bucket, cachedir, cachesize, bucketkey, credentials, fsync and readonly
    #[arg(value_name = "all|PROPERTY,...")]
    properties: String,
    #[arg(value_name = "NAME")]
    names: Vec<String>,
}

impl Get {
    pub fn run(&self, context: &Context) -> Result {
        let properties: Result<Vec<_>, _> = match self.properties.as_str() {
            "all" => Ok(PoolProperty::value_variants()
                .iter()
                .copied()
                .filter(|each| *each != PoolProperty::Name)
                .collect()),
            listed => listed.split(',').map(PoolProperty::parse).collect(),
        };
        let properties = properties.map_err(|cause| Failure::new(Exit::Usage, cause))?;
        let mut table = Table::new(self.style, self.fields.columns());
        for_each_pool(context, &self.names, |pool| {
            let status = pool.status()?;
            let is_shown = |it: &&PoolProperty| {
                self.properties != "all" || **it < PoolProperty::Bucket || pool.is_in_bucket()
            };
            for property in properties.iter().filter(is_shown) {
                let value = property.value(pool, &status, self.style);
                table.row(&self.fields.row(
                    pool.name(),
                    &word(property),
                    &value,
                    &Cell::Absent,
                    &property.source(&status),
                ))?;
            }
            Ok(())
        })?;
        Ok(table.finish()?)
    }
}
