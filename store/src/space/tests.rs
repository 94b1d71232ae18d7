//! The allocator against a model.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::group::{GroupAllocator, Priority, Stream};
use super::holes::Freed;
use crate::Error;
use crate::device::memory::small_vdev;
use crate::format::UNIT;
use crate::format::ids::{Address, Generation};
use crate::format::pointer::Extent;

fn units(extent: &Extent) -> std::ops::Range<u64> {
    extent.address.0..extent.address.0 + u64::from(extent.units)
}

#[test]
fn never_hands_out_a_unit_that_is_used_or_pending() {
    let (mut rng, vdev) = (Rng::with_seed(7), small_vdev());
    let mut root = GroupAllocator::create(vdev.clone(), vdev.groups()[0], None).unwrap().save().unwrap();
    let (mut used, mut taken) = (Vec::new(), BTreeSet::new());
    let mut pending: Vec<(u64, Extent)> = Vec::new();
    for generation in 2..60u64 {
        let mut allocator =
            GroupAllocator::open(vdev.clone(), vdev.groups()[0], root, Generation(generation), None);
        // A reader holds everything back for a while, now and then.
        let through = if generation % 20 < 6 { generation / 20 * 20 } else { generation }.saturating_sub(2);
        allocator.release(Generation(through), Freed::Stays).unwrap();
        for (_, extent) in pending.extract_if(.., |(freed, _)| *freed <= through) {
            units(&extent).for_each(|unit| assert!(taken.remove(&unit)));
        }
        for _ in 0..used.len() / 20 {
            let extent = used.swap_remove(rng.usize(..used.len()));
            allocator.free_later(extent).unwrap();
            pending.push((generation, extent));
        }
        for _ in 0..60 {
            let stream = Stream::Copy(rng.usize(..3));
            for extent in allocator.allocate(rng.u32(1..20), stream, Priority::Data).unwrap() {
                units(&extent).for_each(|unit| assert!(taken.insert(unit), "unit {unit} twice"));
                used.push(extent);
            }
        }
        assert_eq!(allocator.totals().used, used.iter().map(|extent| u64::from(extent.units)).sum::<u64>());
        root = allocator.save().unwrap();
    }
    assert!(root.regions > 64, "the index must have grown to two levels");
    assert!(root.end.0 < 2 * taken.len() as u64, "freed space must be reused");
}

#[test]
fn a_block_is_split_to_fit_fragmented_space_and_the_reserve_is_kept() {
    let (vdev, size) = (small_vdev(), Some(2 << 20));
    let mut allocator = GroupAllocator::create(vdev.clone(), vdev.groups()[0], size).unwrap();
    let all: Vec<_> =
        std::iter::from_fn(|| allocator.allocate(1, Stream::Copy(0), Priority::Data).ok()).collect();
    all.iter().step_by(2).for_each(|extents| allocator.free_now(extents[0]).unwrap());
    let freed = all.len().div_ceil(2);

    assert!(matches!(
        allocator.allocate(freed as u32 + 1, Stream::Copy(0), Priority::Data),
        Err(Error::PoolFull)
    ));
    let pieces = allocator.allocate(freed as u32, Stream::Copy(0), Priority::Data).unwrap();
    assert_eq!(pieces.len(), freed);
    for (priority, share) in [(Priority::Grow, 4), (Priority::Remove, 4), (Priority::Destroy, 8)] {
        assert_eq!(
            std::iter::from_fn(|| allocator.allocate(1, Stream::Reserve, priority).ok()).count(),
            share
        );
    }
}

#[test]
fn zeroing_that_stops_after_every_run_reaches_all_free_space_and_no_other() {
    let vdev = small_vdev();
    let (group, member) = (vdev.groups()[0], vdev.members().next().unwrap());
    let mut allocator = GroupAllocator::create(vdev.clone(), group, None).unwrap();
    let all: Vec<_> =
        (0..300).map(|_| allocator.allocate(1, Stream::Copy(0), Priority::Data).unwrap()[0]).collect();
    all.iter().for_each(|extent| member.write(group.offset(extent.address), &[1; UNIT]).unwrap());
    all.iter().step_by(3).for_each(|extent| allocator.free_now(*extent).unwrap());

    let stops =
        std::iter::successors(Some(Address(0)), |&from| allocator.zero_free(from, &mut || true).unwrap());
    assert!(stops.count() > all.len() / 3);
    for (at, extent) in all.iter().enumerate() {
        let mut unit = [2; UNIT];
        member.read(group.offset(extent.address), &mut unit).unwrap();
        assert!(unit == [u8::from(at % 3 != 0); UNIT], "{extent:?}");
    }
}

#[test]
fn freeing_twice_is_damage() {
    let mut allocator = super::Allocator::create(small_vdev(), None).unwrap();
    let extent = allocator.allocate(&[], 3, Stream::Copy(0), Priority::Data).unwrap()[0];
    allocator.free_later(extent).unwrap();
    assert!(allocator.free_later(extent).unwrap_err().is_damage());
}
