//! Reed-Solomon over the shards of one stripe.
//!
//! The code is `reed-solomon-simd`'s high-rate one, so its output is part of the
//! format. A short data shard counts as padded with zeros.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use reed_solomon_simd::engine::{DefaultEngine, Engine, GfElement, Naive, tables, utils};
use reed_solomon_simd::rate::{EncoderWork, HighRateDecoder, HighRateEncoder, RateDecoder, RateEncoder};

use crate::format::UNIT;
use crate::format::layout::Layout;

/// The crate works on chunks of 32 symbols: their low bytes, then their high bytes.
const CHUNK: usize = 64;
/// The SIMD engine first fills 8 MiB of tables, which a small command should not wait for.
const SIMD_AFTER_BYTES: usize = 1 << 20;
const MAX_CACHED_RECIPES: usize = 8192;
const SUPPORTED: &str = "a valid layout has shards that the code supports";

thread_local! {
    static WORK: RefCell<(Option<EncoderWork>, Vec<u8>)> = const { RefCell::new((None, Vec::new())) };
}

/// A set of a stripe's shards, or of a layout's columns.
pub(super) type Mask = u64;

/// The dimensions of a stripe. Its shards are numbered with parity first.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub layout: Layout,
    pub units: u32,
}

fn is_simd_worthwhile(bytes: usize) -> bool {
    static DONE: AtomicUsize = AtomicUsize::new(0);
    DONE.load(Relaxed) >= SIMD_AFTER_BYTES || DONE.fetch_add(bytes, Relaxed) + bytes >= SIMD_AFTER_BYTES
}

impl Shape {
    fn parity_shards(self) -> usize {
        self.layout.parity as usize
    }

    fn data_shards(self) -> usize {
        self.units.min(self.layout.data_columns()) as usize
    }

    pub(super) fn shards(self) -> usize {
        self.parity_shards() + self.data_shards()
    }

    /// The length of a parity shard.
    pub(super) fn shard_bytes(self) -> usize {
        self.layout.rows(self.units) as usize * UNIT
    }

    pub(super) fn content_bytes(self) -> usize {
        self.units as usize * UNIT
    }

    /// The length of all its parity shards together.
    pub(super) fn parity_bytes(self) -> usize {
        self.parity_shards() * self.shard_bytes()
    }

    /// The bytes of content in each data shard.
    pub(super) fn data_ranges(self) -> impl Iterator<Item = Range<usize>> {
        self.layout
            .data_shards(self.units)
            .map(|units| units.start as usize * UNIT..units.end as usize * UNIT)
    }

    /// Computes the parity shards of `content`, end to end.
    pub(super) fn encode(self, content: &[u8], parity: &mut [u8]) {
        // A single parity shard is an exclusive or, which every engine does alike.
        match self.layout.parity > 1 && is_simd_worthwhile(content.len()) {
            true => self.encode_with(DefaultEngine::new(), content, parity),
            false => self.encode_with(Naive::new(), content, parity),
        }
    }

    fn encode_with(self, engine: impl Engine, content: &[u8], parity: &mut [u8]) {
        let length = self.shard_bytes();
        WORK.with_borrow_mut(|(work, padded)| {
            let encoder =
                HighRateEncoder::new(self.data_shards(), self.parity_shards(), length, engine, work.take());
            let mut encoder = encoder.expect(SUPPORTED);
            for range in self.data_ranges() {
                let mut shard = &content[range];
                if shard.len() < length {
                    padded.clear();
                    padded.extend_from_slice(shard);
                    padded.resize(length, 0);
                    shard = padded;
                }
                encoder.add_original_shard(shard).expect(SUPPORTED);
            }
            for (shard, computed) in
                parity.chunks_mut(length).zip(encoder.encode().expect(SUPPORTED).recovery_iter())
            {
                shard.copy_from_slice(computed);
            }
            *work = Some(encoder.into_parts().1);
        });
    }

