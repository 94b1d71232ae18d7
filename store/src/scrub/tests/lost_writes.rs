//! The list of writes that were accepted and not kept.

use super::*;
use crate::LossCause::{DamagedRecord, NoSpace};
use crate::dataset::losses;
use crate::format::health::{LossList, MAX_LOSSES};
use crate::format::ids::{Generation, Guid, Ino, ObjectId, Txg};
use crate::format::members::{MAX_ENTRIES, MemberEntry};
use crate::fs::Follow;
use crate::space::Priority;

#[test]
fn a_loss_is_listed_by_path_until_it_is_cleared() {
    let fixture = Fixture::new();
    fixture.put("tank/vault", &[("/ledger", 100)]);
    let files = fixture.pool.read(&name("tank/vault")).unwrap();
    let ino = files.fs.resolve("/ledger".as_ref(), Follow::No).unwrap().ino;
    let mut txn = fixture.pool.begin(Priority::Remove).unwrap();
    let id = Catalog(&txn.catalog).find(&dataset("tank/vault")).unwrap();
    (0..2).for_each(|_| losses::record(&mut txn.root, id, Some(ino), NoSpace));
    assert!(losses::of(&txn.root, id) && !losses::of(&txn.root, ObjectId::ROOT));
    txn.commit().unwrap();

    let locked = fixture.copy();
    let [loss] = &locked.pool.health().unwrap().losses[..] else { panic!("one loss is listed") };
    assert_eq!((loss.dataset.as_str(), loss.inode, loss.cause), ("tank/vault", Some(ino.0), NoSpace));
    assert!(locked.pool.lost_file(loss).is_err());
    assert_eq!(fixture.pool.lost_file(loss).unwrap(), Some("/ledger".into()));

    locked.pool.destroy_dataset(&dataset("tank/vault"), &Default::default()).unwrap();
    let health = locked.pool.health().unwrap();
    assert!(health.losses.is_empty() && !health.has_unlisted_losses);

    fixture.pool.clear_errors().unwrap();
    assert_eq!(fixture.pool.health().unwrap().losses, []);
    assert_eq!(fixture.pool.store.view().unwrap().root.write_features.all, []);
}

#[test]
fn the_longest_list_fits_in_the_root_of_the_largest_pool() {
    let (mut root, large) = (Fixture::new().pool.store.view().unwrap().root, (1 << 60) - 1);
    for inode in 0..100 {
        losses::record(&mut root, ObjectId(large), Some(Ino(large - inode)), NoSpace);
    }
    losses::record(&mut root, ObjectId(large - 1), Some(Ino(large)), DamagedRecord);
    assert!(losses::of(&root, ObjectId(large - 1)) && !LossList::of(&root).has_overflowed);
    (0..100).for_each(|id| losses::record(&mut root, ObjectId(large - id), None, NoSpace));
    let list = LossList::of(&root);
    assert!(list.has_overflowed && list.entries.len() == MAX_LOSSES);

    let entry = MemberEntry {
        since: Generation(large),
        lacks_from: Some(Txg(large)),
        replaces: Some(Guid::default()),
        ..MemberEntry::founding(Guid::default(), 31, Some(u64::MAX))
    };
    (root.members, root.ancestors) = (vec![entry; MAX_ENTRIES], vec![[0; 4]; 32]);
    // The rest of the unit is left for trees whose roots lie in many extents.
    assert!(crate::format::Wire::encode(&root).len() < 2700);
    assert!(losses::clear(&mut root) && !losses::clear(&mut root));
}

#[test]
fn a_malformed_list_still_shows_a_loss() {
    let mut root = Fixture::new().pool.store.view().unwrap().root;
    losses::record(&mut root, ObjectId::ROOT, None, NoSpace);
    root.write_features.all[0].data = [0xff; 9].into();
    assert!(LossList::of(&root).has_overflowed && losses::clear(&mut root));
}

#[test]
fn damage_to_an_unfinished_receive_is_reported_until_that_is_discarded() {
    let fixture = Fixture::new();
    fixture.put("tank/vault", &[("/large", 40 * RECORD)]);
    fixture.snapshot("tank/vault@1");
    let mut stream = Vec::new();
    let outgoing = fixture.pool.send(&"tank/vault@1".parse().unwrap(), &Default::default()).unwrap();
    outgoing.write_to(&mut stream, &Progress::default()).unwrap();
    let options = crate::ReceiveOptions { resumable: true, ..Default::default() };
    let half = std::io::Cursor::new(stream[..stream.len() / 2].to_vec());
    fixture.pool.receive(&name("tank/copy"), &options, half, &Progress::default(), |_| ()).unwrap_err();
    fixture.assert_sound();

    let mut blocks = Vec::new();
    let found = fixture.pool.inspect(|catalog, _| {
        let receive = crate::dataset::partial::all(catalog).next().unwrap()?;
        crate::dataset::partial::for_each_block(catalog, &receive, &mut |local| blocks.push(local.clone()))
    });
    found.unwrap();
    for block in blocks.iter().step_by(3) {
        let copy = fixture.copy();
        copy.lose(&block.placement);
        let names: Vec<_> = copy.scrub(false).damaged.into_iter().map(|damaged| damaged.name).collect();
        assert_eq!(names, ["<unfinished receive>"]);
        copy.pool.abort_receive(&dataset("tank/copy")).unwrap();
        assert!(copy.pool.health().unwrap().damaged.is_empty());
    }
}
