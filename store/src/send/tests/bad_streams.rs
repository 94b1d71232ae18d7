//! Streams that are cut, altered or foreign.

use super::*;
use crate::format::stream::MAGIC;

/// A replica at `1`, with a full stream and an increment that it would accept.
fn cases(own: &[&str]) -> (Site, [(&'static str, Vec<u8>); 2]) {
    let source = Site::source(own);
    let full = source.full("tank/a@1");
    (Site::replica(&full), [("safe/b", full), ("safe/a", source.send("tank/a@2", &since("tank/a@1")))])
}

#[test]
fn a_stream_cut_anywhere_leaves_the_target_as_it_was() {
    let (replica, cases) = cases(ENCRYPTED);
    let before = replica.listing();
    for (target, stream) in cases {
        for cut in cuts(&stream) {
            assert_refused(
                replica.receive(target, &PLAINLY, &stream[..cut]),
                if cut == 0 { "empty" } else { "truncated" },
            );
            assert_eq!(replica.listing(), before);
            replica.assert_sound();
        }
    }
}

#[test]
fn a_flipped_bit_anywhere_is_refused() {
    let ((replica, cases), mut rng) = (cases(ENCRYPTED), fastrand::Rng::with_seed(1));
    let before = replica.listing();
    for (target, stream) in cases {
        for at in cuts(&stream).into_iter().chain([8, stream.len() - 1]) {
            let mut altered = stream.clone();
            altered[at] ^= 1 << rng.u8(..8);
            let cause = match at {
                _ if at < MAGIC.len() => "not a cenote stream",
                ..PREAMBLE_BYTES => "format version",
                _ => "checksum mismatch",
            };
            assert_refused(replica.receive(target, &PLAINLY, &altered), cause);
        }
    }
    assert_eq!(replica.listing(), before);
    replica.assert_sound();
}

#[test]
fn sealed_records_that_change_places_are_noticed() {
    let (replica, [(target, mut stream), _]) = cases(ENCRYPTED);
    let frames = frames(&stream);
    let first = frames
        .windows(2)
        .position(|pair| pair.iter().all(|(is_record, body)| *is_record && body.len() == 4096))
        .unwrap();
    let (start, length) = (framed(&frames[..first]).len(), HEADER_BYTES + 4096);
    stream[start..][..2 * length].rotate_left(length);
    assert_refused(replica.receive(target, &PLAINLY, &stream), "checksum mismatch");
}

#[test]
fn a_kept_subtree_may_not_overlap_its_sent_neighbour() {
    let (replica, [_, (target, stream)]) = cases(ENCRYPTED);
    let mut refusals = 0;
    // Each sent leaf in turn starts one key early, in its parent too, and so inside the leaf before it.
    for (_, body) in frames(&stream).into_iter().filter(|(is_record, _)| !is_record) {
        let Message::Node { node: leaf } = Message::decode(&body).unwrap() else { continue };
        let first = leaf.shape.entries[0].0;
        if leaf.shape.level > 0 || first.index == 0 {
            continue;
        }
        let altered = rewritten(&stream, |message| {
            let Message::Node { node } = message else { return };
            node.shape
                .entries
                .iter_mut()
                .filter(|(key, _)| *key == first)
                .for_each(|(key, _)| key.index -= 1);
        });
        let replica = replica.copy();
        refusals += usize::from(replica.receive(target, &PLAINLY, &altered).is_err());
        replica.assert_sound();
    }
    assert!(refusals > 0);
}

fn mutate(frames: &mut Vec<(bool, Vec<u8>)>, rng: &mut fastrand::Rng) {
    let (at, other) = (rng.usize(..frames.len()), rng.usize(..frames.len()));
    match rng.u8(..12) {
        0 => drop(frames.remove(at)),
        1 => frames.insert(at, frames[other].clone()),
        2 => frames.swap(at, other),
        3 => frames[at].0 ^= true,
        4 => frames[at].1.truncate(rng.usize(..200)),
        _ => {
            let messages = frames.iter_mut().filter(|(is_record, body)| !is_record && !body.is_empty());
            let (_, body) = rng.choice(messages.collect::<Vec<_>>()).unwrap();
            let at = rng.usize(..body.len());
            body[at] = [body[at] ^ (1 << rng.u8(..8)), body[at].wrapping_add(1), 0, 0xff][rng.usize(..4)];
        }
    }
}

#[test]
fn nonsense_behind_valid_checksums_leaves_a_sound_pool() {
    let (mut accepted, mut refused) = (0, 0);
    for own in [&[][..], ENCRYPTED] {
        let (pristine, cases) = cases(own);
        let (before, files) = (pristine.listing(), pristine.files("safe/a@1").unwrap());
        for seed in 0..400 {
            let (mut rng, replica) = (fastrand::Rng::with_seed(seed), pristine.copy());
            let (target, stream) = &cases[rng.usize(..2)];
            let mut frames = frames(stream);
            (0..rng.u8(1..3)).for_each(|_| mutate(&mut frames, &mut rng));
            if replica.receive(target, &PLAINLY, &framed(&frames)).is_ok() {
                accepted += 1;
                // It may well be unreadable, which must show as an error.
                let _ = replica.files(target);
            } else if replica.listing() == before {
                refused += 1;
            }
            assert!(replica.pool.check().unwrap().is_clean(), "seed {seed}");
            assert!(replica.files("safe/a@1").unwrap() == files, "seed {seed}");
        }
    }
    assert!(accepted > 20 && refused > 400, "{accepted} accepted, {refused} refused");
}

#[test]
fn a_nonsensical_manifest_or_reference_leaves_a_sound_pool_and_what_is_held() {
    let (source, recursive) =
        (Site::new("tank"), SendOptions { replicate: true, holds: true, ..Default::default() });
    ["tank/a", "tank/a/b", "tank/a/c"].iter().for_each(|name| source.create(name, &["dedup=on"]));
    source.put("tank/a/b", &[("one", 9_000)]);
    source.snapshot("tank/a@1");
    source.pool.hold("keep", &"tank/a/b@1".parse().unwrap(), false).unwrap();
    let pristine = Site::replica(&source.send("tank/a@1", &recursive));
    let held = pristine.get("safe/a/b@1", "guid");

    source.pool.rename(&"tank/a/c".parse().unwrap(), &"tank/a/b/c".parse().unwrap(), false).unwrap();
    let clone = "tank/a/heir".parse().unwrap();
    source.pool.clone_snapshot(&"tank/a/b@1".parse().unwrap(), &clone, &DatasetOptions::default()).unwrap();
    source.pool.promote(&clone).unwrap();
    source.put("tank/a/b/c", &[("one", 9_000), ("two", 8_192), ("three", 8_192)]);
    source.put("tank/a/b", &[("two", 9_000)]);
    source.snapshot("tank/a@2");
    let frames = frames(&source.send("tank/a@2", &SendOptions { from: since("tank/a@1").from, ..recursive }));

    let mut accepted = 0;
    for seed in 0..300 {
        let (mut rng, replica, mut frames) =
            (fastrand::Rng::with_seed(seed), pristine.copy(), frames.clone());
        (0..rng.u8(1..3)).for_each(|_| mutate(&mut frames, &mut rng));
        let options = ReceiveOptions { prune: true, dry_run: seed % 4 == 0, ..forced() };
        accepted += u32::from(replica.receive("safe/a", &options, &framed(&frames)).is_ok());
        assert!(replica.pool.check().unwrap().is_clean(), "seed {seed}");
        assert!(replica.listing().iter().any(|(name, _)| replica.get(name, "guid") == held), "seed {seed}");
    }
    assert!((10..290).contains(&accepted), "{accepted} accepted");
}
