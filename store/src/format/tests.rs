//! Seeded fuzzing of every decoder and parser, starting from valid encodings.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use fastrand::Rng;

use super::catalog::{
    Bookmark, Dataset, Dead, DeadList, Encryption, HistoryEntry, Job, Keyring, Snapshot, Version,
};
use super::feature::{Feature, Features};
use super::geometry::Geometry;
use super::health::DamagedBlock;
use super::ids::{Address, Checksum, Generation, Guid, Ino, KeyId, ListId, ObjectId, Salt, Txg};
use super::inode::{Attributes, Entry, FileType, Inode, Link, Timestamp};
use super::label::Label;
use super::layout::Layout;
use super::members::{ErrorCounts, MAX_ENTRIES, MAX_NOTED_PATH_BYTES, MemberEntry, Note, Notes};
use super::node::{Key, Shape, StoredNode, put_value, take_value};
use super::pointer::{Codec, Extent, Local, Placement, Pointer, Portable, Usage};
use super::root::{CommitMarker, Root};
use super::sharing::{Count, Handle, Hint, Listed, Listing, Releases, SharingRoot, Voucher};
use super::slot::{Kdf, KdfCost, KeyFormat, Slot, SlotHeader, SlotSet};
use super::spacemap::{self, Bitmap, SpaceRoot, State, Summary, Totals};
use super::{Cipher, UNIT, Wire};
use crate::sim::fuzz::Choices;
use crate::{Name, Property, Setting, format_size, parse_size};

const ROUNDS: u64 = 3000;

/// Feeds mutations of `valid` to `decode`, which says whether it accepted them.
fn fuzz(valid: &[u8], decode: impl Fn(&[u8]) -> bool) {
    assert!(decode(valid), "the valid encoding is refused");
    let mutation = |seed| Choices::random(&mut Rng::with_seed(seed), |choices| choices.mutate(valid));
    let accepted = (0..ROUNDS).filter(|&seed| decode(&mutation(seed))).count();
    assert!((1..ROUNDS as usize).contains(&accepted), "{accepted} of {ROUNDS} mutations were accepted");
}

/// Whatever decodes must be the one encoding of its value.
fn fuzz_wire<T: Wire + PartialEq + Debug>(value: T) {
    fuzz_extended(0, value);
}

/// Fuzzes a value whose last `added` fields may be left out. It may end before each of them, and nowhere else.
fn fuzz_extended<T: Wire + PartialEq + Debug>(added: usize, value: T) {
    let valid = value.encode();
    assert_eq!(T::decode(&valid), Ok(value));
    assert_eq!((0..valid.len()).filter(|&length| T::decode(&valid[..length]).is_ok()).count(), added);
    fuzz(&valid, |bytes| T::decode(bytes).inspect(|value| assert_eq!(value.encode(), bytes)).is_ok());
}

/// Fuzzes the version and body of a framed unit, behind a CRC that matches.
fn fuzz_framed(unit: &[u8], accepts: impl Fn(&[u8]) -> bool) {
    for at in 0..UNIT {
        let mut flipped = unit.to_vec();
        flipped[at] ^= 1;
        assert!(!accepts(&flipped) && !accepts(&unit[..at]), "byte {at} is not covered");
    }
    let used = unit.iter().rposition(|&byte| byte != 0).expect("a frame has its magic") + 1;
    fuzz(&unit[12..used], |body| {
        let mut body = body.to_vec();
        body.resize(UNIT - 12, 0);
        accepts(&[&unit[..8], &crc32fast::hash(&body).to_le_bytes(), &body].concat())
    });
}

fn pointer(payload_bytes: u32) -> Pointer {
    let extents = [(600, 1), (900, 1), (70_000, 2)].map(|(at, units)| Extent { address: Address(at), units });
    let placement = Placement { bytes: 6000, extents: extents.into_iter().collect(), is_record: false };
    let (salt, nonce, tag) = (Salt([1; 8]), [2; 12], [3; 16]);
    Pointer {
        portable: Portable { codec: Codec::Lz4, logical_bytes: 9000, payload_bytes, salt, nonce, tag },
        local: Local { birth: Txg(77), checksum: Checksum([4; 16]), placement },
    }
}

