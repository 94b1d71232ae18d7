//! `cenote pool import`: finding pools, and recording where their members are.

use std::cell::RefCell;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cenote_store::{DatasetName, Error, Members, Pool};
use clap::Args;

use super::namesakes;
use super::settings::{PoolSetting, alternate_root, take_alternate_root};
use super::{bucket, disks, members, parts};
use crate::commands::keys::roots_within;
use crate::context::{Context, parse_pool_name};
use crate::discovery::{self, PoolFiles, Sorted, quoted};
use crate::failure::{About, Exit, Failure, Result};
use crate::mount::automatic::mount_pools;
use crate::mount::unlocking::{KeyPolicy, keep_key_loaded};
use crate::text::{self, escape};
use crate::zfs::pool_status::print_importable;
use crate::{dialect, io_counts, registry};

#[derive(Args, Default)]
pub struct Import {
    /// Look for pools in this directory, or at this member; it may be repeated [default: .]
    #[arg(short = 'd', value_name = "DIR")]
    directories: Vec<PathBuf>,
    /// Import every pool that is found
    #[arg(short = 'a', conflicts_with = "operands")]
    all: bool,
    /// Take a pool in a bucket over from a host that has not exported it
    #[arg(short)]
    force: bool,
    /// readonly=on; for a pool in a bucket also cachedir=DIR, cachesize=N, bucketkey=FILE, credentials=SOURCE or fsync=bucket
    #[arg(short = 'o', value_name = "PROPERTY=VALUE")]
    settings: Vec<String>,
    /// Mount nothing
    #[arg(short = 'N')]
    unmounted: bool,
    /// Load every key, so that encrypted file systems are mounted too
    #[arg(short)]
    load_keys: bool,
    /// Put every mountpoint beneath this directory, until the pool is exported
    #[arg(short = 'R', value_name = "DIR", value_parser = alternate_root)]
    alternate_root: Option<PathBuf>,
    #[arg(skip)]
    imported: RefCell<Vec<String>>,
    /// A pool's name or guid, and then a new name for it if it is to have one; or its members; or s3://BUCKET/PREFIX.
    /// With none, the pools that are found are listed
    #[arg(value_name = "NAME|GUID [NEW] | FILE")]
    operands: Vec<PathBuf>,
}

impl Import {
    /// The import of the pool in `files`, with these values for `-R`, `-o` and `-l`.
    pub fn of_files(files: &[PathBuf], root: &Path, settings: &[String], load_keys: bool) -> Result<Self> {
        let operands = files.iter().map(std::path::absolute).collect::<io::Result<_>>()?;
        let (alternate_root, settings) = (Some(root.into()), settings.to_vec());
        Ok(Self { operands, alternate_root, settings, load_keys, ..Self::default() })
    }

    pub fn run(mut self, context: &Context) -> Result {
        take_alternate_root(&mut self.settings, &mut self.alternate_root).about("import", "the pool")?;
        let outcome = self.import_all(context);
        context.hide_pool_warnings();
        let pools = self.imported.take();
        let pools: Vec<_> = pools.iter().filter_map(|name| context.check(context.pool_named(name))).collect();
        for pool in pools.iter().filter(|_| self.load_keys) {
            for root in roots_within(pool, pool.name())? {
                let unlocked = context.check(context.keys.unlock(pool, &root).about("load key for", &root));
                unlocked.inspect(|()| keep_key_loaded(pool, &root));
            }
        }
        if !self.unmounted {
            mount_pools(context, &pools, KeyPolicy::AtHand);
        }
        outcome
    }

    /// Notes that a pool has been recorded. One that `was_imported` keeps its alternate root, unless it is given another.
    fn finish(&self, name: &str, was_imported: bool) -> Result {
        if !was_imported || self.alternate_root.is_some() {
            registry::set_alternate_root(name, self.alternate_root.as_deref())?;
        }
        self.imported.borrow_mut().push(name.into());
        Ok(())
    }

