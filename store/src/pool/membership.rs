//! Attaching, detaching and replacing members, and bringing them up to date. None of it needs a key.
//!
//! A new member is first given an entry as a stale one, so from then on it is like
//! any that has been away, and a crash costs only the copying done so far.

use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::devices::{check_empty, check_outside_mounts, device_error, from_client, open_new_member};
use super::lifecycle::check_size;
use super::members::TOO_MANY_MEMBERS;
use super::operations::{Operation, Purpose};
use super::{MemberState, MemberStatus, Pool};
use crate::crypto::random_guid;
use crate::dataset::history;
use crate::dataset::keyring::keyrings;
use crate::device::{Device, Member, read_label};
use crate::format::ids::{Guid, ObjectId, Txg};
use crate::format::layout::MAX_MEMBERS;
use crate::format::members::MemberEntry;
use crate::scrub::{Resilver, Resilvered, heal_logs};
use crate::space::Priority;
use crate::txn::{RootStatus, Txn, has_history};
use crate::{Condition, Error, Progress, Result, format_size};

/// What a running resilver claims. No receive has this id.
pub(super) const RESILVER: ObjectId = ObjectId(0);

/// What [`Pool::resilver`] did.
#[derive(Debug, Default, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct ResilverReport {
    /// The members that are now up to date.
    #[serde(with = "crate::serial")]
    pub resilvered: Vec<PathBuf>,
    /// The bytes of the blocks that they were given their part of.
    pub copied_bytes: u64,
    /// Blocks that no member had a good version of. With any, no member is replaced.
    pub lost_blocks: u64,
    /// The members that have been replaced.
    #[serde(with = "crate::serial")]
    pub replaced: Vec<PathBuf>,
}

fn invalid(path: &Path, reason: impl Into<String>) -> Error {
    Error::InvalidMember { path: path.into(), reason: reason.into() }
}

/// A path that may no longer exist, without the links in its directory.
fn resolved(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    let directory = path.parent()?;
    Some(directory.canonicalize().unwrap_or(directory.into()).join(path.file_name()?))
}

impl Pool {
    /// Adds `new` as a copy of the member `existing`, so that a single file becomes a mirror.
    /// It is stale until [`Pool::resilver`]. Without `force`, it must be empty or missing.
    pub fn attach(&self, existing: impl AsRef<Path>, new: impl AsRef<Path>, force: bool) -> Result<()> {
        self.add_file(Purpose::Attach, existing.as_ref(), new.as_ref(), force)
    }

    /// Adds `new` to take the place of `old`, which may be missing. [`Pool::resilver`]
    /// fills it, and only then detaches `old`.
    pub fn replace(&self, old: impl AsRef<Path>, new: impl AsRef<Path>, force: bool) -> Result<()> {
        self.add_file(Purpose::Replace, old.as_ref(), new.as_ref(), force)
    }

    /// Removes a member of a mirror, or either side of a replacement. If it is here,
    /// its labels and key slots are wiped. The file stays.
    pub fn detach(&self, member: impl AsRef<Path>) -> Result<()> {
        self.perform(&Operation::RemoveMember { member: self.find_member(member.as_ref())? })
    }

    /// Whether this handle has committed a change.
    #[doc(hidden)]
    pub fn has_committed(&self) -> bool {
        self.store.has_committed.load(Relaxed)
    }

    /// Brings the stale members that are here up to date, and completes replacements. It copies
    /// only live data, and of that only what they lack. Writers are kept out only at the end.
    /// While another handle is at it, this fails with [`Error::Resilvering`].
    pub fn resilver(&self, progress: &Progress) -> Result<ResilverReport> {
        if self.due_for_resilver()?.is_empty()
            && !self.may_lack_root()?
            && self.store.vdev.member_set().sources().all(|(entry, _)| entry.replaces.is_none())
        {
            return Ok(ResilverReport::default());
        }
        let _claim = self.store.claim(RESILVER)?.ok_or(Error::Resilvering)?;
        self.perform_job(&Operation::Resilver, Some(progress))
    }