fn summary() -> Summary {
    let totals = Totals { used: 900, pending: 12, oldest_pending: Some(Generation(8)), longest_free: 300 };
    Summary { slot: 2, checksum: [5; 8], totals }
}

#[test]
fn labels_roots_and_markers() {
    let (pool, generation) = (Guid([6; 8]), Generation(9));
    let label = Label {
        pool,
        member: Guid([7; 8]),
        name: "tank".into(),
        geometry: Geometry::new(Layout { columns: 7, parity: 2 }, None),
    };
    assert_eq!(Label::from_unit(&label.to_unit()), Ok(label.clone()));
    fuzz_framed(&label.to_unit(), |unit| match Label::from_unit(unit) {
        Ok(Label { geometry, .. }) => geometry.member_bytes(geometry.end_within(u64::MAX)) > 0,
        _ => false,
    });

    let marker = CommitMarker { pool, generation };
    assert_eq!(CommitMarker::from_unit(&marker.to_unit()), Ok(marker.clone()));
    fuzz_framed(&marker.to_unit(), |unit| CommitMarker::from_unit(unit).is_ok());

    let stale = MemberEntry {
        lacks_from: Some(Txg(70)),
        replaces: Some(label.member),
        ..MemberEntry::founding(pool, 3, Some(1 << 40))
    };
    let root = Root {
        added_groups: Vec::new(),
        pool,
        generation,
        ancestors: vec![[8; 4]; 3],
        members: vec![MemberEntry::founding(label.member, 3, None), stale],
        txg: Txg(80),
        size: Some(1 << 30),
        space: SpaceRoot { regions: 70, end: Address(80_000), top: summary() },
        needs_recount: false,
        catalog: Some(pointer(100)),
        dead_lists: None,
        sharing: SharingRoot {
            index: Some(pointer(200)),
            listed: Listed { blocks: 5, allocated_bytes: 1 << 20, referenced_bytes: 1 << 30 },
            ..Default::default()
        },
        write_features: Features { all: vec![Feature { name: "org.example:x".into(), data: [1, 2].into() }] },
    };
    let unit = root.to_unit().unwrap();
    assert_eq!(Root::from_unit(&unit), Ok(root.clone()));
    fuzz_framed(&unit, |unit| Root::from_unit(unit).is_ok());
    fuzz_wire(root);
}

#[test]
fn notes_of_members() {
    let errors = ErrorCounts { read: u64::MAX, write: u64::MAX, checksum: u64::MAX };
    let note = |length| Note { member: Guid([7; 8]), path: vec![b'/'; length].into(), errors };
    let largest = Notes { members: vec![note(MAX_NOTED_PATH_BYTES); MAX_ENTRIES], ..Notes::default() };
    assert_eq!(Notes::from_units(&largest.to_units()), Ok(largest));
    fuzz_wire(Notes { members: vec![note(9); 2], ..Notes::default() });
}

#[test]
fn logs() {
    use super::log::{self, Edit, Frame, Log};
    let Pointer { portable, local } = pointer(9000);
    let (guid, key) = (Guid([1; 8]), Key::new(2, 4, 7));
    fuzz_wire(Log { guid, promised_bytes: 1 << 20, area: local.placement.extents.to_vec() });
    fuzz_wire(vec![
        Edit::Put { key, value: [1, 2].into() },
        Edit::Delete { key },
        Edit::Write { key, start: 300, bytes: [3; 5].into() },
        Edit::Cut { key, length: 9 },
        Edit::Punch { key, end: 90 },
    ]);
    let link = log::Link { log: guid, base_tag: [2; 16], base_birth: Txg(9), sequence: 3, previous: [4; 16] };
    let part = Portable { codec: Codec::None, logical_bytes: 5, payload_bytes: 5, ..portable };
    let frame = Frame { parts: vec![part; 2], payloads: vec![5; 10] };
    let bytes = frame.to_bytes(&link);
    assert_eq!(Frame::from_bytes(&bytes, &link.next(&frame.parts)), None);
    fuzz(&bytes[log::PREFIX_BYTES..], |body| {
        let crc = crc32fast::hash(&[&link.encode(), body].concat());
        let bytes = [&crc.to_le_bytes(), &(body.len() as u32).to_le_bytes(), body].concat();
        matches!(Frame::from_bytes(&bytes, &link), Some(Ok(frame)) if frame.to_bytes(&link) == bytes)
    });
}

