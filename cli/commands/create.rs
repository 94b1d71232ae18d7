//! `cenote create`, and what it shares with the other commands that bring a dataset under a new name.

use std::io::{self, Write};
use std::rc::Rc;

use cenote_store::{DatasetName, DatasetOptions, Pool, Setting};
use clap::Args;

use super::parse_settings;
use crate::context::Context;
use crate::failure::{About, Failure, Result};
use crate::mount::following::{Following, first_missing};
use crate::mount::unlocking::keep_key_loaded;
use crate::text::{escape, warn};

/// The options of the commands that make a dataset.
#[derive(Args)]
pub struct Creation {
    /// Create missing parents too
    #[arg(short)]
    parents: bool,
    /// Set a property; may be repeated
    #[arg(short = 'o', value_name = "PROPERTY=VALUE")]
    settings: Vec<String>,
    /// Leave it unmounted
    #[arg(short)]
    unmounted: bool,
}

impl Creation {
    /// Runs what makes the dataset, and mounts that with its new parents.
    pub fn make(
        &self,
        context: &Context,
        pool: &Rc<Pool>,
        name: &DatasetName,
        make: impl FnOnce() -> Result,
    ) -> Result {
        let top = first_missing(pool, name)?;
        let mut following = Following::begin(context, pool, &top)?;
        following.mounts_new = !self.unmounted;
        following.through(&top, make)
    }

    pub fn parse(&self) -> Result<DatasetOptions> {
        let mut options = DatasetOptions::default();
        options.parents = self.parents;
        options.settings = parse_settings(&self.settings)?;
        Ok(options)
    }
}

/// The options that make a volume. Each is short for a property.
#[derive(Args)]
struct Volume {
    /// Make a volume of this size, rounded up to whole blocks
    #[arg(short = 'V', value_name = "SIZE")]
    size: Option<String>,
    /// Reserve no space for the volume
    #[arg(short, requires = "size")]
    sparse: bool,
    /// The volume's block size [default: 16K]
    #[arg(short, value_name = "SIZE", requires = "size")]
    block_size: Option<String>,
}

impl Volume {
    fn settings(&self) -> Vec<String> {
        let size = self.size.iter().map(|size| format!("volsize={size}"));
        let block_size = self.block_size.iter().map(|size| format!("volblocksize={size}"));
        size.chain(block_size).chain(self.sparse.then(|| "refreservation=none".into())).collect()
    }
}

/// The options with which `create` says what it does.
#[derive(Args)]
struct Report {
    /// Only check that it could be created
    #[arg(short = 'n')]
    dry_run: bool,
    /// Say what is created
    #[arg(short)]
    verbose: bool,
    /// As -v, with tabs and exact numbers
    #[arg(short = 'P')]
    parsable: bool,
}

impl Report {
    fn print(&self, name: &DatasetName, settings: &[Setting]) -> io::Result<()> {
        let (mut out, settings) = (io::stdout().lock(), settings.iter().map(Setting::parts));
        let mut settings = settings.map(|(property, value)| (property, escape(value)));
        if self.parsable {
            writeln!(out, "create\t{name}")?;
            settings.try_for_each(|(property, value)| writeln!(out, "property\t{property}\t{value}"))?;
        } else if self.verbose {
            writeln!(out, "{}create {name}", if self.dry_run { "would " } else { "" })?;
            settings.try_for_each(|(property, value)| writeln!(out, "\t{property}={value}"))?;
        }
        Ok(())
    }
}

#[derive(Args)]
pub struct Create {
    #[command(flatten)]
    options: Creation,
    #[command(flatten)]
    volume: Volume,
    #[command(flatten)]
    report: Report,
    /// Load its key, if it is a new encryption root
    #[arg(long)]
    load_key: bool,
    dataset: String,
}

impl Create {
    pub fn run(mut self, context: &Context) -> Result {
        self.options.settings.extend(self.volume.settings());
        create(context, &self.dataset, &self.options, &self.report, self.load_key)
            .about("create", &self.dataset)
    }
}

fn create(context: &Context, name: &str, creation: &Creation, report: &Report, loads_key: bool) -> Result {
    let (name, options): (DatasetName, _) = (name.parse()?, creation.parse()?);
    let pool = context.pool_for_new(&name)?;
    let plan = pool.plan_create(&name, &options)?;
    report.print(&name, &options.settings)?;
    if report.dry_run {
        return Ok(());
    }
    let secret = match &plan.unlock {
        Some(ancestor) => {
            context.keys.unlock(&pool, ancestor)?;
            plan.new_key.map(|request| context.keys.choose(&request)).transpose()?
        }
        None if options.parents && pool.exists(&name.clone().into())? => return Ok(()),
        None => context.keys.choose_first(&name, plan.new_key.as_ref())?,
    };
    creation.make(context, &pool, &name, || {
        pool.create_dataset(&name, &options, secret.as_ref())?;
        if loads_key && secret.is_some() {
            keep_key_loaded(&pool, &name);
        }
        Ok(())
    })
}

/// Readies a pool for a dataset's arrival under a new name: it must be the same pool, and
/// parents that have to be made under an encrypted ancestor need its key.
pub fn prepare_arrival(context: &Context, pool: &Pool, name: &DatasetName, parents: bool) -> Result {
    if name.pool() != pool.name().as_str() {
        return Err(Failure::other("datasets must be within the same pool"));
    }
    if let Some(parent) = name.parent().filter(|_| parents) {
        let mut options = DatasetOptions::default();
        options.parents = parents;
        let plan = pool.plan_create(&parent, &options)?;
        plan.unlock.iter().try_for_each(|ancestor| context.keys.unlock(pool, ancestor))?;
    }
    Ok(())
}

pub fn warn_if_exposed(pool: &Pool, name: &DatasetName) -> Result {
    if pool.is_plain_under_encrypted(name)? {
        warn(format_args!("'{name}' is not encrypted, although its parent is"));
    }
    Ok(())
}
