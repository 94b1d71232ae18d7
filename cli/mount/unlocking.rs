//! Getting the keys for a command that mounts or shares many datasets.

use std::cell::RefCell;
use std::collections::BTreeSet;

use cenote_store::{DatasetName, Pool};

use crate::context::Context;
use crate::failure::{About, Result};

/// How far a mount or share goes to get its key.
#[derive(Clone, Copy, PartialEq)]
pub enum KeyPolicy {
    /// It takes one that is loaded, or that another mount holds.
    AtHand,
    /// It reads the `keylocation` or asks, as other commands do.
    Obtain,
    /// The same, and the key stays loaded.
    Load,
}

/// Unlocks datasets, and asks for each secret at most once.
pub struct Unlocker<'a> {
    context: &'a Context,
    policy: KeyPolicy,
    /// The encryption roots whose secret could not be had, and is not asked for again.
    locked: RefCell<BTreeSet<DatasetName>>,
}

impl<'a> Unlocker<'a> {
    pub fn new(context: &'a Context, policy: KeyPolicy) -> Self {
        Self { context, policy, locked: RefCell::default() }
    }

    /// False if the dataset stays locked, and there is nothing new to say about that.
    pub fn unlock(&self, pool: &Pool, name: &DatasetName) -> Result<bool> {
        let Some(root) = pool.encryption_root(name)? else { return Ok(true) };
        if !pool.is_unlocked(&root)? && !pool.unlock_with_loaded_key(&root)? {
            let may_obtain = self.policy != KeyPolicy::AtHand || self.context.keys.given()?.is_some();
            if !may_obtain || !self.locked.borrow_mut().insert(root.clone()) {
                return Ok(false);
            }
            self.context.keys.unlock(pool, &root).about("load key for", &root)?;
        }
        if self.policy == KeyPolicy::Load {
            keep_key_loaded(pool, &root);
        }
        Ok(true)
    }
}

/// Loads the key of an unlocked encryption root. Where there is no keyring, its mounts still hold it.
pub fn keep_key_loaded(pool: &Pool, root: &DatasetName) {
    let _ =
        pool.is_key_loaded(root).and_then(|is_loaded| if is_loaded { Ok(()) } else { pool.load_key(root) });
}
