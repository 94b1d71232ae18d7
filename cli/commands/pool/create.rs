//! `cenote pool create`.

use std::path::{Path, PathBuf};

use cenote_store::{Layout, Pool, PoolOptions, Setting};
use clap::Args;

use super::disks::{AsDisks, is_block_device};
use super::reports::Naming;
use super::settings::{PoolSetting, alternate_root, take_alternate_root};
use super::{bucket, groups, namesakes};
use crate::commands::parse_settings;
use crate::context::{Context, parse_pool_name};
use crate::discovery::quoted;
use crate::failure::{Failure, Result};
use crate::mount::automatic::mount_pools;
use crate::mount::directories;
use crate::mount::unlocking::{KeyPolicy, keep_key_loaded};
use crate::{dialect, io_counts, registry, text};

#[derive(Args)]
#[command(after_long_help = crate::commands::properties_help())]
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
    pub name: String,
    /// The pool's file [default: NAME.pool]; or groups, each of them mirror, raidz1, raidz2 or raidz3 and then its members; or s3://BUCKET/PREFIX
    #[arg(value_name = "[LAYOUT] FILE")]
    files: Vec<PathBuf>,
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
            Some(directory) if directories::check_empty(&directory, &[]).is_err() => {
                let cause = format!("mountpoint '{}' exists and is not empty", directory.display());
                Err(Failure::other(cause).with_hint("use -m to choose another"))
            }
            _ => Ok(settings),
        }
    }

    pub fn run(&mut self, context: &Context) -> Result {
        take_alternate_root(&mut self.settings, &mut self.alternate_root)?;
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
        let (name, mut groups) = (parse_pool_name(&self.name)?, groups::parse(&self.files)?);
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
            Pool::check_creation(&groups, &name, &options).map_err(groups::advise)?;
            return groups::print_creation(name.as_str(), &groups, Naming::default()).map(|()| None);
        }
        let secret = context.keys.choose_first(&name, key_needed.as_ref())?;
        if let Some(url) = url {
            let in_bucket = bucket::options(&settings, self.force)?;
            let pool = Pool::create_in_bucket(
                &url,
                registry::links()?,
                &name,
                &in_bucket,
                &options,
                secret.as_ref(),
            )?;
            return bucket::record(&pool, &settings).map(|()| Some(pool));
        }
        let misfits = self.disks.misfits(&files, options.size);
        let pool =
            Pool::create_in_groups(&groups, &name, &options, secret.as_ref()).map_err(groups::advise)?;
        misfits.into_iter().filter(|_| size.is_none()).for_each(text::warn);
        let hint = format_args!("the pool was created, and can be used with --pool {}", quoted(&files));
        let recorded = registry::set_read_only(name.as_str(), false)
            .and_then(|()| registry::add(name.as_str(), &files, &[]));
        recorded.map(|()| io_counts::reset(name.as_str())).map_err(|failure| failure.with_hint(hint))?;
        Ok(Some(pool))
    }
}
