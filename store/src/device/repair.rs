//! Finding a good version of a block, and rewriting whatever differs from it.
//!
//! Only the checksum in the block's pointer says what is good. Nothing is ever
//! rewritten from parity or from a copy that has not passed it.

use std::sync::atomic::Ordering::Relaxed;

use super::Vdev;
use super::extents::Stripes;
use super::member_set::Member;
use super::parity::{Mask, subsets};
use crate::format::ids::Address;
use crate::format::padded;
use crate::format::pointer::{Extent, Placement};
use crate::{Damage, Error, Fault, Result};

type IsGood<'a> = &'a dyn Fn(&[u8]) -> bool;

/// What verifying every copy of something found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Repair {
    /// Bytes in copies that were bad, and have been rewritten from a good one.
    pub repaired_bytes: u64,
    /// Bytes in copies that were bad, on a member that cannot be written.
    pub unrepaired_bytes: u64,
}

fn fault_of(error: &Error) -> Fault {
    match error {
        Error::Damaged(Damage { fault, .. }) => *fault,
        _ => Fault::Unreadable,
    }
}

impl Member {
    pub(super) fn blame(&self, fault: Fault) {
        let mut errors = self.errors.lock();
        *(if fault == Fault::Checksum { &mut errors.checksum } else { &mut errors.read }) += 1;
    }

    /// Says what is wrong with the bytes at `offset`, unless they equal `good`.
    pub(super) fn compare(&self, offset: u64, good: &[u8], scratch: &mut Vec<u8>) -> Option<Fault> {
        scratch.resize(scratch.len().max(good.len()), 0);
        match self.read(offset, &mut scratch[..good.len()]) {
            Ok(()) => (scratch[..good.len()] != *good).then_some(Fault::Checksum),
            Err(error) => Some(fault_of(&error)),
        }
    }

    /// Reads one copy of a mirrored block.
    fn read_copy(&self, copy: Stripes<'_>, buffer: &mut [u8], is_good: IsGood<'_>) -> Result<()> {
        let mut pieces = copy.pieces(&mut *buffer, &mut [], None);
        pieces.iter_mut().try_for_each(|piece| self.read(piece.offset, piece.bytes))?;
        let offset = pieces[0].offset;
        if is_good(buffer) { Ok(()) } else { Err(self.damage(Fault::Checksum, offset)) }
    }
}

impl Vdev {
    /// The error for a fault in the block at `placement`.
    pub(crate) fn damaged(&self, fault: Fault, placement: &Placement) -> Error {
        self.damaged_copy(fault, &placement.extents)
    }

    fn damaged_copy(&self, fault: Fault, copy: &[Extent]) -> Error {
        let Ok(&group) = self.groups().at(copy[0].address) else { return fault.into() };
        let address = Address(copy[0].address.0 + u64::from(group.parity()));
        self.damage(fault, group.column(address), group.offset(address))
    }

    /// Says whether readers may rewrite the blocks of the root that was last found.
    pub(crate) fn allow_healing(&self, is_allowed: bool) {
        self.may_heal.store(is_allowed, Relaxed);
    }

    /// The bytes that reads have healed since the last call, which the caller is to flush.
    pub(crate) fn take_healed_bytes(&self) -> u64 {
        self.healed_bytes.swap(0, Relaxed)
    }

    /// Fills `buffer`, which has the block's padded length, with a version of the block that `is_good`
    /// accepts. In a pool with several members it also repairs the damage that it meets, so the caller must
    /// keep the block from being reused or erased.
    pub(crate) fn read_block(
        &self,
        placement: &Placement,
        buffer: &mut [u8],
        is_good: IsGood<'_>,
    ) -> Result<()> {
        let found = self.find_block(placement, buffer, is_good);
        if !matches!(found, Ok(false)) && self.is_redundant() && self.may_heal.load(Relaxed) {
            match found {
                // The read has succeeded, whatever becomes of the repair.
                Ok(_) => drop(self.mend_block(placement, buffer, is_good).map(|repair| {
                    self.healed_bytes.fetch_add(repair.repaired_bytes, Relaxed);
                })),
                Err(ref error) => self.blame_all(placement, error),
            }
        }
        found.map(drop)
    }

    /// As [`Self::read_block`], and writes nothing. True if it met damage on the way.
    pub(crate) fn find_block(
        &self,
        placement: &Placement,
        buffer: &mut [u8],
        is_good: IsGood<'_>,
    ) -> Result<bool> {
        let mut first_error = None;
        for copy in placement.copies() {
            let error = match self.read_extents(copy, buffer) {
                Ok(()) if is_good(buffer) => return Ok(first_error.is_some()),
                Ok(()) => self.damaged_copy(Fault::Checksum, copy),
                Err(error) => error,
            };
            first_error.get_or_insert(error);
            let groups = self.groups();
            let Ok(copy) = Stripes::new(&groups, copy) else { continue };
            let is_found = match copy.group().parity() {
                _ if !self.is_redundant() => false,
                0 => self
                    .member_set()
                    .candidates(copy.group().first_column)
                    .any(|member| member.read_copy(copy, buffer, is_good).is_ok()),
                _ => self.solve(copy, buffer, is_good),
            };
            if is_found {
                return Ok(true);
            }
        }
        Err(first_error.unwrap_or_else(|| Fault::Malformed("extents").into()))
    }

