//! `cenote get`, `set` and `inherit`.

use std::fmt::Display;

use cenote_store::{Name, Pool, Property, Setting, Source};
use clap::{Args, Subcommand, ValueEnum};

use super::scope::{Scope, Type};
use super::{parse_settings, properties_help};
use crate::context::Context;
use crate::failure::{Exit, Failure, Result, host};
use crate::table::{Cell, Column, Style, Table, text, word};

#[derive(Subcommand)]
pub enum Command {
    /// Show properties and where their values come from
    #[command(after_long_help = properties_help())]
    Get(Get),
    /// Set properties
    #[command(override_usage = "cenote set [-f] PROPERTY=VALUE... NAME...", after_long_help = properties_help())]
    Set {
        /// Let volsize shrink, which discards the end of the volume
        #[arg(short, long)]
        force: bool,
        /// The settings, and then the datasets or snapshots to set them on
        #[arg(required = true, value_name = "PROPERTY=VALUE|NAME")]
        operands: Vec<String>,
    },
    /// Clear a property, so that it is inherited or has its default
    Inherit {
        /// Clear it on all descendants too
        #[arg(short)]
        recursive: bool,
        /// Go back to the received value, where there is one
        #[arg(short = 'S')]
        to_received: bool,
        property: Property,
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

impl Command {
    pub fn run(self, context: &Context) -> Result {
        match self {
            Self::Get(get) => get.run(context),
            Self::Set { force, operands } => set(context, &operands, force),
            Self::Inherit { recursive, to_received, property, names } => {
                let clear = if to_received { Pool::revert_to_received } else { Pool::inherit };
                context.for_each(&format!("inherit {property} for"), &names, |name| {
                    let name: Name = name.parse()?;
                    Ok(clear(&*context.pool_holding(&name)?, &name, &property, recursive)?)
                });
                Ok(())
            }
        }
    }
}

fn set(context: &Context, operands: &[String], force: bool) -> Result {
    let (settings, names) =
        operands.split_at(operands.iter().take_while(|operand| operand.contains('=')).count());
    if settings.is_empty() || names.is_empty() {
        return Err(Failure::new(Exit::Usage, "expected PROPERTY=VALUE... and then NAME..."));
    }
    context.for_each("set property for", names, |name| {
        let name: Name = name.parse()?;
        let (pool, settings) = (context.pool_holding(&name)?, parse_settings(settings)?);
        if settings.iter().any(Setting::is_resize) {
            context.unlocked(&name)?;
        } else if force {
            return Err(Failure::new(Exit::Usage, "-f applies only to volsize"));
        }
        Ok(if force { pool.force_set(&name, &settings) } else { pool.set(&name, &settings) }?)
    });
    Ok(())
}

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
        default_value = "all"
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
    /// Accepted for the sake of ZFS scripts; no value has this source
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
        )
    }
}

#[derive(Args)]
pub struct Get {
    #[command(flatten)]
    style: Style,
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
    fn run(&self, context: &Context) -> Result {
        let listed = (self.properties != "all").then(|| self.properties.split(',').map(str::parse).collect());
        let listed: Option<Vec<Property>> =
            listed.transpose().map_err(|error| Failure::new(Exit::Usage, error))?;
        let mut table = Table::new(self.style, self.fields.columns());
        self.scope.visit(context, &self.names, Type::All, |entry| {
            let properties = match &listed {
                Some(listed) => listed,
                None => &entry.properties()?,
            };
            for property in properties {
                let (value, source) = entry.get(property)?;
                if self.sources.is_empty() || self.sources.iter().any(|kind| kind.matches(&source)) {
                    let cells =
                        self.fields.row(entry.name(), property, &value, &entry.received(property)?, &source);
                    table.property_row(&property.to_string(), &cells).map_err(host)?;
                }
            }
            Ok(())
        })?;
        Ok(table.finish()?)
    }
}
