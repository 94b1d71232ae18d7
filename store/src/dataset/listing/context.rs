//! What a listing is read from: the catalog, and the state of the pool that lies outside it.

use std::path::{Path, PathBuf};

use crate::dataset::accounting;
use crate::dataset::catalog::Catalog;
use crate::dataset::keyring::Unlocked;
use crate::format::ids::{KeyId, ObjectId};

/// What every entry of a listing is read from.
#[derive(Clone, Copy)]
pub(crate) struct Listing<'a> {
    pub catalog: Catalog<'a>,
    /// What is mounted. It is asked for only when a property depends on it.
    pub mounts: &'a dyn Fn() -> std::rc::Rc<[Mounted]>,
    pub unlocked: &'a Unlocked,
    pub free: accounting::Free,
    /// What every `mountpoint` is put beneath.
    pub alternate_root: Option<&'a Path>,
}

/// A dataset or snapshot that a server has mounted, or shares.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Mounted {
    pub id: ObjectId,
    /// The name that it was mounted under.
    pub name: String,
    /// Where it was mounted, in the namespace of whoever mounted it.
    #[serde(with = "crate::serial")]
    pub directory: PathBuf,
    /// The `st_dev` of its files.
    pub device: u64,
    /// The key that the server holds for it.
    pub key: Option<KeyId>,
    /// Whether the caller's namespace has it on a directory, which is then `directory`.
    pub is_here: bool,
    /// Set for a share, which has neither directory nor device.
    pub share: Option<Listening>,
}

impl Mounted {
    /// One that is nowhere yet.
    pub(crate) fn new(id: ObjectId, name: String) -> Self {
        Self { id, name, directory: PathBuf::new(), device: 0, key: None, is_here: false, share: None }
    }
}

/// Where a volume is shared.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Listening {
    pub uri: String,
    /// How many connections it has.
    pub clients: usize,
}