#[test]
fn space_map_pages() {
    let summaries = vec![summary(); spacemap::FANOUT as usize];
    assert_eq!(spacemap::index_from_unit(&spacemap::index_to_unit(&summaries)), Ok(summaries.clone()));
    fuzz(&summaries.encode(), |unit| {
        let summaries = spacemap::index_from_unit(unit);
        summaries.map(|all| all.iter().map(|summary| summary.totals).reduce(Totals::merge)).is_ok()
    });

    let (mut bitmap, all) = (Bitmap::empty(), 0..spacemap::REGION_UNITS);
    bitmap.set(3..9000, State::Used);
    bitmap.set(100..170, State::Pending(1));
    bitmap.batches[1] = Some(Generation(4));
    assert_eq!(Bitmap::from_unit(&bitmap.to_unit()), Ok(bitmap.clone()));
    fuzz(&bitmap.to_unit(), |unit| {
        let Ok(bitmap) = Bitmap::from_unit(unit) else { return false };
        assert_eq!(bitmap.to_unit(), unit[..UNIT]);
        let states = [State::Free, State::Used, State::Pending(0), State::Pending(1)];
        let runs = states.into_iter().flat_map(|state| bitmap.runs(all.clone(), state));
        assert_eq!(runs.map(|run| run.len()).sum::<usize>(), all.len());
        true
    });
}

#[test]
fn pointers_and_nodes() {
    fuzz_wire(pointer(6000));
    fuzz(&pointer(6000).encode(), |bytes| {
        let Ok(pointer) = Pointer::decode(bytes) else { return false };
        let (placement, usage) = (&pointer.local.placement, pointer.usage());
        assert!((1..=3).contains(&placement.copies().count()) && usage.stored <= usage.allocated);
        true
    });

    let mut values = Vec::new();
    put_value(b"an item", &mut values);
    for (level, child, payload) in [(0, pointer(6000), values.as_slice()), (2, pointer(100), &[])] {
        let second = (level > 0).then(|| child.portable.clone());
        let entries = vec![(Key::new(1, 4, 0), Some(child.portable.clone())), (Key::new(2, 0, 9), second)];
        let (shape, mut block) = (Shape { level, entries }, Vec::new());
        let locals = shape.entries.iter().filter(|(_, portable)| portable.is_some()).map(|_| &child.local);
        StoredNode::put(&shape.encode(), locals, payload, &mut block);
        fuzz(&block, |block| {
            let Ok(node) = StoredNode::decode(block, &pointer(payload.len() as u32).portable) else {
                return false;
            };
            let (pointers, mut again) =
                (node.entries.iter().filter_map(|entry| entry.1.as_ref()), Vec::new());
            StoredNode::put(node.shape, pointers.map(|pointer| &pointer.local), node.payload, &mut again);
            assert!(again == block && node.entries.is_sorted_by(|a, b| a.0 < b.0));
            node.level > 0 || take_value(&mut { node.payload }).is_ok()
        });
        fuzz_wire(shape);
    }
}

#[test]
fn counts_and_hints() {
    let Pointer { portable, local: Local { checksum, mut placement, .. } } = pointer(6000);
    placement.is_record = true;
    fuzz_wire(placement.clone());
    placement.extents.pop();
    let voucher = Some(Voucher { portable, mac: [8; 16] });
    let listing = Some(Listing { handle: Handle::of(&[9; 32]), checksum, voucher });
    let count =
        Count { references: 300, written: Txg(7), placement, source: Some(Key::new(2, 4, 9)), listing };
    fuzz_wire(count.clone());
    fuzz_wire(Hint::from(count));
    fuzz_wire(Releases([5, 5, 37, 1 << 40].map(Address).into()));
}

#[test]
fn key_slots() {
    let slot = |number, format, kdf| Slot {
        id: super::ids::SlotId([8; 8]),
        number,
        header: SlotHeader { format, kdf, salt: [1; 32], created: -5, label: "spare".into() },
        nonce: [2; 12],
        wrapped: [3; 32],
        tag: [4; 16],
    };
    let argon2 = Kdf::Argon2id { cost: KdfCost::default() };
    let pbkdf2 = Kdf::Pbkdf2 { cost: Default::default() };
    let slots = vec![
        slot(0, KeyFormat::Passphrase, argon2),
        slot(1, KeyFormat::Passphrase, pbkdf2),
        slot(7, KeyFormat::Raw, Kdf::HkdfSha256),
    ];
    let retired = vec![super::ids::SlotId([9; 8])];
    let set = SlotSet { key: KeyId([5; 16]), generation: 3, slots, retired, mac: [6; 32] };
    fuzz_wire(super::slot::Backup { sets: vec![set.clone(), set.clone()] });
    fuzz_wire(set);
}

