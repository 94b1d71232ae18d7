//! The key commands: loading and unloading, and the slots of an encryption root.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use cenote_store::{
    DatasetName, KeyLocation, KeyOptions, KeySlot, Pool, Proof, RecryptOptions, Secret, Selection, SlotState,
};
use clap::{Args, Subcommand};
use zeroize::Zeroizing;

use super::parse_settings;
use crate::context::Context;
use crate::failure::{About, Failure, Result};
use crate::keys::Purpose;
use crate::output;
use crate::table::{Cell, Column, Style, Table, text};
use crate::text::{say, warn};

/// Past the largest backup, so that a file which is none is not read whole.
const MAX_BACKUP_BYTES: u64 = 4 << 20;

#[derive(Subcommand)]
pub enum Command {
    /// Keep a key in the kernel's memory, so that later commands need no secret
    LoadKey(Load),
    /// Forget a loaded key
    UnloadKey(Roots),
    /// Replace a secret; no data is rewritten
    #[command(after_help = NEW_SECRET_HELP)]
    ChangeKey {
        #[command(flatten)]
        secret: NewSecret,
        /// Leave the key loaded
        #[arg(short)]
        loads_key: bool,
        /// Ask for no current secret if the key is loaded and has only one
        #[arg(long)]
        use_loaded_key: bool,
    },
    /// Add a secret that opens the same data, up to eight in all
    #[command(after_help = NEW_SECRET_HELP)]
    AddKey {
        #[command(flatten)]
        secret: NewSecret,
        /// Generate the secret and print it, once, to be kept on paper
        #[arg(long)]
        recovery: bool,
    },
    /// Remove a secret, unless it is the last
    RemoveKey {
        dataset: String,
        /// The slot's number or label, as list-keys shows it
        slot: String,
    },
    /// List the slots of a dataset's key
    ListKeys {
        #[command(flatten)]
        style: Style,
        dataset: String,
    },
    /// Save a dataset's key slots in a new file; they open with the secrets that they have now
    BackupKey {
        dataset: String,
        /// Where to save them, or - for standard output
        file: PathBuf,
    },
    /// Bring back the key slots that backup-key saved
    RestoreKey {
        dataset: String,
        /// The backup, or - for standard input
        file: PathBuf,
    },
}

const NEW_SECRET_HELP: &str = "\
The current secret comes from --key-file or the dataset's keylocation. The new one comes from
the keylocation given with -o, or else from the prompt. A pipe gives one line each, old first.";

#[derive(Args)]
pub struct Roots {
    /// Every encryption root at or beneath the dataset
    #[arg(short)]
    recursive: bool,
    /// Every encryption root of every pool
    #[arg(short, conflicts_with_all = ["recursive", "dataset"])]
    all: bool,
    #[arg(required_unless_present = "all")]
    dataset: Option<String>,
}

#[derive(Args)]
pub struct Load {
    /// Only check that the secret is right
    #[arg(short = 'n')]
    dry_run: bool,
    /// Read the secret from here, whatever keylocation says: prompt, file:///path, or a path
    #[arg(short = 'L', value_name = "LOCATION", conflicts_with = "key_file")]
    location: Option<String>,
    #[command(flatten)]
    roots: Roots,
}

#[derive(Args)]
pub struct NewSecret {
    /// Set keyformat, keylocation, keysource, kdfmemory, kdfpasses or pbkdf2iters; may be repeated
    #[arg(short = 'o', value_name = "PROPERTY=VALUE")]
    settings: Vec<String>,
    /// What to call the slot; it is not secret
    #[arg(long)]
    label: Option<String>,
    dataset: String,
}

/// Runs a command on one dataset that has to exist.
fn on(context: &Context, verb: &str, name: &str, run: impl FnOnce(&Pool, &DatasetName) -> Result) -> Result {
    let name: DatasetName = name.parse().about(verb, name)?;
    run(&*context.pool_holding(&name.clone().into())?, &name).about(verb, &name)
}