    /// Whether a crash may have left the newest root on only some members. If that root ended a resilver, the
    /// others still take the member for stale, and the pool has less redundancy than it shows.
    fn may_lack_root(&self) -> Result<bool> {
        Ok(self.store.vdev.is_redundant() && self.store.view()?.root_status == RootStatus::Unconfirmed)
    }

    fn due_for_resilver(&self) -> Result<Vec<PathBuf>> {
        let is_due = |member: &MemberStatus| matches!(member.state, MemberState::Stale | MemberState::Failed);
        Ok(self.members()?.members.into_iter().filter(is_due).map(|member| member.path).collect())
    }

    /// Opens, in a server, a member that a client has open. One that the server has open and sound stays.
    pub(super) fn welcome_back(&self, path: &Path, file: OwnedFd) {
        let (vdev, member_set) = (&self.store.vdev, self.store.vdev.member_set());
        let Ok(device) = from_client(path, file) else { return };
        let Some(guid) = vdev.guid_of(&*device) else { return };
        let is_wanted = |(entry, open): &(MemberEntry, Option<Arc<Member>>)| {
            entry.member == guid
                && !member_set.offline.contains(&guid)
                && !entry.is_current()
                && open.as_ref().is_none_or(|open| open.device.identity() != device.identity())
        };
        if member_set.entries.iter().any(is_wanted) {
            vdev.welcome(Member::new(guid, device));
        }
    }

    pub(super) fn resilver_here(&self, progress: &Progress) -> Result<ResilverReport> {
        // Whoever had the claim before may have done the work.
        let mut report = ResilverReport { resilvered: self.due_for_resilver()?, ..ResilverReport::default() };
        if !report.resilvered.is_empty() {
            let resilver = Resilver { engine: &self.engine, threads: self.threads, progress };
            let Resilvered { copied_bytes, lost_blocks } = resilver.run()?;
            (report.copied_bytes, report.lost_blocks) = (copied_bytes, lost_blocks);
        } else if self.may_lack_root()? {
            // Beginning a transaction writes that root to every member.
            drop(self.begin(Priority::Destroy)?);
        }
        let member_set = self.store.vdev.member_set();
        for old in member_set.sources().filter_map(|(entry, _)| entry.replaces) {
            report.replaced.push(member_set.name_of(old, &self.store.vdev.notes()));
            self.remove_member(old)?;
        }
        Ok(report)
    }

    /// The member that is this file, or was last seen at this path, or has this guid.
    pub(super) fn find_member(&self, path: &Path) -> Result<Guid> {
        self.store.view()?;
        let (member_set, notes) = (self.store.vdev.member_set(), self.store.vdev.notes());
        let identity = path.metadata().ok().map(|it| (it.dev(), it.ino()));
        let here = member_set
            .present()
            .find(|(_, member)| identity.is_some() && member.device.identity() == identity);
        let mut guids = member_set.entries.iter().map(|(entry, _)| entry.member);
        let is_named = |guid: &Guid| {
            path == Path::new(&guid.number().to_string())
                || resolved(&member_set.name_of(*guid, &notes)) == resolved(path)
        };
        let stranger = || invalid(path, Condition::NotAMember.with(&[&self.name]));
        here.map(|(entry, _)| entry.member).or_else(|| guids.find(is_named)).ok_or_else(stranger)
    }

