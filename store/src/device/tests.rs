//! The vdev over members in memory.

use std::sync::Arc;

use super::memory::MemoryDevice;
use super::parity::subsets;
use super::{Member, Vdev};
use crate::format::UNIT;
use crate::format::geometry::Geometry;
use crate::format::ids::{Address, Guid};
use crate::format::label::Label;
use crate::format::layout::Layout;
use crate::format::members::MemberEntry;
use crate::format::pointer::{Extent, Placement};

/// Two extents, the second of which starts in the middle of a row.
const AREA: [Extent; 2] =
    [Extent { address: Address(0), units: 9 }, Extent { address: Address(53), units: 14 }];

struct Rig {
    layout: Layout,
    devices: Vec<Arc<MemoryDevice>>,
}

impl Rig {
    fn all() -> impl Iterator<Item = Self> {
        [(3, 0), (2, 1), (4, 1), (6, 2), (7, 3)].into_iter().map(|(columns, parity)| Self {
            layout: if parity == 0 { Layout::MIRROR } else { Layout { columns, parity } },
            devices: (0..columns).map(|_| Arc::default()).collect(),
        })
    }

    /// Every largest set of members that may be lost.
    fn losses(&self) -> Vec<u64> {
        let count = self.devices.len() as u32;
        subsets((1 << count) - 1, if self.layout.parity == 0 { count - 1 } else { self.layout.parity })
    }

    fn vdev(&self, missing: u64) -> Vdev {
        let (guid, geometry) = (|at: usize| Guid([at as u8; 8]), Geometry::with_units(self.layout, 256, 0));
        let founding_entry = |at| MemberEntry::founding(guid(at), at as u32 % self.layout.columns, None);
        let here = self.devices.iter().enumerate().filter(|(at, _)| missing & 1 << at == 0);
        let label = Label { pool: guid(0), member: guid(0), name: "rig".into(), geometry };
        let entries: Vec<_> = (0..self.devices.len()).map(founding_entry).collect();
        Vdev::new(label, &entries, here.map(|(at, device)| Member::new(guid(at), device.clone())).collect())
    }

    fn images(&self) -> Vec<Vec<u8>> {
        self.devices.iter().map(|device| device.bytes.lock().clone()).collect()
    }
}

fn noise(units: u32) -> Vec<u8> {
    let mut bytes = vec![0; units as usize * UNIT];
    fastrand::Rng::with_seed(units.into()).fill(&mut bytes);
    bytes
}

#[test]
fn a_mirrored_area_has_a_whole_copy_after_any_loss() {
    for rig in Rig::all() {
        let vdev = rig.vdev(0);
        let content = noise(vdev.mirrored_units(&AREA));
        for (part, first) in content.chunks(3 * UNIT).zip((0..).step_by(3)) {
            vdev.write_mirrored(&AREA, first, part).unwrap();
        }
        vdev.write_mirrored(&AREA, vdev.mirrored_units(&AREA), &noise(1)).unwrap_err();
        let is_whole_in_a_copy = |vdev: Vdev| {
            let mut bytes = vec![1; content.len()];
            (0..vdev.mirrored_copies(&AREA))
                .any(|copy| vdev.read_mirrored(&AREA, 0, copy, &mut bytes).is_ok() && bytes == content)
        };
        for lost in rig.losses() {
            assert!(is_whole_in_a_copy(rig.vdev(lost)), "{:?} without {lost:b}", rig.layout);
            // One of them is there, and wrong.
            let wrong = &rig.devices[lost.trailing_zeros() as usize].bytes;
            let flip = || wrong.lock().iter_mut().step_by(UNIT).for_each(|byte| *byte ^= 1);
            flip();
            assert!(is_whole_in_a_copy(rig.vdev(lost & (lost - 1))), "{:?} with {lost:b} wrong", rig.layout);
            flip();
        }
    }
}

#[test]
fn a_block_in_pieces_is_repaired_to_the_byte_whichever_members_are_wrong() {
    for rig in Rig::all() {
        let (mut content, bytes) = (noise(23), 23 * UNIT - 100);
        content[bytes..].fill(0);
        let placement = Placement { bytes: bytes as u32, extents: AREA.into(), is_record: true };
        let is_good = |found: &[u8]| found[..bytes] == content[..bytes];
        let vdev = rig.vdev(0);
        vdev.write_extents(&AREA, &content, super::Route::Fastest).unwrap();
        let sound = rig.images();
        for wrong in rig.losses() {
            let mut found = vec![0; content.len()];
            rig.vdev(wrong).read_extents(&AREA, &mut found).unwrap();
            assert!(found == content);

            for (_, device) in rig.devices.iter().enumerate().filter(|(at, _)| wrong & 1 << at != 0) {
                let mut stored = device.bytes.lock();
                let written = stored.chunks_mut(UNIT).filter(|unit| unit.iter().any(|&byte| byte != 0));
                written.for_each(|unit| unit[9] ^= 1);
            }
            assert!(vdev.repair_block(&placement, &is_good).unwrap().repaired_bytes > 0);
            assert!(rig.images() == sound, "{:?} with {wrong:b} wrong", rig.layout);
        }
        vdev.repair_block(&placement, &|_| false).unwrap_err();
        assert!(rig.images() == sound, "something was rewritten on no authority");

        vdev.erase_extents(&AREA).unwrap();
        assert!(rig.images().iter().flatten().all(|&byte| byte == 0));
    }
}
