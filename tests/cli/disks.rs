//! Which files and devices a pool takes as its members.

use std::fs::File;
use std::os::fd::AsRawFd;

use crate::skip::skip;
use crate::support::{Sandbox, wait_until};

#[test]
fn a_member_inside_the_pools_own_mount_is_refused() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.transcript(
        "
        $ cenote pool attach tank tank.pool m/half
        cannot attach 'm/half': 'm/half' is stored in a mount of this pool, which cannot hold its own member
        [1]
        $ ln -s m/half link; cenote pool attach tank tank.pool link; ls m
        cannot attach 'link': 'link' is stored in a mount of this pool, which cannot hold its own member
        ",
    );
    let (status, device) = sandbox.outcome("truncate -s 64M m/disk; losetup -f --show m/disk");
    if status != 0 {
        return skip(format!("a loop device: {device}"));
    }
    let device = device.trim();
    let refusal =
        sandbox.outcome(&format!("cenote pool attach tank tank.pool {device}; losetup -d {device}")).1;
    assert!(refusal.contains("stored in a mount of this pool"), "{refusal}");
    wait_until("the loop device has let go", || sandbox.outcome("cenote unmount m").0 == 0);
}

#[test]
#[expect(unsafe_code, reason = "no crate in use wraps leases")]
fn a_pool_file_with_a_lease_opens_once_that_is_given_up() {
    let sandbox = Sandbox::with_pool();
    let file = File::open(sandbox.path("tank.pool")).unwrap();
    // SAFETY: the descriptor is open, and these commands take an integer.
    let control = |command, argument: i32| unsafe { libc::fcntl(file.as_raw_fd(), command, argument) };
    wait_until("the lease is granted", || control(libc::F_SETLEASE, libc::F_RDLCK) == 0);
    // Without an owner, the kernel sends no signal when the lease is wanted.
    assert_eq!(control(libc::F_SETOWN, 0), 0);
    std::thread::scope(|scope| {
        scope.spawn(|| sandbox.run("cenote create tank/new"));
        wait_until("the lease is wanted", || control(libc::F_GETLEASE, 0) == libc::F_UNLCK);
        control(libc::F_SETLEASE, libc::F_UNLCK);
    });
}
