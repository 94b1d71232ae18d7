//! Streams that arrive, and targets that refuse them.

use super::*;
use crate::Block;

fn replicating() -> SendOptions {
    SendOptions { replicate: true, ..Default::default() }
}

#[test]
fn full_and_incremental_streams_arrive_without_a_key_on_either_side() {
    for own in [&[][..], ENCRYPTED] {
        let source = Site::source(own).copy();
        let replica = Site::replica(&source.full("tank/a@1"));
        for (from, to) in [("tank/a@1", "tank/a@2"), ("tank/a@2", "tank/a@3")] {
            // Reading a replica is no modification.
            replica.assert_has("safe/a", &source, from);
            replica.receive("safe/a", &PLAINLY, &source.send(to, &since(from))).unwrap();
        }
        for short in 1..=3 {
            let (copy, original) = (format!("safe/a@{short}"), format!("tank/a@{short}"));
            replica.assert_has(&copy, &source, &original);
            for property in ["guid", "used", "referenced", "written", "encryption"] {
                assert_eq!(replica.get(&copy, property), source.get(&original, property), "{property}");
            }
        }
    }
}

#[test]
fn changes_to_a_replica_can_be_sent_back() {
    let source = Site::source(ENCRYPTED);
    let replica = Site::replica(&source.full("tank/a@3"));
    replica.pool.unlock(&"safe/a".parse().unwrap(), &secret()).unwrap();
    replica.put("safe/a", &[("new", 12_000)]);
    replica.snapshot("safe/a@4");
    source.receive("tank/a", &PLAINLY, &replica.send("safe/a@4", &since("safe/a@3"))).unwrap();
    source.assert_has("tank/a", &replica, "safe/a@4");
}

#[test]
fn an_increment_follows_the_change_and_not_the_dataset() {
    let source = Site::with_limits("tank", Limits::default(), &["recordsize=4K"]);
    source.put("tank", &[("large", 24 << 20)]);
    source.snapshot("tank@1");
    source.put("tank", &[("added", 1 << 20)]);
    source.snapshot("tank@2");
    source.snapshot("tank@3");
    assert!(source.send("tank@2", &since("tank@1")).len() <= 5 << 18);
    assert_eq!(frames(&source.send("tank@3", &since("tank@2"))).len(), 2);
}

#[test]
fn a_bookmark_serves_as_the_base_once_its_snapshot_is_gone() {
    let source = Site::source(&[]);
    let replica = Site::replica(&source.full("tank/a@1"));
    source.pool.bookmark(&"tank/a@1".parse().unwrap(), &"tank/a#1".parse().unwrap()).unwrap();
    source.destroy_snapshot("tank/a", "1");
    replica.receive("safe/a", &PLAINLY, &source.send("tank/a@3", &since("tank/a#1"))).unwrap();
    replica.assert_has("safe/a@3", &source, "tank/a@3");
}

#[test]
fn a_stream_with_intermediates_can_be_run_again_after_a_cut() {
    let source = Site::source(&[]);
    source.snapshot("tank/a@4");
    let replica = Site::replica(&source.full("tank/a@1"));
    let stream = source.send("tank/a@4", &SendOptions { intermediates: true, ..since("tank/a@1") });
    assert_refused(replica.receive("safe/a", &PLAINLY, &stream[..stream.len() - 1]), "truncated");
    assert_eq!(replica.names(), "safe safe/a safe/a@1 safe/a@2 safe/a@3");
    replica.receive("safe/a", &PLAINLY, &stream).unwrap();
    replica.assert_has("safe/a@4", &source, "tank/a@4");
}

#[test]
fn streams_may_follow_each_other() {
    let source = Site::source(&[]);
    let replica =
        Site::replica(&[source.full("tank/a@1"), source.send("tank/a@3", &since("tank/a@1"))].concat());
    assert_eq!(replica.names(), "safe safe/a safe/a@1 safe/a@3");
}

#[test]
fn a_recursive_stream_keeps_children_clones_keys_and_properties() {
    let source = Site::source(ENCRYPTED);
    source.create("tank/a/z", &["compression=zstd", "quota=9M", "site:note=kept"]);
    source.create("tank/a/plain", &["encryption=off"]);
    source.put("tank/a/z", &[("file", 50_000)]);
    source.snapshot("tank/a/z@origin");
    let clone = |origin: &str, name: &str| {
        source
            .pool
            .clone_snapshot(&origin.parse().unwrap(), &name.parse().unwrap(), &Default::default())
            .unwrap()
    };
    clone("tank/a/z@origin", "tank/a/b");
    source.put("tank/a/b", &[("more", 8_000)]);
    source.snapshot("tank/a@4");

    let (replica, stream) = (Site::new("safe"), source.send("tank/a@4", &replicating()));
    assert_refused(replica.copy().receive("safe/a", &PLAINLY, &stream), "the stream is not encrypted");
    let options = ReceiveOptions {
        excluded: vec!["quota".parse().unwrap()],
        ..with(&["encryption=off", "compression=off"])
    };
    replica.receive("safe/a", &options, &stream).unwrap();
    assert_eq!(replica.get("safe/a/b", "origin"), "safe/a/z@origin");
    let properties = ["encryptionroot", "site:note", "quota", "compression"];
    assert_eq!(properties.map(|property| replica.get("safe/a/z", property)), ["safe/a", "kept", "-", "off"]);

    source.create("tank/a/new", &[]);
    clone("tank/a@2", "tank/a/c");
    source.snapshot("tank/a@5");
    replica
        .receive(
            "safe/a",
            &PLAINLY,
            &source.send("tank/a@5", &SendOptions { replicate: true, ..since("tank/a@4") }),
        )
        .unwrap();
    assert_eq!(replica.names(), source.names().replace("tank", "safe"));
    assert_eq!(replica.get("safe/a/z", "quota"), (9 << 20).to_string());
    for name in source.names().split(' ').skip(1) {
        replica.assert_has(&name.replace("tank", "safe"), &source, name);
    }
}