#[test]
fn bucket_objects_and_links() {
    use super::bucket::{Child, Chore, Extents, Head, Index, MapExtent, ObjectName, Page, Retired, Segment};
    use super::link::{Erasures, LinkState, Role, Settings, UnitRange, Work};
    let name = ObjectName { serial: super::ids::Serial(7), segment: Some(300), salt: [3; 16] };
    let child = |key| Child { key, name: ObjectName { segment: None, ..name }, bytes: 900, emptiest: 500 };
    let extents = [0, 40].map(|first| MapExtent { first, units: 20, segment: 0, offset: 100 }).into();
    fuzz_wire(Page::Index { index: Index { leaves: vec![child(1), child(9)] } });
    fuzz_wire(Page::Extents { leaf: Extents { segments: vec![name], extents } });
    fuzz_wire(Page::Segments {
        rows: vec![Segment { name, units: 9, live: 4, leaves: vec![2], is_damaged: false }],
    });
    let head = Head {
        name: "tank".into(),
        owner: Some("host".into()),
        extents: vec![child(0)],
        segments: vec![child(0), child(1)],
        retired: vec![Retired { name, bytes: 5000, time: 1_700_000_000 }],
        chore: Some(Chore { segments: vec![4], ..Chore::default() }),
        ..Head::default()
    };
    fuzz_wire(head.clone());
    fuzz_wire(LinkState {
        settings: Settings { url: "s3://bucket/prefix".into(), ..Settings::default() },
        role: Role::Fenced { by: Some("other".into()) },
        cache: head.attempt,
        attempts: vec![head.attempt],
        work: Some(Work { handle: head.attempt, since: 5 }),
        erasures: Erasures { units: vec![UnitRange { start: 1, end: 9 }], below: 875 },
        needs_free_space: true,
        swept: Some(8),
        syncs_to_bucket: false,
        trouble: None,
        head,
    });
    fuzz_text(&[&name.to_string(), &child(0).name.to_string()], |key| ObjectName::parse(key).is_some());
    fuzz_text(&["s3://bucket/some/prefix"], reparses::<crate::BucketUrl>);
}

#[test]
fn inodes() {
    let time = Timestamp { seconds: 1_700_000_000, nanos: 999_999_999 };
    let attributes = Attributes { mode: 0o644, uid: 1000, gid: 1000, accessed: time, modified: time };
    let first_link = Some(Link { directory: Ino::ROOT, index: 1 << 62 });
    fuzz_wire(Inode { changed: time, first_link, ..Inode::new(FileType::File, attributes, 4096) });
    fuzz_wire(Entry { ino: Ino(300), file_type: FileType::Symlink });
    fuzz(&time.encode(), |bytes| Timestamp::decode(bytes).map(std::time::SystemTime::from).is_ok());
}