impl Command {
    pub fn run(self, context: &Context) -> Result {
        match self {
            Self::LoadKey(load) => load.run(context),
            Self::UnloadKey(roots) => roots.for_each(context, "unload key for", "unloaded", |pool, name| {
                match pool.unload_key(name)? {
                    false if !roots.is_several() => Err(Failure::other("key already unloaded")),
                    was_loaded => Ok(was_loaded),
                }
            }),
            Self::ChangeKey { secret, loads_key, use_loaded_key } => {
                on(context, "change key for", &secret.dataset, |pool, name| {
                    loads_key.then(|| pool.check_keyring()).transpose()?;
                    secret.change(context, pool, name, use_loaded_key)?;
                    if loads_key { Ok(pool.load_key(name)?) } else { Ok(()) }
                })
            }
            Self::AddKey { secret, recovery } => on(context, "add key to", &secret.dataset, |pool, name| {
                secret.add(context, pool, name, recovery)
            }),
            Self::RemoveKey { dataset, slot } => {
                on(context, "remove key from", &dataset, |pool, name| remove(context, pool, name, &slot))
            }
            Self::ListKeys { style, dataset } => {
                on(context, "list keys of", &dataset, |pool, name| list(pool, name, style))
            }
            Self::BackupKey { dataset, file } => {
                on(context, "back up key of", &dataset, |pool, name| save(&pool.backup_key(name)?, &file))
            }
            Self::RestoreKey { dataset, file } => on(context, "restore key of", &dataset, |pool, name| {
                let backup = read_backup(context, &file).about("read", file.display())?;
                Ok(pool.restore_key(name, &backup, context.keys.given()?)?)
            }),
        }
    }
}

/// The encryption roots at and beneath a dataset.
pub fn roots_within(pool: &Pool, top: &DatasetName) -> Result<BTreeSet<DatasetName>> {
    let mut selection = Selection::default();
    selection.depth = usize::MAX;
    selection.datasets = true;
    let mut roots = BTreeSet::new();
    pool.list(&[top.clone().into()], &selection, |entry| {
        roots.extend(pool.encryption_root(entry.name().dataset())?.filter(|root| root.is_within(top)));
        Ok(())
    })?;
    Ok(roots)
}

impl Roots {
    fn is_several(&self) -> bool {
        self.recursive || self.all
    }

    /// Acts on each root. `act` returns false for one that needed nothing done.
    fn for_each(
        &self,
        context: &Context,
        verb: &str,
        done: &str,
        mut act: impl FnMut(&Pool, &DatasetName) -> Result<bool>,
    ) -> Result {
        let tops = match &self.dataset {
            Some(name) if !self.recursive => {
                return on(context, verb, name, |pool, name| act(pool, name).map(drop));
            }
            Some(name) => vec![name.clone()],
            None => context.pool_names()?,
        };
        let (mut tried, mut failed) = (0, 0);
        context.for_each(verb, &tops, |top| {
            on(context, verb, top, |pool, top| {
                for root in roots_within(pool, top)?.iter().take_while(|_| !context.is_stopping()) {
                    let outcome = context.check(act(pool, root).about(verb, root));
                    tried += u32::from(outcome != Some(false));
                    failed += u32::from(outcome.is_none());
                }
                Ok(())
            })
        });
        if tried > 0 {
            writeln!(io::stdout(), "{} / {tried} key(s) successfully {done}", tried - failed)?;
        }
        Ok(())
    }
}

impl Load {
    fn run(&self, context: &Context) -> Result {
        let location: Option<KeyLocation> = self.location.as_deref().map(str::parse).transpose()?;
        let done = if self.dry_run { "verified" } else { "loaded" };
        self.roots.for_each(context, "load key for", done, |pool, name| {
            pool.check_encryption_root(name)?;
            if !self.dry_run {
                pool.check_keyring()?;
                if pool.is_key_loaded(name)? {
                    return self
                        .roots
                        .is_several()
                        .then_some(false)
                        .ok_or(Failure::other("key already loaded"));
                }
            }
            context
                .keys
                .obtain(pool, name, Purpose::Unlock(location.as_ref()), |secret| pool.unlock(name, secret))?;
            if !self.dry_run {
                pool.load_key(name)?;
            }
            Ok(true)
        })
    }
}

