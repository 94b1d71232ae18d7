//! `cenote pool list` and `get`.

use std::io::{self, Write};

use clap::Args;

use super::each::{for_each_pool, for_each_pool_or_faulted};
use super::parts::{self, Part};
use super::properties::{PoolProperty, Subject};
use super::reports::{Naming, Schedule};
use crate::commands::get::Fields;
use crate::context::Context;
use crate::dialect;
use crate::failure::{Exit, Failure, Result};
use crate::table::{Cell, Style, Table, text};
use crate::zfs::pool_json::{Document, JsonOptions};
use crate::zfs::pool_vdevs::Vdev;

fn add_to(
    document: &mut Document,
    subject: &Subject<'_>,
    properties: &[PoolProperty],
    vdevs: Option<Naming>,
) {
    let tree = Vdev::root(subject.name, subject.health(), &subject.members, vdevs.unwrap_or_default());
    let exact = document.is_exact();
    document.add_properties(&tree, subject.status(), vdevs.is_some(), |part| {
        properties.iter().map(|it| (it.name(), it.value(subject, part, exact), it.source(subject))).collect()
    });
}

#[derive(Args)]
pub struct List {
    #[command(flatten)]
    style: Style,
    #[command(flatten)]
    json_options: JsonOptions,
    /// Also show each group and member
    #[arg(short)]
    verbose: bool,
    #[command(flatten)]
    naming: Naming,
    /// The columns to show
    #[arg(short = 'o', value_name = "PROPERTY,...", value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "name,size,allocated,free,capacity,dedupratio,health", value_parser = PoolProperty::parser())]
    properties: Vec<PoolProperty>,
    #[command(flatten)]
    schedule: Schedule,
}

impl List {
    pub fn run(&self, context: &Context) -> Result {
        self.schedule.repeat(context, |names| self.report(context, names))
    }

    fn report(&self, context: &Context, names: &[String]) -> Result {
        let Style { json, exact, scripted, .. } = self.style;
        if let Some(mut document) = self.json_options.document(json, exact)? {
            for_each_pool_or_faulted(context, names, |name, pool| {
                let vdevs = self.verbose.then_some(self.naming);
                Subject::new(name, pool)
                    .map(|subject| add_to(&mut document, &subject, &self.properties, vdevs))
            })?;
            return Ok(document.print("list")?);
        }
        let mut table = Table::new(self.style, self.properties.iter().map(PoolProperty::column));
        for_each_pool_or_faulted(context, names, |name, pool| {
            self.rows(&mut table, &Subject::new(name, pool)?)
        })?;
        if dialect::is_zfs() && table.is_empty() && !scripted && context.exit() == Exit::Success {
            return Ok(writeln!(io::stdout(), "no pools available")?);
        }
        crate::commands::list::finish(context, table, self.style, "no pools available")
    }

    fn rows(&self, table: &mut Table, subject: &Subject<'_>) -> Result {
        let renamed = self.naming.rename(&subject.members);
        let parts = match dialect::is_zfs() {
            true => Vdev::root(subject.name, "", &subject.members, self.naming).parts(self.style.scripted),
            false => parts::parts(subject.name, &renamed, self.style),
        };
        for (name, part) in parts.into_iter().take(if self.verbose { usize::MAX } else { 1 }) {
            let cell = |property: &PoolProperty| match property {
                PoolProperty::Name => text(&name),
                _ => property.value(subject, part, self.style.exact || self.style.json),
            };
            // OpenZFS's scripts tell the row of a vdev by the tab that it starts with.
            let is_marked = dialect::is_zfs() && self.style.scripted && !matches!(part, Part::Pool);
            let cells = is_marked.then(|| text("")).into_iter().chain(self.properties.iter().map(cell));
            table.row(&cells.collect::<Vec<_>>())?;
        }
        Ok(())
    }
}

#[derive(Args)]
pub struct Get {
    #[command(flatten)]
    style: Style,
    #[command(flatten)]
    json_options: JsonOptions,
    #[command(flatten)]
    fields: Fields,
    /// all, or some of size, allocated, free, capacity, dedupratio, health, guid, filesize, readonly and altroot; in a
    /// bucket also bucket, cachedir, cachesize, bucketkey, credentials and fsync
    #[arg(value_name = "all|PROPERTY,...")]
    properties: String,
    #[arg(value_name = "NAME")]
    names: Vec<String>,
}

impl Get {
    pub fn run(&self, context: &Context) -> Result {
        let listed =
            (self.properties != "all").then(|| self.properties.split(',').map(PoolProperty::parse).collect());
        let listed: Option<Vec<_>> = listed.transpose().map_err(|cause| Failure::new(Exit::Usage, cause))?;
        let mut document = self.json_options.document(self.style.json, self.style.exact)?;
        let mut table = Table::new(self.style, self.fields.columns());
        let mut show = |subject: Subject<'_>| {
            let is_in_bucket = subject.open.as_ref().is_some_and(|(pool, _)| pool.is_in_bucket());
            let properties = listed.clone().unwrap_or_else(|| PoolProperty::all(is_in_bucket));
            if let Some(document) = &mut document {
                add_to(document, &subject, &properties, None);
                return Ok(());
            }
            properties.into_iter().try_for_each(|property| {
                let value = property.value(&subject, Part::Pool, self.style.exact || self.style.json);
                let (name, source) = (property.name(), property.source(&subject));
                Ok(table.property_row(
                    &name,
                    &self.fields.row(&subject.name, &name, &value, &Cell::Absent, &source),
                )?)
            })
        };
        if dialect::is_zfs() {
            for_each_pool_or_faulted(context, &self.names, |name, pool| show(Subject::new(name, pool)?))?;
        } else {
            for_each_pool(context, &self.names, |pool| show(Subject::new(pool.name().as_str(), Ok(pool))?))?;
        }
        Ok(document.map_or_else(|| table.finish(), |document| document.print("get"))?)
    }
}
