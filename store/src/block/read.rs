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
    read_batch(vdev, seal, pointers, output, Purpose::Read)
}

/// As [`read_records`], for records that may have been freed and reused by now. A mismatch then
/// proves no damage, so it is neither counted nor repaired.
pub(crate) fn read_unpinned_records(
    vdev: &Vdev,
    seal: &Seal,
    pointers: &[Pointer],
    output: &mut [u8],
) -> Vec<Result<()>> {
    read_batch(vdev, seal, pointers, output, Purpose::ReadUnpinned)
}

/// As [`read_records`], but it checks the checksum even of a record that opens. Whoever lacks the key has only that.
pub(crate) fn verify_records(
    vdev: &Vdev,
    seal: &Seal,
    pointers: &[Pointer],
    output: &mut [u8],
) -> Vec<Result<()>> {
    read_batch(vdev, seal, pointers, output, Purpose::Verify)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Read,
    ReadUnpinned,
    Verify,
}

fn read_batch(
    vdev: &Vdev,
    seal: &Seal,
    pointers: &[Pointer],
    output: &mut [u8],
    purpose: Purpose,
) -> Vec<Result<()>> {
    if pointers.iter().all(|pointer| pointer.portable.codec == Codec::None) {
        return read_payloads(vdev, seal, pointers, output, purpose);
    }
    STORED.with_borrow_mut(|stored| {
        let length = pointers.iter().map(|pointer| padded(stored_bytes(pointer))).sum();
        stored.resize(stored.len().max(length), 0);
        let outcomes = read_payloads(vdev, seal, pointers, stored, purpose);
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
    purpose: Purpose,
) -> Vec<Result<()>> {
    let first_copies = pointers.iter().filter_map(|pointer| pointer.local.placement.copies().next());
    let extents: Vec<Extent> = first_copies.flatten().copied().collect();
    let all_read = vdev.read_extents(&extents, buffer).is_ok();

    let (mut outcomes, mut slots) = (Vec::new(), slots(buffer, pointers.iter().map(stored_bytes)));
    while let rest @ [_, ..] = &pointers[outcomes.len()..] {
        let group = &rest[..seal.group(rest.iter().map(stored_bytes))];
        outcomes.extend(open_payloads(vdev, seal, group, slots.by_ref(), all_read, purpose));
    }
    outcomes
}

/// Verifies and opens records in their `slots`, which hold their first copies if those were `all_read`.
///
/// A tag covers the same bytes as the checksum, so a sealed record that opens needs no other check.
/// The checksum is for those that do not: it picks the good copy, and tells damage from forgery.
fn open_payloads<'a>(
    vdev: &Vdev,
    seal: &Seal,
    pointers: &[Pointer],
    slots: impl Iterator<Item = &'a mut [u8]>,
    all_read: bool,
    purpose: Purpose,
) -> Vec<Result<()>> {
    let mut outcomes: Vec<_> = pointers.iter().map(|_| Ok(())).collect();
    let records = pointers.iter().zip(slots).zip(&mut outcomes);
    let mut records: Vec<_> =
        records.map(|((pointer, slot), outcome)| Record { pointer, slot, outcome }).collect();
    let is_tag_enough = all_read && !seal.is_plain() && purpose != Purpose::Verify;
    if is_tag_enough {
        records = open(seal, records);
    }
    records.retain_mut(|Record { pointer, slot, outcome }| {
        let is_good = |bytes: &[u8]| matches_checksum(&pointer.local, bytes);
        **outcome = match all_read && !is_tag_enough && is_good(slot) {
            true => Ok(()),
            false if purpose == Purpose::ReadUnpinned => Err(Fault::Checksum.into()),
            false => vdev.read_block(&pointer.local.placement, slot, &is_good),
        };
        outcome.is_ok()
    });
    for Record { pointer, outcome, .. } in open(seal, records) {
        *outcome = Err(vdev.damaged(Fault::Authentication, &pointer.local.placement));
    }
    outcomes
}

/// A record that is being read into `slot`.
struct Record<'a> {
    pointer: &'a Pointer,
    slot: &'a mut [u8],
    outcome: &'a mut Result<()>,
}

/// Opens records in place, and returns those that are not authentic.
fn open<'a>(seal: &Seal, mut records: Vec<Record<'a>>) -> Vec<Record<'a>> {
    let mut portables: Vec<_> = records.iter().map(|record| record.pointer.portable.clone()).collect();
    let envelopes = records.iter_mut().zip(&mut portables).map(|(record, portable)| Envelope {
        portable,
        associated: &[],
        payload: &mut record.slot[..stored_bytes(record.pointer)],
    });
    let authentic = seal.open(&mut envelopes.collect::<Vec<_>>());
    records
        .into_iter()
        .zip(authentic)
        .filter_map(|(record, authentic)| (!authentic).then_some(record))
        .collect()
}
