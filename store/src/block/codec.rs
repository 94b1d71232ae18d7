//! Compression.

use std::cell::RefCell;
use std::ops::RangeInclusive;

use zstd::zstd_safe::{CCtx, DCtx};

use crate::format::pointer::Codec;
use crate::format::wire::{Decoded, ensure};

thread_local! {
    static ZSTD_ENCODER: RefCell<CCtx<'static>> = RefCell::new(CCtx::create());
    static ZSTD_DECODER: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
}

/// A value of the `compression` property.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Compression {
    Off,
    Lz4,
    Zstd { level: i32 },
}

impl Compression {
    /// What `zstd` without a level stands for.
    pub(crate) const ZSTD: Self = Self::Zstd { level: 3 };
    const ZSTD_LEVELS: RangeInclusive<i32> = 1..=19;

    pub(crate) fn parse(value: &str) -> Option<Self> {
        match value {
            "off" => Some(Self::Off),
            "on" | "lz4" => Some(Self::Lz4),
            "zstd" => Some(Self::ZSTD),
            _ => {
                let level = Self::ZSTD_LEVELS.into_iter().find(|level| value == format!("zstd-{level}"))?;
                Some(Self::Zstd { level })
            }
        }
    }

    /// Compresses `input` into `scratch`, if the result has at most `worthwhile` bytes.
    pub(crate) fn compress<'a>(
        self,
        input: &[u8],
        worthwhile: usize,
        scratch: &'a mut Vec<u8>,
    ) -> Option<(Codec, &'a [u8])> {
        if self == Self::Off || worthwhile == 0 {
            return None;
        }
        let room = lz4_flex::block::get_maximum_output_size(input.len());
        if scratch.len() < room {
            scratch.resize(room, 0);
        }
        let lz4 = |out: &mut [u8]| {
            lz4_flex::block::compress_into(input, out).ok().filter(|&length| length <= worthwhile)
        };
        let zstd = |out: &mut [u8], level| {
            let length = ZSTD_ENCODER.with_borrow_mut(|encoder| encoder.compress(out, input, level));
            length.ok().filter(|&length| length <= worthwhile)
        };
        let (codec, length) = match self {
            Self::Zstd { level } => {
                // The slow levels are tried only on what one of two fast codecs can shrink.
                if level >= 3 {
                    lz4(scratch).or_else(|| zstd(scratch, 1))?;
                }
                (Codec::Zstd, zstd(scratch, level)?)
            }
            _ => (Codec::Lz4, lz4(scratch)?),
        };
        Some((codec, &scratch[..length]))
    }
}

/// Fills `output` exactly from `input`.
pub(crate) fn decompress(codec: Codec, input: &[u8], output: &mut [u8]) -> Decoded<()> {
    let length = match codec {
        Codec::None => (input.len() == output.len()).then(|| {
            output.copy_from_slice(input);
            input.len()
        }),
        Codec::Lz4 => lz4_flex::block::decompress_into(input, output).ok(),
        Codec::Zstd => ZSTD_DECODER.with_borrow_mut(|decoder| decoder.decompress(output, input)).ok(),
    };
    ensure(length == Some(output.len()), "compressed data")
}
