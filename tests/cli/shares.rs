//! Volumes in use: shared over NBD, or mounted as a file, beside other commands and on bad days.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use crate::nbd::{Client, Request};
use crate::support::{Sandbox, noise, wait_until};

const MIB: usize = 1 << 20;

/// A client with one request in flight.
struct Disk(Client, usize);

impl Disk {
    fn at(sandbox: &Sandbox, socket: &str) -> Self {
        let (client, size) = Client::connect(&sandbox.path(socket)).unwrap();
        Self(client, size as usize)
    }

    fn ask(&mut self, request: Request<'_>) -> io::Result<()> {
        self.0.send(0, request).and_then(|()| self.0.receive()).map(drop)
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        self.ask(Request::Write { offset: offset as u64, bytes })
    }

    fn contents(&mut self) -> Vec<u8> {
        let mut bytes = vec![0; self.1];
        self.ask(Request::Read { offset: 0, length: self.1 as u32 })
            .and_then(|()| self.0.data(&mut bytes))
            .unwrap();
        bytes
    }
}

/// With the encrypted `tank/vault/vm` of 2 MiB shared on `vm.sock`.
fn with_share() -> (Sandbox, Disk) {
    let sandbox = Sandbox::with_pool();
    sandbox.run("cenote create -V 2M tank/vault/vm; cenote share tank/vault/vm vm.sock");
    let disk = Disk::at(&sandbox, "vm.sock");
    (sandbox, disk)
}

#[test]
fn a_share_is_listed_guarded_and_ended() {
    let (sandbox, mut disk) = with_share();
    sandbox.transcript(
        "
        $ cenote snapshot tank/vault/vm@a; cenote share tank/vault/vm@a 'a b&c'; stat -c %A vm.sock
        srw-------
        $ cenote rename tank/vault/vm tank/vault/disk; cenote share -H
        tank/vault/disk	nbd+unix:///?socket=$PWD/vm.sock	1
        tank/vault/disk@a	nbd+unix:///?socket=$PWD/a%20b%26c	0
        $ cenote share tank/vault/disk other
        cannot share 'tank/vault/disk': dataset is busy: 'tank/vault/disk' is shared; unshare it first
        [1]
        $ cenote destroy -r tank/vault/disk
        cannot destroy 'tank/vault/disk': dataset is busy: 'tank/vault/disk' is shared; unshare it first
        [1]
        $ cenote cp-in key tank/vault/disk
        cannot copy to 'tank/vault/disk:/': dataset is busy: 'tank/vault/disk' is shared; unshare it first
        [1]
        $ cenote pool export tank
        cannot export 'tank': dataset is busy: 'tank/vault/disk' is shared, and has a client; stop that, or unshare it first
        [1]
        $ cenote share tank/plain other
        cannot share 'tank/plain': it is not a volume; mount it instead
        [1]
        $ cenote create -V 1M tank/other; for path in key vm.sock missing/sock; do cenote share tank/other $path; done
        cannot share 'tank/other': cannot listen on 'key': it exists, and is not a socket
        cannot share 'tank/other': cannot listen on 'vm.sock': something listens on it already
        cannot share 'tank/other': cannot listen on 'missing/sock': no such file or directory
        [1]
        $ cenote share tank/other --listen 0.0.0.0:0
        cannot share 'tank/other': cannot listen on '0.0.0.0:0': NBD carries cleartext, so beyond loopback it needs TLS; use --tls
        [1]
        $ cenote share tank/other --listen 127.0.0.1:0 --tls .
        cannot share 'tank/other': cannot use './ca-cert.pem' for TLS: no such file or directory
        [1]
        $ cenote share tank/other --listen 127.0.0.1:0; port=$(cenote share -H | grep -oP '127.0.0.1:\\K\\d+'); head -c 8 < /dev/tcp/127.0.0.1/$port; echo
        NBDMAGIC
        $ cenote unshare tank/other tank/vault/disk@a tank/other; ls | grep -c '^a b\\|^other'
        cannot unshare 'tank/other': not currently shared
        0
        [1]
        ",
    );
    disk.write(5, b"never flushed").unwrap();
    assert_eq!(sandbox.run("cenote unshare tank/vault/disk; cenote share -H; ls | grep sock || true"), "");
    assert!(disk.write(0, b"late").is_err());
    assert_eq!(sandbox.server("tank.pool"), None);
    assert_eq!(sandbox.run("cenote cp-out tank/vault/disk - | tr -d '\\0'"), "never flushed");
}

