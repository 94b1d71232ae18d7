//! What a root says of its stale members: which are offline, and how far their resilver has come.
//!
//! Each is a write feature that is listed only while it has something to say.

use super::feature::{Feature, OFFLINE, RESILVER};
use super::ids::{Address, Guid, Txg};
use super::root::Root;
use super::wire::{Wire, wire_struct};

wire_struct! {
    /// How far a resilver has come. Its members durably hold every block whose reference was
    /// born before `txg`, and whose first address, counted within its group, is below `end`.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Checkpoint {
        pub members: Vec<Guid>,
        pub txg: Txg,
        pub end: Address,
    }
}

impl Root {
    /// A feature's data. Malformed data counts as none, which costs at most a resilver.
    fn feature_data<T: Wire>(&self, name: &str) -> Option<T> {
        T::decode(&self.write_features.all.iter().find(|feature| feature.name == name)?.data).ok()
    }

    fn set_feature_data(&mut self, name: &str, data: Option<impl Wire>) {
        self.write_features.all.retain(|feature| feature.name != name);
        self.write_features
            .all
            .extend(data.map(|data| Feature { name: name.into(), data: data.encode().into() }));
    }

    fn only_stale(&self, mut members: Vec<Guid>) -> Vec<Guid> {
        members.retain(|&member| self.entry(member).is_some_and(|entry| !entry.is_current()));
        members
    }

    /// The stale members that are to be left alone.
    pub(crate) fn offline(&self) -> Vec<Guid> {
        self.only_stale(self.feature_data(OFFLINE).unwrap_or_default())
    }

    pub(crate) fn set_offline(&mut self, members: Vec<Guid>) {
        self.set_feature_data(OFFLINE, Some(members).filter(|members| !members.is_empty()));
    }

    pub(crate) fn checkpoint(&self) -> Option<Checkpoint> {
        let stored: Checkpoint = self.feature_data(RESILVER)?;
        Some(Checkpoint { members: self.only_stale(stored.members), ..stored })
            .filter(|it| !it.members.is_empty())
    }

    pub(crate) fn set_checkpoint(&mut self, checkpoint: Option<Checkpoint>) {
        self.set_feature_data(RESILVER, checkpoint);
    }

    /// Drops what is said of members that have become current, or have left.
    pub(crate) fn prune_absences(&mut self) {
        self.set_offline(self.offline());
        self.set_checkpoint(self.checkpoint());
    }
}
