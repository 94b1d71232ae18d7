//! The protocol byte by byte, from a client that also does what no real one would.

use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use tempfile::TempDir;

use super::listener::{Export, MAX_CLIENTS, Timeouts};
use super::wire::{self, ability, answer, chunk, flag, option};
use super::{Endpoint, Listener, SocketFile};
use crate::sim::open_volume;
use crate::{DatasetOptions, Pool, PoolOptions};

const SIZE: u64 = 64 << 20;
const BLOCK: u32 = 16 << 10;
const READ: u16 = 0;
const WRITE: u16 = 1;
const DISCONNECT: u16 = 2;
const FLUSH: u16 = 3;
const TRIM: u16 = 4;
const WRITE_ZEROES: u16 = 6;
const BLOCK_STATUS: u16 = 7;
const EPERM: u32 = 1;
const EINVAL: u32 = 22;
const ENOSPC: u32 = 28;

/// Only there so that a hang ends as a failure.
const PATIENCE: Duration = Duration::from_secs(120);
const PATIENT: Timeouts = Timeouts { negotiation: PATIENCE, stall: PATIENCE };

struct Fixture {
    listener: Listener,
    _file: Option<SocketFile>,
    socket: PathBuf,
    pool: Pool,
    _directory: TempDir,
}

impl Fixture {
    /// Shares `name`, which is `tank/disk` or its snapshot `@empty`.
    fn new(name: &str, timeouts: Timeouts) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let [file, socket] = ["tank.pool", "socket"].map(|name| directory.path().join(name));
        let pool = Pool::create(file, &"tank".parse().unwrap(), &PoolOptions::default(), None).unwrap();
        let options =
            DatasetOptions { settings: vec![format!("volsize={SIZE}").parse().unwrap()], parents: false };
        pool.create_dataset(&"tank/disk".parse().unwrap(), &options, None).unwrap();
        pool.snapshot(&["tank/disk@empty".parse().unwrap()], false, &[]).unwrap();
        let (volume, bound) =
            (open_volume(&pool, name).unwrap(), Endpoint::Socket(socket.clone()).bind().unwrap());
        let export = Export { volume: Arc::new(volume), name: name.into(), tls: None, timeouts };
        let listener = Listener::start(bound.socket, export).unwrap();
        Self { listener, _file: bound.file, socket, pool, _directory: directory }
    }

    /// A client that has been greeted, and has answered that.
    fn greeted(&self) -> Client {
        let mut client = Client(UnixStream::connect(&self.socket).unwrap());
        client.0.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(&client.take::<18>(), b"NBDMAGICIHAVEOPT\0\x03");
        client.send(&[&3u32.to_be_bytes()]);
        client
    }

    fn simple(&self) -> Client {
        let mut client = self.greeted();
        client.go();
        client
    }

    fn structured(&self) -> Client {
        let mut client = self.greeted();
        assert_eq!(client.option(option::STRUCTURED_REPLY, &[]), [(answer::ACK, vec![])]);
        let chosen = client.option(option::SET_META_CONTEXT, &queries(&[b"other:x", wire::ALLOCATION]));
        assert_eq!(chosen[0], (answer::META_CONTEXT, b"\0\0\0\x01base:allocation".into()));
        client.go();
        client
    }
}

fn string(text: &[u8]) -> Vec<u8> {
    [&(text.len() as u32).to_be_bytes(), text].concat()
}

fn queries(all: &[&[u8]]) -> Vec<u8> {
    let head = [string(b""), (all.len() as u32).to_be_bytes().into()];
    head.into_iter().chain(all.iter().map(|query| string(query))).flatten().collect()
}

fn header(command: u16, flags: u16, cookie: u64, offset: u64, length: u32) -> Vec<u8> {
    let [flags, command] = [flags, command].map(u16::to_be_bytes);
    let [cookie, offset] = [cookie, offset].map(u64::to_be_bytes);
    [&wire::REQUEST_MAGIC.to_be_bytes()[..], &flags, &command, &cookie, &offset, &length.to_be_bytes()]
        .concat()
}

struct Client(UnixStream);

impl Client {
    fn send(&mut self, parts: &[&[u8]]) {
        self.0.write_all(&parts.concat()).unwrap();
    }