    fn import_all(&self, context: &Context) -> Result {
        if let Some(url) = bucket::url_among(&self.operands).about("import", "the pool")? {
            if !self.directories.is_empty() {
                return Err(Failure::other("-d does not apply to a pool in a bucket").about("import", &url));
            }
            let settings = PoolSetting::parse_all(&self.settings, true);
            return settings
                .and_then(|settings| bucket::import(&url, &settings, self.force))
                .and_then(|name| self.finish(name.as_str(), false))
                .about("import", &url);
        }
        let subject = self.operands.first().map_or("pools".into(), |operand| operand.display().to_string());
        let is_read_only = self.is_read_only().about("import", &subject)?;
        let is_by_file = |first: &PathBuf| {
            let is_name =
                first.to_str().is_some_and(|it| parse_pool_name(it).is_ok() || it.parse::<u64>().is_ok());
            self.directories.is_empty()
                && (!is_name
                    || self.operands.len() > 2
                    || (first.exists() && !first.is_dir() && !dialect::is_zfs()))
        };
        match &self.operands[..] {
            [] => self.import_or_list_all(context, is_read_only),
            [first, ..] if is_by_file(first) => import_files(self, context, &self.operands, is_read_only),
            [_] => self.import_by_name(context, &subject, None, is_read_only).about("import", &subject),
            [_, new] => {
                self.import_by_name(context, &subject, Some(new), is_read_only).about("import", &subject)
            }
            _ => {
                Err(Failure::new(Exit::Usage, "with -d, give a pool's name or guid, and at most a new name")
                    .about("import", &subject))
            }
        }
    }

    fn is_read_only(&self) -> Result<bool> {
        // OpenZFS's -f takes a pool that another host has not exported, which needs no force here.
        if self.force && !dialect::is_zfs() {
            return Err(Failure::other("-f applies only to a pool in a bucket, at an s3:// URL"));
        }
        self.settings.iter().try_fold(false, |is_on, setting| match PoolSetting::parse(setting)? {
            PoolSetting::ReadOnly(is_on) => Ok(is_on),
            PoolSetting::Fact(fact, value) if fact.name != "autotrim" => {
                fact.check(&value, false).map(|()| is_on)
            }
            PoolSetting::Fact(..) => {
                Err(Failure::other("'autotrim' follows from the kind of members that a pool has"))
            }
            PoolSetting::Size(_) => {
                Err(Failure::other("'size' is changed by 'cenote pool set', once the pool is imported"))
            }
            _ => Err(Failure::other(format_args!(
                "'{setting}' applies only to a pool in a bucket, at an s3:// URL"
            ))),
        })
    }

    fn places(&self) -> Vec<PathBuf> {
        match &self.directories[..] {
            [] if dialect::is_zfs() => disks::directories(),
            [] => vec![".".into()],
            given => given.to_vec(),
        }
    }

    fn import_or_list_all(&self, context: &Context, is_read_only: bool) -> Result {
        if !self.all && !self.settings.is_empty() {
            return Err(
                Failure::new(Exit::Usage, "-o needs a pool to import, or -a").about("import", "pools")
            );
        }
        let mut found = discovery::search(&self.places())?;
        found.retain(|pool| !is_imported(pool));
        if found.is_empty() && dialect::is_zfs() {
            text::say("no pools available to import");
        } else if found.is_empty() {
            text::say(format_args!("no pools available to import in {}", quoted(self.places())));
        }
        for (at, pool) in found.iter().enumerate().take_while(|_| !context.is_stopping()) {
            let has_namesake = found.iter().any(|other| other.name == pool.name && other.guid != pool.guid);
            if !self.all {
                write!(io::stdout(), "{}", if at == 0 { "" } else { "\n" })?;
                describe(pool, has_namesake)?;
            } else if has_namesake {
                context.report(ambiguity(&found, &pool.name).about("import", &pool.name));
            } else {
                context.check(import(self, context, pool, None, is_read_only).about("import", &pool.name));
            }
        }
        Ok(())
    }

    fn import_by_name(
        &self,
        context: &Context,
        wanted: &str,
        new: Option<&Path>,
        is_read_only: bool,
    ) -> Result {
        let mut found = discovery::search(&self.places())?;
        found.retain(|pool| pool.name == wanted || pool.guid.to_string() == wanted);
        // One that is imported is meant only if there is no other.
        if !found.iter().all(is_imported) {
            found.retain(|pool| !is_imported(pool));
        }
        if dialect::is_zfs() && found.iter().any(is_imported) {
            return Err(Failure::other(format_args!("'{wanted}' is already imported")));
        }
        match &found[..] {
            [] if self.directories.is_empty() && !dialect::is_zfs() => {
                let imported = import_files(self, context, &self.operands, is_read_only);
                if !context.quiet && self.operands[0].extension().is_none() {
                    text::say("no pool of that name is in this directory either; -d DIR looks in another");
                }
                imported
            }
            [] => Err(Failure::other(format_args!("no such pool in {}", quoted(self.places())))),
            [pool] => {
                let new = new.map(|new| parse_pool_name(&new.to_string_lossy())).transpose()?;
                import(self, context, pool, new.as_ref(), is_read_only)
            }
            _ => Err(ambiguity(&found, wanted)),
        }
    }
}