/// The file that a root's `keylocation` names, and what the secret there opens.
fn stored_secret(pool: &Pool, name: &DatasetName) -> Result<Option<(PathBuf, Option<Proof>)>> {
    let Some(KeyLocation::File(path)) = pool.key_request(name)?.map(|request| request.location) else {
        return Ok(None);
    };
    // A pipe or a device could keep the command waiting.
    let secret = path.is_file().then(|| Secret::from_file(&path).ok()).flatten();
    Ok(Some((path, secret.and_then(|secret| pool.prove(name, &secret).ok()))))
}

/// How a dataset that is no encryption root can get a key to change. A clone, for one, cannot.
fn advise_recrypt(pool: &Pool, name: &DatasetName) -> Result<Option<String>> {
    let mut options = RecryptOptions::default();
    let advice = if pool.encryption_root(name)?.is_some() {
        format!("to give it a key of its own, use 'cenote recrypt {name}', which rewrites its data")
    } else {
        options.settings.push("encryption=on".parse()?);
        format!("to encrypt it, use 'cenote recrypt -o encryption=on {name}'")
    };
    Ok(pool.plan_recrypt(name, &options).is_ok().then_some(advice))
}

impl NewSecret {
    fn options(&self, is_recovery: bool) -> Result<KeyOptions> {
        let mut options = KeyOptions::default();
        options.settings = parse_settings(&self.settings)?;
        options.label = self.label.clone();
        options.is_recovery = is_recovery;
        Ok(options)
    }

    fn change(&self, context: &Context, pool: &Pool, name: &DatasetName, uses_loaded_key: bool) -> Result {
        let mut options = self.options(false)?;
        if let Err(error) = pool.check_encryption_root(name) {
            return Err(advise_recrypt(pool, name)?.into_iter().fold(error.into(), Failure::with_hint));
        }
        pool.plan_change_key(name, None, &options)?;
        let is_loaded =
            uses_loaded_key && context.keys.given()?.is_none() && pool.unlock_with_loaded_key(name)?;
        let old = match is_loaded.then(|| pool.prove_by_key(name)).transpose()?.flatten() {
            Some(proof) => proof,
            None => context.keys.obtain(pool, name, Purpose::Prove, |secret| pool.prove(name, secret))?,
        };
        let request = pool.plan_change_key(name, Some(&old), &options)?;
        let new = context.keys.choose(&request)?;
        // The keylocation follows the new secret, unless it leads to another that still works.
        if !options.sets_location()
            && stored_secret(pool, name)?.is_some_and(|(_, stored)| stored.is_none_or(|it| it.overlaps(&old)))
        {
            options.settings.push("keylocation=prompt".parse()?);
        }
        Ok(pool.change_key(name, &old, &new, &options)?)
    }

    fn add(&self, context: &Context, pool: &Pool, name: &DatasetName, is_recovery: bool) -> Result {
        let options = self.options(is_recovery)?;
        let request = pool.plan_add_key(name, &options)?;
        context.keys.unlock(pool, name)?;
        if !is_recovery {
            return Ok(pool.add_key(name, &context.keys.choose(&request)?, &options).map(drop)?);
        }
        let (secret, spelled) = Secret::recovery_key();
        let slot = pool.add_key(name, &secret, &options)?;
        if io::stderr().is_terminal() {
            say(format_args!("This recovery key opens '{name}'. Write it down: it is not shown again."));
        }
        let line = Zeroizing::new([spelled.as_str(), "\n"].concat());
        if let Err(error) = output::print_durably(line.as_bytes()) {
            // Nobody has this secret, and nobody should think so.
            pool.remove_key(name, &slot)?;
            return Err(
                Failure::from(error).with_hint("the recovery key could not be printed, and was not added")
            );
        }
        Ok(())
    }
}

