//! Turning one side of each mirror into a pool of its own.
//!
//! One commit takes the members out of the old pool, and leaves them with the root before it. They then lose their
//! labels, and get those of the new pool only once it is complete. So a crash never harms the old pool, and
//! never leaves a file that both pools would write.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::operations::Operation;
use super::{GroupStatus, Layout, MemberState, MemberStatus, Pool};
use crate::crypto::random_guid;
use crate::dataset::catalog::Catalog;
use crate::dataset::{history, rename};
use crate::device::{Member, Vdev};
use crate::format::ids::Guid;
use crate::format::label::Label;
use crate::format::members::MemberEntry;
use crate::format::root::Root;
use crate::scrub::heal_logs;
use crate::space::{Freed, Priority};
use crate::txn::{Store, Txn, fill_ring};
use crate::{Condition, DatasetName, Error, Result};

impl Pool {
    /// Takes one member out of each mirror, and makes those the pool `new`, with all that has been written so far.
    /// They are the `chosen` ones, and in the other mirrors the last that is online. It returns their paths.
    pub fn split(&self, new: &DatasetName, chosen: &[impl AsRef<Path>]) -> Result<Vec<PathBuf>> {
        let side = self.side_to_split(chosen)?;
        self.sync()?;
        let guids = side.iter().map(|member| Guid(member.guid.to_le_bytes())).collect();
        self.perform::<()>(&Operation::Split { new: new.clone(), members: guids })?;
        Ok(side.into_iter().map(|member| member.path).collect())
    }

    /// The members that [`Pool::split`] would take.
    #[doc(hidden)]
    pub fn side_to_split(&self, chosen: &[impl AsRef<Path>]) -> Result<Vec<MemberStatus>> {
        self.check_not_in_bucket(Condition::BucketHasNoMirror.text())?;
        let chosen = chosen
            .iter()
            .map(|path| Ok(self.find_member(path.as_ref())?.number()))
            .collect::<Result<Vec<_>>>()?;
        let members = self.members()?;
        let pick = |(number, group): (usize, &GroupStatus)| {
            let own: Vec<_> = members.members.iter().filter(|member| member.group == number).collect();
            pick_side(group, &own, &chosen)
                .cloned()
                .map_err(|reason| Error::refused(&self.name, format!("{} {reason}", group.name)))
        };
        members.groups.iter().enumerate().map(pick).collect()
    }

    /// `guids` has one member of each group, in the groups' order.
    pub(crate) fn split_here(&self, new: &DatasetName, guids: &[Guid]) -> Result<()> {
        let (vdev, mut txn) = (&self.store.vdev, self.begin(Priority::Destroy)?);
        rename::check_pool_name(Catalog(&txn.catalog), new)?;
        heal_logs(&self.engine, &txn)?;
        let member_set = vdev.member_set();
        let leaving = member_set.groups.iter().map(|group| {
            let guid = *guids
                .get(group.number)
                .filter(|&&guid| group.parity() == 0 && member_set.holds(group, Some(guid)))?;
            let (entry, member) = member_set.sources_in(group).find(|(entry, _)| entry.member == guid)?;
            Some((MemberEntry::founding(guid, entry.column, entry.fixed_length), member.clone()))
        });
        let changed = || Error::refused(&self.name, "its members have just changed; try again");
        let (entries, leaving): (Vec<_>, Vec<Arc<Member>>) =
            leaving.collect::<Option<_>>().ok_or_else(changed)?;
        let mut root =
            Root { pool: random_guid(), ancestors: Vec::new(), members: entries, ..txn.base().clone() };
        root.prune_absences();

        let command = format!("pool split {} {new}", self.name);
        txn.root.members.retain(|entry| !guids.contains(&entry.member));
        txn.root
            .members
            .iter_mut()
            .for_each(|entry| entry.replaces = entry.replaces.filter(|old| !guids.contains(old)));
        history::record(&mut txn.catalog, &command)?;
        txn.checkpoint()?;

        let label = Label { pool: root.pool, name: new.to_string(), ..vdev.label().clone() };
        let members = leaving.iter().map(|member| Member::new(member.guid, member.device.clone())).collect();
        let side = Vdev::with_groups(label, member_set.groups.clone(), &root.members, members);
        let wiped = side.wipe_labels();
        leaving.iter().for_each(|member| vdev.let_go(member));
        // A process that waits for the old pool holds locks on these members too, until it has had its turn.
        drop(txn);
        wiped?;
        if let Some(failed) = leaving.iter().find(|member| member.has_failed()) {
            let reason = "has failed a write; it has left the pool, and no new pool was made".into();
            return Err(Error::InvalidMember { path: failed.path().into(), reason });
        }

        let store = Store::new(side, self.store.limits);
        let lock = store.lock()?;
        fill_ring(&store.vdev, root)?;
        let mut txn = Txn::begin(lock, Priority::Destroy, Freed::GoesBack)?;
        rename::rename_pool(&mut txn, new)?;
        history::record(&mut txn.catalog, &command)?;
        txn.commit_new_pool()
    }
}

/// The member that is to leave a group, or why none can.
fn pick_side<'a>(
    group: &GroupStatus,
    own: &[&'a MemberStatus],
    chosen: &[u64],
) -> Result<&'a MemberStatus, String> {
    let online: Vec<_> = own.iter().copied().filter(|member| member.state == MemberState::Online).collect();
    let chosen: Vec<_> = own.iter().copied().filter(|member| chosen.contains(&member.guid)).collect();
    match (&chosen[..], &online[..]) {
        _ if group.layout != Layout::Mirror => {
            Err("is not a mirror, and only a pool of mirrors can be split".into())
        }
        _ if own.iter().any(|member| member.replaces.is_some()) => Err("has a replacement under way".into()),
        (_, [] | [_]) => Err("has fewer than two members that are online".into()),
        ([], [.., last]) => Ok(last),
        ([member], _) if member.state == MemberState::Online => Ok(member),
        ([member], _) => Err(format!("cannot give up '{}', which is not online", member.path.display())),
        _ => Err("can give up only one of its members".into()),
    }
}