#[test]
fn a_signal_or_an_export_ends_the_shares_and_keeps_their_writes() {
    let (sandbox, mut disk) = with_share();
    disk.write(0, b"kept").unwrap();
    sandbox.run(&format!("kill {}", sandbox.server("tank.pool").unwrap()));
    wait_until("the server has ended", || sandbox.server("tank.pool").is_none());
    sandbox.transcript(
        "
        $ test ! -e vm.sock && cenote cp-out tank/vault/vm - | tr -d '\\0'; echo
        kept
        $ cenote share tank/vault/vm vm.sock; cenote pool export tank; test ! -e vm.sock
        ",
    );
}

#[test]
fn snapshots_clones_rollback_and_growth_work_while_it_is_shared() {
    let (sandbox, mut disk) = with_share();
    let (first, second) = (noise(2 * MIB, 1), noise(2 * MIB, 2));
    disk.write(0, &first).unwrap();
    // The share holds the key, so none of this needs the file.
    sandbox.run("mv key away; cenote snapshot tank/vault/vm@a");
    disk.write(0, &second).unwrap();
    sandbox.run(
        "cenote set volsize=3M tank/vault/vm; cenote cp-out tank/vault/vm grown
         cenote clone tank/vault/vm@a tank/vault/copy
         cenote share tank/vault/copy copy.sock; cenote share tank/vault/vm@a a.sock; mv away key",
    );
    assert!(disk.contents() == second && sandbox.read("grown") == [second, vec![0; MIB]].concat());
    let mut grown = Disk::at(&sandbox, "vm.sock");
    assert_eq!(grown.1, 3 * MIB);
    grown.write(3 * MIB - 1, &[1]).unwrap();

    let (mut copy, mut snapshot) = (Disk::at(&sandbox, "copy.sock"), Disk::at(&sandbox, "a.sock"));
    assert!(copy.contents() == first);
    copy.write(0, &[0; 100]).unwrap();
    assert_eq!(snapshot.write(0, &[0]).unwrap_err().raw_os_error(), Some(libc::EPERM));
    sandbox.run("cenote rollback tank/vault/vm@a; cenote set readonly=on tank/vault/copy");
    assert!(snapshot.contents() == first && disk.contents() == first);
    assert_eq!(grown.write(3 * MIB - 1, &[1]).unwrap_err().raw_os_error(), Some(libc::ENOSPC));
    assert_eq!(copy.write(0, &[0]).unwrap_err().raw_os_error(), Some(libc::EPERM));
}

#[test]
fn what_was_flushed_survives_the_death_of_the_server() {
    let (sandbox, mut disk) = with_share();
    let mut image = vec![0; 2 * MIB];
    // The first flush commits, and the later ones go to the log.
    for round in 0..4 {
        let (offset, bytes) = (round * 300_001, noise(70_000, round as u64));
        image[offset..][..bytes.len()].copy_from_slice(&bytes);
        disk.write(offset, &bytes).and_then(|()| disk.ask(Request::Flush)).unwrap();
    }
    sandbox.kill_server("tank.pool");
    assert_eq!(sandbox.run("cenote share -H; test -S vm.sock; cenote share tank/vault/vm vm.sock"), "");
    assert!(Disk::at(&sandbox, "vm.sock").contents() == image);
}

#[test]
fn a_guest_goes_on_through_recrypt_scrub_and_send() {
    let (sandbox, mut disk) = with_share();
    let (mut image, is_over) = (noise(2 * MIB, 1), AtomicBool::new(false));
    disk.write(0, &image).unwrap();
    let (status, printed) = thread::scope(|scope| {
        scope.spawn(|| {
            let mut rng = fastrand::Rng::with_seed(1);
            while !is_over.load(SeqCst) {
                let offset = rng.usize(..2 * MIB - 5000);
                rng.fill(&mut image[offset..][..5000]);
                disk.write(offset, &image[offset..][..5000]).unwrap();
                (rng.u32(..8) == 0).then(|| disk.ask(Request::Flush).unwrap());
            }
        });
        let outcome = sandbox.outcome(
            "set -e; cenote snapshot tank/vault/vm@a; cenote send tank/vault/vm@a | cenote receive tank/replica
             cenote recrypt -o encryption=aes-256-ccm tank/vault; cenote pool scrub --decrypt tank
             cmp <(cenote cp-out tank/vault/vm@a -) <(cenote --key-file key cp-out tank/replica -)",
        );
        is_over.store(true, SeqCst);
        outcome
    });
    assert_eq!(status, 0, "{printed}");
    assert!(disk.contents() == image);
    sandbox.run("cenote unshare tank/vault/vm; cenote cp-out tank/vault/vm out");
    assert!(sandbox.read("out") == image);
}

