//! The errors of `zfs`, whose first lines scripts match.

use cenote_store::Condition::{self, *};

use crate::failure::{Exit, Failure, Parts};
use crate::text::escape;

/// The exit status of a failed `load-key`, `unload-key` or `change-key`.
const KEY_ERROR: u8 = 255;

/// Each row has cenote's verb, the library's condition, and what OpenZFS says, as in [`WORDINGS`].
#[rustfmt::skip]
const BY_CONDITION: &[(&str, Condition, &str)] = &[
    ("destroy", HasChildren, "{failed}: filesystem has children"),
    ("destroy", RootDataset, "{failed}: operation does not apply to pools"),
    ("destroy", HasClones, "{failed}: {kind} has dependent clones"),
    ("rollback to", HasClones, "{failed}: clones of previous snapshots exist"),
    ("destroy", Held, "cannot destroy snapshot {culprit}: dataset is busy"),
    ("destroy", NoSnapshotsMatch, "could not find any snapshots to destroy; check snapshot names."),
    ("rollback to", LaterSnapshots, "{failed}: more recent snapshots or bookmarks exist"),
    ("rollback to", LaterBookmarks, "{failed}: more recent snapshots or bookmarks exist"),
    ("promote", NotAClone, "{failed}: not a cloned filesystem"),
    ("rename", RenameIntoItself, "{failed}: New dataset name cannot be a descendant of current dataset name"),
    ("resume the send of", ResumedSnapshotGone, "cannot resume send: '{name}' used in the initial send no longer exists"),
    ("resume the send of", CorruptResumeToken, "cannot resume send: resume token is corrupt"),
    ("abort the receive into", NoPartialReceive, "'{name}' does not have any resumable receive state to abort"),
    ("receive", NeedsFullStream, "cannot receive incremental stream: destination '{quoted}' does not exist"),
    ("receive", DestinationChanged, "cannot receive incremental stream: destination {quoted} has been modified\nsince most recent snapshot"),
    ("receive", NoCommonSnapshot, "cannot receive incremental stream: most recent snapshot of {quoted} does not\nmatch incremental source"),
    ("receive", SnapshotReceivedAlready, "cannot restore to {quoted}: destination already exists"),
    ("receive", HoldsPartialReceive, "cannot receive incremental stream: destination {quoted} contains partially-complete state from \"zfs receive -s\"."),
    ("receive", EmptyStream, "cannot receive: failed to read from stream"),
    ("receive", NotAStream, "cannot receive: invalid stream (bad magic number)"),
    ("receive", TruncatedStream, "cannot receive new filesystem stream: checksum mismatch or incomplete stream."),
];

