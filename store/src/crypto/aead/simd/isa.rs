//! Which vector widths this CPU can run.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Width {
    Bits128,
    Bits256,
    Bits512,
}

/// Proof that the CPU has AES-NI, SSSE3 and the features of one [`Width`].
///
/// The kernels' safety rests on [`Isa::detect`] being the only way to get one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::crypto) struct Isa(Width);

impl Isa {
    /// Widest first.
    pub(in crate::crypto) fn detect() -> impl Iterator<Item = Self> {
        let aes_ni = is_x86_feature_detected!("aes") && is_x86_feature_detected!("ssse3");
        // The variable lets a CPU with VAES be measured as one without.
        let vaes_256 = aes_ni
            && std::env::var_os("CENOTE_NO_VAES").is_none()
            && is_x86_feature_detected!("vaes")
            && is_x86_feature_detected!("avx2");
        let vaes_512 =
            vaes_256 && is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
        [(Width::Bits512, vaes_512), (Width::Bits256, vaes_256), (Width::Bits128, aes_ni)]
            .into_iter()
            .filter_map(|(width, present)| present.then_some(Self(width)))
    }

    pub(in crate::crypto) fn name(self) -> &'static str {
        match self.0 {
            Width::Bits128 => "aes-ni",
            Width::Bits256 => "vaes-256",
            Width::Bits512 => "vaes-512",
        }
    }

    pub(super) fn width(self) -> Width {
        self.0
    }
}
