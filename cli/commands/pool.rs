//! `cenote pool`: making, finding and destroying pools.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use cenote_store::{Layout, Pool, PoolOptions, Setting, Urgency};
use clap::{Args, Subcommand};

use super::disks::{AsDisks, is_block_device};
use super::each_pool::for_each_pool;
use super::pool_reports::Naming;
use super::pool_settings::{PoolSetting, alternate_root, take_alternate_root};
use super::{
    bucket, members, parse_settings, pool_activity, pool_groups, pool_import, pool_listing, pool_scrub,
    pool_status,
};
use crate::context::{Context, parse_pool_name};
use crate::discovery::quoted;
use crate::failure::{About, Failure, Result};
use crate::mount::automatic::mount_pools;
use crate::mount::directories;
use crate::mount::unlocking::{KeyPolicy, keep_key_loaded};
use crate::text::{self, escape, local_time};
use crate::{dialect, io_counts, registry, scans};

#[derive(Subcommand)]
pub enum Command {
    /// Make a pool in a file or on a block device, over several, or in a bucket
    Create(Create),
    /// List pools with their size and health
    List(pool_listing::List),
    /// Show a pool's members, state and known damage
    Status(pool_status::Status),
    /// Verify every block without a key, and repair from copies and parity
    Scrub(pool_scrub::Scrub),
    /// Recompute allocation and accounting, and compare them with what is stored
    Check {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    #[command(flatten)]
    Members(members::Command),
    #[command(flatten)]
    Groups(pool_groups::Command),
    /// Show the reads and writes of pools, for each second
    Iostat(pool_activity::Iostat),
    /// Wait until no other command resilvers, scrubs or frees space in a pool
    Wait(pool_activity::Wait),
    /// Show properties of pools
    Get(pool_listing::Get),
    /// Change a property of a pool
    Set {
        /// filesize=N, which each file may grow to, or filesize=none to let the host's disk be the limit; size is
        /// another name for it here; in a bucket also cachesize=N, and fsync=cache or fsync=bucket
        #[arg(value_name = "PROPERTY=VALUE")]
        setting: String,
        name: String,
    },
    /// Find pools, and record where their members are, so that commands know them by name
    Import(pool_import::Import),
    /// Find the members of imported pools again, as after a reboot, and resilver those that are stale
    Reopen(super::pool_reopen::Reopen),
    /// Unmount pools and forget them, and leave their files as they are
    Export {
        /// Unmount as unmount -f does, and give up a pool in a bucket even if its changes cannot be published
        #[arg(short)]
        force: bool,
        /// Export every pool
        #[arg(short, conflicts_with = "names")]
        all: bool,
        #[arg(required_unless_present = "all", value_name = "NAME")]
        names: Vec<String>,
    },
    /// Commit what has been written to a pool's mounts, and wait until its bucket has everything
    Sync {
        /// The pools [default: all]
        #[arg(value_name = "NAME")]
        names: Vec<String>,
    },
    /// Give unused space back now, to the host or to the pool's bucket
    Trim {
        /// Return when the trim has ended, as it always does; for scripts written for zpool
        #[arg(short = 'w')]
        _waits: bool,
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Wipe a pool's keys and remove its files
    Destroy {
        /// Unmount its datasets even while programs use them, and wherever they are mounted
        #[arg(short)]
        force: bool,
        #[command(flatten)]
        disks: AsDisks,
        name: String,
    },
    /// Show the commands that changed a pool's datasets
    History {
        #[arg(value_name = "NAME")]
        names: Vec<String>,
    },
}

#[derive(Args)]
#[command(after_long_help = super::properties_help())]
pub struct Create {
    /// Overwrite a file that is not empty, accept groups that differ in redundancy, or use a prefix that has other objects
    #[arg(short)]
    force: bool,
    /// Show the groups that the pool would have, and change nothing
    #[arg(short = 'n')]
    is_dry_run: bool,
    #[command(flatten)]
    disks: AsDisks,
    /// filesize=N or size=N, which each file may grow to; in a bucket also cachedir=DIR, cachesize=N, bucketkey=FILE,
    /// credentials=SOURCE or fsync=bucket
    #[arg(short = 'o', value_name = "PROPERTY=VALUE")]
    pool_settings: Vec<String>,
    /// Set a property of the root dataset
    #[arg(short = 'O', value_name = "PROPERTY=VALUE")]
    settings: Vec<String>,
    /// The root dataset's mountpoint: an absolute path, default for /NAME, none or legacy
    #[arg(short, value_name = "MOUNTPOINT")]
    mountpoint: Option<String>,
    /// Put every mountpoint beneath this directory, until the pool is exported
    #[arg(short = 'R', value_name = "DIR", value_parser = alternate_root)]
    alternate_root: Option<PathBuf>,
    name: String,
    /// The pool's file [default: NAME.pool]; or groups, each of them mirror, raidz1, raidz2 or raidz3 and then its members; or s3://BUCKET/PREFIX
    #[arg(value_name = "[LAYOUT] FILE")]
    files: Vec<PathBuf>,
}

impl Command {
    pub fn run(self, context: &Context) -> Result {
        match self {
            Self::Create(mut create) => create.run(context).about("create", &create.name),
            Self::List(list) => list.run(context),
            Self::Status(status) => status.run(context),
            Self::Scrub(scrub) => scrub.run(context),
            Self::Check { names } => {
                context.for_each("check", &names, |name| {
                    pool_scrub::check(context, &*context.pool_named(name)?)
                });
                Ok(())
            }
            Self::Members(command) => command.run(context),
            Self::Groups(command) => command.run(context),
            Self::Iostat(iostat) => iostat.run(context),
            Self::Wait(wait) => wait.run(context),
            Self::Get(get) => get.run(context),
            Self::Set { setting, name } => {
                let setting = PoolSetting::parse(&setting).about("set property for", &name)?;
                setting.apply(&*context.pool_named(&name)?).about("set property for", &name)
            }
            Self::Sync { names } => {
                let names = if names.is_empty() { context.pool_names()? } else { names };
                context.for_each("sync", &names, |name| Ok(context.pool_named(name)?.sync()?));
                Ok(())
            }
            Self::Trim { names, .. } => {
                context.for_each("trim", &names, |name| Ok(context.pool_named(name)?.trim()?));
                Ok(())
            }
            Self::Reopen(reopen) => reopen.run(context),
            Self::Import(import) => import.run(context),
            Self::Export { force, all, names } => {
                let names = if all { context.imported_pools()? } else { names };
                crate::mount::unmount_nested(context, &names);
                context.for_each("export", &names, |name| export(context, name, force));
                Ok(())
            }
            Self::Destroy { force, disks, name } => {
                destroy(context, &name, disks, force).about("destroy", &name)
            }
            Self::History { names } => for_each_pool(context, &names, history),
        }
    }
}

/// The files, other than `files`, in which an imported pool of this name is still to be found.
pub fn namesakes(name: &str, files: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut recorded = registry::find(name)?;
    recorded.retain(|recorded| {
        !files.iter().any(|file| registry::is_same(file, recorded))
            && (Pool::is_link(recorded) || Pool::identify(recorded).is_ok_and(|label| label.name == name))
    });
    Ok(recorded)
}

impl Create {
    /// The root dataset's properties. It refuses a `mountpoint` that could not be mounted on.
    fn root_settings(&self) -> Result<Vec<Setting>> {
        let mountpoint = self.mountpoint.iter().map(|value| format!("mountpoint={value}"));
        let settings = parse_settings(&self.settings.iter().cloned().chain(mountpoint).collect::<Vec<_>>())?;
        let value = |name| {
            settings.iter().map(Setting::parts).find(|(it, _)| it.name() == name).map(|(_, value)| value)
        };
        let path = value("mountpoint")
            .and_then(|it| if it == "default" { Some(&*self.name) } else { it.strip_prefix('/') });
        let directory = path.map(|path| self.alternate_root.as_deref().unwrap_or(Path::new("/")).join(path));
        match directory.filter(|_| value("canmount").is_none_or(|it| it == "on")) {
            Some(directory) if directories::check_empty(&directory).is_err() => {
                let cause = format!("mountpoint '{}' exists and is not empty", directory.display());
                Err(Failure::other(cause).with_hint("use -m to choose another"))
            }
            _ => Ok(settings),
        }
    }

    fn run(&mut self, context: &Context) -> Result {
        take_alternate_root(&mut self.pool_settings, &mut self.alternate_root)?;
        let Some(unlocked) = self.create(context)? else { return Ok(()) };
        registry::set_alternate_root(&self.name, self.alternate_root.as_deref())?;
        if !unlocked.has_mount_properties()? {
            return Ok(());
        }
        let pool = context.adopt(unlocked)?;
        if dialect::is_zfs() && pool.is_unlocked(pool.name())? {
            keep_key_loaded(&pool, pool.name());
        }
        mount_pools(context, &[pool], KeyPolicy::AtHand);
        Ok(())
    }

    /// `None` in a dry run.
    fn create(&self, context: &Context) -> Result<Option<Pool>> {
        let (name, mut groups) = (parse_pool_name(&self.name)?, pool_groups::parse(&self.files)?);
        if groups.is_empty() {
            groups.push((Layout::Single, vec![format!("{name}.pool").into()]));
        }
        let url = bucket::url_among(&self.files)?;
        let settings = PoolSetting::parse_all(&self.pool_settings, url.is_some())?;
        if url.is_none() {
            self.disks.find_all(&mut groups, Some(name.as_str()))?;
        }
        let files: Vec<_> = groups.iter().flat_map(|(_, files)| files).cloned().collect();
        PoolSetting::check_facts(&settings, files.iter().any(|file| is_block_device(file)))?;
        let size = settings
            .iter()
            .rev()
            .find_map(|it| if let PoolSetting::Size(size) = it { Some(*size) } else { None });
        let mut options = PoolOptions::default();
        options.force = self.force;
        options.size = size.unwrap_or_else(|| self.disks.filesize(&files));
        // Without --as-disks, -f may make a pool again over its own files.
        let reused = if self.disks.as_disks { &[] } else { &files[..] };
        if let others @ [_, ..] = &namesakes(name.as_str(), reused)?[..] {
            return Err(Failure::other(format_args!("pool already exists, in {}", quoted(others))));
        }
        options.settings = self.root_settings()?;
        let key_needed = Pool::key_needed(&name, &options.settings)?;
        if self.is_dry_run {
            Pool::check_creation(&groups, &name, &options).map_err(pool_groups::advise)?;
            return pool_groups::print_creation(name.as_str(), &groups, Naming::default()).map(|()| None);
        }
        let secret = context.keys.choose_first(&name, key_needed.as_ref())?;
        if let Some(url) = url {
            let options = (&bucket::options(&settings, self.force)?, &options);
            let pool = Pool::create_in_bucket(&url, registry::links()?, &name, options, secret.as_ref())?;
            return bucket::record(&pool, &settings).map(|()| Some(pool));
        }
        let misfits = self.disks.misfits(&files, options.size);
        let pool =
            Pool::create_in_groups(&groups, &name, &options, secret.as_ref()).map_err(pool_groups::advise)?;
        misfits.into_iter().filter(|_| size.is_none()).for_each(text::warn);
        let hint = format_args!("the pool was created, and can be used with --pool {}", quoted(&files));
        let recorded = registry::set_read_only(name.as_str(), false)
            .and_then(|()| registry::add(name.as_str(), &files, &[]));
        recorded.map(|()| io_counts::reset(name.as_str())).map_err(|failure| failure.with_hint(hint))?;
        Ok(Some(pool))
    }
}

fn export(context: &Context, name: &str, force: bool) -> Result {
    let link = registry::find(parse_pool_name(name)?.as_str())?.into_iter().find(|file| Pool::is_link(file));
    // A pool whose file has gone can be exported too.
    if let Ok(pool) = context.take_pool(name).map(Rc::new) {
        crate::mount::unmount_all(&pool, Urgency::forced_if(force))?;
        pool.unload_all_keys()?;
    }
    link.map(|link| Pool::export_bucket(link, force)).transpose()?;
    io_counts::remove(name);
    scans::forget(name);
    match registry::remove(parse_pool_name(name)?.as_str())? {
        true => Ok(()),
        false => Err(Failure::other("no such pool").about("open", name)),
    }
}

fn destroy(context: &Context, name: &str, disks: AsDisks, force: bool) -> Result {
    crate::mount::unmount_doomed(&context.pool_named(name)?, Urgency::forced_if(force))?;
    let pool = context.take_pool(name)?;
    let here = pool.members()?.members.into_iter().filter(|member| member.is_open());
    let files: Vec<_> = here.flat_map(|member| registry::stable(&member.path)).collect();
    let filesize = pool.status().ok().and_then(|status| status.cap);
    if disks.as_disks { pool.destroy_in_place() } else { pool.destroy() }?;
    if !context.is_given(name)? {
        io_counts::remove(name);
        scans::forget(name);
    }
    if disks.as_disks && !context.is_given(name)? {
        registry::remove(name)?;
    }
    registry::forget_files(&files, None)?;
    disks.release(&files, filesize)
}

fn history(pool: &Pool) -> Result {
    let mut out = io::BufWriter::new(io::stdout().lock());
    writeln!(out, "History for '{}':", pool.name())?;
    for entry in pool.history()? {
        let command = match (dialect::is_zfs(), entry.command.strip_prefix("cenote ")) {
            (true, Some(words)) if words.starts_with("pool ") => format!("z{words}"),
            (true, Some(words)) => format!("zfs {}", words.strip_prefix("dataset ").unwrap_or(words)),
            _ => entry.command,
        };
        writeln!(out, "{} {}", local_time(entry.time, "%Y-%m-%d.%H:%M:%S"), escape(&command))?;
    }
    write!(out, "{}", if dialect::is_zfs() { "\n" } else { "" })?;
    Ok(out.flush()?)
}