    /// The shards that [`Self::rebuild`] does not read: the `lost` ones, and the parity that it does not
    /// need. `None` if too many are lost.
    pub(super) fn unused(self, mut lost: Mask) -> Option<Mask> {
        for shard in (0..self.parity_shards()).rev() {
            lost |= Mask::from(lost.count_ones() < self.layout.parity) << shard;
        }
        (lost.count_ones() == self.layout.parity).then_some(lost)
    }

    /// Rebuilds the data shards among `unused` from all that are not.
    pub(super) fn rebuild(self, unused: Mask, content: &mut [u8], parity: &[u8]) {
        if unused >> self.parity_shards() == 0 {
            return;
        }
        match self.layout.parity > 1 && is_simd_worthwhile(content.len()) {
            true => self.rebuild_with(DefaultEngine::new(), unused, content, parity),
            false => self.rebuild_with(Naive::new(), unused, content, parity),
        }
    }

    fn rebuild_with(self, engine: impl Engine, unused: Mask, content: &mut [u8], parity: &[u8]) {
        let (recipe, ranges): (_, Vec<_>) = (Recipe::cached(self, unused), self.data_ranges().collect());
        let mut product = [[0; CHUNK]; UNIT / CHUNK];
        // A row at a time, so that every source stays in the nearest cache.
        for at in (0..self.shard_bytes()).step_by(UNIT) {
            for (target, terms) in recipe.0.iter().filter(|(target, _)| at < ranges[*target].len()) {
                let mut sum = [[0; CHUNK]; UNIT / CHUNK];
                for &Term { shard, log_factor } in terms {
                    let source = match shard.checked_sub(self.parity_shards()) {
                        Some(data) => &content[ranges[data].clone()],
                        None => &parity[shard * self.shard_bytes()..],
                    };
                    let Some(source) = source.get(at..at + UNIT) else { continue };
                    let mut source = source.as_chunks().0;
                    if log_factor != 0 {
                        product.copy_from_slice(source);
                        engine.mul(&mut product, log_factor);
                        source = &product;
                    }
                    utils::xor(&mut sum, source);
                }
                content[ranges[*target].start + at..][..UNIT].copy_from_slice(sum.as_flattened());
            }
        }
    }
}

struct Term {
    shard: usize,
    log_factor: GfElement,
}

/// Each lost data shard, as a sum of multiples of the shards that are left.
///
/// The crate's decoder spends longer on setting up than on a whole record. But it
/// is linear, so one run over a unit vector for each shard yields all its factors.
struct Recipe(Vec<(usize, Vec<Term>)>);

impl Recipe {
    fn cached(shape: Shape, unused: Mask) -> Arc<Self> {
        type Cache = HashMap<(usize, Mask), Arc<Recipe>>;
        static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(Mutex::default);
        let mut cache = CACHE.lock();
        if cache.len() >= MAX_CACHED_RECIPES {
            cache.clear();
        }
        // The mask has a bit for each parity shard, so it tells their number too.
        cache
            .entry((shape.data_shards(), unused))
            .or_insert_with(|| Arc::new(Self::new(shape, unused)))
            .clone()
    }

    fn new(shape: Shape, unused: Mask) -> Self {
        let decoder =
            HighRateDecoder::new(shape.data_shards(), shape.parity_shards(), CHUNK, Naive::new(), None);
        let mut decoder = decoder.expect(SUPPORTED);
        let sources = (0..shape.shards()).filter(|shard| unused & 1 << shard == 0);
        for shard in sources.clone() {
            let mut probe = [0; CHUNK];
            probe[shard] = 1;
            let added = match shard.checked_sub(shape.parity_shards()) {
                Some(data) => decoder.add_original_shard(data, probe),
                None => decoder.add_recovery_shard(shard, probe),
            };
            added.expect(SUPPORTED);
        }
        let (restored, log) = (decoder.decode().expect(SUPPORTED), &tables::get_exp_log().log);
        let terms = |factors: &[u8]| {
            let term = |shard: usize| {
                let factor = u16::from_le_bytes([factors[shard], factors[shard + CHUNK / 2]]);
                (factor != 0).then(|| Term { shard, log_factor: log[usize::from(factor)] })
            };
            sources.clone().filter_map(term).collect()
        };
        Self(restored.restored_original_iter().map(|(target, factors)| (target, terms(factors))).collect())
    }
}