#[test]
fn catalog_records() {
    let (usage, id) = (Usage { allocated: 8192, logical: 9000, stored: 6000 }, ObjectId(40));
    let (guid, created, name) = (Guid([1; 8]), 1_700_000_000, String::from("home"));
    let version = Version { root: pointer(100), mac: [2; 32], referenced: usage };
    let dead = DeadList { id: ListId(41), total: usage };
    let (key, suite) = (KeyId([3; 16]), Cipher::Aes192Ccm.into());
    use super::volume::{RefReservation, VolumeSize};
    let volume = Some(VolumeSize { bytes: 1 << 30, block_bytes: 16 << 10 });
    fuzz_extended(
        2,
        Dataset {
            parent: Some(ObjectId::ROOT),
            name: name.clone(),
            guid,
            created,
            version: version.clone(),
            encryption: Some(Encryption { key, suite, is_default: false, root: id }),
            encryption_is_local: true,
            lineage: guid,
            origin: None,
            previous: Some(id),
            dead,
            used_by_dataset: usage,
            used_by_snapshots: usage,
            used_by_children: usage,
            reserved_by_children: 0,
            quota: Some(1 << 40),
            refquota: None,
            reservation: None,
            volume,
            refreservation: Some(RefReservation { bytes: 1 << 31, snapshot_bytes: 8192 }),
        },
    );
    fuzz_extended(
        1,
        Snapshot {
            dataset: id,
            name,
            guid,
            created,
            version,
            previous: None,
            dead,
            unique_bytes: 1,
            is_hidden: true,
            volume,
        },
    );
    use super::recrypt::{Goal, Rebuild, Recrypt, Rekey, Stage};
    let goal = Goal { encryption: None, rekey: Rekey::Join, is_local: true, location: Some("prompt".into()) };
    fuzz_wire(Recrypt { options: Some("-i ".into()), goal, stage: Stage::Zeroing { region: 7 } });
    fuzz_wire(Rebuild { top: id, shadow: Some(id), done: None, resume: Key::MAX, has_collisions: true });
    fuzz_wire(Bookmark { guid, txg: Txg(41), created });
    fuzz_wire(Keyring {
        datasets: 2,
        slots: pointer(100).local,
        trust: super::catalog::Trust::Restored,
        waiting: vec![pointer(200).local],
    });
    fuzz_wire(HistoryEntry { time: created, command: "cenote snapshot tank@été".into() });
    let (address, checksum) = (Address(600), Checksum([4; 16]));
    fuzz_wire(DamagedBlock { lineage: Some(guid), key: Key::MIN, address, checksum, has_checksum: true });
    fuzz_wire(Dead { count: 2, usage, placement: pointer(100).local.placement });
    fuzz_wire(vec![
        Job::TrimList { list: dead.id, born_after: Txg(7) },
        Job::ForgetList { list: dead.id },
        Job::MergeList { from: dead.id, into: ListId(50) },
        Job::FreeTree { root: pointer(100), born_after: Txg(7), resume: Key::new(3, 4, 5) },
        Job::RemoveDataset { dataset: id },
    ]);
}

/// Splices awkward pieces into each sample, and hands the results to `parse`.
fn fuzz_text(samples: &[&str], parse: impl Fn(&str) -> bool) {
    let long = "9".repeat(40);
    let pieces =
        ["", "/", "@", "#", "=", ":", ".", ",", " ", "\0", "é", "İ", "-", "0", "E", "iB", "://", &long];
    for sample in samples {
        assert!(parse(sample), "{sample} is refused");
        let refused = (0..ROUNDS).map(Rng::with_seed).filter(|rng| {
            let (mut rng, mut text) = (rng.clone(), sample.to_string());
            for _ in 0..rng.usize(1..4) {
                let [start, length] = [text.len(), 2].map(|most| rng.usize(..=most));
                let range = text.floor_char_boundary(start)..text.floor_char_boundary(start + length);
                let repeats = if rng.u32(..20) == 0 { 300 } else { 1 };
                text.replace_range(range, &pieces[rng.usize(..pieces.len())].repeat(repeats));
            }
            !parse(&text)
        });
        assert!(refused.count() > 0, "nothing like {sample} is refused");
    }
}

/// Whatever parses must print as something that parses to the same.
fn reparses<T: FromStr + Display + PartialEq + Debug>(text: &str) -> bool {
    let Ok(value) = text.parse::<T>() else { return false };
    assert_eq!(value.to_string().parse::<T>().ok(), Some(value), "{text:?}");
    true
}

#[test]
fn names_properties_and_sizes() {
    fuzz_text(&["tank/home/a b", "tank/home@2026-01-01", "tank#mark"], reparses::<Name>);
    fuzz_text(&["avail", "org.example:note"], reparses::<Property>);
    let settings = [
        "quota=1.5G",
        "recordsize=128K",
        "compression=zstd-19",
        "encryption=aes-256-ccm",
        "keylocation=file:///keys/a",
        "keysource=raw,/keys/a",
        "kdfmemory=64M",
        "kdfpasses=3",
        "a:b=c=d",
    ];
    fuzz_text(&settings, reparses::<Setting>);
    fuzz_text(&["1.5GiB", "15E", "4096"], |text| {
        parse_size(text).inspect(|&bytes| assert!(format_size(bytes).len() <= 5, "{text}")).is_some()
    });
}
