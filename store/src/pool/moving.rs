//! What it takes to move a pool or a member between machines: finding members, taking them offline, and renaming.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Pool;
use super::devices::{open_all_to_read, open_device};
use super::operations::Operation;
use crate::dataset::{history, rename};
use crate::device::{Device, FileDevice, Member, Vdev};
use crate::error::as_path;
use crate::format::ids::Guid;
use crate::scrub::heal_logs;
use crate::space::{Freed, Priority};
use crate::txn::{Txn, survey};
use crate::{Condition, DatasetName, Error, Result};

/// The device at `path`, if it is that member of the pool.
fn member_at(vdev: &Vdev, path: &Path, guid: Guid) -> Option<FileDevice> {
    let file_type = path.metadata().ok()?.file_type();
    let device = (file_type.is_file() || file_type.is_block_device())
        .then(|| FileDevice::open_read_only(path).ok())??;
    (vdev.guid_of(&device) == Some(guid)).then_some(device)
}

/// The members that the notes of these members lead to, other than themselves.
fn noted_peers(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let vdev = Vdev::open(open_all_to_read(paths)?)?;
    let (given, notes) = (vdev.member_set(), vdev.notes());
    let noted = |guid| PathBuf::from(as_path(&notes.of(guid).path));
    // The notes of a copy lead to its original, which is still in its place.
    let is_copy = |member: &Arc<Member>| {
        member_at(&vdev, &noted(member.guid), member.guid)
            .is_some_and(|it| it.identity() != member.device.identity())
    };
    if given.open.iter().any(is_copy) {
        return Ok(Vec::new());
    }
    let absent =
        survey(&vdev, false)?.root.members.into_iter().filter(|entry| given.member(entry.member).is_none());
    Ok(absent
        .filter_map(|entry| Some(member_at(&vdev, &noted(entry.member), entry.member)?.path().into()))
        .collect())
}

impl Pool {
    /// These members of one pool, and those of its others that still are where the pool last saw them.
    /// It adds none if one of these is a copy of a member that is still in its own place.
    #[doc(hidden)]
    pub fn locate(paths: &[impl AsRef<Path>]) -> Vec<PathBuf> {
        let mut found: Vec<PathBuf> = paths.iter().map(|path| path.as_ref().into()).collect();
        // A member that has been away knows only of older members, and those know of the rest.
        while let Ok(peers) = noted_peers(&found)
            && !peers.is_empty()
        {
            found.extend(peers);
        }
        found
    }

    /// Renames the pool, which nobody else may be using. A member that is away keeps the old name in its label until
    /// it is resilvered. Given the name that the pool has, it completes a rename that a crash has interrupted.
    pub fn rename_pool(&mut self, new: &DatasetName) -> Result<()> {
        let vdev = self.store.vdev.clone();
        if *new == self.name {
            let is_due = vdev.bucket().is_none() && vdev.is_writable() && vdev.has_outdated_labels();
            return if is_due { self.engine.lock().and_then(|_lock| vdev.rewrite_labels()) } else { Ok(()) };
        }
        self.check_not_in_bucket("it keeps its name")?;
        self.server_process()?;
        let mut txn = Txn::begin(self.store.lock_unshared(&self.name)?, Priority::Destroy, Freed::GoesBack)?;
        rename::rename_pool(&mut txn, new)?;
        history::record(&mut txn.catalog, &format!("pool import {} {new}", self.name))?;
        txn.checkpoint()?;
        self.name = new.clone();
        vdev.set_name(new.as_str());
        vdev.rewrite_labels()
    }

    /// Stops using a member until [`Pool::online`], so that its disk can be taken away. The pool must be able to do without it.
    pub fn offline(&self, member: impl AsRef<Path>) -> Result<()> {
        self.check_not_in_bucket("it has no member to take offline")?;
        self.perform(&Operation::SetOffline { member: self.find_member(member.as_ref())?, is_offline: true })
    }

    /// Takes a member back that was offline or missing, and may have a new path. It is stale until [`Pool::resilver`].
    pub fn online(&self, member: impl AsRef<Path>) -> Result<()> {
        self.check_not_in_bucket("it has no member to bring online")?;
        let (vdev, given, root) = (&self.store.vdev, member.as_ref(), self.store.view()?.root);
        vdev.check_writable()?;
        let labelled = root.members.iter().find(|entry| member_at(vdev, given, entry.member).is_some());
        let guid = labelled.map_or_else(|| self.find_member(given), |entry| Ok(entry.member))?;
        let member_set = vdev.member_set();
        let path = if labelled.is_some() { given.into() } else { member_set.name_of(guid, &vdev.notes()) };
        let refuse = |reason: String| Err(Error::InvalidMember { path: path.clone(), reason });
        if !path.exists() {
            return refuse("is missing; put it back, or give its new path".into());
        }
        let device = open_device(&path)?;
        if vdev.guid_of(&*device) != Some(guid) {
            return refuse(Condition::MemberOverwritten.text().into());
        } else if let Some(open) = member_set.member(guid) {
            let is_same = open.device.identity() == device.identity();
            return if is_same {
                Ok(())
            } else {
                refuse(format!("is the same member as '{}'", open.path().display()))
            };
        }
        // This fails if the member has been written to while it was away.
        let paths: Vec<_> = member_set.open.iter().map(|member| member.path()).chain([&*path]).collect();
        Self::examine(&paths)?;
        if member_set.offline.contains(&guid) {
            self.perform::<()>(&Operation::SetOffline { member: guid, is_offline: false })?;
            self.store.view()?;
        }
        vdev.welcome(Member::new(guid, device));
        Ok(())
    }

    pub(crate) fn set_offline_here(&self, guid: Guid, is_offline: bool) -> Result<()> {
        let (vdev, mut txn) = (&self.store.vdev, self.begin(Priority::Destroy)?);
        let ((at, entry), mut offline) = (self.entry_of(&txn, guid)?, txn.root.offline());
        if offline.contains(&guid) == is_offline {
            return Ok(());
        }
        let path = vdev.member_set().name_of(guid, &vdev.notes());
        if entry.is_current() {
            heal_logs(&self.engine, &txn)?;
            if !vdev.member_set().suffices(Some(guid)) {
                let reason = "holds data that no other member that is online has".into();
                return Err(Error::InvalidMember { path, reason });
            }
            (txn.root.members[at].since, txn.root.members[at].lacks_from) =
                (txn.root.generation, Some(txn.base().txg));
        }
        offline.retain(|other| *other != guid);
        offline.extend(is_offline.then_some(guid));
        txn.root.set_offline(offline);
        let verb = if is_offline { "offline" } else { "online" };
        history::record(&mut txn.catalog, &format!("pool {verb} {} {}", self.name, path.display()))?;
        txn.commit()
    }
}
