//! `cenote set` and `inherit`.

use std::path::Path;
use std::rc::Rc;

use cenote_store::{DatasetName, Name, Pool, Property, Setting, Site, Urgency};
use clap::Subcommand;

use super::get::Get;
use super::{parse_settings, properties_help};
use crate::context::Context;
use crate::dialect;
use crate::failure::{Exit, Failure, Result};
use crate::mount::following::Following;
use crate::mount::placed::Placed;

#[derive(Subcommand)]
pub enum Command {
    /// Show properties and where their values come from
    #[command(after_long_help = properties_help())]
    Get(Get),
    /// Set properties
    #[command(override_usage = "cenote set [-fu] PROPERTY=VALUE... NAME...", after_long_help = properties_help())]
    Set {
        /// Let volsize shrink, which discards the end of the volume
        #[arg(short, long)]
        force: bool,
        /// Leave mounts as they are
        #[arg(short = 'u')]
        keeps_mounts: bool,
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
            Self::Set { force, keeps_mounts, operands } => set(context, &operands, force, keeps_mounts),
            Self::Inherit { recursive, to_received, property, names } => {
                context.for_each(&format!("inherit {property} for"), &names, |name| {
                    inherit(context, &name.parse()?, &property, recursive, to_received)
                });
                Ok(())
            }
        }
    }
}

/// Makes a change to properties that concern mounts. The mounts that it `moves` are taken off first.
fn change_mounts(
    context: &Context,
    pool: &Rc<Pool>,
    top: &DatasetName,
    moves: impl Fn(&Placed) -> bool,
    change: impl FnOnce() -> Result,
) -> Result {
    let mut following = Following::begin_anyway(context, pool, top)?;
    following.lift(Urgency::IfIdle, |it| it.is_at_home() && moves(it))?;
    following.through(top, change)
}

/// Whether a file system takes its `mountpoint` from `top`, or from above it.
fn follows(placed: &Placed, top: &DatasetName) -> bool {
    placed.placement.set_on.as_ref().is_none_or(|source| top.is_within(source))
}

fn inherit(
    context: &Context,
    name: &Name,
    property: &Property,
    recursive: bool,
    to_received: bool,
) -> Result {
    let (pool, top) = (context.pool_holding(name)?, name.dataset());
    let is_mountpoint = property.name() == "mountpoint";
    let clear = || {
        (if to_received { Pool::revert_to_received } else { Pool::inherit })(
            &pool, name, property, recursive,
        )?;
        // A pool of ZFS always has a place to fall back on.
        let is_bare_pool = is_mountpoint && matches!(name, Name::Dataset(_)) && top.parent().is_none();
        if dialect::is_zfs()
            && is_bare_pool
            && pool.placements(top, 0)?.iter().all(|it| it.site == Site::Unset)
        {
            pool.set(name, &["mountpoint=default".parse()?])?;
        }
        Ok(())
    };
    if !property.concerns_mounts() {
        return clear();
    }
    let loses_value = |source: &DatasetName| source == top || (recursive && source.is_within(top));
    let moves =
        |it: &Placed| is_mountpoint && !to_received && it.placement.set_on.as_ref().is_some_and(loses_value);
    change_mounts(context, &pool, top, moves, clear)
}

/// Whether a setting takes a file system at or beneath `top` from where it is.
fn displaces(setting: &Setting, top: &DatasetName, placed: &Placed) -> bool {
    match (setting.parts().0.name(), setting.parts().1) {
        ("canmount", value) => value == "off" && placed.name() == top,
        ("mountpoint", "none" | "legacy") => follows(placed, top),
        ("mountpoint", value) => {
            let below = if value == "default" {
                placed.name().as_str()
            } else {
                &placed.name().as_str()[top.as_str().len()..]
            };
            let root = placed.pool.alternate_root().unwrap_or(Path::new("/"));
            let parts = [value.strip_prefix('/').unwrap_or_default(), below.trim_start_matches('/')];
            follows(placed, top) && placed.home() != Some(&root.join(parts[0]).join(parts[1]))
        }
        _ => false,
    }
}

fn set(context: &Context, operands: &[String], force: bool, keeps_mounts: bool) -> Result {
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
        let set = || Ok(if force { pool.force_set(&name, &settings) } else { pool.set(&name, &settings) }?);
        match &name {
            Name::Dataset(top)
                if !keeps_mounts && settings.iter().any(|it| it.parts().0.concerns_mounts()) =>
            {
                change_mounts(
                    context,
                    &pool,
                    top,
                    |placed| settings.iter().any(|it| displaces(it, top, placed)),
                    set,
                )
            }
            _ => set(),
        }
    });
    Ok(())
}
