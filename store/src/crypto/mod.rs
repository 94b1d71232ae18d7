//! Cipher suites, key derivation and key slots.
