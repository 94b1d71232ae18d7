//! Making a TLS server of a share's credentials.

use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};

use super::credentials::{AUTHORITIES, CERTIFICATE, Credentials, KEY, REVOCATIONS, unusable};
use crate::Result;
use crate::crypto::tls_algorithms;

/// Every object of one type in a PEM file, which must have one.
fn parse<T: PemObject>(file: &str, pem: &[u8], what: &str) -> Result<Vec<T>> {
    match T::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(all) if !all.is_empty() => Ok(all),
        _ => Err(unusable(file, format_args!("it holds no valid {what} in PEM"))),
    }
}

impl Credentials {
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
