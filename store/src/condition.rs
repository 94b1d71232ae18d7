//! Telling apart the errors that share a variant, and saying what would get past each.
//!
//! [`Error::Refused`](crate::Error::Refused) and its like hold only a text, and their fields cannot grow without
//! breaking the programs that match them. So one table gives each condition its text: the code that raises a
//! condition fills that in, and [`Condition::find`] reads it back. This also survives the trip from a pool's server.

use std::fmt::Display;

/// What a caller can do to get past an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Remedy {
    /// Call again later.
    Retry,
    /// Call again with `force`, or use [`Pool::force_set`](crate::Pool::force_set). That discards what is in the way.
    Force,
    /// Call again with the option `recursive`.
    Recurse,
    /// Call again with the option `parents`.
    CreateParents,
    /// Call again with [`DestroyOptions::dependents`](crate::DestroyOptions::dependents), or promote a clone.
    DestroyClones,
    /// Call again with [`ReceiveOptions::prune`](crate::ReceiveOptions::prune).
    Prune,
    /// Use [`Pool::unlock`](crate::Pool::unlock), with the right secret.
    Unlock,
    /// Remove files or snapshots, or raise a limit.
    FreeSpace,
    /// Use [`Pool::release`](crate::Pool::release).
    Release,
    /// End the mount.
    Unmount,
    /// End the NBD share.
    Unshare,
    /// Send the rest of the stream, or use [`Pool::abort_receive`](crate::Pool::abort_receive).
    FinishReceive,
    /// Use [`Pool::abort_receive`](crate::Pool::abort_receive) if the receive was resumable, and start again.
    AbortReceive,
    /// Use [`Pool::recrypt`](crate::Pool::recrypt) with no options, and then
    /// [`Pool::erase_after_recrypt`](crate::Pool::erase_after_recrypt).
    FinishRecrypt,
    /// Use [`Pool::abandon_recrypt`](crate::Pool::abandon_recrypt), and start again.
    AbandonRecrypt,
    /// Use [`Pool::replace`](crate::Pool::replace).
    Replace,
    /// Use [`Pool::resilver`](crate::Pool::resilver).
    Resilver,
    /// Use [`Pool::scrub`](crate::Pool::scrub).
    Scrub,
    /// Use [`Pool::sync`](crate::Pool::sync), once the bucket can be reached.
    Sync,
}

macro_rules! conditions {
    ($($name:ident $(=> $remedy:ident)?: $text:literal,)*) => {
        /// Which refusal an error is, where its variant covers many. From [`Error::condition`](crate::Error::condition).
        ///
        /// Each is documented by how its message ends. A `{}` there is one of the error's [details](crate::Error::details).
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Condition {
            $(#[doc = $text] $name,)*
        }

        impl Condition {
            const ALL: &[Self] = &[$(Self::$name),*];

            pub(crate) const fn text(self) -> &'static str {
                match self {
                    $(Self::$name => $text,)*
                }
            }

            /// What gets past it, if there is one thing that does.
            pub fn remedy(self) -> Option<Remedy> {
                match self {
                    $($(Self::$name => Some(Remedy::$remedy),)?)*
                    _ => None,
                }
            }
        }
    };
}

