//! `mount.cenote`.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use cenote_store::{KeyLocation, MountOptions, MountPoint, Name, Pool};
use clap::Parser;

use super::options::Options;
use crate::context::{Context, Globals};
use crate::failure::{About, Failure, Result};
use crate::mount::{directories, mounting, placed};
use crate::text::{self, escape};
use crate::{registry, relocation};

/// Mount a dataset, snapshot or volume for mount(8)
#[derive(Parser)]
#[command(name = "mount.cenote", version, args_override_self = true)]
pub struct Mount {
    /// Leave out the options that cenote does not know, with a warning
    #[arg(short = 's')]
    is_sloppy: bool,
    /// Check the dataset and the options, and mount nothing
    #[arg(short = 'f')]
    is_fake: bool,
    /// Do not write /etc/mtab, which cenote never does
    #[arg(short = 'n')]
    _no_mtab: bool,
    /// Say what has been done
    #[arg(short = 'v')]
    is_verbose: bool,
    /// Mount in the namespace that this file stands for
    #[arg(short = 'N', value_name = "FILE")]
    namespace: Option<PathBuf>,
    /// The type of the file system
    #[arg(short = 't', value_name = "TYPE", value_parser = ["cenote", "fuse.cenote", "zfs"])]
    _type: Option<String>,
    /// Those of 'cenote mount' and of fstab, pool=FILE for each member of a pool that is not imported, and keyfile=FILE
    #[arg(short = 'o', value_name = "OPTIONS")]
    options: Vec<String>,
    #[arg(value_name = "DATASET[@SNAPSHOT]")]
    source: String,
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

/// Makes the helpers that need a passphrase take turns, since systemd starts them all at once. After the first has
/// mounted, the others get the key from that mount, and do not ask again.
fn await_turn(pool: &Pool, name: &Name) -> Result<Option<File>> {
    let asks =
        pool.key_request(name.dataset())?.is_some_and(|request| request.location == KeyLocation::Prompt);
    let home = registry::home().filter(|_| asks).and_then(|home| File::open(home).ok());
    Ok(home.filter(|home| home.lock().is_ok()))
}

impl Mount {
    pub fn globals(&self) -> Globals {
        let Options { pool_files, key_file, .. } = Options::sort(&self.options);
        Globals { pool_files, key_file, ask_password: !io::stdin().is_terminal(), ..Globals::default() }
    }

    /// `mount(8)` makes an absolute path of a source such as `tank/home`, if the working directory has that path.
    fn name(&self) -> Result<Name> {
        let here = std::env::current_dir().unwrap_or_default();
        let relative = Path::new(&self.source).strip_prefix(here).ok().and_then(Path::to_str);
        Ok(relative.unwrap_or(&self.source).parse()?)
    }

    pub fn run(&self, context: &Context) -> Result {
        let (name, options) = (self.name().about("mount", &self.source)?, Options::sort(&self.options));
        super::enter(self.namespace.as_deref())?;
        let verb = if options.is_remount { "remount" } else { "mount" };
        let outcome = self.act(context, &name, &options).about(verb, &name)?;
        if self.is_verbose {
            writeln!(io::stdout(), "{name} {outcome} on {}", escape(&self.directory.to_string_lossy()))?;
        }
        Ok(())
    }

    /// Returns what it has done, in words.
    fn act(&self, context: &Context, name: &Name, options: &Options) -> Result<&'static str> {
        let (for_mount, pool_name) = (options.for_mount(self.is_sloppy)?, name.dataset().pool());
        let mut files: Vec<_> = options.pool_files.iter().map(PathBuf::from).collect();
        if files.is_empty() {
            relocation::find_members(pool_name, &[])?;
            files = registry::find(pool_name)?;
        }
        if options.may_be_absent && !files.iter().any(|file| file.exists()) {
            text::warn(format_args!("'{name}' is not mounted, since its pool is not there"));
            return Ok("is not mounted");
        } else if files.is_empty() {
            let hint = "import it, or name each of its members with an option pool=FILE";
            return Err(Failure::other(format_args!("no such pool '{pool_name}'")).with_hint(hint));
        }
        let pool = context.pool_holding(name)?;
        if self.is_fake {
            Ok("would be mounted")
        } else if options.is_remount {
            let point = self.present()?.ok_or_else(|| Failure::other("not currently mounted there"))?;
            pool.remount(name, &point, &for_mount)?;
            Ok("remounted")
        } else {
            self.mount(context, &pool, name, &for_mount)
        }
    }

    /// The cenote mount that is on the directory.
    fn present(&self) -> Result<Option<MountPoint>> {
        let points = MountPoint::all()?;
        let directory = directories::resolve(&std::path::absolute(&self.directory)?, &points);
        Ok(points.into_iter().rfind(|point| point.directory == directory))
    }

    fn mount(
        &self,
        context: &Context,
        pool: &Pool,
        name: &Name,
        options: &MountOptions,
    ) -> Result<&'static str> {
        placed::clear_dead(pool, Vec::from_iter(self.present()?));
        // `mount -a` misses a mount whose dataset has been renamed, or whose name it has taken for a path.
        let served = pool.mount_point(name)?;
        if self.present()?.is_some_and(|point| Some(point.directory) == served) {
            return Ok("is already mounted");
        }
        let _turn = if context.keys.given()?.is_none() { await_turn(pool, name)? } else { None };
        mounting::mount(context, name, &self.directory, options).map(|()| "mounted")
    }
}
