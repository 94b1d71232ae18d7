//! Damage that loses nothing, and damage to the pool's frame.

use super::accounting::with_history;
use super::*;
use crate::Error;
use crate::dataset::keyring::keyrings;
use crate::format::geometry::{LABEL_AREA_UNITS, label_offsets, marker_offset, root_offsets};
use crate::format::root::Root;
use crate::format::spacemap::{PageId, SLOTS};

impl Fixture {
    fn root(&self) -> Root {
        self.pool.store.view().unwrap().root
    }

    #[track_caller]
    pub(super) fn assert_history_reads(&self) {
        assert!(self.reads("tank/vault", ("/a", 7 * RECORD)) && self.reads("tank/vault", ("/small", 100)));
        assert!(
            self.reads("tank/vault@one", ("/b", 9 * RECORD)) && self.reads("tank/clone", ("/a", 20 * RECORD))
        );
        assert!(self.reads("tank/vault@two", ("/c", 12 * RECORD)));
    }

    /// The units of the space map's top page, and of its first bitmap, in every slot.
    fn map_units(&self) -> Vec<u64> {
        let pages = [PageId::top(self.root().space.regions), PageId::region(0)];
        pages
            .iter()
            .flat_map(|&page| (0..SLOTS).flat_map(move |slot| GEOMETRY.page_offsets(page, slot)))
            .collect()
    }

    fn metadata_units(&self) -> Vec<u64> {
        let root = self.root();
        let pool_trees = [root.catalog, root.dead_lists].map(|root| self.blocks_under(&root.unwrap()));
        let trees = pool_trees
            .into_iter()
            .chain(["tank", "tank/vault", "tank/clone"].map(|name| self.blocks_of(name)));
        let slots = self.key_slots();
        let blocks = trees.flat_map(|tree| tree.nodes).map(|(_, node)| node.local.placement).chain([slots]);
        blocks.flat_map(|block| block.extents).map(|extent| GEOMETRY.offset(extent.address)).collect()
    }

    fn key_slots(&self) -> Placement {
        let first = |catalog: Catalog<'_>| keyrings().all(catalog.0).next().unwrap();
        self.pool.inspect(|catalog, _| first(catalog)).unwrap().value.slots.placement
    }
}

#[test]
fn any_one_lost_unit_of_metadata_loses_nothing_and_is_repaired() {
    let sound = with_history();
    sound.put("tank", &[("/filler", 300 * RECORD)]);
    assert!(sound.root().space.regions > 1);
    let labels =
        label_offsets().into_iter().flat_map(|at| (0..LABEL_AREA_UNITS).map(move |unit| at + unit * 4096));
    let (blocks, mut repairs) = (sound.metadata_units(), 0);
    for offset in labels.chain(sound.map_units()).chain(blocks.iter().copied()) {
        let mut bytes = sound.device.bytes.lock().clone();
        bytes[offset as usize..][..4096].fill(0);
        let hurt = Fixture::open(bytes).unwrap().unlocked();
        assert_eq!(hurt.pool.warning(), None, "offset {offset}");
        hurt.assert_history_reads();
        assert!(hurt.pool.check().unwrap().is_clean(), "offset {offset}");

        let report = hurt.scrub(false);
        assert!(!report.has_damage() && !report.recounted, "offset {offset}: {report:?}");
        assert!(report.repaired_bytes > 0 || !blocks.contains(&offset), "offset {offset}: {report:?}");
        repairs += usize::from(report.repaired_bytes > 0);
        hurt.assert_sound();
    }
    // Two labels, eight roots, and the live slot of two pages.
    assert_eq!(repairs, blocks.len() + 2 + 8 + 4);
}

#[test]
fn a_scrub_reads_each_shared_block_once() {
    let fixture = with_history();
    let used = GEOMETRY.content_bytes(fixture.root().space.top.totals.used);
    assert_eq!(fixture.scrub(false).scanned_bytes, used - fixture.key_slots().allocated_bytes());
}

