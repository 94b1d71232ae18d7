//! The measurement behind `cenote bench ciphers`.

use std::time::{Duration, Instant};

use super::aead::{Aead, BATCH_RECORDS, Kernel, Message};
use super::provider::{Chosen, Provider};
use crate::format::{Cipher, Mode, Suite};

const RECORD_BYTES: usize = 128 << 10;
/// Nothing here is secret, so the key and the nonces can be fixed.
const KEY: [u8; 32] = [0xC3; 32];

/// One kernel's speed on one core.
#[doc(hidden)]
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CipherSpeed {
    /// The suite.
    pub cipher: Cipher,
    /// The implementation's name.
    pub kernel: &'static str,
    /// Whether pools use this kernel on this CPU.
    pub selected: bool,
    /// Plaintext sealed.
    pub seal_bytes_per_second: f64,
    /// Ciphertext opened and verified.
    pub open_bytes_per_second: f64,
}

/// Measures every suite with every kernel that this CPU can run, on batches of 128 KiB
/// records. Each row takes about `time_per_case`, shared between sealing and opening.
#[doc(hidden)]
pub fn measure_ciphers(time_per_case: Duration) -> Vec<CipherSpeed> {
    let mut buffer = vec![0x5A; BATCH_RECORDS * RECORD_BYTES];
    let mut speeds = Vec::new();
    for &cipher in Cipher::ALL {
        let with_kernel = |kernel| Aead::with_kernel(cipher, &KEY, kernel);
        let mut kernels: Vec<_> = Kernel::available(cipher).into_iter().map(with_kernel).collect();
        // The validated build has one more, for `fips=on`.
        let provided = Suite::new(cipher, Mode::Fips).map(|_| Chosen::gcm(cipher, &KEY));
        kernels.extend(provided.filter(|aead| aead.kernel() != Kernel::best(cipher).name()));
        speeds.extend(kernels.iter().map(|aead| measure(cipher, aead, &mut buffer, time_per_case)));
    }
    speeds
}

fn measure(cipher: Cipher, aead: &Aead, buffer: &mut [u8], time: Duration) -> CipherSpeed {
    let batch_bytes = buffer.len() as f64;
    let mut batch: Vec<_> = (0..)
        .zip(buffer.chunks_mut(RECORD_BYTES))
        .map(|(index, data)| Message { nonce: [index; 12], aad: &[0; 16], data, tag: [0; 16] })
        .collect();
    let mut round_trip = || {
        let start = Instant::now();
        aead.seal(&mut batch);
        let sealed = Instant::now();
        let authentic = aead.open(&mut batch);
        let times = (sealed - start, sealed.elapsed());
        assert!(!authentic.contains(&false), "{aead:?} rejected its own output");
        times
    };

    // Untimed: it warms the caches and wakes the vector units.
    round_trip();
    let (mut sealing, mut opening) = round_trip();
    let mut bytes = batch_bytes;
    while sealing + opening < time {
        let (seal, open) = round_trip();
        sealing += seal;
        opening += open;
        bytes += batch_bytes;
    }
    CipherSpeed {
        cipher,
        kernel: aead.kernel(),
        selected: aead.kernel() == Kernel::best(cipher).name(),
        seal_bytes_per_second: bytes / sealing.as_secs_f64(),
        open_bytes_per_second: bytes / opening.as_secs_f64(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_benchmark_selects_one_kernel_for_each_suite() {
        let speeds = measure_ciphers(Duration::ZERO);
        let selected = speeds.iter().filter(|speed| speed.selected);
        assert_eq!(selected.map(|speed| speed.cipher).collect::<Vec<_>>(), Cipher::ALL);
    }
}
