//! The TLS credentials of a share, in the directory layout that qemu uses.

use std::path::Path;

use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::{Error, Result};

pub(super) const AUTHORITIES: &str = "ca-cert.pem";
pub(super) const REVOCATIONS: &str = "ca-crl.pem";
pub(super) const CERTIFICATE: &str = "server-cert.pem";
pub(super) const KEY: &str = "server-key.pem";

/// The contents of those files. Whoever asks for a share reads them, so that the server opens no file of a user's.
#[derive(Serialize, Deserialize)]
pub(crate) struct Credentials {
    pub(super) authorities: Vec<u8>,
    pub(super) revocations: Option<Vec<u8>>,
    pub(super) certificate: Vec<u8>,
    pub(super) key: Zeroizing<Vec<u8>>,
}

pub(super) fn unusable(file: impl std::fmt::Display, cause: impl std::fmt::Display) -> Error {
    Error::refused(&file, format!("cannot use '{file}' for TLS: {cause}"))
}

impl Credentials {
    /// Reads a directory, and checks that a server could use it.
    pub(super) fn read(directory: &Path) -> Result<Self> {
        let read = |name: &str| {
            let path = directory.join(name);
            std::fs::read(&path).map_err(|error| unusable(path.display(), Error::host(error)))
        };
        // A list of revocations that is there and cannot be read must not pass for none.
        let has_revocations = directory.join(REVOCATIONS).symlink_metadata().is_ok();
        let credentials = Self {
            authorities: read(AUTHORITIES)?,
            revocations: has_revocations.then(|| read(REVOCATIONS)).transpose()?,
            certificate: read(CERTIFICATE)?,
            key: read(KEY)?.into(),
        };
        #[cfg(feature = "nbd")]
        credentials.config()?;
        Ok(credentials)
    }
}
