//! AES-CCM and AES-GCM over batches of messages, with 12-byte nonces and 16-byte tags.
//!
//! The interface takes a batch because CCM's MAC is a serial chain: only several
//! messages advanced together can keep the AES units busy. Every kernel of a suite
//! produces the same bytes, so the choice of kernel is no part of the format.

mod library;
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
mod simd;
#[cfg(test)]
mod tests;

use std::fmt;

use super::audit::{self, Use};
use super::locked::Locked;
use super::random;
use crate::format::Cipher;

/// The number of equal-length records that fills the widest CCM kernel.
pub(crate) const BATCH_RECORDS: usize = 16;

/// A 12-byte nonce leaves CCM three bytes for the length. GCM takes the same limit, so
/// that whatever one suite holds can be sealed again under any other.
const MAX_DATA_BYTES: usize = (1 << 24) - 1;

/// One message of a batch, transformed in place.
pub(crate) struct Message<'a> {
    /// Must never repeat under one key. Written by `seal_afresh`.
    pub nonce: [u8; 12],
    /// Authenticated, but not encrypted.
    pub aad: &'a [u8],
    /// Shorter than 16 MiB.
    pub data: &'a mut [u8],
    /// Written by `seal`, checked by `open`.
    pub tag: [u8; 16],
}

/// An implementation of a suite.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kernel {
    /// The multi-message CCM kernel.
    #[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
    Ccm(simd::Isa),
    /// The GCM kernel, for the key length that `ring` lacks.
    #[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
    Gcm(simd::Isa),
    /// GCM from `ring`.
    Ring,
    /// The `ccm` or `aes-gcm` crate.
    Portable,
}

impl Kernel {
    /// The kernels that this CPU can run for `cipher`, best first. Never empty.
    pub(super) fn available(cipher: Cipher) -> Vec<Self> {
        let mut kernels = Vec::new();
        match cipher {
            Cipher::Aes128Ccm | Cipher::Aes192Ccm | Cipher::Aes256Ccm => {
                #[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
                kernels.extend(simd::Isa::detect().map(Self::Ccm));
            }
            Cipher::Aes128Gcm | Cipher::Aes256Gcm => kernels.push(Self::Ring),
            Cipher::Aes192Gcm => {
                #[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
                kernels.extend(simd::Isa::detect().map(Self::Gcm));
            }
        }
        kernels.push(Self::Portable);
        kernels
    }

    pub(super) fn best(cipher: Cipher) -> Self {
        Self::available(cipher)[0]
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            #[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
            Self::Ccm(isa) | Self::Gcm(isa) => isa.name(),
            Self::Ring => "ring",
            Self::Portable => "portable",
        }
    }
}

/// A keyed kernel. It is given no data longer than [`MAX_DATA_BYTES`].
pub(super) trait Engine: Send + Sync {
    /// Whether `seal` puts random nonces of its own in the place of those that it is given.
    fn makes_nonces(&self) -> bool {
        false
    }

    fn seal(&self, batch: &mut [Message<'_>]);

    /// Says which messages are authentic. The data of the others is left unspecified.
    fn open(&self, batch: &mut [Message<'_>]) -> Vec<bool>;
}

impl<E: Engine> Engine for Locked<E> {
    fn seal(&self, batch: &mut [Message<'_>]) {
        E::seal(self, batch);
    }

    fn open(&self, batch: &mut [Message<'_>]) -> Vec<bool> {
        E::open(self, batch)
    }
}

/// A cipher suite with its key. The round keys are in locked memory, and are wiped on drop.
pub(crate) struct Aead {
    cipher: Cipher,
    kernel: &'static str,
    engine: Box<dyn Engine>,
}

impl Aead {
    /// Keys the best kernel for this CPU with the first `cipher.key_bytes()` bytes of `key`.
    pub(crate) fn new(cipher: Cipher, key: &[u8; 32]) -> Self {
        audit::note(Use::Outside(cipher.name()));
        Self::with_kernel(cipher, key, Kernel::best(cipher))
    }

    /// `kernel` must be one of [`Kernel::available`] for `cipher`.
    pub(super) fn with_kernel(cipher: Cipher, key: &[u8; 32], kernel: Kernel) -> Self {
        debug_assert!(Kernel::available(cipher).contains(&kernel));
        let key = &key[..cipher.key_bytes()];
        let engine: Box<dyn Engine> = match kernel {
            #[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
            Kernel::Ccm(isa) => Box::new(simd::Ccm::new(isa, key)),
            #[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
            Kernel::Gcm(isa) => Box::new(simd::Gcm::new(isa, key)),
            Kernel::Ring => library::ring_gcm(key),
            Kernel::Portable => library::portable(cipher, key),
        };
        Self::with_engine(cipher, kernel.name(), engine)
    }

    pub(super) fn with_engine(cipher: Cipher, kernel: &'static str, engine: Box<dyn Engine>) -> Self {
        Self { cipher, kernel, engine }
    }

    /// The name of its implementation.
    pub(super) fn kernel(&self) -> &'static str {
        self.kernel
    }

    /// Encrypts each message in place under a new random nonce, and fills its nonce and tag.
    ///
    /// # Panics
    ///
    /// If a message has 16 MiB of data or more.
    pub(crate) fn seal_afresh(&self, batch: &mut [Message<'_>]) {
        if !self.engine.makes_nonces() {
            let mut nonces = vec![[0; 12]; batch.len()];
            random::fill(nonces.as_flattened_mut());
            batch.iter_mut().zip(nonces).for_each(|(message, nonce)| message.nonce = nonce);
        }
        self.seal(batch);
    }

    /// Encrypts each message in place, under the nonce that it has unless the engine makes its own,
    /// and fills its tag.
    ///
    /// # Panics
    ///
    /// If a message has 16 MiB of data or more.
    pub(super) fn seal(&self, batch: &mut [Message<'_>]) {
        assert!(batch.iter().all(fits), "a message is too long to seal");
        self.engine.seal(batch);
    }

    /// How many messages it works on side by side.
    pub(crate) fn lanes(cipher: Cipher) -> usize {
        match Kernel::best(cipher) {
            #[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
            Kernel::Ccm(isa) => simd::max_lanes(isa),
            _ => 1,
        }
    }

    /// Decrypts each message in place and says which are authentic, comparing tags in
    /// constant time. The data of a rejected message is zeroed.
    #[must_use]
    pub(crate) fn open(&self, batch: &mut [Message<'_>]) -> Vec<bool> {
        // Lengths come from the pool, so an impossible one is a rejection, not a panic.
        let authentic = if batch.iter().all(fits) {
            self.engine.open(batch)
        } else {
            batch.chunks_mut(1).map(|alone| fits(&alone[0]) && self.engine.open(alone)[0]).collect()
        };
        for (message, &authentic) in batch.iter_mut().zip(&authentic) {
            if !authentic {
                message.data.fill(0);
            }
        }
        authentic
    }
}

impl fmt::Debug for Aead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Aead")
            .field("cipher", &self.cipher)
            .field("kernel", &self.kernel)
            .finish_non_exhaustive()
    }
}

fn fits(message: &Message<'_>) -> bool {
    message.data.len() <= MAX_DATA_BYTES
}