    /// Tries larger and larger sets of columns as the bad ones, until rebuilding a set from parity yields a
    /// good block. A stale member needs no special case, since its column is just one that may be bad.
    fn solve(&self, copy: Stripes<'_>, buffer: &mut [u8], is_good: IsGood<'_>) -> bool {
        let (member_set, mut stored, mut parity) =
            (self.member_set(), vec![0; buffer.len()], vec![0; copy.parity_bytes()]);
        let (mut used, mut lost): (Mask, Mask) = (0, 0);
        for piece in copy.pieces(&mut stored[..], &mut parity[..], None) {
            let is_read = member_set
                .candidates(piece.column)
                .any(|member| member.read(piece.offset, piece.bytes).is_ok());
            used |= 1 << piece.column;
            lost |= Mask::from(!is_read) << piece.column;
        }
        let mut suspects = (0..=copy.group().parity()).flat_map(|count| subsets(used & !lost, count));
        suspects.any(|wrong| {
            buffer.copy_from_slice(&stored);
            copy.rebuild(lost | wrong, buffer, &parity) && is_good(buffer)
        })
    }

    /// Counts a block that has no good version against every member that has a part of it.
    fn blame_all(&self, placement: &Placement, error: &Error) {
        let (member_set, first) = (self.member_set(), placement.extents[0]);
        let Ok(group) = member_set.groups.at(first.address) else { return };
        let columns = group.geometry.layout.columns;
        let has_part = |column| {
            (column + columns - group.column(first.address)) % columns < group.geometry.span(first.units)
        };
        member_set
            .sources_in(group)
            .filter(|(entry, _)| has_part(entry.column))
            .for_each(|(_, member)| member.blame(fault_of(error)));
    }

    /// Verifies every copy of a block and its parity, and rewrites what is bad. Members that
    /// are joining are given their part. The caller must have pinned a root that reaches the block.
    pub(crate) fn repair_block(&self, placement: &Placement, is_good: IsGood<'_>) -> Result<Repair> {
        let mut good = vec![0; padded(placement.bytes as usize)];
        self.find_block(placement, &mut good, is_good)
            .inspect_err(|error| self.blame_all(placement, error))?;
        self.mend_block(placement, &mut good, is_good)
    }

    fn mend_block(&self, placement: &Placement, good: &mut [u8], is_good: IsGood<'_>) -> Result<Repair> {
        // Parity covers the padding, and the checksum does not.
        good[placement.bytes as usize..].fill(0);
        let (member_set, mut repair, mut scratch) =
            (self.member_set(), Repair::default(), vec![0; good.len()]);
        for copy in placement.copies() {
            let copy = Stripes::new(&member_set.groups, copy)?;
            copy.encode(good, |pieces| {
                member_set.targets_in(copy.group()).try_for_each(|(entry, member)| {
                    let mut own = pieces.iter().filter(|piece| piece.column == entry.column);
                    if copy.group().parity() > 0 || member.is_joining() {
                        return own.try_for_each(|it| {
                            self.reconcile(member, it.offset, it.bytes, &mut scratch, &mut repair)
                        });
                    }
                    let Err(error) = member.read_copy(copy, &mut scratch, is_good) else { return Ok(()) };
                    member.blame(fault_of(&error));
                    own.try_for_each(|it| {
                        self.mend(member, fault_of(&error), it.offset, it.bytes, &mut repair)
                    })
                })
            })?;
        }
        Ok(repair)
    }

    /// Makes a member hold `good` at `offset`.
    pub(super) fn reconcile(
        &self,
        member: &Member,
        offset: u64,
        good: &[u8],
        scratch: &mut Vec<u8>,
        repair: &mut Repair,
    ) -> Result<()> {
        if member.is_joining() {
            // A read could be answered from the host's cache while the disk lacks the bytes, so this
            // writes without comparing.
            return self.rewrite(member, offset, good);
        }
        let Some(fault) = member.compare(offset, good, scratch) else { return Ok(()) };
        member.blame(fault);
        self.mend(member, fault, offset, good, repair)
    }

    pub(super) fn mend(
        &self,
        member: &Member,
        fault: Fault,
        offset: u64,
        good: &[u8],
        repair: &mut Repair,
    ) -> Result<()> {
        // A write past the end of a truncated member would lengthen it, and so hide the truncation.
        if member.device.is_writable() && self.check_features().is_ok() && fault != Fault::Truncated {
            self.rewrite(member, offset, good)?;
            repair.repaired_bytes += if member.has_failed() { 0 } else { good.len() as u64 };
        } else {
            repair.unrepaired_bytes += good.len() as u64;
        }
        Ok(())
    }

    fn rewrite(&self, member: &Member, offset: u64, bytes: &[u8]) -> Result<()> {
        self.check_usable()?;
        if member.has_failed() { Ok(()) } else { self.judge(member, member.write(offset, bytes)) }
    }
}