fn find_slot(slots: Vec<KeySlot>, wanted: &str) -> Result<KeySlot> {
    let is_meant = |slot: &KeySlot| match wanted.parse::<u64>() {
        Ok(number) => slot.number.map(u64::from) == Some(number),
        Err(_) => !wanted.is_empty() && slot.label == wanted,
    };
    let mut meant = slots.into_iter().filter(is_meant);
    match (meant.next(), meant.next()) {
        (Some(slot), None) => Ok(slot),
        (None, _) => Err(Failure::other(format_args!("it has no slot '{wanted}'; see list-keys"))),
        _ => Err(Failure::other(format_args!("several slots have the label '{wanted}'; give a number"))),
    }
}

fn remove(context: &Context, pool: &Pool, name: &DatasetName, wanted: &str) -> Result {
    pool.check_encryption_root(name)?;
    // An unlock may adopt waiting slots, which must not change what the number means.
    let slot = find_slot(pool.key_slots(name)?, wanted)?;
    context.keys.unlock(pool, name)?;
    pool.remove_key(name, &slot)?;
    if let Some((path, None)) = stored_secret(pool, name)? {
        warn(format_args!(
            "the keylocation of '{name}', '{}', opens no slot now; set another",
            path.display()
        ));
    }
    Ok(())
}

fn list(pool: &Pool, name: &DatasetName, style: Style) -> Result {
    let columns =
        [Column::right("slot")].into_iter().chain(["label", "format", "created", "kdf"].map(Column::left));
    let columns = columns.chain(["kdfmemory", "kdfpasses"].map(Column::right)).chain([Column::left("state")]);
    let (slots, mut table) = (pool.key_slots(name)?, Table::new(style, columns));
    for slot in slots {
        let (kdf, memory, passes) = match (slot.kdf_cost, slot.pbkdf2_iterations) {
            (Some((memory, passes)), _) => ("argon2id", Some(memory), Some(passes)),
            (None, Some(iterations)) => ("pbkdf2", None, Some(iterations)),
            (None, None) => ("hkdf", None, None),
        };
        table.row(&[
            slot.number.map_or(Cell::Absent, |number| Cell::Number(number.into())),
            if slot.label.is_empty() { Cell::Absent } else { text(&slot.label) },
            text(slot.format),
            Cell::Time(slot.created),
            text(kdf),
            memory.map_or(Cell::Absent, Cell::Bytes),
            passes.map_or(Cell::Absent, |passes| Cell::Number(passes.into())),
            text(match slot.state {
                SlotState::Superseded => "superseded",
                SlotState::Waiting => "waiting",
                _ => "active",
            }),
        ])?;
    }
    Ok(table.finish()?)
}

/// Never overwrites: the file could be a key, a pool, or the only good backup.
fn save(backup: &[u8], path: &Path) -> Result {
    if path == "-" {
        if io::stdout().is_terminal() {
            return Err(Failure::other(
                "a backup cannot be written to a terminal; redirect it, or name a file",
            ));
        }
        return Ok(output::print_durably(backup)?);
    }
    let mut file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)
        .about("create", path.display())?;
    let written = file
        .write_all(backup)
        .and_then(|()| output::sync_and_close(file))
        .and_then(|()| output::sync_name(path));
    written.inspect_err(|_| drop(fs::remove_file(path))).about("write", path.display())
}

fn read_backup(context: &Context, path: &Path) -> io::Result<Vec<u8>> {
    let file = match path == "-" {
        true => crate::keys::unbuffered_stdin().inspect(|_| context.keys.reserve_stdin())?,
        false => File::open(path)?,
    };
    let mut backup = Vec::new();
    file.take(MAX_BACKUP_BYTES).read_to_end(&mut backup).map(|_| backup)
}