#[test]
fn a_dataset_that_is_a_clone_of_its_own_child_can_be_replicated() {
    let source = Site::source(&[]);
    let child = "tank/a/child".parse().unwrap();
    source.pool.clone_snapshot(&"tank/a@2".parse().unwrap(), &child, &Default::default()).unwrap();
    source.pool.promote(&child).unwrap();
    source.snapshot("tank/a@4");
    let replica = Site::replica(&source.send("tank/a@4", &replicating()));
    assert_eq!(replica.names(), source.names().replace("tank", "safe"));
    replica.assert_has("safe/a/child@1", &source, "tank/a/child@1");
}

#[test]
fn a_changed_target_is_refused_and_rolled_back_only_by_a_whole_forced_stream() {
    let source = Site::source(&[]);
    let (replica, stream) =
        (Site::replica(&source.full("tank/a@1")), source.send("tank/a@2", &since("tank/a@1")));
    replica.put("safe/a", &[("local", 9_000), ("one", 5_000)]);
    assert_refused(replica.receive("safe/a", &PLAINLY, &stream), "has been modified");
    replica.snapshot("safe/a@local");
    replica.put("safe/a", &[("four", 5_000)]);
    assert_refused(replica.receive("safe/a", &PLAINLY, &stream), "safe/a@local");

    let before = replica.listing();
    assert_refused(replica.receive("safe/a", &forced(), &stream[..stream.len() - 1]), "truncated");
    replica.pool.hold("keep", &"safe/a@local".parse().unwrap(), false).unwrap();
    assert_refused(replica.receive("safe/a", &forced(), &stream), "hold 'keep'");
    replica.pool.release("keep", &"safe/a@local".parse().unwrap(), false).unwrap();
    assert_eq!(replica.listing(), before);

    replica.receive("safe/a", &forced(), &stream).unwrap();
    assert_refused(replica.receive("safe/a", &forced(), &stream), "already exists");
    assert_eq!(replica.names(), "safe safe/a safe/a@1 safe/a@2");
    replica.assert_has("safe/a", &source, "tank/a@2");
}

#[test]
fn a_stream_that_does_not_fit_its_target_is_refused() {
    let source = Site::source(&[]);
    let (full, increment) = (source.full("tank/a@1"), source.send("tank/a@3", &since("tank/a@2")));
    let replica = Site::replica(&full);
    replica.create("safe/empty", &[]);
    replica.create("safe/vault", ENCRYPTED);
    replica.create("safe/tight", &["quota=64K"]);
    let before = replica.listing();
    for (target, options, stream, cause) in [
        ("safe/a", forced(), &increment, "the newest here is 'safe/a@1'"),
        ("safe/b", forced(), &increment, "receive a full stream first"),
        ("safe/a", forced(), &full, "has snapshots"),
        ("safe/empty", PLAINLY, &full, "'safe/empty' exists"),
        ("safe/vault", forced(), &full, "never changes"),
        ("safe/vault/a", PLAINLY, &full, "the stream is not encrypted"),
        ("safe/b", with(&["encryption=on"]), &full, "recrypt"),
        ("safe/b/c", PLAINLY, &full, "parent 'safe/b' does not exist"),
        ("safe/tight/a", PLAINLY, &full, "quota of 'safe/tight' exceeded"),
    ] {
        assert_refused(replica.receive(target, &options, stream), cause);
    }
    assert_eq!(replica.listing(), before);
    replica.receive("safe/empty@renamed", &forced(), &full).unwrap();
    replica.assert_has("safe/empty@renamed", &source, "tank/a@1");
    assert_refused(
        source.pool.send(&"tank/a@1".parse().unwrap(), &since("tank/a@2")),
        "not an earlier snapshot",
    );
}

#[test]
fn a_send_stops_at_a_damaged_record() {
    let source = Site::source(&[]);
    let spoil = |block: Block| {
        source.device.bytes.lock()[block.member_offset as usize] ^= 1;
        Ok(())
    };
    source.pool.read(&"tank/a@1".parse().unwrap()).unwrap().blocks("four", spoil).unwrap();
    let (outgoing, mut stream) =
        (source.pool.send(&"tank/a@1".parse().unwrap(), &SendOptions::default()).unwrap(), Vec::new());
    assert_refused(outgoing.write_to(&mut stream, &Progress::default()), "checksum mismatch");
    assert_refused(Site::new("safe").receive("safe/a", &PLAINLY, &stream), "truncated");
}
