//! The changes to a pool, as requests that can be sent to its server.
//!
//! A public method prepares what needs a secret or a host file, and names the rest as an [`Operation`].

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use super::growth::Shape;
use crate::dataset::property::Native;
use crate::format::catalog::Encryption;
use crate::format::ids::{Guid, KeyId, ObjectId};
use crate::format::recrypt::Goal;
use crate::format::slot::{Slot, SlotSet};
use crate::send::Handover;
use crate::user::UserIds;
use crate::{
    BookmarkName, DatasetName, DatasetOptions, DestroyOptions, Name, Property, ReceiveOptions, ScrubOptions,
    Setting, SnapshotName, SnapshotSelector,
};

#[derive(Serialize, Deserialize)]
pub(super) enum Operation {
    Create {
        name: DatasetName,
        options: DatasetOptions,
        new_key: Option<SlotSet>,
    },
    Rename {
        old: Name,
        new: Name,
        parents: bool,
        recursive: bool,
    },
    Set {
        name: Name,
        settings: Vec<Setting>,
        may_shrink: bool,
    },
    Inherit {
        name: Name,
        property: Property,
        recursive: bool,
        to_received: bool,
    },
    Snapshot {
        names: Vec<SnapshotName>,
        recursive: bool,
        settings: Vec<Setting>,
    },
    Destroy {
        name: DatasetName,
        snapshots: Option<Vec<SnapshotSelector>>,
        options: DestroyOptions,
    },
    Rollback {
        name: SnapshotName,
        options: DestroyOptions,
    },
    Clone {
        origin: SnapshotName,
        name: DatasetName,
        options: DatasetOptions,
    },
    Promote {
        name: DatasetName,
    },
    Hold {
        tag: String,
        name: SnapshotName,
        recursive: bool,
    },
    Release {
        tag: String,
        name: SnapshotName,
        recursive: bool,
    },
    Bookmark {
        source: Name,
        name: BookmarkName,
    },
    DestroyBookmark {
        name: BookmarkName,
    },
    /// Brings a dataset's committed tree up to date with its mount, or with its log.
    Commit {
        dataset: ObjectId,
        /// Whether the log may be one that a crash has left, which takes the key.
        may_replay: bool,
    },
    EditSlots {
        name: DatasetName,
        key: KeyId,
        edit: SlotEdit,
        command: String,
    },
    AdoptSlots {
        key: KeyId,
        opened: Slot,
    },
    RestoreKey {
        name: DatasetName,
        sets: Vec<SlotSet>,
    },
    SetSize {
        size: Option<u64>,
    },
    SetCacheSize {
        bytes: u64,
    },
    SetSyncsToBucket {
        is_on: bool,
    },
    Sync,
    Trim,
    ClearErrors,
    Check,
    Scrub {
        options: ScrubOptions,
    },
    Resilver,
    AddMember {
        purpose: Purpose,
        old: Guid,
        path: OsString,
        force: bool,
    },
    RemoveMember {
        member: Guid,
    },
    /// Its files are the members at `paths`.
    AddGroups {
        shapes: Vec<Shape>,
        paths: Vec<OsString>,
        force: bool,
    },
    SetOffline {
        member: Guid,
        is_offline: bool,
    },
    Split {
        new: DatasetName,
        members: Vec<Guid>,
    },
    Recrypt(Box<RecryptJob>),
    EraseAfterRecrypt {
        top: ObjectId,
    },
    AbandonRecrypt {
        name: DatasetName,
        top: ObjectId,
    },
    Receive {
        target: Name,
        options: ReceiveOptions,
        handover: Box<Handover>,
    },
    AbortReceive {
        name: DatasetName,
    },
    ClearMemberErrors {
        member: Guid,
    },
}

/// An operation, with the paths of the members whose descriptors come first among the call's files,
/// and the client's user and group.
#[derive(Serialize, Deserialize)]
pub(super) struct Envelope<T>(pub T, pub Vec<OsString>, pub UserIds);

impl Operation {
    /// Whether the handle's keys go with it. A server keeps them only until it has answered.
    pub(super) fn needs_keys(&self) -> bool {
        match self {
            Self::Rename { parents, .. } | Self::Clone { options: DatasetOptions { parents, .. }, .. } => {
                *parents
            }
            Self::Scrub { options } => options.decrypt,
            Self::Set { settings, .. } => settings.iter().any(Setting::is_resize),
            Self::Create { .. }
            | Self::Snapshot { .. }
            | Self::Commit { may_replay: true, .. }
            | Self::EditSlots { .. }
            | Self::AdoptSlots { .. }
            | Self::Recrypt(_) => true,
            _ => false,
        }
    }

    /// Whether it is refused or allowed by how much space is free.
    pub(super) fn weighs_free_space(&self) -> bool {
        match self {
            Self::Set { settings, .. } | Self::Create { options: DatasetOptions { settings, .. }, .. } => {
                use Native::{Copies, Quota, RefQuota, RefReservation, Reservation, VolSize};
                let mut natives = settings.iter().filter_map(Setting::native);
                natives.any(|it| {
                    matches!(it, Copies | Quota | RefQuota | Reservation | RefReservation | VolSize)
                })
            }
            _ => matches!(self, Self::Receive { .. } | Self::Recrypt(_)),
        }
    }

    /// Whether it needs members that have come back, which the server may not have open.
    pub(super) fn needs_members(&self) -> bool {
        matches!(
            self,
            Self::Scrub { .. } | Self::Resilver | Self::AddMember { .. } | Self::RemoveMember { .. }
        )
    }
}

/// What a new member is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    Attach,
    Replace,
}

/// A change to the slots of a key. A new slot has been wrapped already.
#[derive(Serialize, Deserialize)]
pub(super) enum SlotEdit {
    /// Puts `new` in the place of the `old` ones, and stores its location if it has one.
    Replace {
        old: Vec<Slot>,
        new: Slot,
        location: Option<String>,
    },
    Add(Slot),
    Remove(Slot),
}

/// A `recrypt` whose keys are unlocked.
#[derive(Serialize, Deserialize)]
pub(super) struct RecryptJob {
    pub name: DatasetName,
    pub top: ObjectId,
    pub before: Option<Encryption>,
    pub goal: Goal,
    /// The slots of a new master key, unless the pool has them already.
    pub new_key: Option<SlotSet>,
    /// The options as they would be typed.
    pub options: String,
}
