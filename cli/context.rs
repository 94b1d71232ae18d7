//! What every command is given: the global options, the open pools and the exit status so far.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::num::NonZero;
use std::path::PathBuf;
use std::rc::Rc;

use cenote_store::{DatasetName, Error, Members, Name, Pool};
use clap::{Args, ValueEnum};

use crate::discovery::{self, PoolFiles};
use crate::failure::{About, Exit, Failure, Result};
use crate::keys::Keys;
use crate::{io_counts, registry, text};

#[derive(Args, Default)]
#[command(next_help_heading = "Global options")]
pub struct Globals {
    /// Use a pool file that is not imported; repeat it for each member
    #[arg(long = "pool", global = true, env = "CENOTE_POOL", value_name = "FILE")]
    pub pool_files: Vec<OsString>,
    /// Read the dataset's current secret from this file or pipe
    #[arg(long, global = true, value_name = "FILE")]
    pub key_file: Option<PathBuf>,
    /// Ask for secrets through systemd-ask-password, and not on standard input
    #[arg(long, global = true)]
    pub ask_password: bool,
    /// Limit a command that covers every pool to those of one kind
    #[arg(long, global = true, value_name = "KIND")]
    pub only: Option<PoolKind>,
    /// Use at most this many worker threads
    #[arg(long, global = true, env = "CENOTE_THREADS", value_name = "N", value_parser = threads)]
    pub threads: Option<NonZero<usize>>,
    /// Show no progress
    #[arg(short, long, global = true)]
    pub quiet: bool,
}

/// Whether a pool needs the network.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum PoolKind {
    Local,
    Buckets,
}

impl PoolKind {
    fn of(files: &[PathBuf]) -> Self {
        if matches!(files, [file] if Pool::is_link(file)) { Self::Buckets } else { Self::Local }
    }
}

fn threads(text: &str) -> Result<NonZero<usize>, &'static str> {
    text.parse().map_err(|_| "expected a whole number, 1 or more")
}

pub struct Context {
    pub keys: Keys,
    pub threads: Option<NonZero<usize>>,
    pub quiet: bool,
    pool_files: Vec<PathBuf>,
    only: Option<PoolKind>,
    /// The pools in `pool_files`.
    given_pools: OnceCell<Vec<PoolFiles>>,
    /// A handle keeps the keys that it has unlocked, so each pool is opened once.
    pools: RefCell<BTreeMap<String, Rc<Pool>>>,
    faulted: RefCell<BTreeMap<String, Members>>,
    exit: Cell<Exit>,
    /// The exit status, which is `exit` unless failures are reworded.
    status: Cell<u8>,
    wording: Wording,
    counts_io: Cell<bool>,
    warns_of_pools: Cell<bool>,
}

/// Gives the text that is printed for a failure, and the exit status that it earns.
type Wording = Box<dyn Fn(&Failure) -> (String, u8)>;

impl Context {
    pub fn new(globals: Globals) -> Self {
        Self {
            keys: Keys::new(globals.key_file, globals.ask_password),
            only: globals.only,
            threads: globals.threads,
            quiet: globals.quiet,
            pool_files: globals
                .pool_files
                .into_iter()
                .filter(|file| !file.is_empty())
                .map(Into::into)
                .collect(),
            given_pools: OnceCell::new(),
            pools: RefCell::default(),
            faulted: RefCell::default(),
            exit: Cell::new(Exit::Success),
            status: Cell::new(0),
            wording: Box::new(|failure| (failure.to_string(), failure.exit() as u8)),
            counts_io: Cell::new(true),
            warns_of_pools: Cell::new(true),
        }
    }

    pub fn reword_failures(&mut self, wording: impl Fn(&Failure) -> (String, u8) + 'static) {
        self.wording = Box::new(wording);
    }

    pub fn status(&self) -> u8 {
        self.status.get()
    }

    pub fn exit(&self) -> Exit {
        self.exit.get()
    }

    /// Makes the exit status at least this grave.
    pub fn raise(&self, exit: Exit) {
        self.raise_with(exit, exit as u8);
    }

    fn raise_with(&self, exit: Exit, status: u8) {
        self.exit.set(self.exit.get().max(exit));
        self.status.set(self.status.get().max(status));
    }

    /// Whether the user, or the reader of the output, has asked for the command to end.
    pub fn is_stopping(&self) -> bool {
        self.exit() >= Exit::Interrupted
    }

    pub fn report(&self, failure: Failure) {
        let (words, status) = (self.wording)(&failure);
        if failure.exit() < Exit::Interrupted {
            text::say(words);
        }
        self.raise_with(failure.exit(), status);
    }

    /// Reports a failure, if there is one, and lets the command go on.
    pub fn check<T>(&self, result: Result<T>) -> Option<T> {
        result.map_err(|failure| self.report(failure)).ok()
    }

