//! What a caller can ask of a send or a receive, and what a receive tells of its work.

use serde::{Deserialize, Serialize};

use crate::dataset::property::Native;
use crate::dataset::settings;
use crate::{DatasetName, Error, Name, Property, Result, Setting, SnapshotName};

/// What is sent along with a snapshot.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SendOptions {
    /// An earlier snapshot or bookmark that the receiver has. Only what has changed since is sent.
    pub from: Option<Name>,
    /// Send the snapshots between `from` and this one too.
    pub intermediates: bool,
    /// Send descendants and properties too, and without `from` all earlier snapshots.
    pub replicate: bool,
    /// Send the properties that are set on the dataset and the snapshot.
    pub properties: bool,
    /// Send properties, and of a dataset that was received, those that it received and not its local ones.
    pub received_properties: bool,
    /// Send the snapshots' holds.
    pub holds: bool,
    /// With `replicate`, descendants to leave out, with all beneath them.
    pub excluded: Vec<DatasetName>,
    /// With `replicate`, leave out a descendant that lacks the snapshot, with all beneath it.
    pub skip_missing: bool,
}

/// How the name of what is received follows from the target's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Naming {
    /// It is the target.
    #[default]
    Exact,
    /// The sender's name, without its pool, is added to the target's. Missing datasets in between are made.
    WithoutPool,
    /// The last component of the sender's name is added to the target's.
    LastComponent,
}

/// How a stream is received.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ReceiveOptions {
    /// Discard what the target has become since the base of an increment, later
    /// snapshots included; or let a full stream replace a plain dataset that has no snapshot.
    pub force: bool,
    /// After a recursive stream, destroy the datasets and snapshots within the target that the sender does not
    /// have, unless they are held. Any other stream is received as without this.
    pub prune: bool,
    /// If the stream is cut, keep what has arrived, for [`Pool::resume_send`](crate::Pool::resume_send).
    pub resumable: bool,
    /// Verify the whole stream, report what receiving it would do, and change nothing.
    pub dry_run: bool,
    /// Place none of the stream's holds.
    pub skip_holds: bool,
    /// Where beneath the target the stream goes.
    pub naming: Naming,
    /// Properties to set on the target, in the place of the stream's.
    pub settings: Vec<Setting>,
    /// Properties not to take from the stream.
    pub excluded: Vec<Property>,
}

/// Something that a receive has done, or in a dry run would do.
#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's text names its fields")]
pub enum ReceiveEvent {
    /// The sender's snapshot `source` has arrived as `name`, and is durable.
    Received { source: SnapshotName, name: SnapshotName, is_incremental: bool },
    /// A dataset or snapshot has followed the sender's from the name `old` to `new`.
    Renamed { old: Name, new: Name },
    /// The sender has given the name `old` to something else, so what had it here is now called `new`.
    SetAside { old: Name, new: Name },
    /// The clone `name` has been promoted, as at the sender.
    Promoted { name: DatasetName },
    /// `name` has been pruned. A dry run also reports the snapshots that forcing would roll back.
    Destroyed { name: Name },
    /// `name` is not at the sender, and has not been pruned, for `reason`.
    Kept { name: Name, reason: String },
    /// As `Kept`, and `name` would have been pruned if the file systems that have a `mountpoint` were not mounted.
    KeptByMount { name: Name, reason: String },
    /// The stream is older than the replica `name`, or starts from a snapshot that this lacks. So the
    /// sender's names, promotions and clearing of properties have not been followed, and nothing is pruned.
    Outdated { name: DatasetName },
    /// Pruning was asked for, but the stream into `name` does not list the sender's datasets.
    Unprunable { name: DatasetName },
    /// The dataset `name` has not been brought up to date, because of `error`. The others still are.
    Failed { name: String, error: Error },
}

pub(super) const NEVER_REKEYS: &str =
    "cannot be changed by receive, which stores the blocks as they were sent; use recrypt afterwards";

impl ReceiveOptions {
    pub(crate) fn check(&self) -> Result<()> {
        settings::check_distinct(&self.settings)?;
        for setting in &self.settings {
            if self.excluded.contains(&setting.property) {
                return Err(setting.property.invalid("cannot be both set and excluded"));
            } else if setting.is_about_keys()
                && setting.native() != Some(Native::KeyLocation)
                && !is_encryption_off(setting)
            {
                return Err(setting.property.invalid(NEVER_REKEYS));
            } else if matches!(setting.native(), Some(Native::VolSize | Native::VolBlockSize)) {
                return Err(setting
                    .property
                    .invalid("comes with the stream, and cannot be changed by receive"));
            }
        }
        let fixed = [Native::Encryption, Native::Fips].map(Property::from);
        fixed.iter().find(|it| self.excluded.contains(it)).map_or(Ok(()), |it| Err(it.invalid(NEVER_REKEYS)))
    }

    pub(super) fn allows_plain(&self) -> bool {
        self.settings.iter().any(is_encryption_off)
    }
}

fn is_encryption_off(setting: &Setting) -> bool {
    setting.native() == Some(Native::Encryption) && setting.value == "off"
}
