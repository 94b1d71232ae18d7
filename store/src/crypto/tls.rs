//! The algorithms of TLS, for NBD shares and for S3.

use rustls::crypto::CryptoProvider;
use rustls::{CipherSuite, NamedGroup};

/// `ring`'s algorithms, less the two that FIPS 140 does not approve: ChaCha20-Poly1305 and X25519.
///
/// Every connection does without those, since a dataset can become `fips=on` while one is open. The
/// validated build uses `ring` here too: rustls takes only an AWS-LC that has no certificate.
pub(crate) fn tls_algorithms() -> CryptoProvider {
    #[expect(deprecated, reason = "the provider with post-quantum key exchange would need CMake to build")]
    let mut provider = rustls::crypto::ring::default_provider();
    provider.cipher_suites.retain(|suite| {
        matches!(
            suite.suite(),
            CipherSuite::TLS13_AES_128_GCM_SHA256
                | CipherSuite::TLS13_AES_256_GCM_SHA384
                | CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256
                | CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384
                | CipherSuite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256
                | CipherSuite::TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384
        )
    });
    provider.kx_groups.retain(|group| matches!(group.name(), NamedGroup::secp256r1 | NamedGroup::secp384r1));
    provider
}