    /// Acts on every operand, whichever of them fail.
    pub fn for_each<T: Display>(&self, verb: &str, operands: &[T], mut act: impl FnMut(&T) -> Result) {
        for operand in operands.iter().take_while(|_| !self.is_stopping()) {
            self.check(act(operand).about(verb, operand));
        }
    }

    /// The pools that the command has opened by name.
    pub fn open_pools(&self) -> Vec<Rc<Pool>> {
        self.pools.borrow().values().cloned().collect()
    }

    /// Closes those pools, so that each is opened afresh when it is next asked for.
    pub fn close_pools(&self) {
        self.pools.borrow_mut().clear();
    }

    /// Has the pools that are opened from now on keep their warnings to themselves, as the user has seen them.
    pub fn hide_pool_warnings(&self) {
        self.warns_of_pools.set(false);
    }

    /// The options with which another run of this program opens the same pools in the same way.
    pub fn arguments_for_pools(&self) -> Vec<OsString> {
        // An empty name stands in the way of `CENOTE_POOL`.
        let files = self.pool_files.iter().map(|file| file.as_os_str()).chain([OsStr::new("")]);
        let files = files.map(|file| [OsStr::new("--pool="), file].into_iter().collect());
        files.chain(self.threads.map(|threads| format!("--threads={threads}").into())).collect()
    }

    fn configure(&self, pool: &mut Pool) -> Result {
        pool.use_keyring(crate::keys::keyring()?);
        if let Some(threads) = self.threads {
            pool.set_threads(threads.get());
        }
        pool.on_long_wait(|what| text::say(format_args!("waiting for {what}")));
        Ok(())
    }

    /// Takes in the handle of a pool that has just been made and recorded, since that holds its key.
    pub fn adopt(&self, mut pool: Pool) -> Result<Rc<Pool>> {
        self.configure(&mut pool)?;
        pool.set_alternate_root(registry::alternate_root(pool.name().as_str())?);
        let pool = Rc::new(pool);
        self.pools.borrow_mut().insert(pool.name().to_string(), pool.clone());
        Ok(pool)
    }

    /// Opens a pool from its members, with the global options applied.
    pub fn open_files(&self, files: &[PathBuf], is_read_only: bool) -> Result<Pool> {
        let mut pool = if is_read_only { Pool::open_read_only(files) } else { Pool::open_over(files) }?;
        self.configure(&mut pool)?;
        if !self.warns_of_pools.get() {
            return Ok(pool);
        }
        pool.warning().into_iter().chain(pool.feature_warning()).for_each(text::warn);
        crate::commands::pool::bucket::warn(&pool);
        if pool.is_redundant() || files.len() > 1 {
            discovery::warn(&pool);
        }
        Ok(pool)
    }

    fn given_pools(&self) -> Result<&[PoolFiles]> {
        if let Some(pools) = self.given_pools.get() {
            return Ok(pools);
        }
        let pools = discovery::given(&self.pool_files)?;
        Ok(self.given_pools.get_or_init(|| pools))
    }

    /// The imported pools, as far as `--only` covers them.
    pub fn imported_pools(&self) -> Result<Vec<String>> {
        let mut names = registry::names()?;
        let kind = |name: &str| PoolKind::of(&registry::find(name).unwrap_or_default());
        names.retain(|name| self.only.is_none_or(|only| only == kind(name)));
        Ok(names)
    }

    /// The pools that a command without operands covers: those given with `--pool`, else the imported.
    pub fn pool_names(&self) -> Result<Vec<String>> {
        if self.pool_files.is_empty() {
            return self.imported_pools();
        }
        let is_covered = |pool: &&PoolFiles| self.only.is_none_or(|only| only == PoolKind::of(&pool.files));
        let names: BTreeSet<_> =
            self.given_pools()?.iter().filter(is_covered).map(|pool| pool.name.clone()).collect();
        Ok(names.into_iter().collect())
    }

    /// The files at hand of a pool, and whether they were given with `--pool`. None if there is no such pool.
    fn files_of(&self, name: &str) -> Result<(Vec<PathBuf>, bool)> {
        Ok(match self.given_pools()?.iter().find(|pool| pool.name == name) {
            Some(pool) => (pool.files.clone(), true),
            None => (discovery::recorded(name, registry::find(name)?), false),
        })
    }

    /// Whether a pool was given with `--pool`.
    pub fn is_given(&self, name: &str) -> Result<bool> {
        Ok(self.given_pools()?.iter().any(|pool| pool.name == name))
    }

    /// Leaves the pools that are opened from now on out of what `pool iostat` shows.
    pub fn stop_counting_io(&self) {
        self.counts_io.set(false);
    }