fn ambiguity(found: &[PoolFiles], name: &str) -> Failure {
    let guids: Vec<_> =
        found.iter().filter(|pool| pool.name == name).map(|pool| pool.guid.to_string()).collect();
    Failure::other(format_args!(
        "more than one pool has that name; import one by its guid: {}",
        guids.join(", ")
    ))
}

/// Whether any of these files is recorded as a member of this pool.
fn is_imported(pool: &PoolFiles) -> bool {
    let recorded = registry::find(&pool.name).unwrap_or_default();
    pool.files.iter().any(|file| recorded.iter().any(|other| registry::is_same(file, other)))
}

fn describe(pool: &PoolFiles, has_namesake: bool) -> io::Result<()> {
    let examined = Pool::examine(&Pool::locate(&pool.files));
    let action = |members: &Members| match members.spare {
        None => "It cannot be imported until its missing members are found; -d can be repeated.",
        Some(_) if has_namesake => "It can be imported by its guid.",
        Some(_) => "It can be imported by its name or its guid.",
    };
    if dialect::is_zfs() {
        let found = examined.as_ref().map(|members| (members, action(members))).map_err(Error::to_string);
        return print_importable(&pool.name, pool.guid, found);
    }
    let mut out = io::stdout().lock();
    writeln!(out, "  pool: {}\n  guid: {}", escape(&pool.name), pool.guid)?;
    let members = match examined {
        Ok(members) => members,
        Err(error) => {
            return writeln!(out, " state: UNAVAIL\nstatus: {}", escape(&crate::advice::cause(&error)));
        }
    };
    writeln!(out, " state: {}\naction: {}", parts::state(&members), action(&members))?;
    parts::print(&mut out, &members, false, |_| true)
}

fn import_files(command: &Import, context: &Context, files: &[PathBuf], is_read_only: bool) -> Result {
    let sorted = Sorted::new(files);
    sorted.check_unmixed("import")?;
    for (file, failure) in sorted.unusable {
        context.report(failure.about("import", file.display()));
    }
    for pool in &sorted.pools {
        context.check(
            import(command, context, pool, None, is_read_only).about("import", pool.files[0].display()),
        );
    }
    Ok(())
}

/// Records some members of a pool, beside those that are recorded already and those that are where they always were.
fn import(
    command: &Import,
    context: &Context,
    found: &PoolFiles,
    new: Option<&DatasetName>,
    is_read_only: bool,
) -> Result {
    let new = new.filter(|new| new.as_str() != found.name);
    let name = new.map_or(found.name.as_str(), DatasetName::as_str);
    let others = namesakes(name, &found.files)?;
    let given = [found.files.as_slice(), &others].concat();
    if !others.is_empty()
        && (new.is_some() || matches!(Pool::examine(&given), Err(Error::InvalidMember { .. })))
    {
        return Err(Failure::other(format_args!(
            "a pool named '{name}' is already imported from {}; export it first, or use --pool",
            quoted(others)
        )));
    }
    let is_link = Pool::is_link(&given[0]);
    let files = if is_link { given } else { Pool::locate(&given) };
    let mut whole = found.clone();
    whole.files = files;
    let was_imported = is_imported(&whole);
    if is_link && is_read_only {
        return Err(Failure::other("a pool in a bucket is imported read-only by its s3:// URL"));
    } else if new.is_some() && is_read_only {
        return Err(Failure::other("a read-only import cannot rename the pool"));
    } else if was_imported && (new.is_some() || registry::is_read_only(&found.name) != is_read_only) {
        let mode = if registry::is_read_only(&found.name) { " read-only" } else { "" };
        return Err(Failure::other(format_args!(
            "'{}' is already imported{mode}; export it first",
            found.name
        )));
    }
    let mut pool = context.open_files(&whole.files, is_read_only)?;
    pool.rename_pool(&new.unwrap_or(pool.name()).clone())?;
    // A crash between the two steps must not leave it writable.
    registry::set_read_only(pool.name().as_str(), is_read_only)?;
    members::record(&pool)?;
    if !was_imported {
        io_counts::reset(pool.name().as_str());
    }
    if !is_read_only {
        members::catch_up(context, &pool);
    }
    command.finish(pool.name().as_str(), was_imported)
}
