//! Keeps the kernel's lanes busy when the messages of a batch differ in length.

use super::kernel::{self, Lane};
use crate::crypto::aead::simd::keys::RoundKeys;
use crate::crypto::aead::simd::text::Text;

/// Records a multiple of 4 KiB apart would walk through the same cache sets together,
/// sixteen lines to a set of eight ways. So only this many long runs start at once, and
/// they get a head start on the next ones, which they keep to the end.
const STARTS_AT_ONCE: usize = 4;
const HEAD_START_BLOCKS: usize = 8;

/// Shorter runs start together: idle lanes would be too large a share of their time.
const LONG_RUN_BLOCKS: usize = 64;

/// Takes every run to its end.
pub(super) fn run<'a, T: Text>(keys: &RoundKeys, runs: impl Iterator<Item = Lane<'a, T>>) {
    let mut waiting: Vec<_> = runs.filter(|lane| lane.blocks_left() > 0).collect();
    // The longest start first, so that none is left to finish alone after a late start.
    waiting.sort_by_key(Lane::blocks_left);
    let max_lanes = kernel::max_lanes(keys.isa());
    let mut active = Vec::with_capacity(max_lanes.min(waiting.len()));
    while !(waiting.is_empty() && active.is_empty()) {
        let mut max_blocks = usize::MAX;
        let mut long_starts = 0;
        while active.len() < max_lanes {
            if long_starts == STARTS_AT_ONCE {
                max_blocks = HEAD_START_BLOCKS;
                break;
            }
            let Some(lane) = waiting.pop() else { break };
            long_starts += usize::from(lane.blocks_left() >= LONG_RUN_BLOCKS);
            active.push(lane);
        }
        kernel::advance(keys, &mut active, max_blocks);
        active.retain(|lane| lane.blocks_left() > 0);
    }
}
