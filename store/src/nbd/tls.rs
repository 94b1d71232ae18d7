//! The TLS credentials of a share, in the directory layout that qemu uses.

use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::crypto::tls_algorithms;
use crate::{Error, Result};

const AUTHORITIES: &str = "ca-cert.pem";
const REVOCATIONS: &str = "ca-crl.pem";
const CERTIFICATE: &str = "server-cert.pem";
const KEY: &str = "server-key.pem";

/// The contents of those files. Whoever asks for a share reads them, so that the server opens no file of a user's.
#[derive(Serialize, Deserialize)]
pub(crate) struct Credentials {
    authorities: Vec<u8>,
    revocations: Option<Vec<u8>>,
    certificate: Vec<u8>,
    key: Zeroizing<Vec<u8>>,
}

fn unusable(file: impl std::fmt::Display, cause: impl std::fmt::Display) -> Error {
    Error::refused(&file, format!("cannot use '{file}' for TLS: {cause}"))
}

/// Every object of one type in a PEM file, which must have one.
fn parse<T: PemObject>(file: &str, pem: &[u8], what: &str) -> Result<Vec<T>> {
    match T::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(all) if !all.is_empty() => Ok(all),
        _ => Err(unusable(file, format_args!("it holds no valid {what} in PEM"))),
    }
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
        credentials.config().map(|_| credentials)
    }

    /// A server that admits only the clients whose certificates the authorities have signed and not revoked.
    pub(crate) fn config(&self) -> Result<Arc<ServerConfig>> {
        let provider = Arc::new(tls_algorithms());
        let mut roots = RootCertStore::empty();
        for authority in parse::<CertificateDer<'_>>(AUTHORITIES, &self.authorities, "certificate")? {
            roots.add(authority).map_err(|error| unusable(AUTHORITIES, error))?;
        }
        let revocations = self
            .revocations
            .as_ref()
            .map(|pem| parse::<CertificateRevocationListDer<'_>>(REVOCATIONS, pem, "revocation list"));
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
            .with_crls(revocations.transpose()?.unwrap_or_default())
            .build()
            .map_err(|error| unusable(REVOCATIONS, error))?;
        let chain = parse(CERTIFICATE, &self.certificate, "certificate")?;
        let key = parse::<PrivateKeyDer<'_>>(KEY, &self.key, "unencrypted private key")?.remove(0);
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_client_cert_verifier(verifier).with_single_cert(chain, key));
        let config = config.map_err(|error| unusable(format_args!("{KEY}' with '{CERTIFICATE}"), error));
        config.map(|mut config| {
            // Without the extended master secret, the KDF of TLS 1.2 is not an approved one.
            config.require_ems = true;
            Arc::new(config)
        })
    }
}
