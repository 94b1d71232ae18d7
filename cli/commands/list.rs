//! `cenote list`.

use std::cmp::Ordering;

use cenote_store::{Entry, Error, Property};
use clap::{Arg, ArgAction, ArgMatches, Args, FromArgMatches, value_parser};

use super::scope::{Scope, Type};
use crate::context::Context;
use crate::failure::{Exit, Result, host};
use crate::table::{Cell, Column, Style, Table};
use crate::text::say;
use crate::zfs::json::{Document, Member, Numbers};
use crate::{dialect, zfs};

#[derive(Args)]
#[command(after_long_help = super::properties_help())]
pub struct List {
    #[command(flatten)]
    style: Style,
    #[command(flatten)]
    numbers: Numbers,
    #[command(flatten)]
    scope: Scope,
    /// The columns to show; space stands for those that account for used, and all for every one
    #[arg(short = 'o', value_name = "PROPERTY,...", value_delimiter = ',', value_parser = columns)]
    #[arg(default_value = "name,used,available,referenced,mountpoint")]
    properties: Vec<Columns>,
    #[command(flatten)]
    order: Order,
    #[arg(value_name = "NAME")]
    names: Vec<String>,
}

/// What one word of `-o` stands for.
#[derive(Clone)]
struct Columns(Vec<Property>);

fn columns(word: &str) -> Result<Columns, Error> {
    const SPACE: &str =
        "name,available,used,usedbysnapshots,usedbydataset,usedbyrefreservation,usedbychildren";
    match word.to_ascii_lowercase().as_str() {
        "all" => Ok(Property::all()),
        "space" => SPACE.split(',').map(str::parse).collect(),
        _ => word.parse().map(|property| vec![property]),
    }
    .map(Columns)
}

struct SortKey {
    property: Property,
    is_descending: bool,
}

/// The `-s` and `-S` options. Clap's derive would lose the order in which the two are mixed.
struct Order(Vec<SortKey>);

impl Args for Order {
    fn augment_args(command: clap::Command) -> clap::Command {
        let option = |id, short| {
            Arg::new(id)
                .short(short)
                .value_name("PROPERTY")
                .action(ArgAction::Append)
                .value_parser(value_parser!(Property))
        };
        command
            .arg(option("ascending", 's').help("Sort by a property; may be repeated"))
            .arg(option("descending", 'S').help("Sort by a property, greatest first"))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Order {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut keys = Vec::new();
        for (id, is_descending) in [("ascending", false), ("descending", true)] {
            let properties = matches.get_many::<Property>(id).into_iter().flatten().cloned();
            let positions = matches.indices_of(id).into_iter().flatten();
            keys.extend(positions.zip(properties.map(|property| SortKey { property, is_descending })));
        }
        keys.sort_by_key(|&(position, _)| position);
        Ok(Self(keys.into_iter().map(|(_, key)| key).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|order| *self = order)
    }
}

impl SortKey {
    fn compare(&self, a: &Cell, b: &Cell) -> Ordering {
        let number = |cell: &Cell| match *cell {
            Cell::Bytes(number) | Cell::Number(number) => i128::from(number),
            Cell::Time(seconds) => seconds.into(),
            _ => 0,
        };
        let ascending = match (a, b) {
            // What lacks the property goes last in either direction.
            (Cell::Absent, _) | (_, Cell::Absent) => return (*a == Cell::Absent).cmp(&(*b == Cell::Absent)),
            (Cell::Text(a), Cell::Text(b)) => a.cmp(b),
            (Cell::Ratio(a), Cell::Ratio(b)) => a.total_cmp(b),
            _ => number(a).cmp(&number(b)),
        };
        if self.is_descending { ascending.reverse() } else { ascending }
    }
}

impl Order {
    fn compare(&self, a: &[Cell], b: &[Cell]) -> Ordering {
        let by_key = self.0.iter().zip(a.iter().zip(b)).map(|(key, (a, b))| key.compare(a, b));
        by_key.fold(Ordering::Equal, Ordering::then)
    }
}

fn values<'a>(
    entry: &Entry<'_>,
    properties: impl IntoIterator<Item = &'a Property>,
) -> Result<Vec<Cell>, Error> {
    properties.into_iter().map(|property| Ok(zfs::values::get(entry, property)?.0)).collect()
}

impl List {
    pub fn run(&self, context: &Context) -> Result {
        let properties: Vec<_> = self.properties.iter().flat_map(|columns| &columns.0).collect();
        let mut table = Table::new(self.style, properties.iter().copied().map(Column::from));
        let mut document = Document::begin("zfs list", "datasets", self.style);
        // Clocks tick in seconds, so what was made within one is told apart by its place in the order of creation.
        let tie_breaker = self.order.0.iter().find(|key| key.property.name() == "creation");
        let tie_breaker = tie_breaker
            .map(|key| "createtxg".parse().map(|property| SortKey { property, ..*key }))
            .transpose()?;
        let keys = self.order.0.iter().map(|key| SortKey { property: key.property.clone(), ..*key });
        let order = Order(keys.chain(tie_breaker).collect());

        let mut print = |row: &Row| match (row, &mut document) {
            (Row::Object(object), Some(document)) => document.add(object),
            (Row::Cells(cells), _) => table.row(cells),
            _ => unreachable!("the style decides both"),
        };
        let mut unsorted = Vec::new();
        self.scope.visit(context, &self.names, (Type::Dataset, &properties), |entry| {
            let row = match self.style.json && dialect::is_zfs() {
                true => {
                    let shown = properties.iter().map(|&property| {
                        zfs::values::get(entry, property).map(|(value, source)| (property, value, source))
                    });
                    Row::Object(self.numbers.dataset(
                        entry,
                        &shown.collect::<Result<Vec<_>, _>>()?,
                        self.style.exact,
                    )?)
                }
                false => Row::Cells(values(entry, properties.iter().copied())?),
            };
            if order.0.is_empty() {
                return print(&row).map_err(host);
            }
            unsorted.push((values(entry, order.0.iter().map(|key| &key.property))?, row));
            Ok(())
        })?;
        unsorted.sort_by(|(a, _), (b, _)| order.compare(a, b));
        unsorted.iter().try_for_each(|(_, row)| print(row))?;
        match document {
            Some(document) => Ok(document.finish()?),
            None => finish(context, table, self.style, "no datasets available"),
        }
    }
}

/// One dataset's part of the output.
enum Row {
    Cells(Vec<Cell>),
    Object(Member),
}

/// Ends a listing, and tells a person who would otherwise see nothing that there is nothing.
pub fn finish(context: &Context, table: Table, style: Style, nothing: &str) -> Result {
    if table.is_empty() && !style.scripted && !style.json && context.exit() == Exit::Success {
        say(nothing);
    }
    Ok(table.finish()?)
}
