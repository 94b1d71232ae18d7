//! The rules that keep a dataset in FIPS mode.
//!
//! Beneath a dataset with `fips=on` every dataset has it, and every slot of such a dataset's key has
//! an approved KDF. The one exception is the placeholder of a receive, which holds nothing.

use super::catalog::Catalog;
use super::property::{Native, Property};
use crate::format::catalog::Encryption;
use crate::format::ids::ObjectId;
use crate::format::slot::Slot;
use crate::format::{Cipher, Mode, Suite};
use crate::{DatasetName, Error, Result};

/// The mode of a dataset that is encrypted as given.
pub(crate) fn mode_of(encryption: Option<Encryption>) -> Mode {
    encryption.map_or(Mode::Standard, |encryption| encryption.suite.mode())
}

/// The suite of a cipher that was asked for, or why the mode does not admit it.
pub(crate) fn suite(cipher: Cipher, mode: Mode) -> Result<Suite> {
    Suite::new(cipher, mode).ok_or_else(|| {
        let part = if cipher == Cipher::Aes192Gcm { "a 192-bit key" } else { "CCM" };
        Property::from(Native::Encryption).invalid(format!(
            "cannot be {cipher} with fips=on, which does not admit {part}; use aes-256-gcm or aes-128-gcm"
        ))
    })
}

/// Refuses to have `name`, whose mode is `mode`, beneath `parent` unless it keeps to the parent's mode.
pub(crate) fn check_beneath(
    catalog: Catalog<'_>,
    parent: ObjectId,
    name: &DatasetName,
    mode: Mode,
) -> Result<()> {
    if mode == Mode::Fips || mode_of(catalog.dataset(parent)?.encryption) == Mode::Standard {
        return Ok(());
    }
    let parent = catalog.name_of(parent)?;
    Err(Error::refused(name, format!("'{parent}' has fips=on, so no dataset beneath it can have fips=off")))
}

/// Refuses slots that a key in `mode` cannot have.
pub(crate) fn check_slots<'a>(
    name: &DatasetName,
    mode: Mode,
    slots: impl IntoIterator<Item = &'a Slot>,
) -> Result<()> {
    match (slots.into_iter().all(|slot| slot.header.kdf.suits(mode)), mode) {
        (true, _) => Ok(()),
        (false, Mode::Fips) => Err(Error::refused(name, "it has fips=on, which admits no Argon2id key slot")),
        (false, Mode::Standard) => Err(Error::refused(name, "a PBKDF2 key slot needs fips=on")),
    }
}
