//! `cenote pool attach`, `detach`, `replace`, `offline`, `online`, `resilver` and `clear`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use cenote_store::{Error, MemberState, MemberStatus, Pool, ResilverReport, format_size};
use clap::{Args, Subcommand};

use super::disks::{AsDisks, member_named};
use super::settings::PoolSetting;
use crate::context::Context;
use crate::discovery::quoted;
use crate::failure::{About, Exit, Failure, Result};
use crate::progress::Job;
use crate::scans::Scan;
use crate::text::{self, escape};
use crate::{dialect, registry, signals};

/// The options of the commands that give a member's data to a new one.
#[derive(Args)]
pub struct Newcomer {
    /// Overwrite a file that is not empty
    #[arg(short)]
    force: bool,
    /// Return when the new member has its data, as it always does; for scripts written for zpool
    #[arg(short = 'w')]
    _waits: bool,
    /// ashift=12, which is true of every member; for scripts written for zpool
    #[arg(short = 'o', value_name = "PROPERTY=VALUE")]
    settings: Vec<String>,
    #[command(flatten)]
    disks: AsDisks,
}

impl Newcomer {
    /// The path of the new member.
    fn find(&self, pool: &Pool, word: &Path) -> Result<PathBuf> {
        PoolSetting::check_for_members(&self.settings)?;
        let path = self.disks.find(word, Some(pool.name().as_str()))?;
        self.disks.check_fits(pool, &path).map(|()| path)
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Add a copy of a member, so that a single file becomes a mirror
    Attach {
        #[command(flatten)]
        newcomer: Newcomer,
        name: String,
        /// A member of the pool
        old: PathBuf,
        /// The file or block device to add
        new: PathBuf,
    },
    /// Take a member out of a mirror, or call off a replacement
    Detach {
        #[command(flatten)]
        disks: AsDisks,
        name: String,
        /// The member's path or, if it is missing, its last path or its guid
        file: PathBuf,
    },
    /// Copy a member's data to a new one, and then detach it
    Replace {
        #[command(flatten)]
        newcomer: Newcomer,
        name: String,
        /// The member's path or, if it is missing, its last path or its guid
        old: PathBuf,
        /// The file or block device to take its place [default: OLD]
        new: Option<PathBuf>,
    },
    /// Stop using members, so that their disks can be taken away
    Offline {
        name: String,
        /// A member's path or guid
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Take members back, and give them what has changed since they left
    Online {
        /// Fail unless the pool uses all that its members have room for, as it does without a filesize
        #[arg(short = 'e')]
        expands: bool,
        name: String,
        /// A member's guid, or its path, which may be a new one
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Bring stale members up to date, and finish an interrupted attach or replace
    Resilver {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Set the error counts of a pool's members back to zero, and forget its lost writes
    Clear {
        name: String,
        /// Only set the counts of these members back
        #[arg(value_name = "FILE")]
        files: Vec<PathBuf>,
    },
}

impl Command {
    pub fn run(self, context: &Context) -> Result {
        match self {
            Self::Attach { newcomer, name, old, new } => {
                let attach = |pool: &Pool| {
                    Ok(pool.attach(member_named(pool, &old), newcomer.find(pool, &new)?, newcomer.force)?)
                };
                let both = format!("{} to {}", new.display(), old.display());
                change(context, &name, attach)
                    .about("attach", if dialect::is_zfs() { both } else { new.display().to_string() })
            }
            Self::Replace { newcomer, name, old, new } => {
                let replace = |pool: &Pool| {
                    let old = member_named(pool, &old);
                    Ok(pool.replace(
                        &old,
                        newcomer.find(pool, new.as_ref().unwrap_or(&old))?,
                        newcomer.force,
                    )?)
                };
                let both = format!("{} with {}", old.display(), new.as_ref().unwrap_or(&old).display());
                change_and_release(context, &name, newcomer.disks, replace)
                    .about("replace", if dialect::is_zfs() { both } else { old.display().to_string() })
            }
            Self::Detach { disks, name, file } => {
                change_and_release(context, &name, disks, |pool| Ok(pool.detach(member_named(pool, &file))?))
                    .about("detach", file.display())
            }
            Self::Offline { name, files } => {
                change(context, &name, |pool| for_each(context, pool, "offline", &files, Pool::offline))
                    .about("offline", files[0].display())
            }
            Self::Online { expands, name, files } => change(context, &name, |pool| {
                if let Some(cap) = pool.status()?.cap.filter(|_| expands) {
                    return Err(Failure::other(format_args!(
                        "the pool's filesize keeps its members to {}",
                        format_size(cap)
                    ))
                    .with_hint(format_args!("raise that with 'cenote pool set filesize=N {name}'")));
                }
                for_each(context, pool, "online", &files, Pool::online)
            })
            .about("online", files[0].display()),
            Self::Resilver { names } => {
                context.for_each("resilver", &names, |name| change(context, name, |_| Ok(())));
                Ok(())
            }
            Self::Clear { name, files } if files.is_empty() => {
                context.pool_named(&name)?.clear_errors().about("clear", &name)
            }
            Self::Clear { name, files } => for_each(
                context,
                &*context.pool_named(&name)?,
                "clear errors for",
                &files,
                Pool::clear_member_errors,
            ),
        }
    }
}

/// Acts on every member that is named, whichever of them fail.
fn for_each(
    context: &Context,
    pool: &Pool,
    verb: &str,
    files: &[PathBuf],
    act: fn(&Pool, PathBuf) -> cenote_store::Result<()>,
) -> Result {
    files
        .iter()
        .for_each(|file| _ = context.check(act(pool, member_named(pool, file)).about(verb, file.display())));
    Ok(())
}

/// Changes the membership, and fills whichever members need it.
pub fn change(context: &Context, name: &str, change: impl FnOnce(&Pool) -> Result) -> Result {
    change_and_release(context, name, AsDisks { as_disks: false }, change)
}

/// As [`change`], and then has `disks` deal with the members that have left.
fn change_and_release(
    context: &Context,
    name: &str,
    disks: AsDisks,
    change: impl FnOnce(&Pool) -> Result,
) -> Result {
    // Taken, so that a resilver that fails is not tried again as the command ends.
    let pool = context.take_pool(name)?;
    let (is_imported, before) = (is_imported(&pool)?, pool.members()?.members);
    change(&pool)?;
    if is_imported {
        record(&pool)?;
    }
    resilver(context, &pool, true)?.iter().try_for_each(|summary| writeln!(io::stdout(), "{summary}"))?;
    let after = pool.members()?.members;
    let has_left = |old: &MemberStatus| old.is_open() && after.iter().all(|it| it.guid != old.guid);
    let left: Vec<_> = before.into_iter().filter(has_left).map(|member| member.path).collect();
    disks.release(&left, pool.status()?.cap)
}

/// Whether the registry's pool of that name is this one, and not a copy or a namesake.
pub fn is_imported(pool: &Pool) -> Result<bool> {
    let (recorded, members) = (registry::find(pool.name().as_str())?, pool.members()?.members);
    let mut here = members.iter().filter(|member| member.is_open());
    Ok(here.any(|member| recorded.iter().any(|file| registry::is_same(file, &member.path))))
}

/// Records where a pool's members are, and where the missing ones were.
pub fn record(pool: &Pool) -> Result {
    let members = pool.members()?.members;
    let (gone, here): (Vec<_>, Vec<_>) = members.iter().partition(|member| !member.is_open());
    let paths =
        |members: Vec<&MemberStatus>| members.iter().map(|member| member.path.clone()).collect::<Vec<_>>();
    // The last path of a missing member may lead to the original of a pool that was copied.
    let mut gone = paths(gone);
    let recorded = registry::find(pool.name().as_str())?;
    gone.retain(|path| {
        path.is_absolute() && (!path.exists() || recorded.iter().any(|it| registry::is_same(it, path)))
    });
    registry::add(pool.name().as_str(), &paths(here), &gone)
}

/// Resilvers, with progress. Returns a line that sums it up, if there was anything to do; `zpool` has none.
/// If another command is at it, that one is left to it, unless this one `waits`.
fn resilver(context: &Context, pool: &Pool, waits: bool) -> Result<Option<String>> {
    let (job, start) = (Job::with_grace(context, "resilvering", Duration::from_secs(5))?, Instant::now());
    let is_imported = is_imported(pool)?;
    let scan = Scan::starting(true);
    if is_imported && pool.members()?.in_state(MemberState::Stale).next().is_some() {
        scan.note(pool);
    }
    let ResilverReport { resilvered, copied_bytes, lost_blocks, replaced, .. } = loop {
        match pool.resilver(job.progress()) {
            Err(Error::Resilvering) if signals::is_interrupted() => return Err(Error::Interrupted.into()),
            Err(Error::Resilvering) if waits => thread::sleep(Duration::from_millis(200)),
            Err(Error::Resilvering) => return Ok(None),
            report => break report?,
        }
    };
    drop(job);
    if is_imported && !resilvered.is_empty() {
        scan.ended(copied_bytes, lost_blocks).note(pool);
    }
    if is_imported && !replaced.is_empty() {
        record(pool)?;
    }
    if lost_blocks > 0 {
        context.raise(if dialect::is_zfs() { Exit::Failure } else { Exit::Damage });
        text::say(format_args!(
            "{lost_blocks} blocks are damaged beyond repair, so no member was detached; 'cenote pool scrub {}' names the files",
            pool.name()
        ));
    }
    let (size, seconds) = (format_size(copied_bytes), start.elapsed().as_secs_f64());
    let summary = format!("{}: resilvered {size} to {} in {seconds:.1} s", pool.name(), quoted(&resilvered));
    Ok((!resilvered.is_empty() && !dialect::is_zfs()).then(|| escape(&summary).into()))
}

/// Ends a command, by bringing members up to date that have come back to a pool which it has changed.
pub fn finish(context: &Context) {
    let changed = context.open_pools().into_iter().filter(|pool| pool.has_committed() && pool.is_redundant());
    changed.take_while(|_| !context.is_stopping()).for_each(|pool| catch_up(context, &pool));
}

/// Brings members that have come back up to date, beside a command's own work, which has succeeded either way.
pub fn catch_up(context: &Context, pool: &Pool) {
    let Ok(members) = pool.members() else { return };
    for member in members.in_state(MemberState::Failed) {
        let (path, name) = (member.path.display(), pool.name());
        text::warn(format_args!("writing to '{path}' has failed, and '{name}' goes on without it"));
    }
    let is_due = |member: &MemberStatus| match member.state {
        MemberState::Online => member.replaces.is_some(),
        state => state == MemberState::Stale,
    };
    if members.members.iter().any(is_due) {
        match resilver(context, pool, false).about("resilver", pool.name()) {
            Ok(summary) => summary.filter(|_| !context.quiet).into_iter().for_each(text::say),
            Err(failure) if failure.exit() == Exit::Interrupted => {}
            Err(failure) => text::warn(failure),
        }
    }
}