    fn take<const N: usize>(&mut self) -> [u8; N] {
        wire::take(&mut self.0).unwrap()
    }

    fn number(&mut self) -> u32 {
        u32::from_be_bytes(self.take())
    }

    fn bytes(&mut self, length: u32) -> Vec<u8> {
        let mut bytes = vec![0; length as usize];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    /// An option's replies, up to its acknowledgement or error.
    fn option(&mut self, option: u32, data: &[u8]) -> Vec<(u32, Vec<u8>)> {
        self.send(&[wire::OPTION_MAGIC, &option.to_be_bytes(), &string(data)]);
        let mut replies: Vec<(u32, _)> = Vec::new();
        while replies.last().is_none_or(|(kind, _)| (answer::SERVER..=answer::META_CONTEXT).contains(kind)) {
            assert_eq!((u64::from_be_bytes(self.take()), self.number()), (wire::OPTION_REPLY_MAGIC, option));
            let (kind, length) = (self.number(), self.number());
            replies.push((kind, self.bytes(length)));
        }
        replies
    }

    /// Chooses the default export, and returns its size and flags.
    fn go(&mut self) -> (u64, u16) {
        let replies = self.option(option::GO, &[0; 6]);
        assert_eq!(replies.last().unwrap().0, answer::ACK, "{replies:?}");
        let mut export = replies[0].1.strip_prefix(&[0, 0]).unwrap();
        (
            u64::from_be_bytes(wire::take(&mut export).unwrap()),
            u16::from_be_bytes(wire::take(&mut export).unwrap()),
        )
    }

    /// The next reply's cookie, and its data or error. A simple reply has `length` bytes.
    fn reply(&mut self, length: u32) -> (u64, Result<Vec<u8>, u32>) {
        if self.number() == wire::SIMPLE_REPLY_MAGIC {
            let (error, cookie) = (self.number(), u64::from_be_bytes(self.take()));
            return (cookie, if error == 0 { Ok(self.bytes(length)) } else { Err(error) });
        }
        let [flags, kind] = [(); 2].map(|()| u16::from_be_bytes(self.take()));
        let (cookie, length) = (u64::from_be_bytes(self.take()), self.number());
        let payload = self.bytes(length);
        assert_eq!(flags, chunk::DONE);
        let outcome = match kind {
            chunk::ERROR => Err(u32::from_be_bytes(*payload.first_chunk().unwrap())),
            chunk::DATA => Ok(payload[8..].into()),
            _ => Ok(payload),
        };
        (cookie, outcome)
    }

    fn ask(&mut self, command: u16, flags: u16, offset: u64, length: u32) -> Result<Vec<u8>, u32> {
        self.send(&[&header(command, flags, 7, offset, length)]);
        let (cookie, outcome) = self.reply(if command == READ { length } else { 0 });
        assert_eq!(cookie, 7);
        outcome
    }

    fn write(&mut self, flags: u16, offset: u64, bytes: &[u8]) -> Result<(), u32> {
        self.send(&[&header(WRITE, flags, 0, offset, bytes.len() as u32), bytes]);
        self.reply(0).1.map(drop)
    }

    /// Pairs of a length and a state, after the context's id.
    fn status(&mut self, flags: u16, offset: u64, length: u32) -> Vec<u32> {
        let payload = self.ask(BLOCK_STATUS, flags, offset, length).unwrap();
        payload.as_chunks().0[1..].iter().map(|&bytes| u32::from_be_bytes(bytes)).collect()
    }

    #[track_caller]
    fn expect_hang_up(&mut self) {
        let ended = io::copy(&mut self.0, &mut io::sink()).map_err(|error| error.kind());
        assert!(matches!(ended, Ok(_) | Err(io::ErrorKind::ConnectionReset)), "{ended:?}");
    }
}

#[test]
fn options_are_answered_or_refused_and_the_negotiation_goes_on() {
    let fixture = Fixture::new("tank/disk", PATIENT);
    assert_eq!(fixture.socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let mut client = fixture.greeted();
    let named = |name: &[u8]| [string(name), vec![0, 0]].concat();
    for (option, data, kinds) in [
        (99, vec![1, 2, 3], &[answer::UNSUPPORTED][..]),
        (option::STARTTLS, vec![], &[answer::POLICY]),
        (option::LIST, vec![0], &[answer::INVALID]),
        (option::LIST, vec![], &[answer::SERVER, answer::ACK]),
        (option::GO, vec![0xff; 6], &[answer::INVALID]),
        (option::GO, vec![0, 0, 0, 0, 0, 1], &[answer::INVALID]),
        (option::GO, named(b"tank/other"), &[answer::UNKNOWN_EXPORT]),
        (option::INFO, named(b"tank/disk"), &[answer::INFO, answer::INFO, answer::INFO, answer::ACK]),
        (option::SET_META_CONTEXT, queries(&[wire::ALLOCATION]), &[answer::INVALID]),
        (option::LIST_META_CONTEXT, queries(&[]), &[answer::META_CONTEXT, answer::ACK]),
        (option::LIST_META_CONTEXT, queries(&[b"base:"]), &[answer::META_CONTEXT, answer::ACK]),
        (option::LIST_META_CONTEXT, vec![0, 0, 0, 0, 0xff, 0xff, 0xff, 0xff], &[answer::INVALID]),
        (option::STRUCTURED_REPLY, vec![], &[answer::ACK]),
        (option::SET_META_CONTEXT, queries(&[b"base:"]), &[answer::ACK]),
    ] {
        let found: Vec<_> = client.option(option, &data).into_iter().map(|(kind, _)| kind).collect();
        assert_eq!(found, kinds, "option {option} with {data:?}");
    }
    assert_eq!(fixture.listener.clients(), 0);
    assert_eq!(client.go(), (SIZE, 0b1001_1110_1101));
    assert_eq!(client.ask(BLOCK_STATUS, 0, 0, 1), Err(EINVAL));
    assert_eq!(fixture.listener.clients(), 1);

    let mut old = Client(UnixStream::connect(&fixture.socket).unwrap());
    old.send(&[&1u32.to_be_bytes(), wire::OPTION_MAGIC, &option::EXPORT_NAME.to_be_bytes(), &string(b"")]);
    assert_eq!(old.bytes(18 + 8 + 2 + 124)[18..26], SIZE.to_be_bytes());
    assert_eq!(old.ask(READ, 0, 0, 2), Ok(vec![0, 0]));
}

#[test]
fn any_offset_and_length_works_and_every_connection_sees_it() {
    const SPAN: usize = 3 << 20;
    let (fixture, mut rng) = (Fixture::new("tank/disk", PATIENT), Rng::with_seed(1));
    let (mut clients, mut model, base) =
        ([fixture.simple(), fixture.structured()], vec![0; SPAN], SIZE - SPAN as u64);
    for _ in 0..400 {
        let start = rng.usize(..=SPAN);
        let longest = 1 << rng.u32(..22);
        let range = start..SPAN.min(start + rng.usize(..longest));
        let (offset, length, client) =
            (base + start as u64, range.len() as u32, &mut clients[rng.usize(..2)]);
        let fua = if rng.u32(..16) == 0 { flag::FUA } else { 0 };
        match rng.u32(..8) {
            0..3 => {
                rng.fill(&mut model[range.clone()]);
                client.write(fua, offset, &model[range]).unwrap();
            }
            3 => {
                model[range].fill(0);
                let choices = [(TRIM, 0), (WRITE_ZEROES, flag::NO_HOLE), (WRITE_ZEROES, flag::FAST_ZERO)];
                let (command, flags) = rng.choice(choices).unwrap();
                client.ask(command, flags | fua, offset, length).unwrap();
            }
            _ => assert!(client.ask(READ, 0, offset, length).unwrap() == model[range]),
        }
    }
    let whole = clients[1].ask(READ, flag::DONT_FRAGMENT, SIZE / 2, wire::MAX_PAYLOAD_BYTES).unwrap();
    assert!(whole.ends_with(&model));
}

#[test]
fn block_status_follows_writes_and_trims_before_and_after_a_commit() {
    let fixture = Fixture::new("tank/disk", PATIENT);
    let (mut client, block) = (fixture.structured(), u64::from(BLOCK));
    assert_eq!(client.status(0, 0, SIZE as u32), [SIZE as u32, 3]);
    client.write(0, block, &vec![1; 4 * BLOCK as usize]).unwrap();
    fixture.pool.snapshot(&["tank/disk@stored".parse().unwrap()], false, &[]).unwrap();
    client.write(0, 5 * block + 1, &[1]).unwrap();
    client.ask(TRIM, 0, 2 * block - 1, BLOCK + 2).unwrap();
    for _ in 0..2 {
        assert_eq!(
            client.status(0, 0, 8 * BLOCK),
            [BLOCK, 3, BLOCK, 0, BLOCK, 3, 3 * BLOCK, 0, 2 * BLOCK, 3]
        );
        assert_eq!(client.status(flag::ONE_EXTENT, 3 * block + 5, 8 * BLOCK), [3 * BLOCK - 5, 0]);
        assert_eq!(client.status(0, block - 1, 2), [1, 3, 1, 0]);
        client.ask(FLUSH, 0, 0, 0).unwrap();
    }
}

#[test]
fn a_bad_request_fails_alone() {
    let fixture = Fixture::new("tank/disk", PATIENT);
    for mut client in [fixture.simple(), fixture.structured()] {
        for (command, flags, offset, length, error) in [
            (READ, 0, SIZE - 1, 2, EINVAL),
            (READ, 0, u64::MAX, 2, EINVAL),
            (READ, 0, 0, wire::MAX_PAYLOAD_BYTES + 1, EINVAL),
            (READ, flag::NO_HOLE, 0, 1, EINVAL),
            (TRIM, 0, SIZE, 1, EINVAL),
            (WRITE_ZEROES, 0, 1, u32::MAX, ENOSPC),
            (BLOCK_STATUS, 0, 0, 0, EINVAL),
            (BLOCK_STATUS, 0, SIZE, 1, EINVAL),
            (99, 0, 0, 0, EINVAL),
        ] {
            assert_eq!(client.ask(command, flags, offset, length), Err(error), "{command} at {offset}");
        }
        assert_eq!(client.write(0, SIZE - 1, &[1, 2]), Err(ENOSPC));
        assert_eq!(client.write(1 << 15, 0, &[1, 2]), Err(EINVAL));
        assert_eq!(client.ask(READ, 0, SIZE - 1, 1), Ok(vec![0]));
    }
}

#[test]
fn a_snapshot_is_read_only() {
    let fixture = Fixture::new("tank/disk@empty", PATIENT);
    let mut client = fixture.greeted();
    assert_eq!(client.go().1 & (ability::READ_ONLY | ability::TRIM), ability::READ_ONLY);
    assert_eq!(client.write(0, 0, &[1]), Err(EPERM));
    assert_eq!([TRIM, WRITE_ZEROES].map(|command| client.ask(command, 0, 0, 1)), [Err(EPERM), Err(EPERM)]);
    assert_eq!((client.ask(FLUSH, 0, 0, 0), client.ask(READ, 0, 0, 1)), (Ok(vec![]), Ok(vec![0])));
}

#[test]
fn requests_before_a_disconnect_are_all_answered() {
    const COUNT: u64 = 300;
    let fixture = Fixture::new("tank/disk", PATIENT);
    let mut client = fixture.simple();
    let write = |at: u64| [header(WRITE, (at % 2) as u16, at, at, 1), vec![at as u8]].concat();
    let requests: Vec<_> = (0..COUNT).flat_map(write).chain(header(DISCONNECT, 0, 0, 0, 0)).collect();
    client.send(&[&requests]);
    let mut replies: Vec<_> = (0..COUNT).map(|_| client.reply(0)).collect();
    replies.sort();
    assert!(replies.into_iter().eq((0..COUNT).map(|cookie| (cookie, Ok(vec![])))));
    client.expect_hang_up();
    assert_eq!(fixture.simple().ask(READ, 0, 0, COUNT as u32), Ok((0..COUNT).map(|at| at as u8).collect()));
}

#[test]
fn a_malformed_or_oversized_client_is_dropped_and_changes_nothing() {
    let fixture = Fixture::new("tank/disk", Timeouts { negotiation: 2 * PATIENCE, stall: 2 * PATIENCE });
    let mut bystander = fixture.simple();
    let huge_option = [&wire::OPTION_MAGIC[..], &option::GO.to_be_bytes(), &u32::MAX.to_be_bytes()].concat();
    let other_export =
        [&wire::OPTION_MAGIC[..], &option::EXPORT_NAME.to_be_bytes(), &string(b"other")].concat();
    for (mut client, bytes) in [
        (fixture.greeted(), b"GET / HTTP/1.1\r\n\r\n".into()),
        (fixture.greeted(), huge_option),
        (fixture.greeted(), other_export),
        (fixture.simple(), vec![0x55; 28]),
        (fixture.simple(), header(WRITE, 0, 0, 0, wire::MAX_PAYLOAD_BYTES + 1)),
    ] {
        client.send(&[&bytes]);
        client.expect_hang_up();
    }
    fixture.simple().send(&[&header(WRITE, 0, 0, 0, 100), &[1; 99]]);
    let mut rng = Rng::with_seed(2);
    for _ in 0..200 {
        let mut data = queries(&[wire::ALLOCATION]);
        data[rng.usize(..12)] = rng.u8(..);
        data.truncate(rng.usize(..2 * data.len()));
        assert!(!fixture.greeted().option(rng.u32(3..12), &data).is_empty());
    }
    assert_eq!(bystander.ask(READ, 0, 0, 100), Ok(vec![0; 100]));
}

#[test]
fn a_stalled_client_is_dropped_and_an_idle_one_is_not() {
    let fixture = Fixture::new("tank/disk", Timeouts { stall: Duration::from_millis(200), ..PATIENT });
    let (mut idle, mut in_header, mut in_payload, mut deaf) =
        (fixture.simple(), fixture.simple(), fixture.simple(), fixture.simple());
    in_header.send(&[&header(READ, 0, 0, 0, 1)[..9]]);
    in_payload.send(&[&header(WRITE, 0, 0, 0, 1 << 20), &[1; 10]]);
    deaf.send(&[&header(READ, 0, 0, 0, 8 << 20).repeat(20)]);
    let start = Instant::now();
    while fixture.listener.clients() > 1 {
        assert!(start.elapsed() < PATIENCE, "a stalled client is still served");
        std::thread::sleep(Duration::from_millis(5));
    }
    assert_eq!(idle.ask(READ, 0, 0, 10), Ok(vec![0; 10]));

    let hasty = Fixture::new("tank/disk", Timeouts { negotiation: Duration::from_millis(50), ..PATIENT });
    let mut silent = Client(UnixStream::connect(&hasty.socket).unwrap());
    silent.0.set_read_timeout(Some(PATIENCE)).unwrap();
    silent.expect_hang_up();
}

#[test]
fn a_client_that_takes_no_reply_holds_up_neither_others_nor_a_rollback() {
    let fixture = Fixture::new("tank/disk", Timeouts { stall: 100 * PATIENCE, ..PATIENT });
    let (mut deaf, mut other) = (fixture.simple(), fixture.simple());
    other.write(0, 0, &[1; 100]).unwrap();
    deaf.send(&[&header(READ, 0, 0, 0, 8 << 20)]);
    assert_eq!(deaf.number(), wire::SIMPLE_REPLY_MAGIC);
    fixture.pool.rollback(&"tank/disk@empty".parse().unwrap(), &Default::default()).unwrap();
    assert_eq!(other.ask(READ, 0, 0, 100), Ok(vec![0; 100]));
    drop(fixture.listener);
    other.expect_hang_up();
}

#[test]
fn silent_connections_keep_no_client_out_and_clients_are_bounded() {
    let fixture = Fixture::new("tank/disk", Timeouts { negotiation: 2 * PATIENCE, ..PATIENT });
    let mut silent: Vec<_> = (0..MAX_CLIENTS).map(|_| fixture.greeted()).collect();
    let mut served: Vec<_> = (0..MAX_CLIENTS).map(|_| fixture.simple()).collect();
    silent[0].expect_hang_up();
    assert_eq!(fixture.greeted().option(option::GO, &[0; 6])[0].0, answer::POLICY);
    assert_eq!(served[0].ask(READ, 0, 0, 1), Ok(vec![0]));
}
