//! Suites, each of which names every algorithm that protects a dataset with one byte.

use super::Cipher;
use super::wire::{Decoded, Malformed, Wire};

/// What a suite in FIPS mode adds to its cipher's id.
const FIPS_IDS: u8 = 16;

/// The algorithms that go with a cipher. A master key serves one mode for all its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// Keyed BLAKE3 for names and dedup, and Argon2id for passphrases.
    Standard,
    /// `fips=on`: HMAC-SHA-256 for names and dedup, and PBKDF2 for passphrases.
    Fips,
}

/// A cipher, in a mode that admits it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Suite {
    cipher: Cipher,
    mode: Mode,
}

impl Suite {
    /// `None` if the mode does not admit the cipher.
    pub(crate) fn new(cipher: Cipher, mode: Mode) -> Option<Self> {
        let is_approved = matches!(cipher, Cipher::Aes128Gcm | Cipher::Aes256Gcm);
        (mode == Mode::Standard || is_approved).then_some(Self { cipher, mode })
    }

    pub(crate) fn cipher(self) -> Cipher {
        self.cipher
    }

    pub(crate) fn mode(self) -> Mode {
        self.mode
    }

    pub(crate) fn id(self) -> u8 {
        match self.mode {
            Mode::Standard => self.cipher.id(),
            Mode::Fips => self.cipher.id() + FIPS_IDS,
        }
    }
}

impl From<Cipher> for Suite {
    fn from(cipher: Cipher) -> Self {
        Self { cipher, mode: Mode::Standard }
    }
}

impl Wire for Suite {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(self.id());
    }

    fn take(input: &mut &[u8]) -> Decoded<Self> {
        let [id] = Wire::take(input)?;
        let suites = |&cipher| [Mode::Standard, Mode::Fips].map(|mode| Self::new(cipher, mode));
        let mut known = Cipher::ALL.iter().flat_map(suites).flatten();
        known.find(|suite| suite.id() == id).ok_or(Malformed("cipher"))
    }
}
