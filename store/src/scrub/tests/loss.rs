//! Damage that loses something: it stays local, is named, and can be removed.

use std::path::PathBuf;

use super::accounting::with_history;
use super::*;
use crate::{Copier, Damaged, DestroyOptions, Error, Notice, Severity, SnapshotSelector};

const RECURSIVE: DestroyOptions =
    DestroyOptions { recursive: true, dependents: true, dry_run: false, defer: false };

fn names(damaged: &[Damaged]) -> Vec<&str> {
    damaged.iter().map(|damaged| damaged.name.as_str()).collect()
}

/// A directory of files large and small, over many leaves.
fn populated() -> (Fixture, Vec<(String, usize)>) {
    let fixture = Fixture::new();
    let files: Vec<_> =
        (0..30).map(|n| (format!("/dir/file-{n}"), [50, 3 * RECORD, 25 * RECORD][n % 3])).collect();
    let mut writer = fixture.pool.write(&dataset("tank/vault")).unwrap();
    writer.create_dir("/dir").unwrap();
    writer.commit().unwrap();
    fixture
        .put("tank/vault", &files.iter().map(|(path, length)| (path.as_str(), *length)).collect::<Vec<_>>());
    (fixture, files)
}

#[test]
fn a_damaged_record_is_named_in_all_that_share_it_until_they_are_gone() {
    let fixture = with_history();
    let ino = fixture.pool.read(&name("tank/vault")).unwrap().metadata("/b").unwrap().inode;
    let records = fixture.blocks_of("tank/vault").records;
    fixture.lose(&records.iter().find(|(key, _)| key.object == ino).unwrap().1.local.placement);

    let locked = fixture.copy();
    let report = locked.scrub(false);
    assert_eq!(names(&report.damaged), ["tank/vault", "tank/vault@one", "tank/vault@two"]);
    assert_eq!(report.damaged[0].inodes(), [ino..=ino]);
    assert!(matches!(locked.pool.damaged_files(&report.damaged[0]), Err(Error::KeyUnavailable { .. })));

    let fixture = locked.copy().unlocked();
    let health = || fixture.pool.health().unwrap();
    assert_eq!(fixture.pool.damaged_files(&health().damaged[1]).unwrap(), [PathBuf::from("/b")]);
    assert!(
        !fixture.reads("tank/vault", ("/b", 9 * RECORD)) && fixture.reads("tank/vault", ("/a", 7 * RECORD))
    );
    fixture.remove("tank/vault", "/b");
    fixture.pool.rename(&name("tank/vault"), &name("tank/safe"), false).unwrap();
    assert_eq!(names(&health().damaged), ["tank/safe@one", "tank/safe@two"]);
    fixture.pool.destroy_dataset(&dataset("tank/safe"), &RECURSIVE).unwrap();
    assert!(health().damaged.is_empty());
    fixture.assert_sound();
}

#[test]
fn with_any_node_lost_the_rest_copies_out_and_the_losses_are_named() {
    let (sound, files) = populated();
    for (place, node) in sound.blocks_of("tank/vault").nodes {
        let hurt = sound.copy().unlocked();
        hurt.lose(&node.local.placement);
        let report = hurt.scrub(false);
        assert_eq!(names(&report.damaged), ["tank/vault"]);
        let listed = hurt.pool.damaged_files(&report.damaged[0]).unwrap();

        let (host, mut failed) = (tempfile::tempdir().unwrap(), Vec::new());
        let mut report = |notice| match notice {
            Notice::Failed { path, error } if error.severity() == Severity::Damage => failed.push(path),
            other => panic!("{other:?}"),
        };
        let mut copy = Copier {
            recursive: true,
            no_clobber: false,
            progress: &Progress::default(),
            report: &mut report,
        };
        hurt.pool
            .read(&name("tank/vault"))
            .unwrap()
            .copy_out(&["/dir".into()], host.path(), &mut copy)
            .unwrap();
        for (path, length) in &files {
            let is_among = |paths: &[PathBuf]| paths.iter().any(|lost| PathBuf::from(path).starts_with(lost));
            match std::fs::read(host.path().join(&path[1..])) {
                Ok(bytes) => assert!(bytes == contents(path, *length), "{path}"),
                Err(_) => {
                    assert!(
                        is_among(&failed) && is_among(&listed),
                        "{place:?} {path}: {failed:?} {listed:?}"
                    );
                    // Only a lost directory may cost a file that is whole in itself.
                    let is_whole = hurt.reads("tank/vault", (path, *length));
                    assert!(!is_whole || failed.contains(&"/dir".into()), "{place:?} {path}");
                }
            }
        }
    }
}