#[test]
fn a_lost_space_map_is_rebuilt() {
    let sound = with_history();
    sound.put("tank", &[("/filler", 300 * RECORD)]);
    // With no room to grow, the rebuilt pages are the only place to write.
    sound.pool.set_size(Some(8 << 20)).unwrap();
    for page in sound.map_units().chunks(2 * SLOTS as usize) {
        let hurt = sound.copy().unlocked();
        page.iter().for_each(|&offset| hurt.zero_unit(offset));
        assert_eq!(hurt.pool.check().unwrap().damage[0].0, "<space map>");
        let report = hurt.scrub(false);
        assert!(report.recounted && !report.has_damage(), "{report:?}");
        hurt.put("tank", &[("/new", 150 * RECORD)]);
        hurt.assert_history_reads();
        hurt.assert_sound();
    }
}

#[test]
fn lost_dead_lists_are_rebuilt() {
    let sound = with_history();
    for (_, node) in sound.blocks_under(&sound.root().dead_lists.unwrap()).nodes {
        let hurt = sound.copy().unlocked();
        hurt.lose(&node.local.placement);
        assert_eq!(hurt.pool.check().unwrap().damage[0].0, "<dead lists>");
        let report = hurt.scrub(false);
        assert!(report.recounted && !report.has_damage(), "{report:?}");
        hurt.assert_history_reads();
        hurt.assert_sound();
    }
}

#[test]
fn lost_key_slots_are_named_and_their_dataset_can_go() {
    let fixture = Fixture::new();
    fixture.lose(&fixture.key_slots());
    assert_eq!(fixture.scrub(false).damaged[0].name, "<key slots>");
    fixture.pool.destroy_dataset(&dataset("tank/vault"), &Default::default()).unwrap();
    assert!(fixture.pool.health().unwrap().damaged.is_empty());
    fixture.assert_sound();
}

#[test]
fn losing_the_newest_root_is_told_and_a_scrub_refills_the_ring() {
    let fixture = with_history();
    fixture.put("tank", &[("/last", 10)]);
    root_offsets(fixture.root().generation).into_iter().for_each(|offset| fixture.zero_unit(offset));
    let unconfirmed = fixture.copy();
    unconfirmed.zero_unit(marker_offset());
    for hurt in [fixture.copy().unlocked(), unconfirmed.copy().unlocked()] {
        assert!(hurt.pool.warning().unwrap().contains("the last change may be missing"));
        assert!(matches!(hurt.pool.read(&name("tank")).unwrap().metadata("/last"), Err(Error::NotFound)));
        hurt.assert_history_reads();
        assert_eq!(hurt.scrub(false).repaired_bytes, 2 * 4096);
        assert_eq!(hurt.copy().pool.warning(), None);
        hurt.assert_sound();
    }
}

#[test]
fn a_truncated_file_says_so_and_a_scrub_does_not_hide_it() {
    let fixture = with_history();
    let mut bytes = fixture.device.bytes.lock().clone();
    bytes.truncate(bytes.len() - 4096);
    let length = bytes.len();
    let cut = Fixture::open(bytes).unwrap();
    assert!(matches!(cut.pool.status().unwrap().truncated, Some(Error::Truncated { .. })));
    assert!(matches!(cut.pool.write(&dataset("tank")), Err(Error::Truncated { .. })));
    assert!(matches!(cut.pool.check().unwrap().damage[0].1, Error::Truncated { .. }));
    let report = cut.scrub(false);
    assert!(report.has_damage() && matches!(report.unsaved, Some(Error::Truncated { .. })));
    assert_eq!(cut.device.bytes.lock().len(), length);

    cut.device.bytes.lock().truncate(GEOMETRY.offset(Default::default()) as usize);
    assert!(matches!(cut.try_copy(), Err(Error::Truncated { .. })));
}

#[test]
fn a_cancelled_scrub_stores_nothing() {
    let (fixture, progress) = (with_history(), Progress::default());
    progress.cancel();
    assert!(matches!(fixture.pool.scrub(&ScrubOptions::default(), &progress), Err(Error::Interrupted)));
    assert!(fixture.pool.health().unwrap().last_scrub.is_none());
}
