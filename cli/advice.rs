//! The flags and commands that get past the library's errors, which themselves name none.

use cenote_store::Condition::{self, *};
use cenote_store::Error;

/// What follows the library's words for a condition.
#[rustfmt::skip]
const ADVICE: &[(Condition, &str)] = &[
    (HasChildren, "; use -r to destroy them too"),
    (LaterSnapshots, "; use -r to destroy them"),
    (LaterBookmarks, "; use -r to destroy them"),
    (HasClones, "; use -R to destroy them too, or promote one"),
    (VolumeShrinks, "; use -f to discard the volume's end"),
    (ImageClobbers, "; leave out -n"),
    (DeadMount, "; use 'cenote unmount' on it first"),
    (ServerOutOfReach, "; name its pool with --pool"),
    (UnknownMountOption, "; see 'cenote mount --help'"),
    (NeedsTls, "; use --tls"),
    (SlotsFull, "; free one with remove-key"),
    (LastSlot, ", or use change-key"),
    (RecryptUnfinished, "; run that again, or abandon it with -A"),
    (ParentKeyChanged, "; abandon this with -A, and start again"),
    (RecryptDuringReceive, ", or discard it with 'receive -A'"),
    (NoEncryptedParent, "; to store it in clear, use -o encryption=off"),
    (LeavesFips, "; to leave the mode, add -o fips=off"),
    (DestinationExists, "; use -F to overwrite it"),
    (DestinationChanged, "; use -F to roll back to that"),
    (PlainStreamUnderEncryption, "; use -o encryption=off to store it in clear there"),
    (PartlyReceived, "; resume with 'send -t', or discard it with 'receive -A'"),
    (AwaitsStream, ", or discard it with 'receive -A'"),
    (ChangedDuringReceive, ", after 'receive -A' if -s was used"),
    (RecordNotKept, ", after 'receive -A' if -s was used"),
    (ResumedSnapshotGone, "; discard the partial state with 'receive -A'"),
    (NotAStream, "; give it the output of 'cenote send', unchanged"),
    (TruncatedStream, ", or resume it if it was received with -s"),
    (MalformedStream, "; make it again with 'cenote send'"),
    (NotAMember, "; 'cenote pool status' lists them"),
    (MemberOfAnotherPool, "; use -f to overwrite it"),
    (FormerMember, "; use 'cenote pool import' to bring it back, or -f to overwrite it"),
    (OnlyMember, "; use 'cenote pool replace'"),
    (NotACopy, "; use 'cenote pool replace'"),
    (RaidzIsFixed, "; use 'cenote pool replace'"),
    (MemberOverwritten, "; use 'cenote pool replace'"),
    (BeingReplaced, "; finish that with 'cenote pool resilver', or detach its new member"),
    (BucketHasNoMembers, "; use 'send' to copy it"),
    (BucketHasNoMirror, "; use 'cenote send' to copy it"),
    (OwnedByAnotherHost, "; use -f to take it over, or -o readonly=on to read it"),
    (TakenOver, ", and use -f to drop them"),
    (ExportLosesChanges, ", and use -f to drop them"),
    (CacheUnpublished, "; run 'cenote pool sync' before moving that"),
    (Unpublished, " for 'cenote pool sync'"),
];

/// What takes the place of the library's words. `{0}` and `{1}` are the condition's details.
#[rustfmt::skip]
const REWORDINGS: &[(Condition, &str)] = &[
    (RootDataset, "it is the pool's root dataset; use -r to destroy all beneath it, or 'pool destroy'"),
    (NeedsRecursion, "it is a directory; use -r to copy it"),
    (LossesListed, "'cenote pool status' lists the files, and the cause"),
    (NeedsEncryption, "applies only to an encrypted dataset; add -o encryption=on"),
    (SetWithKey, "is set with the key, at creation or by change-key"),
    (BeingRecrypted, "'{0}' is being re-encrypted; if that was cut short, finish it with 'recrypt {1}', or abandon it with -A"),
    (RecryptAwaitsErasure, "it is re-encrypted already; 'recrypt {0}' erases the old blocks"),
    (KeySettingWithInherit, "cannot be given with -i, which takes the parent's key"),
    (FipsUnlikeParent, "must be as in the parent with -i, which takes its key"),
    (PlainWithInherit, "-i cannot be given with encryption=off"),
    (NothingToRecrypt, "it is not encrypted; to encrypt it, use -o encryption=on, or -i"),
    (DestinationHasStaleClones, "a snapshot after '{0}' has dependent clones, such as '{1}'; destroy that, or if the sender has done so, add --prune"),
    (NameTakenByStray, "'{0}' exists, and is not the sender's dataset of that name; rename it, or have --prune destroy it"),
    (HoldsPartialReceive, "holds the partial state of a 'receive -s'; resume that with 'send -t', or discard it with 'receive -A'"),
    (DescendantLacksSnapshot, "snapshot '{0}@{1}' does not exist; take snapshots to replicate with 'snapshot -r'"),
    (AwaitsRecount, "damaged data was removed, and its space awaits 'pool scrub'"),
    (KeyChangesWaiting, "the number of key changes that wait for an unlock ('load-key -n' is one) is over the limit of 256"),
];

/// A text from the library, such as a reason in a report, with the advice for its condition.
pub fn advised(message: &str) -> String {
    let Some(found) = Condition::find(message) else { return message.into() };
    let row =
        |table: &[(Condition, &'static str)]| Some(table.iter().find(|row| row.0 == found.condition)?.1);
    let Some(wording) = row(REWORDINGS) else { return [message, row(ADVICE).unwrap_or_default()].concat() };
    let detail = |piece| match piece {
        "0" => found.details[0],
        "1" => found.details[1],
        words => words,
    };
    [found.before].into_iter().chain(wording.split(['{', '}']).map(detail)).collect()
}

/// An error's text, with its advice.
pub fn cause(error: &Error) -> String {
    let advice = match error {
        Error::NotEmpty { .. } => "use -f to overwrite it",
        Error::NoSuchParent { .. } => "use -p to create it",
        Error::NoKeyring { .. } => "give each command --key-file instead",
        Error::Diverged { .. } => {
            "move one aside, copy out what you need of it with --pool, and then overwrite it with 'cenote pool replace -f'"
        }
        _ => return advised(&error.to_string()),
    };
    format!("{error}; {advice}")
}
