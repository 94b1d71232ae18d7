//! The ciphers and their ids on disk.

use std::fmt;

/// An authenticated cipher suite: AES with a 96-bit nonce and a 128-bit tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum Cipher {
    /// `aes-128-ccm`
    Aes128Ccm = 1,
    /// `aes-192-ccm`
    Aes192Ccm = 2,
    /// `aes-256-ccm`
    Aes256Ccm = 3,
    /// `aes-128-gcm`
    Aes128Gcm = 4,
    /// `aes-192-gcm`
    Aes192Gcm = 5,
    /// `aes-256-gcm`, which `encryption=on` selects
    Aes256Gcm = 6,
}

impl Cipher {
    /// Every suite.
    pub const ALL: &'static [Self] = &[
        Self::Aes128Ccm,
        Self::Aes192Ccm,
        Self::Aes256Ccm,
        Self::Aes128Gcm,
        Self::Aes192Gcm,
        Self::Aes256Gcm,
    ];

    /// The suite's value of the `encryption` property.
    pub fn name(self) -> &'static str {
        match self {
            Self::Aes128Ccm => "aes-128-ccm",
            Self::Aes192Ccm => "aes-192-ccm",
            Self::Aes256Ccm => "aes-256-ccm",
            Self::Aes128Gcm => "aes-128-gcm",
            Self::Aes192Gcm => "aes-192-gcm",
            Self::Aes256Gcm => "aes-256-gcm",
        }
    }

    pub(crate) fn key_bytes(self) -> usize {
        match self {
            Self::Aes128Ccm | Self::Aes128Gcm => 16,
            Self::Aes192Ccm | Self::Aes192Gcm => 24,
            Self::Aes256Ccm | Self::Aes256Gcm => 32,
        }
    }

    pub(crate) fn id(self) -> u8 {
        self as u8
    }
}

impl fmt::Display for Cipher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