    fn add_file(&self, purpose: Purpose, old: &Path, new: &Path, force: bool) -> Result<()> {
        let (old, existed) = (self.find_member(old)?, new.symlink_metadata().is_ok());
        let member_set = self.store.vdev.member_set();
        let has_parity = |(entry, _): &(MemberEntry, _)| {
            entry.member == old && member_set.groups.with_column(entry.column).parity() > 0
        };
        self.store.vdev.check_writable()?;
        if self.store.vdev.bucket().is_some() {
            return Err(Error::refused(new.display(), Condition::BucketHasNoMembers.text()));
        } else if purpose == Purpose::Attach && member_set.entries.iter().any(has_parity) {
            return Err(Error::refused(new.display(), Condition::RaidzIsFixed.text()));
        }
        check_outside_mounts(new, &self.mounted().iter().map(|mount| mount.device).collect::<Vec<_>>())?;
        let added = open_new_member(new).and_then(|device| {
            let here = || self.add_member(purpose, old, device.clone(), force);
            self.here_or_there(here, |client| {
                let path = std::path::absolute(new).map_err(device_error(new))?.into();
                let file = device.reopen().ok_or_else(|| invalid(new, "cannot be opened a second time"))?;
                self.call(
                    client,
                    &Operation::AddMember { purpose, old, path, force },
                    Some(file.into()),
                    None,
                )?;
                self.store.vdev.welcome(Member::new(read_label(&*device)?.member, device.clone()));
                Ok(())
            })
        });
        if added.is_err() && !existed && new.metadata().is_ok_and(|it| it.len() == 0) {
            let _ = std::fs::remove_file(new);
        }
        added
    }

    pub(crate) fn add_member(
        &self,
        purpose: Purpose,
        old: Guid,
        device: Arc<dyn Device>,
        force: bool,
    ) -> Result<()> {
        let (vdev, mut txn) = (&self.store.vdev, self.begin(Priority::Remove)?);
        let (at, column) = self.entry_of(&txn, old).map(|(at, entry)| (at, entry.column))?;
        if let Some(returning) = self.vet(&txn, &device, Some(column), force)? {
            vdev.welcome(returning);
            return Ok(());
        }
        let (path, entries) = (device.path().to_owned(), &txn.root.members);
        let old_path = vdev.member_set().name_of(old, &vdev.notes());
        if entries
            .iter()
            .any(|entry| entry.replaces == Some(old) || (entry.member == old && entry.replaces.is_some()))
        {
            return Err(invalid(&old_path, Condition::BeingReplaced.text()));
        }
        if entries.len() >= MAX_MEMBERS + usize::from(purpose == Purpose::Replace) {
            return Err(TOO_MANY_MEMBERS);
        }

        let member = Member::new(random_guid(), device);
        vdev.format_member(&member)?;
        let entry = MemberEntry {
            since: txn.root.generation,
            lacks_from: Some(Txg(0)),
            replaces: (purpose == Purpose::Replace).then_some(old),
            ..MemberEntry::founding(member.guid, column, member.device.fixed_length())
        };
        let at = if purpose == Purpose::Replace {
            at + 1
        } else {
            entries.partition_point(|entry| entry.column <= column)
        };
        txn.root.members.insert(at, entry);
        vdev.welcome(member);
        let verb = if purpose == Purpose::Replace { "replace" } else { "attach" };
        let command = format!("pool {verb} {} {} {}", self.name, old_path.display(), path.display());
        history::record(&mut txn.catalog, &command)?;
        txn.commit()?;
        vdev.rewrite_notes(true, |errors| errors)
    }

    pub(super) fn entry_of(&self, txn: &Txn, member: Guid) -> Result<(usize, MemberEntry)> {
        let found = txn.root.members.iter().copied().enumerate().find(|(_, entry)| entry.member == member);
        found.ok_or_else(|| Error::refused(&self.name, "another command has just removed that member"))
    }