conditions! {
    // Datasets and snapshots
    HasChildren => Recurse: "filesystem has children, such as '{}'",
    RootDataset => Recurse: "it is the pool's root dataset, which is destroyed only with the pool",
    LaterSnapshots => Recurse: "more recent snapshots exist, such as '{}'",
    LaterBookmarks => Recurse: "more recent bookmarks exist, such as '{}'",
    HasClones => DestroyClones: "snapshot has dependent clones, such as '{}'",
    Held => Release: "dataset is busy: it has the hold '{}'; release that first",
    NoSnapshotsMatch: "could not find any snapshots to destroy; check snapshot names",
    TagExists: "tag already exists on this dataset",
    NoSuchTag: "no such tag on this dataset",
    BookmarkExists: "bookmark already exists",
    NotAClone: "it is not a clone",
    RenameIntoItself: "the new name lies within the dataset itself",
    VolumeShrinks => Force: "is less than the present {}",
    NotAVolume: "it is not a volume; mount it instead",
    ReplacedMeanwhile => Retry: "it was replaced in the meantime; try again",
    ParentReplacedMeanwhile => Retry: "its parent was replaced in the meantime; try again",

    // Copies
    NeedsRecursion => Recurse: "it is a directory, and the copy is not recursive",
    ImageClobbers: "an image always replaces what a volume holds",

    // Mounts, shares and writers
    Mounted => Unmount: "is mounted; unmount it first",
    Shared => Unshare: "is shared; unshare it first",
    BeingWritten => Retry: "is being copied into, or changed, by process {}",
    VolumeOpen => Retry: "is open as a disk in process {}",
    WouldDeadlock => Retry: "the call would wait for a writer or volume that this process has left open; finish that first",
    NotMounted: "it is not mounted",
    ReplayingLog => Retry: "is having its log replayed; try again",
    AlreadyMounted: "it is already mounted",
    NotShared: "not currently shared",
    CannotMount: "'canmount' property is set to 'off'",
    DeadMount => Unmount: "is a mount whose server has died",
    MountInUse => Retry: "a program has a file open in it, or is working in it",
    ServerOutOfReach: "its server cannot be reached, so nothing would show whether its writes are kept",
    UnknownMountOption: "is not a mount option",
    NeedsTls: "NBD carries cleartext, so beyond loopback it needs TLS",
    LossesListed: "the pool's health lists the files, and the cause",
    PoolInUse => Unmount: "pool is busy: a dataset is mounted, shared or being copied into",
    PoolFileInUse => Retry: "pool is busy: another command is using its file",

    // Keys
    NotEncrypted: "it is not encrypted",
    NeedsEncryption: "applies only to an encrypted dataset, and no encryption is asked for",
    SetWithKey: "is set with the key, at creation or when the key is changed",
    SlotsFull: "all {} key slots are in use",
    LastSlot: "it is the last key slot; add another first",
    SameSecret: "the new secret is the same as the old one",
    SecretInUse: "the new secret already opens one of its slots",
    KeyHeldByMount => Unmount: "the mount of '{}' holds its key; unmount that first",
    KeyHeldByShare => Unshare: "the share of '{}' holds its key; unshare that first",

    // Re-encryption
    BeingRecrypted => FinishRecrypt: "'{}' is being re-encrypted, as part of '{}'",
    RecryptUnfinished => FinishRecrypt: "a recrypt of '{}' with other settings is unfinished",
    RecryptAwaitsErasure => FinishRecrypt: "'{}' is re-encrypted already, and its old blocks remain to be erased",
    ParentKeyChanged => AbandonRecrypt: "its parent's key has changed in the meantime",
    RecryptDuringReceive => FinishReceive: "'{}' has a partial receive; finish it",
    KeySettingWithInherit: "cannot be given when the parent's key is taken",
    FipsUnlikeParent: "must be as in the parent whose key is taken",
    PlainWithInherit: "the parent's key cannot be taken with encryption=off",
    NoEncryptedParent: "it has no encrypted parent",
    LeavesFips: "it has fips=on, and its parent's key has not",
    NothingToRecrypt: "it is not encrypted, and no encryption is asked for",

    // Sending and receiving
    DestinationExists => Force: "destination '{}' exists",
    DestinationChanged => Force: "destination '{}' {} the incremental source '{}'",
    DestinationHasClones: "a snapshot after '{}' has dependent clones, such as '{}'; destroy that",
    DestinationHasStaleClones => Prune: "a snapshot after '{}' has dependent clones, such as '{}', which the sender may have destroyed",
    NameTaken: "'{}' exists, and is not the sender's dataset of that name; rename it",
    NameTakenByStray => Prune: "'{}' exists, and is not the sender's dataset of that name; rename it, or prune it",
    NoCommonSnapshot: "'{}' does not have the snapshot that is the incremental source; {}",
    NeedsFullStream: "destination '{}' does not exist, and the stream is incremental; receive a full stream first",
    SnapshotReceivedAlready: "destination snapshot '{}' already exists; send a later one, or rename it",
    PlainStreamUnderEncryption: "the stream is not encrypted, and '{}' is",
    HoldsPartialReceive => FinishReceive: "holds the partial state of a resumable receive",
    PartlyReceived => FinishReceive: "'{}' is only partly received",
    AwaitsStream => FinishReceive: "'{}' is only partly received; receive its stream again",
    NoPartialReceive: "it has no resumable receive state to abort",
    ChangedDuringReceive => AbortReceive: "the destination was changed during the receive; start again",
    RecordNotKept => AbortReceive: "a record that came earlier in the stream could not be kept; send the stream again",
    ResumedSnapshotGone => AbortReceive: "the snapshot that was being sent no longer exists",
    CorruptResumeToken: "the resume token is corrupt; get it again from receive_resume_token",
    DescendantLacksSnapshot: "snapshot '{}@{}' does not exist, and a recursive send needs it",
    EmptyStream: "the stream is empty; check that the sender ran",
    NotAStream: "the input is not a cenote stream",
    TruncatedStream => Retry: "the stream is truncated; send it again",
    DamagedStream => Retry: "the stream is damaged: checksum mismatch in the frame at byte {}; send it again",
    MalformedStream: "the stream has an invalid {}",

    // Members
    NotAMember: "is not a member of '{}'",
    MemberOfAnotherPool => Force: "is not empty: it is a member of the pool '{}'",
    FormerMember => Force: "is not empty: it is or was a member of '{}', and may hold changes of its own",
    OnlyMember => Replace: "is the only member",
    NotACopy => Replace: "is no copy of another member",
    RaidzIsFixed => Replace: "a raidz group keeps its number of members",
    MemberOverwritten => Replace: "no longer holds that member",
    BeingReplaced => Resilver: "is part of a replacement that is under way",
    AwaitsRecount => Scrub: "damaged data was removed, and its space awaits a scrub",

    // Buckets
    NotInBucket: "the pool is not in a bucket",
    BucketHasNoMembers: "a pool in a bucket has no other members",
    BucketHasNoMirror: "it has no mirror to split",
    OwnedByAnotherHost => Force: "the pool is in use by the host '{}', which has not exported it",
    TakenOver => Force: "another host has taken the pool over, and this one has changes that were never published; copy them out",
    ExportLosesChanges => Force: "its cache has changes that the bucket lacks; copy them out",
    CacheUnpublished => Sync: "its cache has unpublished changes",
    Unpublished => Sync: "{}; {} will wait in the cache",
    Exported: "the pool has been exported; import it again",

    // Limits
    FeatureLeftOut: "the program was built without the '{}' feature of cenote-store",
    KeyChangesWaiting: "the number of key changes that wait for an unlock is over the limit of 256",
}

