//! `cenote mount`: its three forms, which list, mount on a directory, and mount at the `mountpoint`.

use std::io::{self, Write};
use std::path::PathBuf;

use cenote_store::{MountOptions, MountPoint, Name};
use clap::{ArgGroup, Args};

use super::automatic::Mounter;
use super::placed::Placed;
use super::unlocking::{KeyPolicy, Unlocker};
use super::{listing, mounting};
use crate::context::Context;
use crate::failure::{About, Failure, Result, host};
use crate::table::Style;

const USAGE: &str = "cenote mount [-o OPTIONS] [--foreground] <DATASET[@SNAPSHOT]> <DIR|FILE>
       cenote mount [-lOv] [-o OPTIONS] -a|[-R] <DATASET>
       cenote mount [-Hjv]";

const REMOUNT: &str = "remount";

const HELP: &str = "\
Mount options, which win over the dataset's properties:
  ro                    refuse changes
  allow_other           let other users in, as permissions allow
  exec, noexec          run programs, or not
  suid, nosuid          honour set-ID bits (root only), or not
  dev, nodev            honour device nodes (root only), or not
  noatime, relatime, strictatime
                        have reads change access times never, when they are out of date, or always
  remount               change ro, exec, suid, dev and memory of a mount in place
  memory=SIZE           the most that the pool's server uses for changes and caches;
                        of several mounts, the largest counts [default: 256M]

States:
  live          on its directory, and served
  lingering     on no directory here, but still used by another namespace or an open file
  dead          its server has died; mount -a mends it, or unmount it and mount again";

#[derive(Args)]
#[command(override_usage = USAGE, after_help = HELP, group(ArgGroup::new("target").args(["all", "name"])))]
pub struct Mount {
    /// Mount options, separated by commas
    #[arg(short, value_name = "OPTIONS", requires = "target")]
    options: Vec<String>,
    /// Mount every file system that has a mountpoint and canmount=on, and whose key is loaded
    #[arg(short)]
    all: bool,
    /// The same, at and beneath DATASET
    #[arg(short = 'R', requires = "name", conflicts_with_all = ["all", "directory"])]
    recursive: bool,
    /// Load the keys that are needed
    #[arg(short, requires = "target", conflicts_with = "directory")]
    load_keys: bool,
    /// Fail, rather than read or ask for a secret
    #[arg(long, hide = true)]
    needs_loaded_key: bool,
    /// Mount at the mountpoint even if that directory has files in it
    #[arg(short = 'O', requires = "target", conflicts_with = "directory")]
    overlays: bool,
    /// Return only when it has been unmounted, which an interrupt does
    #[arg(long, requires = "directory")]
    foreground: bool,
    /// Name each file system that is mounted; in a listing with -H or -j, show states and lingering mounts too
    #[arg(short, conflicts_with = "directory")]
    verbose: bool,
    #[command(flatten)]
    style: Style,
    #[arg(value_name = "DATASET[@SNAPSHOT]")]
    name: Option<String>,
    /// Where to mount it [default: its mountpoint]
    #[arg(value_name = "DIR|FILE")]
    directory: Option<PathBuf>,
}

impl Mount {
    pub fn run(&self, context: &Context) -> Result {
        match &self.name {
            Some(name) => self.mount(context, name).about("mount", name),
            None if self.all => self.mount_each(context, Placed::everywhere(context)?),
            None => listing::list(context, self.style, self.verbose),
        }
    }

    fn options(&self) -> Result<MountOptions> {
        Ok(Vec::from_iter(self.words().filter(|word| *word != REMOUNT || self.name.is_none()))
            .join(",")
            .parse()?)
    }

    fn words(&self) -> impl Iterator<Item = &str> {
        self.options.iter().flat_map(|list| list.split(','))
    }

    fn mounter<'a>(&self, context: &'a Context, otherwise: KeyPolicy) -> Result<Mounter<'a>> {
        let mut mounter = Mounter::new(context);
        mounter.options = self.options()?;
        mounter.keys = Unlocker::new(context, if self.load_keys { KeyPolicy::Load } else { otherwise });
        mounter.overlays = self.overlays;
        Ok(mounter)
    }

    fn announce(&self, placed: &Placed) -> Result {
        let line = self.verbose.then(|| writeln!(io::stdout(), "mounted {}", placed.name()));
        Ok(line.transpose().map(drop).map_err(host)?)
    }

    fn mount_each(&self, context: &Context, mut all: Vec<Placed>) -> Result {
        all.retain(Placed::is_due);
        self.mounter(context, KeyPolicy::AtHand)?.mount_each(all, |placed, outcome| {
            _ = context.check(outcome.and_then(|()| self.announce(placed)))
        });
        Ok(())
    }

    fn remount(&self, context: &Context, name: &Name, options: &MountOptions) -> Result {
        let (pool, points) = (context.pool_holding(name)?, MountPoint::all()?);
        let given = self.directory.as_ref().map(|directory| directory.canonicalize()).transpose()?;
        let directory = pool.mount_point(name)?.filter(|own| given.as_ref().is_none_or(|given| given == own));
        let point = points.iter().rfind(|point| Some(&point.directory) == directory.as_ref());
        Ok(pool.remount(name, point.ok_or(Failure::other("not currently mounted"))?, options)?)
    }

    fn mount(&self, context: &Context, name: &str) -> Result {
        let (name, options): (Name, _) = (name.parse()?, self.options()?);
        match &self.directory {
            _ if self.words().any(|word| word == REMOUNT) => return self.remount(context, &name, &options),
            Some(directory) if self.foreground => {
                return mounting::mount_in_foreground(context, &name, directory, &options);
            }
            Some(directory) => return mounting::mount(context, &name, directory, &options),
            None => {}
        }
        let (pool, depth) = (context.pool_holding(&name)?, if self.recursive { usize::MAX } else { 0 });
        match (&name, Placed::within(&pool, name.dataset(), depth)?) {
            (Name::Dataset(_), all) if self.recursive => self.mount_each(context, all),
            (Name::Dataset(_), all) if !all.is_empty() => {
                let keys = if self.needs_loaded_key { KeyPolicy::AtHand } else { KeyPolicy::Obtain };
                self.mounter(context, keys)?.mount(&all[0]).and_then(|()| self.announce(&all[0]))
            }
            _ => Err(Failure::other("only a file system that is wholly received has a mountpoint")
                .with_hint("name a directory for a snapshot, or a file for a volume")),
        }
    }
}