    /// Refuses a device that must not be overwritten. If an earlier try at the same
    /// change has given it an entry in `column`, returns it as that member. A new group has no column yet.
    pub(super) fn vet(
        &self,
        txn: &Txn,
        device: &Arc<dyn Device>,
        column: Option<u32>,
        force: bool,
    ) -> Result<Option<Arc<Member>>> {
        let (vdev, path) = (&self.store.vdev, device.path());
        let member_set = vdev.member_set();
        let is_unfilled = |entry: &MemberEntry| Some(entry.column) == column && !entry.is_current();
        let is_same =
            |member: &Member| device.identity().is_some() && member.device.identity() == device.identity();
        if let Some((entry, member)) = member_set.present().find(|(_, member)| is_same(member)) {
            let refusal = || invalid(path, format!("is already a member of '{}'", self.name));
            return is_unfilled(entry).then(|| Some(member.clone())).ok_or_else(refusal);
        }
        if device.locking().lowest_lock(0..i64::MAX as u64).map_err(device_error(path))?.is_some() {
            return Err(invalid(path, "is in use by another command"));
        }
        check_size(device.fixed_length())?;
        let own = member_set
            .groups
            .with_spaces(&txn.root)
            .find(|(group, _)| column.is_some_and(|it| group.has_column(it)));
        let needed = own.map_or(0, |(group, space)| group.geometry.member_bytes(space.end));
        if let Some(length) = device.fixed_length().filter(|&length| length < needed) {
            let (length, needed) = (format_size(length), format_size(needed));
            return Err(invalid(path, format!("is too small: it has {length}, and a member needs {needed}")));
        }
        let Some(label) = read_label(&**device).ok().filter(|label| label.pool == vdev.label().pool) else {
            return if force { Ok(None) } else { check_empty(&**device).map(|()| None) };
        };
        let member = Member::new(label.member, device.clone());
        match txn.root.entry(label.member) {
            // A group's -f is mostly about redundancy, and must not cost the pool a member that is offline.
            Some(_) if column.is_none() && member_set.member(label.member).is_none() => Err(invalid(
                path,
                format!("is already a member of '{}'; bring it online, or detach it first", self.name),
            )),
            _ if has_history(vdev, &member) && !force => {
                Err(invalid(path, Condition::FormerMember.with(&[&label.name])))
            }
            Some(entry) if is_unfilled(entry) && member_set.member(entry.member).is_none() && !force => {
                Ok(Some(member))
            }
            _ => Ok(None),
        }
    }

    pub(crate) fn remove_member(&self, guid: Guid) -> Result<()> {
        let mut txn = self.begin(Priority::Destroy)?;
        let vdev = &self.store.vdev;
        heal_logs(&self.engine, &txn)?;
        let ((at, entry), member_set) = (self.entry_of(&txn, guid)?, vdev.member_set());
        let path = member_set.name_of(guid, &vdev.notes());
        let is_peer = |other: &MemberEntry| other.column == entry.column && other.member != guid;
        let is_source = member_set.sources().any(|(own, _)| own.member == guid);
        if !txn.root.members.iter().any(is_peer) {
            let what =
                if vdev.is_redundant() { Condition::NotACopy.text() } else { Condition::OnlyMember.text() };
            return Err(invalid(&path, what));
        } else if is_source && !member_set.sources().any(|(other, _)| is_peer(other)) {
            return Err(invalid(&path, "has no copy that is here and up to date; resilver one first"));
        }
        txn.root.members.remove(at);
        txn.root.prune_absences();
        txn.root
            .members
            .iter_mut()
            .for_each(|other| other.replaces = other.replaces.filter(|old| *old != guid));
        history::record(&mut txn.catalog, &format!("pool detach {} {}", self.name, path.display()))?;
        txn.checkpoint()?;

        let keyrings: Vec<_> = keyrings().all(&txn.catalog).flatten().collect();
        let slots = keyrings.iter().flat_map(|keyring| keyring.value.blocks());
        let secrets: Vec<_> = slots.flat_map(|block| block.placement.extents.iter().copied()).collect();
        // It has left whether or not this works, and a member that is replaced is often a broken one.
        let _ =
            member_set.member(guid).map(|member| vdev.dismiss(member, entry.column, txn.base(), &secrets));
        Ok(())
    }
}
