//! What is shared at the sender is shared at the receiver.

use super::*;
use crate::vfs::Node;

const LENGTH: usize = 50 * 8192;

impl Site {
    /// The blocks that its index lists, and the references to them.
    fn listed(&self) -> (u64, u64) {
        let listed = self.pool.store.view().unwrap().root.sharing.listed;
        (listed.blocks, listed.referenced_bytes / 8192)
    }

    fn allocated(&self) -> u64 {
        self.pool.status().unwrap().allocated
    }

    /// Makes `to` a file of [`LENGTH`] that shares the records of `from`.
    fn reflink(&self, name: &str, from: &str, to: &str) {
        self.edit(name, |writer| writer.create(to)?.set_len(LENGTH as u64));
        let vfs = crate::sim::mount(&self.pool, &name.parse().unwrap()).unwrap();
        let node = |path: &str| vfs.lookup(Node::ROOT, path.trim_start_matches('/').as_bytes()).unwrap().node;
        assert_eq!(vfs.share((node(from), 0), (node(to), 0), LENGTH as u64).unwrap(), LENGTH as u64);
        vfs.close().unwrap();
    }
}

fn deduplicated(own: &[&str]) -> Site {
    let source = Site::new("tank");
    source.create("tank/a", &[own, &["dedup=on", "recordsize=8K"]].concat());
    source.put("tank/a", &[("one", LENGTH), ("two", LENGTH)]);
    source.snapshot("tank/a@1");
    source
}

#[test]
fn deduplicated_records_stay_shared_within_a_stream_and_between_streams() {
    for own in [&[], ENCRYPTED] {
        let source = deduplicated(own);
        let replica = Site::replica(&source.copy().full("tank/a@1"));
        assert_eq!(replica.listed(), (50, 100));

        source.put("tank/a", &[("three", LENGTH)]);
        source.create("tank/a/child", &[]);
        source.put("tank/a/child", &[("four", LENGTH)]);
        source.snapshot("tank/a@2");
        replica.receive("safe/a", &PLAINLY, &source.send("tank/a@2", &since("tank/a@1"))).unwrap();
        replica.receive("safe/b", &PLAINLY, &source.full("tank/a/child@2")).unwrap();
        assert_eq!([source.listed(), replica.listed()], [(50, 200); 2]);
        replica.assert_has("safe/a", &source, "tank/a");
        replica.assert_has("safe/b", &source, "tank/a/child");

        // The fingerprints came too, so what is written to the replica finds them.
        replica.pool.set(&"safe/b".parse().unwrap(), &settings(&["dedup=on", "recordsize=8K"])).unwrap();
        if !own.is_empty() {
            replica.pool.unlock(&"safe/b".parse().unwrap(), &secret()).unwrap();
        }
        replica.put("safe/b", &[("five", LENGTH)]);
        assert_eq!(replica.listed(), (50, 250));
        replica.assert_sound();
    }
}

#[test]
fn a_cut_receive_keeps_its_sharing_when_resumed_and_gives_it_up_when_aborted() {
    let source = deduplicated(ENCRYPTED);
    let (stream, pristine) = (source.full("tank/a@1"), Site::with_limits("safe", LIMITS, &[]));
    for (at, cut) in cuts(&stream).into_iter().skip(20).step_by(31).enumerate() {
        let replica = pristine.copy();
        assert_refused(replica.receive("safe/a", &resumable(), &stream[..cut]), "truncated");
        replica.assert_sound();
        if at % 2 == 0 {
            replica.pool.abort_receive(&"safe/a".parse().unwrap()).unwrap();
            assert_eq!(replica.listed(), (0, 0));
        } else {
            let token = replica.get("safe/a", "receive_resume_token").parse().unwrap();
            replica.receive("safe/a", &PLAINLY, &written(&source.pool.resume_send(&token).unwrap())).unwrap();
            assert_eq!(replica.listed(), (50, 100));
        }
        replica.assert_sound();
    }
}

