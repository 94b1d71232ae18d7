//! The properties of pools, and `cenote pool list` and `get`, which show them.

use cenote_store::{BucketStatus, Members, Pool, PoolStatus, Source};
use clap::{Args, ValueEnum};

use super::each_pool::{for_each_pool, for_each_pool_or_faulted};
use super::health::state;
use super::members::{self, Part};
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
    FileSize,
    ReadOnly,
    // The rest belong to pools in buckets.
    Bucket,
    CacheDir,
    CacheSize,
    BucketKey,
    Credentials,
    Fsync,
}

impl PoolProperty {
    fn column(&self) -> Column {
        let key = word(self);
        match self {
            Self::Size | Self::FileSize | Self::Free | Self::Guid | Self::CacheSize => Column::right(&key),
            Self::Allocated => Column { heading: "ALLOC".into(), ..Column::right(&key) },
            Self::Capacity => Column { heading: "CAP".into(), ..Column::right(&key) },
            Self::DedupRatio => Column { heading: "DEDUP".into(), ..Column::right(&key) },
            _ => Column::left(&key),
        }
    }

    /// The value for a group or a member, where it has one.
    fn value_of_part(
        self,
        (name, part): &(String, Part<'_>),
        cap: Option<u64>,
        members: &Members,
        style: Style,
    ) -> Cell {
        match (self, part) {
            (Self::Name, _) => text(name),
            (Self::Health, Part::Member(member)) => text(members::word(member.state)),
            (Self::Guid, Part::Member(member)) => Cell::Number(member.guid),
            (Self::Health, Part::Group(number)) => text(members::group_state(members, *number)),
            (_, Part::Group(number)) => {
                let group = &members.groups[*number];
                let size = cap.map_or(group.allocated + group.free, |cap| {
                    cap.saturating_mul(group.data_members.into())
                });
                self.of_space(size, group.allocated, group.free, style)
            }
            _ => Cell::Absent,
        }
    }

    fn of_space(self, size: u64, allocated: u64, free: u64, style: Style) -> Cell {
        let percent = (u128::from(allocated) * 100 / u128::from((allocated + free).max(1))) as u64;
        match self {
            Self::Size => Cell::Bytes(size),
            Self::Allocated => Cell::Bytes(allocated),
            Self::Free => Cell::Bytes(free),
            Self::Capacity if style.exact || style.json => Cell::Number(percent),
            Self::Capacity => text(format_args!("{percent}%")),
            _ => Cell::Absent,
        }
    }

    fn value(self, pool: &Pool, status: &PoolStatus, members: &Members, style: Style) -> Cell {
        match self {
            Self::Name => text(pool.name()),
            Self::Size | Self::Allocated | Self::Free | Self::Capacity => {
                self.of_space(members::size(status, members), status.allocated, status.free, style)
            }
            Self::FileSize => status.cap.map_or(Cell::NoLimit, Cell::Bytes),
            Self::ReadOnly if !pool.is_in_bucket() => text(if pool.is_read_only() { "on" } else { "off" }),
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
            Self::Size | Self::FileSize if status.cap.is_some() => Source::Local,
            Self::Size | Self::FileSize => Source::Default,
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
    /// Also show each group and member
    #[arg(short)]
    verbose: bool,
    /// The columns to show
    #[arg(short = 'o', value_name = "PROPERTY,...", value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "name,size,allocated,free,capacity,dedupratio,health")]
    properties: Vec<PoolProperty>,
    #[arg(value_name = "NAME")]
    names: Vec<String>,
}

impl List {
    fn cells(&self, cell: impl Fn(PoolProperty) -> Cell) -> Vec<Cell> {
        self.properties.iter().copied().map(cell).collect()
    }

    pub fn run(&self, context: &Context) -> Result {
        let mut table = Table::new(self.style, self.properties.iter().map(PoolProperty::column));
        for_each_pool_or_faulted(context, &self.names, |name, pool| {
            let (members, cap) = match pool {
                Ok(pool) => {
                    let (status, members) = (pool.status()?, pool.members()?);
                    table.row(&self.cells(|property| property.value(pool, &status, &members, self.style)))?;
                    (members, status.cap)
                }
                Err(members) => {
                    table.row(&self.cells(|property| match property {
                        PoolProperty::Name => text(name),
                        PoolProperty::Health => text("FAULTED"),
                        _ => Cell::Absent,
                    }))?;
                    (members.clone(), None)
                }
            };
            for part in members::parts(name, &members, self.style).iter().skip(1).filter(|_| self.verbose) {
                table.row(&self.cells(|property| match property {
                    PoolProperty::Name | PoolProperty::Health | PoolProperty::Guid => {
                        property.value_of_part(part, cap, &members, self.style)
                    }
                    _ if pool.is_ok() => property.value_of_part(part, cap, &members, self.style),
                    _ => Cell::Absent,
                }))?;
            }
            Ok(())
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
    /// all, or some of size, allocated, free, capacity, dedupratio, health, guid, filesize and readonly; in a
    /// bucket also bucket, cachedir, cachesize, bucketkey, credentials and fsync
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
            let (status, members) = (pool.status()?, pool.members()?);
            let is_shown = |it: &&PoolProperty| {
                self.properties != "all" || **it < PoolProperty::Bucket || pool.is_in_bucket()
            };
            for property in properties.iter().filter(is_shown) {
                let value = property.value(pool, &status, &members, self.style);
                let cells = self.fields.row(
                    pool.name(),
                    &word(property),
                    &value,
                    &Cell::Absent,
                    &property.source(&status),
                );
                table.property_row(&word(property), &cells)?;
            }
            Ok(())
        })?;
        Ok(table.finish()?)
    }
}