/// Every subset of `set` that has `count` elements.
pub(super) fn subsets(set: Mask, count: u32) -> Vec<Mask> {
    if count == 0 {
        return vec![0];
    }
    let firsts = (0..Mask::BITS - 1).filter(|bit| set & 1 << bit != 0);
    let with_first = |bit: u32| {
        subsets(set & Mask::MAX << (bit + 1), count - 1).into_iter().map(move |rest| rest | 1 << bit)
    };
    firsts.flat_map(with_first).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stripe(columns: u32, parity: u32, units: u32) -> (Shape, Vec<u8>, Vec<u8>) {
        let shape = Shape { layout: Layout { columns, parity }, units };
        let mut content = vec![0; shape.content_bytes()];
        blake3::Hasher::new().finalize_xof().fill(&mut content);
        let mut parity = vec![0; shape.parity_bytes()];
        shape.encode_with(Naive::new(), &content, &mut parity);
        (shape, content, parity)
    }

    #[test]
    fn parity_is_what_pools_already_hold() {
        let shapes = [
            (2, 1, 3),
            (5, 1, 9),
            (3, 2, 2),
            (6, 2, 1),
            (6, 2, 32),
            (7, 2, 13),
            (4, 3, 1),
            (11, 3, 19),
            (32, 3, 40),
        ];
        let checksums = shapes.map(|(columns, parity, units)| {
            let (shape, content, parity) = stripe(columns, parity, units);
            let mut by_simd = vec![0; parity.len()];
            shape.encode_with(DefaultEngine::new(), &content, &mut by_simd);
            assert!(by_simd == parity);
            crc32fast::hash(&parity)
        });
        let frozen = [
            2722687154, 2306867978, 1789789622, 2760129993, 2738402887, 4197598098, 2271382506, 712205946,
            483881448,
        ];
        assert_eq!(checksums, frozen);
    }

    #[test]
    fn any_shards_up_to_the_parity_can_be_rebuilt() {
        for (columns, parity, units) in
            [(2, 1, 2), (5, 1, 6), (6, 2, 3), (6, 2, 9), (4, 3, 2), (8, 3, 7), (32, 2, 31)]
        {
            let (shape, content, parity) = stripe(columns, parity, units);
            let all = (1 << shape.shards()) - 1;
            assert_eq!(shape.unused(subsets(all, shape.layout.parity + 1)[0]), None);
            for (turn, lost) in (0..=shape.layout.parity).flat_map(|count| subsets(all, count)).enumerate() {
                let (unused, mut found, mut spoilt) =
                    (shape.unused(lost).unwrap(), content.clone(), parity.clone());
                let data = shape.data_ranges().zip(shape.parity_shards()..);
                data.filter(|(_, shard)| lost & 1 << shard != 0).for_each(|(range, _)| found[range].fill(7));
                let others = spoilt.chunks_mut(shape.shard_bytes()).zip(0..);
                others.filter(|(_, shard)| unused & 1 << shard != 0).for_each(|(bytes, _)| bytes.fill(7));
                match turn % 3 {
                    _ if lost >> shape.parity_shards() == 0 => shape.rebuild(unused, &mut found, &spoilt),
                    0 => shape.rebuild_with(Naive::new(), unused, &mut found, &spoilt),
                    _ => shape.rebuild_with(DefaultEngine::new(), unused, &mut found, &spoilt),
                }
                assert!(found == content, "{columns} columns, {units} units, without {lost:b}");
            }
        }
    }
}
