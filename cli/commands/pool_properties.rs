//! The properties of pools, and `cenote pool list` and `get`, which show them.

use cenote_store::{Pool, PoolStatus, Source, parse_size};
use clap::{Args, ValueEnum};

use super::each_pool::{for_each_pool, for_each_pool_or_faulted};
use super::health::state;
use super::properties::Fields;
use crate::context::Context;
use crate::failure::{Exit, Failure, Result};
use crate::table::{Cell, Column, Style, Table, text, word};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "lower")]
enum PoolProperty {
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
}

impl PoolProperty {
    fn column(&self) -> Column {
        let key = word(self);
        match self {
            Self::Name | Self::Health => Column::left(&key),
            Self::Size | Self::Free | Self::Guid => Column::right(&key),
            Self::Allocated => Column { heading: "ALLOC".into(), ..Column::right(&key) },
            Self::Capacity => Column { heading: "CAP".into(), ..Column::right(&key) },
            Self::DedupRatio => Column { heading: "DEDUP".into(), ..Column::right(&key) },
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
        }
    }

    fn source(self, status: &PoolStatus) -> Source {
        match self {
            Self::Size if status.cap.is_some() => Source::Local,
            Self::Size => Source::Default,
            _ => Source::None,
        }
    }

    fn parse(name: &str) -> Result<Self, String> {
        Self::from_str(name, true).map_err(|_| format!("invalid pool property '{name}'"))
    }
}

/// Parses `size=N` or `size=none`, the one pool property that can be set.
pub fn parse_size_setting(setting: &str) -> Result<Option<u64>> {
    let no_value = || Failure::other(format_args!("'{setting}' has no value; write PROPERTY=VALUE"));
    let (name, value) = setting.split_once('=').ok_or_else(no_value)?;
    let bad_size = || Failure::other(format_args!("'size' must be a size or none, not '{value}'"));
    match PoolProperty::parse(name) {
        Ok(PoolProperty::Size) if value.eq_ignore_ascii_case("none") => Ok(None),
        Ok(PoolProperty::Size) => parse_size(value).map(Some).ok_or_else(bad_size),
        Ok(_) => Err(Failure::other(format_args!("'{name}' is read-only"))),
        Err(cause) if name.parse::<cenote_store::Property>().is_ok() => {
            Err(Failure::other(cause)
                .with_hint("it belongs to datasets: use 'pool create -O', or 'cenote set'"))
        }
        Err(cause) => Err(Failure::other(cause)),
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
    /// all, or some of size, allocated, free, capacity, dedupratio, health and guid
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
            for property in &properties {
                let value = property.value(pool, &status, self.style);
                table.row(&self.fields.row(
                    pool.name(),
                    &word(property),
                    &value,
                    &property.source(&status),
                ))?;
            }
            Ok(())
        })?;
        Ok(table.finish()?)
    }
}
