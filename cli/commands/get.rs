//! `cenote get`.

use std::fmt::Display;

use cenote_store::{Property, Source};
use clap::{Args, ValueEnum};

use super::scope::{Scope, Type};
use crate::context::Context;
use crate::failure::{Exit, Failure, Result, host};
use crate::table::{Cell, Column, Style, Table, text, word};
use crate::zfs::json::{Document, Numbers};
use crate::{dialect, zfs};

#[derive(Clone, Copy, ValueEnum)]
enum Field {
    Name,
    Property,
    Value,
    /// What a stream has brought, in force or not; `all` leaves it out
    Received,
    Source,
    All,
}

/// The `-o` option of `get` and `pool get`.
#[derive(Args)]
pub struct Fields {
    /// The columns to show
    #[arg(
        short = 'o',
        value_name = "FIELD,...",
        value_delimiter = ',',
        ignore_case = true,
        default_value = "name,property,value,source"
    )]
    fields: Vec<Field>,
}

impl Fields {
    fn each(&self) -> impl Iterator<Item = &Field> {
        self.fields.iter().flat_map(|field| match field {
            Field::All => &[Field::Name, Field::Property, Field::Value, Field::Source],
            field => std::slice::from_ref(field),
        })
    }

    pub fn columns(&self) -> impl Iterator<Item = Column> {
        self.each().map(|field| Column::left(&word(field)))
    }

    pub fn row(
        &self,
        name: &dyn Display,
        property: &dyn Display,
        value: &Cell,
        received: &Cell,
        source: &Source,
    ) -> Vec<Cell> {
        let cell = |field: &Field| match field {
            Field::Name => text(name),
            Field::Property => text(property),
            Field::Received => received.clone(),
            Field::Source => text(source),
            Field::Value | Field::All => value.clone(),
        };
        self.each().map(cell).collect()
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum SourceKind {
    Local,
    Default,
    Inherited,
    None,
    Received,
    /// What an option of its mount overrides, which only zfs shows
    #[value(hide = true)]
    Temporary,
}

impl SourceKind {
    fn matches(self, source: &Source) -> bool {
        matches!(
            (self, source),
            (Self::Local, Source::Local)
                | (Self::Default, Source::Default)
                | (Self::Inherited, Source::Inherited(_))
                | (Self::None, Source::None)
                | (Self::Received, Source::Received)
                | (Self::Temporary, Source::Temporary)
        )
    }
}

#[derive(Args)]
pub struct Get {
    #[command(flatten)]
    style: Style,
    #[command(flatten)]
    numbers: Numbers,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    fields: Fields,
    /// Show only values from these sources
    #[arg(short, value_name = "SOURCE,...", value_delimiter = ',', ignore_case = true)]
    sources: Vec<SourceKind>,
    #[arg(value_name = "all|PROPERTY,...")]
    properties: String,
    #[arg(value_name = "NAME")]
    names: Vec<String>,
}

impl Get {
    pub fn run(mut self, context: &Context) -> Result {
        if dialect::is_zfs() && matches!(self.fields.fields[..], [Field::All]) {
            self.fields.fields =
                vec![Field::Name, Field::Property, Field::Value, Field::Received, Field::Source];
        }
        let listed = (self.properties != "all").then(|| self.properties.split(',').map(str::parse).collect());
        let listed: Option<Vec<Property>> =
            listed.transpose().map_err(|error| Failure::new(Exit::Usage, error))?;
        // Under its own name, `get all` shows the last commit, and waits for nothing.
        let wanted =
            listed.clone().unwrap_or_else(|| if dialect::is_zfs() { Property::all() } else { Vec::new() });
        let mut table = Table::new(self.style, self.fields.columns());
        let mut document = Document::begin("zfs get", "datasets", self.style);
        self.scope.visit(context, &self.names, (Type::All, &Vec::from_iter(&wanted)), |entry| {
            let properties = match &listed {
                Some(listed) => listed,
                None if dialect::is_zfs() => &entry.all_properties()?,
                None => &entry.properties()?,
            };
            let mut shown = Vec::new();
            for property in properties {
                let (value, source) = zfs::values::get(entry, property)?;
                if self.sources.is_empty() || self.sources.iter().any(|kind| kind.matches(&source)) {
                    shown.push((property, value, source));
                }
            }
            if let Some(document) = &mut document {
                return document.add(&self.numbers.dataset(entry, &shown, self.style.exact)?).map_err(host);
            }
            for (property, value, source) in shown {
                let cells =
                    self.fields.row(entry.name(), property, &value, &entry.received(property)?, &source);
                table.property_row(&property.to_string(), &cells).map_err(host)?;
            }
            Ok(())
        })?;
        Ok(document.map_or_else(|| table.finish(), Document::finish)?)
    }
}
