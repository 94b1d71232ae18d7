//! The properties of pools.

use std::path::PathBuf;

use cenote_store::{BucketStatus, Members, Pool, PoolStatus, Source};
use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

use super::disks::is_block_device;
use super::facts::{ALIASES, Fact};
use super::health::state;
use super::parts::{self, Part};
use crate::failure::Result;
use crate::table::{Cell, Column, text, word};
use crate::zfs::pool_vdevs;
use crate::{dialect, registry};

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
    #[value(hide = true)]
    AltRoot,
    #[value(skip)]
    Fact(Fact),
    // The rest belong to pools in buckets.
    Bucket,
    CacheDir,
    CacheSize,
    BucketKey,
    Credentials,
    Fsync,
}

/// A pool that properties are asked of.
pub struct Subject<'a> {
    pub name: &'a str,
    /// `None` if it lacks the members to be opened.
    pub open: Option<(&'a Pool, PoolStatus)>,
    pub members: Members,
}

impl<'a> Subject<'a> {
    pub fn new(name: &'a str, pool: Result<&'a Pool, &Members>) -> Result<Self> {
        Ok(match pool {
            Ok(pool) => Self { name, open: Some((pool, pool.status()?)), members: pool.members()? },
            Err(members) => Self { name, open: None, members: members.clone() },
        })
    }

    pub fn status(&self) -> Option<&PoolStatus> {
        self.open.as_ref().map(|(_, status)| status)
    }

    pub fn health(&self) -> &'static str {
        match &self.open {
            Some((pool, status)) => pool.health().map_or("DEGRADED", |health| state(pool, status, &health)),
            None => in_dialect("FAULTED"),
        }
    }
}

fn in_dialect(state: &'static str) -> &'static str {
    if dialect::is_zfs() { pool_vdevs::state(state) } else { state }
}

fn alternate_root(name: &str) -> Option<PathBuf> {
    registry::alternate_root(name).ok()?
}

pub fn has_block_devices(members: &Members) -> bool {
    members.members.iter().any(|member| is_block_device(&member.path))
}

impl PoolProperty {
    pub fn name(self) -> String {
        if let Self::Fact(fact) = self { fact.name.into() } else { word(&self) }
    }

    /// What `get all` shows of a pool. Only `zpool` has the properties that cenote has for OpenZFS's sake.
    pub fn all(is_in_bucket: bool) -> Vec<Self> {
        let is_shown = |it: &Self| match it {
            Self::Name => false,
            Self::AltRoot => dialect::is_zfs(),
            it => is_in_bucket || *it < Self::Bucket,
        };
        let own = Self::value_variants().iter().copied().filter(is_shown);
        own.chain(Fact::all().filter(|_| dialect::is_zfs()).map(Self::Fact)).collect()
    }

    pub fn column(&self) -> Column {
        let key = self.name();
        let (heading, width) = match key.as_str() {
            "size" => ("SIZE", 5),
            "allocated" => ("ALLOC", 5),
            "free" => ("FREE", 5),
            "capacity" => ("CAP", 5),
            "dedupratio" => ("DEDUP", 5),
            "fragmentation" => ("FRAG", 5),
            "checkpoint" => ("CKPOINT", 7),
            "expandsize" => ("EXPANDSZ", 8),
            "health" if dialect::is_zfs() => ("HEALTH", 8),
            "filesize" | "guid" | "cachesize" => return Column::right(&key),
            _ => return Column::left(&key),
        };
        let width = if dialect::is_zfs() { width } else { 0 };
        Column { heading: format!("{heading:>width$}"), ..Column::right(&key) }
    }

    /// The value for a pool, or for a group or a member where it has one. With `exact`, a percentage is a bare number.
    pub fn value(self, subject: &Subject<'_>, part: Part<'_>, exact: bool) -> Cell {
        let members = &subject.members;
        match (self, part, &subject.open) {
            (Self::Name, Part::Pool, _) => text(subject.name),
            (Self::Health, Part::Pool, _) => text(subject.health()),
            (Self::Health, Part::Group(number), _) => text(in_dialect(parts::group_state(members, number))),
            (Self::Health, Part::Member(member), _) if dialect::is_zfs() => {
                text(pool_vdevs::member_state(member))
            }
            (Self::Health, Part::Member(member), _) => text(parts::word(member.state)),
            (Self::Guid, Part::Member(member), _) => Cell::Number(member.guid),
            (_, Part::Group(number), Some((_, status))) => {
                let group = &members.groups[number];
                let size = status.cap.map_or(group.allocated + group.free, |cap| {
                    cap.saturating_mul(group.data_members.into())
                });
                self.of_space(size, group.allocated, group.free, exact)
            }
            (_, Part::Pool, Some((pool, status))) => self.of_pool(pool, status, members, exact),
            _ => Cell::Absent,
        }
    }

    fn of_space(self, size: u64, allocated: u64, free: u64, exact: bool) -> Cell {
        let percent = (u128::from(allocated) * 100 / u128::from((allocated + free).max(1))) as u64;
        match self {
            Self::Size => Cell::Bytes(size),
            Self::Allocated => Cell::Bytes(allocated),
            Self::Free => Cell::Bytes(free),
            Self::Capacity if exact => Cell::Number(percent),
            Self::Capacity => text(format_args!("{percent}%")),
            _ => Cell::Absent,
        }
    }

    fn of_pool(self, pool: &Pool, status: &PoolStatus, members: &Members, exact: bool) -> Cell {
        match self {
            Self::Size | Self::Allocated | Self::Free | Self::Capacity => {
                self.of_space(parts::size(status, members), status.allocated, status.free, exact)
            }
            Self::FileSize => status.cap.map_or(Cell::NoLimit, Cell::Bytes),
            Self::ReadOnly if !pool.is_in_bucket() => text(if pool.is_read_only() { "on" } else { "off" }),
            Self::DedupRatio => Cell::Ratio(status.dedup_ratio),
            Self::Guid => Cell::Number(status.guid),
            Self::AltRoot => {
                alternate_root(pool.name().as_str()).map_or(Cell::Absent, |root| text(root.display()))
            }
            Self::Fact(fact) => match fact.value(has_block_devices(members)) {
                "-" => Cell::Absent,
                value => value.parse().map_or(text(value), Cell::Number),
            },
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

    pub fn source(self, subject: &Subject<'_>) -> Source {
        match self {
            Self::Size if dialect::is_zfs() => Source::None,
            Self::Size | Self::FileSize if subject.status().is_some_and(|it| it.cap.is_some()) => {
                Source::Local
            }
            Self::AltRoot if alternate_root(subject.name).is_some() => Source::Local,
            Self::Size | Self::FileSize | Self::AltRoot => Source::Default,
            Self::Fact(fact) if fact.is_feature() => Source::Local,
            Self::Fact(fact) if !fact.is_read_only() => Source::Default,
            _ => Source::None,
        }
    }

    pub fn parse(name: &str) -> Result<Self, String> {
        let found = Self::from_str(name, true).ok().or(Fact::named(name).map(Self::Fact));
        found.ok_or_else(|| format!("invalid pool property '{name}'"))
    }

    /// Parses the value of an option, whose help lists only cenote's own properties.
    pub fn parser() -> impl TypedValueParser<Value = Self> {
        let facts = Fact::all().map(|fact| fact.name).chain(ALIASES.map(|(short, _)| short));
        let own = Self::value_variants().iter().filter_map(Self::to_possible_value);
        PossibleValuesParser::new(own.chain(facts.map(|name| PossibleValue::new(name).hide(true))))
            .try_map(|name| Self::parse(&name))
    }
}
