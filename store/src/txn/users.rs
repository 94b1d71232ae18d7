//! Which datasets and snapshots this process has open, and for whom.
//!
//! Only the process that holds the write lock has any open for writing, so it need not ask others.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::format::ids::ObjectId;

/// Who has a dataset or snapshot open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum User {
    Mount,
    /// The NBD clients of a volume.
    Share,
    /// A [`Writer`](crate::Writer) of this process id.
    Writer(u32),
    /// A [`Volume`](crate::Volume) of this process id.
    Disk(u32),
    /// The server itself, to replay a log.
    Replay,
}

impl User {
    /// Whether it tells programs that their changes have succeeded before those are committed.
    pub(crate) fn is_served(self) -> bool {
        matches!(self, Self::Mount | Self::Share | Self::Disk(_))
    }
}

#[derive(Clone, Default)]
pub(crate) struct Users(Arc<Mutex<BTreeMap<ObjectId, Vec<User>>>>);

/// Lists a user for as long as it lives.
pub(crate) struct Registration(Users, ObjectId, User);

impl Users {
    pub(crate) fn register(&self, id: ObjectId, user: User) -> Registration {
        self.0.lock().entry(id).or_default().push(user);
        Registration(self.clone(), id, user)
    }

    pub(crate) fn of(&self, id: ObjectId) -> Vec<User> {
        self.0.lock().get(&id).cloned().unwrap_or_default()
    }

    pub(crate) fn all(&self) -> Vec<(ObjectId, User)> {
        self.0.lock().iter().flat_map(|(id, users)| users.iter().map(|user| (*id, *user))).collect()
    }
}

impl Registration {
    pub(crate) fn user(&self) -> User {
        self.2
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let Self(Users(all), id, own) = self;
        let mut all = all.lock();
        let users = all.entry(*id).or_default();
        users.iter().position(|user| user == own).map(|at| users.remove(at));
        if users.is_empty() {
            all.remove(id);
        }
    }
}