    /// Opens an imported pool. If a `pool add` was cut short between its commit and the registry, the pool itself knows where the new members are.
    fn open_imported(&self, name: &str, files: &[PathBuf]) -> Result<Pool> {
        let is_read_only = registry::is_read_only(name);
        let mut pool = self.open_files(files, is_read_only).or_else(|failure| {
            let lacks_group = !Pool::is_link(&files[0])
                && Pool::examine(files).is_ok_and(|it| it.groups.len() > 1 && it.spare.is_none());
            let Some(all) = lacks_group.then(|| Pool::locate(files)).filter(|all| all.len() > files.len())
            else {
                return Err(failure);
            };
            let pool = self.open_files(&all, is_read_only)?;
            // The pool is open either way, and the next command would find the members again.
            let _ = registry::add(name, &all, &registry::find(name)?);
            Ok(pool)
        })?;
        pool.set_alternate_root(registry::alternate_root(name)?);
        if self.counts_io.get() {
            io_counts::watch(&pool);
        }
        Ok(pool)
    }

    /// The members of a pool that failed to open for lack of them.
    pub fn faulted(&self, name: &str) -> Option<Members> {
        self.faulted.borrow_mut().remove(name)
    }

    fn find_pool(&self, name: &str) -> Result<Option<Rc<Pool>>> {
        if let Some(pool) = self.pools.borrow().get(name) {
            return Ok(Some(pool.clone()));
        }
        let (files, is_given) = self.files_of(name)?;
        let Some(file) = files.first() else { return Ok(None) };
        let opened = if is_given { self.open_files(&files, false) } else { self.open_imported(name, &files) };
        let opened = opened.and_then(|pool| match pool.name() {
            found if found.as_str() == name => Ok(Rc::new(pool)),
            found => Err(Failure::other(format_args!("'{}' now holds the pool '{found}'", file.display()))),
        });
        let pool = opened.map_err(|failure| {
            let members = (!Pool::is_link(file)).then(|| Pool::examine(&files).ok()).flatten();
            let members = members.filter(|members| members.spare.is_none());
            self.faulted.borrow_mut().extend(members.map(|members| (name.into(), members)));
            let hint = format_args!(
                "if it has moved, use 'cenote pool import FILE'; to forget it, 'cenote pool export {name}'"
            );
            match (is_given && files.len() == 1, file.exists()) {
                (true, _) => failure.about("open", file.display()),
                (false, true) => failure.about("open", name),
                (false, false) => failure.about("open", name).with_hint(hint),
            }
        })?;
        self.pools.borrow_mut().insert(name.into(), pool.clone());
        Ok(Some(pool))
    }

    /// The pool that an operand of a `pool` command names.
    pub fn pool_named(&self, name: &str) -> Result<Rc<Pool>> {
        let found = self.find_pool(parse_pool_name(name).about("open", name)?.as_str())?;
        found.ok_or_else(|| Failure::other("no such pool").about("open", name))
    }

    /// As [`Context::pool_named`], for a caller that consumes the handle.
    pub fn take_pool(&self, name: &str) -> Result<Pool> {
        let pool = self.pool_named(name)?;
        self.pools.borrow_mut().remove(name);
        Rc::into_inner(pool).ok_or_else(|| Failure::other("the pool is in use"))
    }

    /// The pool that a dataset is in, or would be in.
    pub fn pool(&self, dataset: &DatasetName) -> Result<Rc<Pool>> {
        self.find_pool(dataset.pool())?
            .ok_or_else(|| Error::NoSuchDataset { name: dataset.to_string() }.into())
    }

    /// The pool that a dataset is about to be made in.
    pub fn pool_for_new(&self, dataset: &DatasetName) -> Result<Rc<Pool>> {
        let missing = || Failure::other(format_args!("no such pool '{}'", dataset.pool()));
        self.find_pool(dataset.pool())?.ok_or_else(missing)
    }

    /// The pool of a dataset, snapshot or bookmark that has to exist.
    pub fn pool_holding(&self, name: &Name) -> Result<Rc<Pool>> {
        match self.find_pool(name.dataset().pool())? {
            Some(pool) if pool.exists(name)? => Ok(pool),
            _ => Err(Error::NoSuchDataset { name: name.to_string() }.into()),
        }
    }

    /// The pool of a dataset or snapshot, with that unlocked if it is encrypted.
    pub fn unlocked(&self, name: &Name) -> Result<Rc<Pool>> {
        let pool = self.pool_holding(name)?;
        self.keys.unlock(&pool, name.dataset()).about("unlock", name.dataset())?;
        Ok(pool)
    }
}

pub fn parse_pool_name(name: &str) -> Result<DatasetName> {
    match name.parse::<DatasetName>()? {
        name if name.parent().is_some() => Err(Failure::other("invalid character '/' in pool name")),
        name => Ok(name),
    }
}