/// Each row has cenote's verb, some words of its cause, and what OpenZFS says. The first row that fits counts, and an
/// empty verb or cause fits all. In OpenZFS's text:
///
/// - `{failed}` is cenote's own `cannot VERB 'NAME'`, `{name}` is that name, and `{cause}` is its cause;
/// - `{culprit}` is what the cause is true of, and `{kind}` is `snapshot` or `filesystem`;
/// - `{quoted}` is the first name in the cause, and `{bracketed}` its first parenthesis.
#[rustfmt::skip]
const WORDINGS: &[(&str, &str, &str)] = &[
    ("load key for", "key already loaded", "Key load error: Key already loaded for '{name}'."),
    ("load key for", "wrong key", "Key load error: Incorrect key provided for '{name}'."),
    ("load key for", "it is not encrypted", "Key load error: '{name}' is not encrypted."),
    ("load key for", "uses the key of", "Key load error: Keys must be loaded for encryption root of '{name}' ({quoted})."),
    ("load key for", "no such file or directory", "Key load error: Failed to open key material file: No such file or directory"),
    ("load key for", "passphrase is too short", "Key load error: Passphrase too short (min 8)."),
    ("load key for", "", "Key load error: {cause}"),
    ("unload key for", "key already unloaded", "Key unload error: Key already unloaded for '{name}'."),
    ("unload key for", "is busy", "Key unload error: '{name}' is busy."),
    ("unload key for", "it is not encrypted", "Key unload error: '{name}' is not encrypted."),
    ("unload key for", "uses the key of", "Key unload error: Keys must be unloaded for encryption root of '{name}' ({quoted})."),
    ("unload key for", "", "Key unload error: {cause}"),
    ("change key for", "it is not encrypted", "Key change error: Dataset not encrypted."),
    ("change key for", "passphrase is too short", "Key change error: Passphrase too short (min 8)."),
    ("change key for", "", "Key change error: {cause}"),

    ("create", "parent does not exist", "{failed}: parent does not exist"),
    ("create", "cannot have datasets beneath it", "{failed}: parent is not a filesystem"),
    ("create", "passphrase is too short", "{failed}: Passphrase too short (min 8)."),
    ("create", "same pool", "{failed}: source and target pools differ"),
    ("create", "a sparse volume has", "{failed}: out of space"),
    ("create bookmark", "already exists", "{failed}: bookmark exists"),

    ("rename", "dataset already exists", "{failed}: dataset already exists"),
    ("rename", "parent does not exist", "{failed}: parent does not exist"),
    ("rename", "cannot leave that encryption root", "{failed}: cannot move encrypted child outside of its encryption root"),

    ("unmount", "is busy", "{failed}: pool or dataset is busy"),

    ("", "'keylocation' must be prompt, file:///path, or a path, not 'none'", "{failed}: keylocation must not be 'none' for encrypted datasets"),
    ("", "must be a multiple of volblocksize", "{failed}: 'volsize' must be a multiple of volume block size {bracketed}"),
    ("", "'mountpoint' must be", "{failed}: 'mountpoint' must be an absolute path, 'none', or 'legacy'"),
    ("set property for", "' is read-only", "{failed}: '{quoted}' is readonly"),
    ("", "is less than the space that is", "{failed}: size is less than current used or reserved space"),
    ("", "more than the space that is available", "{failed}: size is greater than available space"),
    ("", "cannot be set on a snapshot", "{failed}: this property can not be modified for snapshots"),
    ("", "does not apply to a volume", "{failed}: '{quoted}' does not apply to datasets of this type"),
    ("", "applies only to a volume", "{failed}: '{quoted}' does not apply to datasets of this type"),
    ("", "cannot be inherited", "'{quoted}' property cannot be inherited"),

    ("receive", "' exists", "cannot receive new filesystem stream: destination '{quoted}' exists"),
    ("receive", "its parent", "cannot open '{quoted}': dataset does not exist"),
    ("receive", "the stream is damaged", "cannot receive new filesystem stream: checksum mismatch or incomplete stream."),

    ("", "the pool is read-only", "{failed}: pool is read-only"),
    ("", "out of space", "{failed}: out of space"),
    ("", "' exceeded", "{failed}: out of space"),
    ("", "dataset is busy", "{failed}: dataset is busy"),
];

fn between(text: &str, opening: char, closing: char) -> &str {
    text.split_once(opening).and_then(|(_, rest)| rest.split_once(closing)).map_or("", |(inner, _)| inner)
}

/// Fills a wording in, in one pass, so that a name stays text whatever it holds.
fn fill(wording: &str, Parts { verb, name, culprit, cause }: Parts<'_>) -> String {
    let mut pieces = wording.split('{');
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.filter_map(|piece| piece.split_once('}')).fold(first, |line, (field, rest)| {
        let value = match field {
            "failed" => format!("cannot {verb} '{name}'"),
            "name" => name.into(),
            "culprit" => culprit.into(),
            "kind" => if name.contains('@') { "snapshot" } else { "filesystem" }.into(),
            "quoted" => between(cause, '\'', '\'').into(),
            "bracketed" => format!("({})", between(cause, '(', ')')),
            _ => cause.into(),
        };
        line + &escape(&value) + rest
    })
}

/// OpenZFS's words and exit status for a failure, where they differ from cenote's.
pub fn reword(failure: &Failure) -> Option<(String, u8)> {
    let parts = failure.parts();
    if failure.exit() == Exit::Usage {
        let is_of_list = parts.verb.is_empty() && parts.cause.contains("property '");
        return is_of_list
            .then(|| (format!("bad property list: {}", escape(parts.cause)), Exit::Usage as u8));
    }
    let fits = |(verb, cause, _): &&(&str, &str, &str)| {
        (verb.is_empty() || *verb == parts.verb) && parts.cause.contains(cause)
    };
    let known = BY_CONDITION.iter().find(|row| row.0 == parts.verb && Some(row.1) == failure.condition());
    let wording = known.map(|row| row.2).or_else(|| Some(WORDINGS.iter().find(fits)?.2));
    let wording = wording.filter(|_| failure.exit() < Exit::Interrupted)?;
    let line = fill(wording, parts);
    let status = if line.starts_with("Key ") { KEY_ERROR } else { Exit::Failure as u8 };
    // cenote's own words follow as advice, where they say more.
    let (is_news, advice) = (!line.to_lowercase().contains(&parts.cause.to_lowercase()), failure.advice());
    let more = is_news.then_some(parts.cause).into_iter().chain(advice);
    Some((more.fold(line, |text, more| text + "\n" + &escape(more)), status))
}