#[test]
fn a_reserved_volume_is_rewritten_in_a_pool_that_a_sparse_one_has_filled() {
    const SIZE: usize = 12 * MIB;
    let sandbox = Sandbox::with_pool();
    sandbox.run(
        "cenote pool set size=64M tank; cenote create -V 12M tank/vault/vm; cenote create -s -V 1G tank/thin
         cenote share tank/vault/vm vm.sock; cenote share tank/thin thin.sock",
    );
    let (mut reserved, mut thin) = (Disk::at(&sandbox, "vm.sock"), Disk::at(&sandbox, "thin.sock"));
    reserved.write(0, &noise(SIZE, 0)).unwrap();
    sandbox.run("cenote snapshot tank/vault/vm@full");
    let mut filled = 0;
    let mut fill = |thin: &mut Disk| {
        for length in [MIB, 16 << 10] {
            let refusal = loop {
                match thin
                    .write(filled, &noise(length, filled as u64))
                    .and_then(|()| thin.ask(Request::Flush))
                {
                    Ok(()) => filled += length,
                    Err(error) => break error,
                }
            };
            assert_eq!(refusal.raw_os_error(), Some(libc::ENOSPC));
        }
    };
    for round in 1..=3 {
        fill(&mut thin);
        let image = noise(SIZE, round);
        thread::scope(|scope| {
            for (number, part) in image.chunks(SIZE / 4).enumerate() {
                let mut disk = Disk::at(&sandbox, "vm.sock");
                scope.spawn(move || {
                    disk.write(number * part.len(), part).and_then(|()| disk.ask(Request::Flush)).unwrap()
                });
            }
        });
        assert!(reserved.contents() == image);
    }
    assert!(filled > 8 * MIB);
    assert_eq!(
        sandbox.run("cenote unshare tank/thin tank/vault/vm; cenote pool status -x"),
        "all pools are healthy\n"
    );
}

#[test]
fn a_volume_is_mounted_as_one_file() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.write("noise", noise(MIB, 1));
    sandbox.transcript(
        "
        $ cenote create -V 2M tank/vault/vm; cenote mount tank/vault/vm m
        cannot mount 'tank/vault/vm': 'm' is busy: something is mounted there, or was until its server died; unmount that first
        [1]
        $ mkdir folder; cenote mount tank/vault/vm folder
        cannot mount 'tank/vault/vm': 'folder' is not a regular file, and a volume is mounted on one
        [1]
        $ cenote mount tank/vault/vm tank.pool
        cannot mount 'tank/vault/vm': 'tank.pool' holds the pool's file, which the mount would hide
        [1]
        $ cenote mount tank/vault/vm disk; stat -c '%F %s %a' disk; cenote get -H -o value mountpoint tank/vault/vm
        regular file 2097152 600
        $PWD/disk
        $ dd if=noise of=disk bs=1000 seek=3 conv=notrunc status=none; cenote snapshot tank/vault/vm@a
        $ cenote mount tank/vault/vm@a old; cmp -i 3000:0 -n 1M old noise; cmp old disk; echo >> old
        bash: line 2: old: Read-only file system
        [1]
        $ echo > disk; echo >> disk; cmp old disk
        bash: line 2: disk: Operation not permitted
        bash: line 2: echo: write error: No space left on device
        $ cenote share tank/vault/vm vm.sock
        cannot share 'tank/vault/vm': dataset is busy: 'tank/vault/vm' is mounted; unmount it first
        [1]
        $ cenote set volsize=4M tank/vault/vm; fallocate -p -l 4M disk; wc -c < disk; tr -d '\\0' < disk | wc -c
        4194304
        0
        $ cenote rollback tank/vault/vm@a; cmp old disk; cenote unmount old tank/vault/vm; ls -s disk vm.sock 2> /dev/null
        0 disk
        [2]
        ",
    );
}