#[test]
fn with_any_node_lost_the_dataset_can_be_destroyed() {
    let (sound, _) = populated();
    sound.snapshot("tank/vault@one");
    sound.remove("tank/vault", "/dir/file-14");
    for (_, node) in sound.blocks_of("tank/vault").nodes {
        let hurt = sound.copy();
        hurt.lose(&node.local.placement);
        let check = hurt.pool.check().unwrap();
        assert!(check.problems.is_empty() && check.damage[0].0.starts_with("tank/vault"), "{check:?}");
        hurt.pool.destroy_dataset(&dataset("tank/vault"), &RECURSIVE).unwrap();
        hurt.assert_sound();
    }
}

#[test]
fn removing_the_listed_files_removes_a_lost_node() {
    let (sound, files) = populated();
    let directory = sound.pool.read(&name("tank/vault")).unwrap().metadata("/dir").unwrap().inode;
    let nodes = sound.blocks_of("tank/vault").nodes;
    // A node that holds part of the root directory goes only with its dataset.
    for (place, node) in nodes.iter().filter(|(place, _)| place.first.object >= directory) {
        let hurt = sound.copy().unlocked();
        hurt.lose(&node.local.placement);
        let listed = hurt.pool.damaged_files(&hurt.scrub(false).damaged[0]).unwrap();
        let mut removed: Vec<&PathBuf> = Vec::new();
        for path in &listed {
            if !removed.iter().any(|above| path.starts_with(above)) {
                hurt.remove("tank/vault", path.to_str().unwrap());
                removed.push(path);
            }
        }
        assert!(hurt.pool.health().unwrap().damaged.is_empty(), "{place:?} {listed:?}");
        hurt.assert_sound();
        for (path, length) in
            files.iter().filter(|(path, _)| !listed.iter().any(|it| PathBuf::from(path).starts_with(it)))
        {
            assert!(hurt.reads("tank/vault", (path, *length)));
        }
    }
}

#[test]
fn the_recount_waits_for_the_last_snapshot_that_has_a_lost_node() {
    let (fixture, _) = populated();
    fixture.snapshot("tank/vault@one");
    fixture.put("tank/vault", &[("/kept", 5 * RECORD)]);
    fixture.snapshot("tank/vault@two");
    let ino = fixture.pool.read(&name("tank/vault")).unwrap().metadata("/dir/file-14").unwrap().inode;
    let nodes = fixture.blocks_of("tank/vault").nodes;
    let (_, leaf) =
        nodes.iter().find(|(place, _)| place.first.object == ino && place.end.object == ino).unwrap();
    fixture.lose(&leaf.local.placement);
    fixture.remove("tank/vault", "/dir/file-14");
    fixture.snapshot("tank/vault@three");
    let report = fixture.scrub(false);
    assert!(!report.recounted);
    assert_eq!(names(&report.damaged), ["tank/vault@one", "tank/vault@two"]);

    for short in ["two", "one"] {
        let selector = SnapshotSelector::One(short.into());
        fixture.pool.destroy_snapshots(&dataset("tank/vault"), &[selector], &RECURSIVE).unwrap();
    }
    fixture.assert_sound();
    assert!(fixture.reads("tank/vault@three", ("/kept", 5 * RECORD)));
}

#[test]
fn one_ruined_file_does_not_crowd_others_off_the_list() {
    let fixture = Fixture::new();
    fixture.put("tank", &[("/ruined", 1100 * RECORD), ("/scratched", 2 * RECORD)]);
    fixture.blocks_of("tank").records[..1101]
        .iter()
        .for_each(|(_, record)| fixture.lose(&record.local.placement));
    let report = fixture.scrub(false);
    assert_eq!(
        fixture.pool.damaged_files(&report.damaged[0]).unwrap(),
        ["/ruined", "/scratched"].map(PathBuf::from)
    );
    assert_eq!(fixture.pool.health().unwrap().last_scrub.unwrap().damaged_blocks, 1101);
}

#[test]
fn a_lost_catalog_node_is_named_and_frees_nothing() {
    let sound = with_history();
    let catalog = sound.pool.store.view().unwrap().root.catalog.unwrap();
    let (_, last) = sound.blocks_under(&catalog).nodes.pop().unwrap();
    sound.lose(&last.local.placement);
    let report = sound.scrub(false);
    assert!(names(&report.damaged).contains(&"<catalog>") && !report.recounted, "{report:?}");
    assert_eq!(sound.pool.check().unwrap().damage[0].0, "<catalog>");
}

#[test]
fn a_dataset_that_has_lost_a_node_and_its_dead_lists_can_be_destroyed() {
    let fixture = with_history();
    fixture.lose(&fixture.pool.store.view().unwrap().root.dead_lists.unwrap().local.placement);
    fixture.lose(&fixture.blocks_of("tank/clone").nodes[0].1.local.placement);
    assert_eq!(names(&fixture.scrub(false).damaged), ["tank/clone"]);
    fixture.pool.destroy_dataset(&dataset("tank/clone"), &RECURSIVE).unwrap();
    fixture.assert_sound();
    assert!(fixture.reads("tank/vault@two", ("/c", 12 * RECORD)));
}
