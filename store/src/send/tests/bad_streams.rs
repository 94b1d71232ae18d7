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
