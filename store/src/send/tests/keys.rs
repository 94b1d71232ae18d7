//! What a stream can and cannot do to a replica's keys.

use super::*;
use crate::Error;
use crate::format::slot::SlotSet;
use crate::format::stream::{Begin, SentProperty};

fn with_begin(stream: &[u8], change: impl Fn(&mut Begin)) -> Vec<u8> {
    rewritten(stream, |message| {
        if let Message::Begin { begin } = message {
            change(begin);
        }
    })
}

fn with_slots(stream: &[u8], change: impl Fn(&mut SlotSet)) -> Vec<u8> {
    with_begin(stream, |begin| change(&mut begin.sealing.as_mut().unwrap().slots))
}

fn forge(set: &mut SlotSet) {
    set.generation = u64::MAX;
    set.slots[0].wrapped[0] ^= 1;
}

#[test]
fn an_encrypted_stream_holds_no_cleartext() {
    for (own, is_visible) in [(&[][..], true), (ENCRYPTED, false)] {
        let source = Site::new("tank");
        source.create("tank/a", &[own, &["compression=off"]].concat());
        source.edit("tank/a", |writer| {
            writer.create("telltale")?.write_all(&b"telltale".repeat(2000)).map_err(Error::host)
        });
        source.snapshot("tank/a@1");
        assert_eq!(source.full("tank/a@1").windows(8).any(|window| window == b"telltale"), is_visible);
    }
}

#[test]
fn forged_slots_lock_nobody_out_whether_they_come_first_or_later() {
    let source = Site::source(ENCRYPTED);
    let replica = Site::replica(&source.full("tank/a@1"));
    replica
        .receive("safe/a", &PLAINLY, &with_slots(&source.send("tank/a@2", &since("tank/a@1")), forge))
        .unwrap();
    replica.assert_has("safe/a@2", &source, "tank/a@2");

    let replica = Site::replica(&with_slots(&source.full("tank/a@1"), forge));
    replica.receive("safe/b", &PLAINLY, &source.full("tank/a@1")).unwrap();
    replica.assert_has("safe/b", &source, "tank/a@1");
}

#[test]
fn forged_slots_displace_none_that_wait_and_go_at_the_next_unlock() {
    let (source, name, new) = (Site::source(ENCRYPTED), "tank/a".parse().unwrap(), Secret::new([8; 32]));
    let replica = Site::replica(&source.full("tank/a@1"));
    let old = source.pool.prove(&name, &secret()).unwrap();
    source.pool.change_key(&name, &old, &new, &Default::default()).unwrap();
    replica.receive("safe/a", &PLAINLY, &source.send("tank/a@2", &since("tank/a@1"))).unwrap();
    let forged = with_slots(&source.send("tank/a@3", &since("tank/a@2")), |set| {
        set.retired.push(set.slots[0].id);
        set.slots[0].id.0[0] ^= 1;
        forge(set);
    });
    replica.receive("safe/a", &PLAINLY, &forged).unwrap();
    let name = "safe/a".parse().unwrap();
    assert_eq!(replica.pool.key_slots(&name).unwrap().len(), 3);
    for _ in 0..2 {
        replica.pool.unlock(&name, &new).unwrap();
        assert_eq!(
            replica.pool.key_slots(&name).unwrap(),
            source.pool.key_slots(&"tank/a".parse().unwrap()).unwrap()
        );
    }
    replica.assert_sound();
}

#[test]
fn after_a_key_change_and_an_increment_of_the_child_alone_every_snapshot_opens() {
    let source = Site::source(ENCRYPTED);
    source.create("tank/a/child", &[]);
    source.snapshot("tank/a@4");
    source.snapshot("tank/a@5");
    let replica =
        Site::replica(&source.send("tank/a@4", &SendOptions { replicate: true, ..Default::default() }));
    let new = Secret::new([8; 32]);
    let name = "tank/a".parse().unwrap();
    let old = source.pool.prove(&name, &secret()).unwrap();
    source.pool.change_key(&name, &old, &new, &Default::default()).unwrap();
    let stream = source.send("tank/a/child@5", &since("tank/a/child@4"));
    replica.receive("safe/a/child", &PLAINLY, &stream).unwrap();
    for secret in [secret(), new] {
        let replica = replica.copy();
        replica.pool.unlock(&"safe/a".parse().unwrap(), &secret).unwrap();
        for name in replica.names().split(' ') {
            replica.pool.read(&name.parse().unwrap()).unwrap().metadata("/").unwrap();
        }
    }
    replica
        .pool
        .destroy_dataset(
            &"safe/a".parse().unwrap(),
            &DestroyOptions { recursive: true, ..Default::default() },
        )
        .unwrap();
    replica.assert_sound();
}

#[test]
fn keylocation_comes_from_the_receiver_and_never_from_a_stream() {
    let source = Site::source(&[ENCRYPTED, &["keylocation=file:///senders/key"]].concat());
    let stream = source.send("tank/a@1", &SendOptions { properties: true, ..Default::default() });
    assert!(!stream.windows(7).any(|window| window == b"senders"));
    let planted =
        SentProperty { name: "keylocation".into(), value: "file:///planted".into(), is_on_snapshot: false };
    let stream = with_begin(&stream, |begin| begin.properties.push(planted.clone()));
    let replica = Site::replica(&stream);
    assert_eq!(replica.get("safe/a", "keylocation"), "prompt");
    replica.receive("safe/b", &with(&["keylocation=/own"]), &stream).unwrap();
    assert_eq!(replica.get("safe/b", "keylocation"), "file:///own");
}

#[test]
fn an_increment_of_another_lineage_or_encryption_is_refused() {
    let source = Site::source(ENCRYPTED);
    let (replica, stream) =
        (Site::replica(&source.full("tank/a@1")), source.send("tank/a@2", &since("tank/a@1")));
    let changes: [fn(&mut Begin); 2] = [|begin| begin.lineage.0[0] ^= 1, |begin| begin.sealing = None];
    for change in changes {
        assert_refused(replica.receive("safe/a", &forced(), &with_begin(&stream, change)), "re-encrypted");
    }
}

#[test]
fn a_stream_cannot_name_a_dataset_outside_its_target() {
    let (stream, replica) = (Site::source(&[]).full("tank/a@1"), Site::new("safe"));
    for path in ["x", "/../x", "/x@y"] {
        let stream = with_begin(&stream, |begin| (begin.path, begin.is_package) = (path.into(), true));
        replica.receive("safe/a", &PLAINLY, &stream).unwrap_err();
    }
    assert_eq!(replica.names(), "safe");
}