/// A condition that has been found at the end of a message.
#[doc(hidden)]
pub struct Found<'a> {
    pub condition: Condition,
    /// The part of the message before it.
    pub before: &'a str,
    pub details: Vec<&'a str>,
}

impl Condition {
    /// Its text, with a detail for each `{}`.
    pub(crate) fn with(self, details: &[&dyn Display]) -> String {
        debug_assert_eq!(self.text().matches("{}").count(), details.len(), "{self:?}");
        let details = details.iter().map(ToString::to_string).chain([String::new()]);
        self.text().split("{}").zip(details).flat_map(|(words, detail)| [words.into(), detail]).collect()
    }

    /// The condition that a message ends with. A report's texts have conditions too.
    #[doc(hidden)]
    pub fn find(message: &str) -> Option<Found<'_>> {
        // A text that ends in a detail takes whatever follows it, so the others go first.
        let (open, closed): (Vec<Self>, _) = Self::ALL.iter().partition(|it| it.text().ends_with("{}"));
        closed.into_iter().chain(open).find_map(|condition| condition.read(message))
    }

    fn read(self, message: &str) -> Option<Found<'_>> {
        let mut words = self.text().rsplit("{}");
        let (mut before, mut details) = (message.strip_suffix(words.next()?)?, Vec::new());
        for words in words {
            let (rest, detail) = if words.is_empty() { ("", before) } else { before.rsplit_once(words)? };
            details.insert(0, detail);
            before = rest;
        }
        Some(Found { condition: self, before, details })
    }
}

#[test]
fn every_condition_is_read_back_with_its_details() {
    for &condition in Condition::ALL {
        let details = &["tank/a b", "12", "x"][..condition.text().matches("{}").count()];
        let message = condition.with(&details.iter().map(|it| it as &dyn Display).collect::<Vec<_>>());
        let found = Condition::find(&message).unwrap();
        assert_eq!((found.condition, found.before), (condition, ""));
        assert_eq!(found.details, details);
    }
    assert!(Condition::find("out of space").is_none());
}
