//! `cenote mount` and `unmount`.

mod daemon;
mod ending;

use std::path::{Path, PathBuf};

use cenote_store::{MountOptions, MountPoint, Name};
use clap::Subcommand;

use self::daemon::Role;
use crate::context::Context;
use crate::failure::{About, Failure, Result};
use crate::signals;
use crate::table::{Column, Style, Table, text};

const MOUNT_HELP: &str = "\
Mount options:
  ro            refuse changes
  allow_other   let other users in, as permissions allow
  noexec        run no programs
  suid, dev     honour set-ID bits, and device nodes (root only)
  memory=SIZE   the most for changes and caches [default: 256M]";

#[derive(Subcommand)]
pub enum Command {
    /// Mount a dataset or snapshot on a directory, or list what is mounted
    #[command(after_help = MOUNT_HELP)]
    Mount {
        /// Mount options, separated by commas
        #[arg(short, value_name = "OPTIONS", requires = "name")]
        options: Vec<String>,
        /// Serve the mount from this process, until it is unmounted or interrupted
        #[arg(long, requires = "name")]
        foreground: bool,
        #[command(flatten)]
        style: Style,
        #[arg(value_name = "DATASET[@SNAPSHOT]", requires = "directory")]
        name: Option<String>,
        #[arg(value_name = "DIR")]
        directory: Option<PathBuf>,
    },
    /// Unmount, and wait until every write is durable
    #[command(visible_alias = "umount")]
    Unmount {
        #[arg(required = true, value_name = "DIR|DATASET")]
        targets: Vec<PathBuf>,
    },
}

impl Command {
    pub fn run(self, context: &Context) -> Result {
        match self {
            Self::Mount { options, foreground, name: Some(name), directory: Some(directory), .. } => {
                let parsed = name.parse().and_then(|name| Ok((name, options.join(",").parse()?)));
                let (parsed, options) = parsed.about("mount", &name)?;
                mount(context, &parsed, &directory, &options, foreground).about("mount", &name)
            }
            Self::Mount { style, .. } => list(style),
            Self::Unmount { targets } => {
                for target in &targets {
                    context.check(unmount(context, target).about("unmount", target.display()));
                }
                Ok(())
            }
        }
    }
}

fn mount(
    context: &Context,
    name: &Name,
    directory: &Path,
    options: &MountOptions,
    foreground: bool,
) -> Result {
    let parent = match if foreground { None } else { Some(daemon::fork()?) } {
        Some(Role::Parent(child)) => return child.await_ready(),
        Some(Role::Child(parent)) => Some(parent),
        None => None,
    };
    let mount = context.unlocked(name)?.mount(name, directory, options)?;
    let (point, ending) = (mount.point().clone(), ending::Announcer::new(mount.point()));
    signals::on_termination(move || drop(ending::detach(&point, true)))?;
    parent.map_or(Ok(()), daemon::Parent::release)?;
    let served = mount.serve().map_err(Failure::from);
    ending.announce(&served);
    served.about("commit", name)
}

fn list(style: Style) -> Result {
    let mut table = Table::new(style, ["name", "mountpoint"].map(Column::left));
    for point in MountPoint::all()? {
        table.row(&[text(point.name), text(point.directory.display())])?;
    }
    Ok(table.finish()?)
}

/// The absolute path of a directory, which may be a mount that no longer answers.
fn locate(path: &Path) -> Option<PathBuf> {
    let absolute = std::path::absolute(path).ok()?;
    absolute
        .canonicalize()
        .ok()
        .or_else(|| Some(absolute.parent()?.canonicalize().ok()?.join(absolute.file_name()?)))
}

/// The mounts that an operand stands for: the one on a directory, else those of a dataset or snapshot.
fn find(context: &Context, target: &Path) -> Result<Vec<MountPoint>> {
    let (all, directory) = (MountPoint::all()?, locate(target));
    let on = |directory: Option<PathBuf>| {
        all.iter().rfind(|point| Some(&point.directory) == directory.as_ref()).cloned()
    };
    if let Some(point) = on(directory) {
        return Ok(vec![point]);
    }
    // A dataset may have been renamed since, or have a namesake in another pool file.
    let name = target.to_str().and_then(|text| text.parse::<Name>().ok());
    let served = name.as_ref().and_then(|name| context.pool_holding(name).ok()?.mount_point(name).ok()?);
    let named = all.iter().filter(|point| Path::new(&point.name) == target);
    Ok(match (on(served), name) {
        (Some(point), Some(Name::Dataset(_))) => vec![point],
        (Some(_), _) => named.cloned().collect(),
        (None, _) => named.filter(|point| !ending::is_served(point)).cloned().collect(),
    })
}

fn unmount(context: &Context, target: &Path) -> Result {
    let points = find(context, target)?;
    if points.is_empty() {
        return Err(Failure::other("not currently mounted"));
    }
    points.iter().try_for_each(ending::unmount)
}
