//! Reading blocks: verify, open, decompress.

use std::cell::RefCell;

use super::decompress;
use crate::crypto::{Envelope, Seal};
use crate::device::Vdev;
use crate::format::ids::Checksum;
use crate::format::padded;
use crate::format::pointer::{Codec, Extent, Local, Pointer};
use crate::{Fault, Result};

thread_local! {
    static STORED: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// Whether `bytes`, padding aside, are the block that `local` describes.
pub(crate) fn matches_checksum(local: &Local, bytes: &[u8]) -> bool {
    Checksum::of(&bytes[..local.placement.bytes as usize]) == local.checksum
}

/// A block's stored bytes, from the first good copy.
pub(crate) fn read_block(vdev: &Vdev, local: &Local) -> Result<Vec<u8>> {
    read_with(local, |bytes| vdev.read_block(&local.placement, bytes, &|it| matches_checksum(local, it)))
}

/// As [`read_block`], but it repairs nothing. It is for key slots, which are erased even while a reader pins
/// them, so that a repair could bring an erased one back.
pub(crate) fn read_erasable_block(vdev: &Vdev, local: &Local) -> Result<Vec<u8>> {
    read_with(local, |bytes| {
        vdev.find_block(&local.placement, bytes, &|it| matches_checksum(local, it)).map(drop)
    })
}

/// The first copy of a block that may have been freed and reused by now, if it is still intact.
pub(crate) fn read_unpinned_block(vdev: &Vdev, local: &Local) -> Option<Vec<u8>> {
    let first = local.placement.copies().next()?;
    read_with(local, |bytes| vdev.read_extents(first, bytes))
        .ok()
        .filter(|bytes| matches_checksum(local, bytes))
}

fn read_with(local: &Local, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Vec<u8>> {
    let length = local.placement.bytes as usize;
    let mut bytes = vec![0; padded(length)];
    fill(&mut bytes)?;
    bytes.truncate(length);
    Ok(bytes)
}

/// Splits `buffer` into unit-aligned slots for `lengths`.
pub(crate) fn slots(
    mut buffer: &mut [u8],
    lengths: impl Iterator<Item = usize>,
) -> impl Iterator<Item = &mut [u8]> {
    lengths.map(move |length| buffer.split_off_mut(..padded(length)).expect("the buffer holds the batch"))
}

fn stored_bytes(pointer: &Pointer) -> usize {
    pointer.local.placement.bytes as usize
}

/// Reads a batch of records into `output`, each at the next unit boundary, and
/// says how each fared. One that fails leaves its place unspecified.
pub(crate) fn read_records(
    vdev: &Vdev,
    seal: &Seal,
    pointers: &[Pointer],
    output: &mut [u8],
) -> Vec<Result<()>> {
    read_batch(vdev, seal, pointers, output, true)
}

/// As [`read_records`], for records that may have been freed and reused by now. A mismatch then
/// proves no damage, so it is neither counted nor repaired.
pub(crate) fn read_unpinned_records(
    vdev: &Vdev,
    seal: &Seal,
    pointers: &[Pointer],
    output: &mut [u8],
) -> Vec<Result<()>> {
    read_batch(vdev, seal, pointers, output, false)
}

fn read_batch(
    vdev: &Vdev,
    seal: &Seal,
    pointers: &[Pointer],
    output: &mut [u8],
    is_pinned: bool,
) -> Vec<Result<()>> {
    if pointers.iter().all(|pointer| pointer.portable.codec == Codec::None) {
        return read_payloads(vdev, seal, pointers, output, is_pinned);
    }
    STORED.with_borrow_mut(|stored| {
        let length = pointers.iter().map(|pointer| padded(stored_bytes(pointer))).sum();
        stored.resize(stored.len().max(length), 0);
        let outcomes = read_payloads(vdev, seal, pointers, stored, is_pinned);
        let inputs = slots(stored, pointers.iter().map(stored_bytes));
        let outputs = slots(output, pointers.iter().map(|pointer| pointer.portable.logical_bytes as usize));
        let records = pointers.iter().zip(outcomes).zip(inputs.zip(outputs));
        let expanded = records.map(|((pointer, outcome), (input, output))| {
            outcome?;
            let output = &mut output[..pointer.portable.logical_bytes as usize];
            Ok(decompress(pointer.portable.codec, &input[..stored_bytes(pointer)], output)?)
        });
        expanded.collect()
    })
}

/// Reads, verifies and opens records in place. A record's block is all payload,
/// which decoding a leaf has checked.
fn read_payloads(
    vdev: &Vdev,
    seal: &Seal,
    pointers: &[Pointer],
    buffer: &mut [u8],
    is_pinned: bool,
) -> Vec<Result<()>> {
    let first_copies = pointers.iter().filter_map(|pointer| pointer.local.placement.copies().next());
    let extents: Vec<Extent> = first_copies.flatten().copied().collect();
    let all_read = vdev.read_extents(&extents, buffer).is_ok();

    let (mut outcomes, mut slots) = (Vec::new(), slots(buffer, pointers.iter().map(stored_bytes)));
    while let rest @ [_, ..] = &pointers[outcomes.len()..] {
        let group = &rest[..seal.group(rest.iter().map(stored_bytes))];
        outcomes.extend(open_payloads(vdev, seal, group, slots.by_ref(), all_read, is_pinned));
    }
    outcomes
}

/// Verifies and opens records in their `slots`, which hold their first copies if those were `all_read`.
fn open_payloads<'a>(
    vdev: &Vdev,
    seal: &Seal,
    pointers: &[Pointer],
    slots: impl Iterator<Item = &'a mut [u8]>,
    all_read: bool,
    is_pinned: bool,
) -> Vec<Result<()>> {
    let mut portables: Vec<_> = pointers.iter().map(|pointer| pointer.portable.clone()).collect();
    let (mut outcomes, mut envelopes) = (Vec::new(), Vec::new());
    for ((pointer, portable), slot) in pointers.iter().zip(&mut portables).zip(slots) {
        let is_good = |bytes: &[u8]| matches_checksum(&pointer.local, bytes);
        outcomes.push(match all_read && is_good(slot) {
            true => Ok(()),
            false if is_pinned => vdev.read_block(&pointer.local.placement, slot, &is_good),
            false => Err(Fault::Checksum.into()),
        });
        envelopes.push(Envelope { portable, associated: &[], payload: &mut slot[..stored_bytes(pointer)] });
    }
    for ((outcome, authentic), pointer) in outcomes.iter_mut().zip(seal.open(&mut envelopes)).zip(pointers) {
        if outcome.is_ok() && !authentic {
            *outcome = Err(vdev.damaged(Fault::Authentication, &pointer.local.placement));
        }
    }
    outcomes
}