#[test]
fn a_range_copy_of_what_the_replica_has_takes_no_space_there() {
    let source = Site::new("tank");
    source.create("tank/a", &[ENCRYPTED, &["recordsize=8K"]].concat());
    source.put("tank/a", &[("one", LENGTH)]);
    source.snapshot("tank/a@1");
    let replica = Site::replica(&source.full("tank/a@1"));
    source.reflink("tank/a", "one", "two");
    source.edit("tank/a", |writer| writer.remove("one"));
    source.reflink("tank/a", "two", "three");
    source.snapshot("tank/a@2");
    replica.receive("safe/a", &PLAINLY, &source.send("tank/a@2", &since("tank/a@1"))).unwrap();
    assert_eq!(replica.listed(), (50, 150));

    for (site, name) in [(&source, "tank/a"), (&replica, "safe/a")] {
        site.destroy_snapshot(name, "1");
        assert_eq!(site.files(name).unwrap().len(), 2);
        site.assert_sound();
        let before = site.allocated();
        let all = DestroyOptions { recursive: true, ..Default::default() };
        site.pool.destroy_dataset(&name.parse().unwrap(), &all).unwrap();
        assert!(before - site.allocated() > LENGTH as u64);
        site.assert_sound();
    }
}

#[test]
fn a_target_with_dedup_shares_what_the_sender_did_not() {
    let (source, replica) = (Site::new("tank"), Site::new("safe"));
    source.create("tank/a", &["recordsize=8K"]);
    source.put("tank/a", &[("one", LENGTH), ("two", LENGTH)]);
    source.snapshot("tank/a@1");
    replica.receive("safe/a", &PLAINLY, &source.full("tank/a@1")).unwrap();
    assert_eq!(replica.listed(), (0, 0));
    replica.receive("safe/b", &with(&["dedup=on"]), &source.full("tank/a@1")).unwrap();
    replica.receive("safe/b/c", &PLAINLY, &source.full("tank/a@1")).unwrap();
    assert_eq!(replica.listed(), (50, 200));
    replica.assert_has("safe/b/c", &source, "tank/a");
}

#[test]
fn a_stream_that_gives_every_record_one_fingerprint_corrupts_nothing() {
    let source = Site::new("tank");
    source.create("tank/a", &["dedup=on", "recordsize=8K"]);
    source.put("tank/a", &[("one", LENGTH)]);
    source.snapshot("tank/a@1");
    let mut first = None;
    let stream = rewritten(&source.full("tank/a@1"), |message| {
        if let Message::Shared { hint } = message {
            *hint = first.get_or_insert(hint.clone()).clone();
        }
    });
    let replica = Site::replica(&stream);
    replica.assert_has("safe/a", &source, "tank/a");
    replica.pool.set(&"safe/a".parse().unwrap(), &settings(&["dedup=on", "recordsize=8K"])).unwrap();
    replica.put("safe/a", &[("one", LENGTH)]);
    replica.assert_has("safe/a", &source, "tank/a");

    let mut frames = frames(&stream);
    frames.insert(1, frames[1].clone());
    assert_refused(Site::new("safe").receive("safe/a", &PLAINLY, &framed(&frames)), "order of frames");
}

#[test]
fn a_reference_is_honoured_only_by_the_bytes_that_it_names() {
    let stream = deduplicated(ENCRYPTED).full("tank/a@1");
    assert_eq!(frames(&stream).iter().filter(|(is_record, _)| *is_record).count(), 50);
    let stream = rewritten(&stream, |message| {
        if let Message::Repeat { repeat } = message {
            repeat.digest[0] ^= 1;
        }
    });
    let replica = Site::new("safe");
    assert_refused(replica.receive("safe/a", &PLAINLY, &stream), "a record that came earlier");
    let dry = ReceiveOptions { dry_run: true, ..PLAINLY };
    assert_refused(replica.receive("safe/a", &dry, &stream), "invalid reference");
    assert_eq!(replica.names(), "safe");
    replica.assert_sound();
}
