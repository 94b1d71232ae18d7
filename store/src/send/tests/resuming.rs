//! Receives that are cut and taken up again, and those that others get in the way of.

use std::sync::mpsc;

use super::*;
use crate::ResumeToken;
use crate::dataset::partial;

fn rest(source: &Site, replica: &Site, target: &str) -> Vec<u8> {
    written(&source.pool.resume_send(&replica.get(target, "receive_resume_token").parse().unwrap()).unwrap())
}

fn cut_short(replica: &Site, target: &str, stream: &[u8]) {
    assert_refused(replica.receive(target, &resumable(), &stream[..stream.len() * 2 / 3]), "truncated");
}

fn unfinished(site: &Site) -> usize {
    site.pool.inspect(|catalog, _| Ok(partial::all(catalog).count())).unwrap()
}

#[test]
fn a_receive_cut_anywhere_resumes_without_repeating_a_frame() {
    let source = Site::source(ENCRYPTED);
    let pristine = Site::replica(&source.full("tank/a@1"));
    for (target, stream) in
        [("safe/b", source.full("tank/a@2")), ("safe/a", source.send("tank/a@2", &since("tank/a@1")))]
    {
        let count = frames(&stream).len();
        for (at, cut) in cuts(&stream).into_iter().skip(5).enumerate() {
            let replica = pristine.copy();
            assert_refused(replica.receive(target, &resumable(), &stream[..cut]), "truncated");
            replica.assert_sound();
            let rest = rest(&source, &replica, target);
            assert_eq!(frames(&rest).len(), count - at / 3);
            replica.receive(target, &resumable(), &rest).unwrap();
            replica.assert_has(&format!("{target}@2"), &source, "tank/a@2");
            assert_eq!(replica.get(target, "receive_resume_token"), "-");
        }
    }
}

#[test]
fn partial_state_admits_only_the_stream_that_resumes_it() {
    let (source, replica) = (Site::source(&[]), Site::new("safe"));
    let stream = source.full("tank/a@2");
    cut_short(&replica, "safe/a", &stream);
    assert_refused(replica.receive("safe/a", &forced(), &stream), "holds the partial state");
    assert_refused(replica.pool.write(&"safe/a".parse().unwrap()), "partly received");
    assert_refused(replica.pool.snapshot(&["safe/a@x".parse().unwrap()], false, &[]), "partly received");
    replica.snapshot("safe@nightly");

    let first = rest(&source, &replica, "safe/a");
    cut_short(&replica, "safe/a", &first);
    assert_refused(replica.receive("safe/a", &resumable(), &first), "another point");
    assert_refused(replica.receive("safe/b", &resumable(), &first), "no partial state");
    let token = replica.get("safe/a", "receive_resume_token");
    assert_refused(token[..token.len() - 2].parse::<ResumeToken>(), "corrupt");

    replica.receive("safe/a", &PLAINLY, &rest(&source, &replica, "safe/a")).unwrap();
    replica.assert_has("safe/a", &source, "tank/a@2");
    source.destroy_snapshot("tank/a", "2");
    assert_refused(source.pool.resume_send(&token.parse().unwrap()), "no longer exists");
}

#[test]
fn aborting_or_destroying_frees_what_was_kept_even_without_its_base() {
    let source = Site::source(&[]);
    let replica = Site::replica(&source.full("tank/a@1"));
    for target in ["safe/b", "safe/c"] {
        cut_short(&replica, target, &source.full("tank/a@2"));
    }
    cut_short(&replica, "safe/a", &source.send("tank/a@2", &since("tank/a@1")));
    replica.put("safe/a", &[("one", 1), ("four", 1)]);
    replica.destroy_snapshot("safe/a", "1");
    replica.assert_sound();
    assert_refused(
        replica.receive("safe/a", &forced(), &rest(&source, &replica, "safe/a")),
        "incremental source",
    );

    for target in ["safe/a", "safe/b"] {
        replica.pool.abort_receive(&target.parse().unwrap()).unwrap();
    }
    replica.pool.destroy_dataset(&"safe/c".parse().unwrap(), &DestroyOptions::default()).unwrap();
    assert_eq!((replica.names().as_str(), unfinished(&replica)), ("safe safe/a", 0));
    replica.assert_sound();
    assert_refused(replica.pool.abort_receive(&"safe/a".parse().unwrap()), "no resumable");
}

/// Ends at once when it is told to, and says when it is first read.
struct Gate(mpsc::Sender<()>, mpsc::Receiver<()>);

impl Read for Gate {
    fn read(&mut self, _: &mut [u8]) -> std::io::Result<usize> {
        let _ = self.0.send(());
        let _ = self.1.recv();
        Ok(0)
    }
}

/// Runs `meanwhile` while a receive into `safe/a` lacks the last byte of its stream.
fn stalled(replica: &Site, stream: &[u8], meanwhile: impl FnOnce()) -> Result<()> {
    let ((reached, has_reached), (open, opened)) = (mpsc::channel(), mpsc::channel());
    let (head, tail) = stream.split_at(stream.len() - 1);
    let input = Cursor::new(head.to_vec()).chain(Gate(reached, opened)).chain(Cursor::new(tail.to_vec()));
    std::thread::scope(|scope| {
        let receive = scope.spawn(|| {
            replica.pool.receive(&"safe/a".parse()?, &PLAINLY, input, &Progress::default(), |_| {})
        });
        has_reached.recv().unwrap();
        while unfinished(replica) == 0 && !receive.is_finished() {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        meanwhile();
        drop(open);
        receive.join().unwrap()
    })
}

#[test]
fn a_stalled_receive_lets_others_write_and_notices_if_they_touch_its_target() {
    let source = Site::source(&[]);
    let (pristine, stream) =
        (Site::replica(&source.full("tank/a@1")), source.send("tank/a@2", &since("tank/a@1")));
    let replica = pristine.copy();
    stalled(&replica, &stream, || replica.put("safe", &[("elsewhere", 50_000)])).unwrap();
    replica.assert_has("safe/a", &source, "tank/a@2");

    assert_refused(
        stalled(&pristine, &stream, || pristine.put("safe/a", &[("local", 1)])),
        "has been modified",
    );
    assert_eq!(unfinished(&pristine), 0);
    pristine.assert_sound();
}

#[test]
fn the_next_writer_frees_what_a_killed_receive_left() {
    let (replica, mut killed) = (Site::new("safe"), None);
    stalled(&replica, &Site::source(&[]).full("tank/a@1"), || killed = Some(replica.copy())).unwrap();
    let killed = killed.unwrap();
    killed.assert_sound();
    killed.snapshot("safe@next");
    assert_eq!((killed.names().as_str(), unfinished(&killed)), ("safe safe@next", 0));
    killed.assert_sound();
}
