//! A server's answers to what no correct client sends, and to clients that go away.

use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use tempfile::TempDir;

use super::protocol::{self, Call, MAX_FRAME_BYTES, Reply, Request};
use super::{Server, socket};
use crate::format::ids::ObjectId;
use crate::{DatasetOptions, MountOptions, Pool, Serving, session};

struct Served {
    pool: Pool,
    serving: Serving,
    _directory: TempDir,
}

impl Served {
    fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let file = directory.path().join("pool");
        let own = Pool::create(&file, &"tank".parse().unwrap(), &Default::default(), None).unwrap();
        Self { serving: own.serve(None).unwrap(), pool: Pool::open(&file).unwrap(), _directory: directory }
    }

    fn connect(&self) -> UnixStream {
        let stream = socket::connect(None, self.pool.store.servers().unwrap()[0]).unwrap();
        assert!(matches!(reply(&stream), Reply::Hello { .. }));
        stream
    }

    /// The server must still work, and the pool be sound.
    fn finish(self) {
        self.pool.create_dataset(&"tank/after".parse().unwrap(), &DatasetOptions::default(), None).unwrap();
        assert!(self.pool.check().unwrap().is_clean());
        self.serving.finish();
    }
}

fn reply(stream: &UnixStream) -> Reply {
    protocol::receive(stream).unwrap().expect("the server answers").0
}

fn refusal(stream: &UnixStream) -> String {
    match reply(stream) {
        Reply::Failed(error) => error.to_string(),
        _ => panic!("the request was accepted"),
    }
}

fn frame(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_le_bytes(), body].concat()
}

#[test]
fn malformed_and_oversized_requests_get_an_error() {
    let served = Served::new();
    let trailing = [protocol::encode(&Request::Mounts), vec![0]].concat();
    let oversized = (MAX_FRAME_BYTES as u32 + 1).to_le_bytes().to_vec();
    for (bytes, cause) in [
        (frame(&[]), "malformed"),
        (frame(&[0xff; 9]), "malformed"),
        (frame(&trailing), "malformed"),
        (oversized, "over the limit"),
    ] {
        let mut stream = served.connect();
        stream.write_all(&bytes).unwrap();
        assert!(refusal(&stream).contains(cause));
    }
    // A client that stops in the middle of a frame holds nobody up.
    let mut stalled = served.connect();
    stalled.write_all(&frame(&[0; 100])[..50]).unwrap();
    served.pool.create_dataset(&"tank/beside".parse().unwrap(), &DatasetOptions::default(), None).unwrap();
    drop(stalled);
    served.finish();
}

#[test]
fn requests_out_of_order_or_about_nothing_are_refused() {
    let served = Served::new();
    let stream = served.connect();
    let dataset =
        |id| (&crate::engine::Unsealed { id, seal: crate::crypto::Seal::PLAIN, suite: None }).into();
    let attach = || Request::Attach { name: "tank".into(), directory: "/".into(), device: 0, group: 0 };
    for request in [
        attach(),
        Request::Unmounted,
        Request::AwaitEnd,
        Request::Select { device: 7 },
        Request::Input(vec![1]),
        Request::Session(session::Request::Commit),
        Request::Write { dataset: dataset(ObjectId(999)), process: 1, threads: 0 },
        Request::Call(Call { operation: vec![0xff; 3], keys: Vec::new(), threads: 0, is_job: false }),
    ] {
        protocol::send(&stream, &request, &[]).unwrap();
        refusal(&stream);
    }
    let open =
        Request::Open { dataset: dataset(ObjectId::ROOT), snapshot: None, options: MountOptions::default() };
    protocol::send(&stream, &open, &[]).unwrap();
    assert!(matches!(reply(&stream), Reply::Opened { .. }));
    protocol::send(&stream, &attach(), &[tempfile::tempfile().unwrap().as_fd()]).unwrap();
    assert!(refusal(&stream).contains("/dev/fuse"));
    drop(stream);
    served.finish();
}

#[test]
fn random_requests_harm_nothing() {
    let (served, mut random) = (Served::new(), fastrand::Rng::with_seed(1));
    let dataset =
        crate::engine::Unsealed { id: ObjectId::ROOT, seal: crate::crypto::Seal::PLAIN, suite: None };
    let prefix = protocol::encode(&Request::Session(session::Request::Commit))[0];
    for _ in 0..300 {
        let mut stream = served.connect();
        protocol::send(&stream, &Request::Write { dataset: (&dataset).into(), process: 1, threads: 1 }, &[])
            .unwrap();
        assert!(matches!(reply(&stream), Reply::Done));
        // Small bytes make valid variants, lengths and inode numbers.
        let body = loop {
            let tail = std::iter::repeat_with(|| random.u8(..20)).take(6).collect::<Vec<_>>();
            let body = [&[prefix], &tail[..=random.usize(..6)]].concat();
            if protocol::decode::<Request>(&body).is_ok() {
                break body;
            }
        };
        stream.write_all(&frame(&body)).unwrap();
        reply(&stream);
    }
    served.finish();
}

#[test]
fn a_closed_connection_does_not_keep_the_last_unmount_from_ending_the_server() {
    let directory = TempDir::new().unwrap();
    let file = directory.path().join("pool");
    let pool = Pool::create(&file, &"tank".parse().unwrap(), &Default::default(), None).unwrap();
    let (server, owner) = Server::start(&pool.engine, Box::new(|_, _| Ok(Vec::new())), None, 1).unwrap();
    let connect = || {
        let (client, stream) = UnixStream::pair().unwrap();
        let stream = Arc::new(stream);
        (client, owner.0.admit(&stream).unwrap(), stream)
    };
    let ((_asker, last, stream), (other, slow, _)) = (connect(), connect());
    drop(owner);
    assert!(!last.end_if_last(&stream), "the other client is still there");

    drop(other);
    // The other connection's thread is slow to notice.
    let noticing = thread::spawn(move || {
        thread::sleep(Duration::from_millis(50));
        drop(slow);
    });
    assert!(last.end_if_last(&stream));
    drop(last);
    noticing.join().unwrap();
    assert_eq!(server.wait().len(), 1);
}
