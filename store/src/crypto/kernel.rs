//! Loaded keys: master keys that the kernel keeps in its memory between commands.

use linux_keyutils::{Key, KeyError, KeyPermissionsBuilder, KeyRing, KeyRingIdentifier, Permission};

use super::MasterKey;
use crate::format::ids::{Guid, KeyId};
use crate::{Error, Result};

/// Far more than the kernel lets an ordinary user have.
const MAX_KEYS: usize = 1 << 16;

/// Which of the kernel's keyrings holds loaded keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KernelKeyring {
    /// The user's, which all their processes share until the machine stops.
    User,
    /// The login session's, which ends with it. In a login that has none, no key can be loaded.
    Session,
}

/// The loaded keys of one pool.
#[derive(Clone, Copy)]
pub(crate) struct Loaded {
    pub keyring: KernelKeyring,
    pub pool: Guid,
}

fn failure(error: KeyError) -> Error {
    let reason = match error {
        KeyError::QuotaExceeded => "this user's quota of keys is used up".into(),
        KeyError::PermissionDenied | KeyError::AccessDenied | KeyError::Unknown(libc::ENOSYS) => {
            "it is blocked, as it is in many containers".into()
        }
        other => other.to_string(),
    };
    Error::NoKeyring { reason }
}

impl Loaded {
    fn ring(self) -> Result<KeyRing> {
        let id = match self.keyring {
            KernelKeyring::User => KeyRingIdentifier::User,
            KernelKeyring::Session => KeyRingIdentifier::Session,
        };
        // A session keyring that was made now would end with this process.
        KeyRing::from_special_id(id, false).map_err(failure)
    }

    /// The keyring to load a key into. It fails if the key would last longer there
    /// than the user has asked for.
    fn ring_to_load(self) -> Result<KeyRing> {
        let ring = self.ring()?;
        // A process without a session keyring is given `_uid_ses.UID`, which all logins of the user share.
        if self.keyring == KernelKeyring::Session
            && ring.metadata().map_err(failure)?.get_description().starts_with("_uid")
        {
            let reason = "this login has no session keyring, so the key would outlive it (pam_keyinit or 'keyctl session' makes one)";
            return Err(Error::NoKeyring { reason: reason.into() });
        }
        Ok(ring)
    }

    /// Checks that a key can be loaded.
    pub(crate) fn check(self) -> Result<()> {
        self.ring_to_load().map(drop)
    }

    fn prefix(self) -> String {
        format!("cenote:{}:", self.pool.number())
    }

    fn description(self, key: KeyId) -> String {
        format!("{}{:032x}", self.prefix(), u128::from_be_bytes(key.0))
    }

    fn find(self, key: KeyId) -> Option<Key> {
        self.ring().ok()?.search(&self.description(key)).ok()
    }

    pub(crate) fn get(self, key: KeyId) -> Option<MasterKey> {
        let (found, mut master) = (self.find(key)?, MasterKey::blank());
        (found.read(&mut master.0[..]) == Ok(master.0.len()) && master.id() == key).then_some(master)
    }

    pub(crate) fn insert(self, master: &MasterKey) -> Result<()> {
        let ring = self.ring_to_load()?;
        // A new key is open to whoever inherits its keyring, as another user does through `su`.
        // So it starts where no other process can see it, and moves once only its owner may read it.
        let private = KeyRing::from_special_id(KeyRingIdentifier::Thread, true).map_err(failure)?;
        let key = private.add_key(&self.description(master.id()), &master.0[..]).map_err(failure)?;
        let linked = key
            .set_perms(KeyPermissionsBuilder::builder().user(Permission::ALL).build())
            .map_err(failure)
            .and_then(|()| ring.link_key(key).map_err(failure));
        private.unlink_key(key).map_err(failure).and(linked)
    }

    /// False if it was not loaded.
    pub(crate) fn remove(self, key: KeyId) -> Result<bool> {
        self.ring()?;
        Ok(self.find(key).map(|found| found.invalidate()).transpose().map_err(failure)?.is_some())
    }

    /// The keys that are loaded. Without a keyring there are none.
    pub(crate) fn ids(self) -> Vec<KeyId> {
        let Some(links) = self.ring().ok().and_then(|ring| ring.get_links(MAX_KEYS).ok()) else {
            return Vec::new();
        };
        let id = |key: Key| {
            let metadata = key.metadata().ok()?;
            let digits = metadata.get_description().strip_prefix(&self.prefix())?;
            Some(KeyId(u128::from_str_radix(digits, 16).ok()?.to_be_bytes()))
        };
        links.iter().filter_map(|link| id(link.as_key()?)).collect()
    }
}
