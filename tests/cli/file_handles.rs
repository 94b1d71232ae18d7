//! The file handles that an NFS server keeps.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;

use crate::support::Sandbox;

/// The kernel's `struct file_handle`, with room for any handle.
#[repr(C)]
#[derive(Clone, Copy)]
struct Handle {
    length: u32,
    kind: i32,
    bytes: [u8; 128],
}

#[expect(unsafe_code, reason = "no crate in use wraps these calls")]
impl Handle {
    fn of(sandbox: &Sandbox, path: &str) -> Self {
        let path = CString::new(sandbox.path(path).as_os_str().as_bytes()).unwrap();
        let (mut handle, mut mount) = (Self { length: 128, kind: 0, bytes: [0; 128] }, 0);
        // SAFETY: the handle has the room that it says it has.
        let status = unsafe {
            libc::syscall(
                libc::SYS_name_to_handle_at,
                libc::AT_FDCWD,
                path.as_ptr(),
                &raw mut handle,
                &raw mut mount,
                0,
            )
        };
        assert_eq!(status, 0, "{path:?}: {}", io::Error::last_os_error());
        handle
    }

    /// What it opens on the mount at `m`: a file's contents, a directory's path, or the error's number.
    fn open(self, sandbox: &Sandbox) -> Result<String, i32> {
        let mount = File::open(sandbox.path("m")).unwrap();
        // SAFETY: the kernel only reads the handle.
        let opened = unsafe {
            libc::syscall(libc::SYS_open_by_handle_at, mount.as_raw_fd(), &raw const self, libc::O_CLOEXEC)
        };
        if opened < 0 {
            return Err(io::Error::last_os_error().raw_os_error().unwrap());
        }
        // SAFETY: the descriptor is new, and nothing else owns it.
        let file = unsafe { File::from_raw_fd(opened as i32) };
        if file.metadata().unwrap().is_dir() {
            let path = std::fs::read_link(format!("/proc/self/fd/{opened}")).unwrap();
            return Ok(path.strip_prefix(sandbox.path("")).unwrap().display().to_string());
        }
        Ok(io::read_to_string(file).unwrap().trim().into())
    }
}

const REMOUNT: &str = "cenote unmount m; cenote mount tank/vault m";

#[test]
fn a_handle_outlives_its_mount_and_its_server() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    sandbox.run(
        "mkdir -p m/d/e; echo old > m/d/e/f; cenote snapshot tank/vault@1; echo new > m/d/e/f
         echo copied > g; cenote cp-in g tank/vault:/",
    );
    let files = [
        ("m/d/e/f", "new"),
        ("m/g", "copied"),
        ("m/.zfs/snapshot/1/d/e/f", "old"),
        ("m/.snapshots/1/d/e/f", "old"),
    ];
    let directories =
        ["m", "m/d/e", "m/.zfs/snapshot/1/d/e", "m/.snapshots/1/d", "m/.zfs/snapshot", "m/.zfs"];
    let handles = files.into_iter().chain(directories.map(|path| (path, path)));
    let handles: Vec<_> = handles.map(|(path, expected)| (Handle::of(&sandbox, path), expected)).collect();
    let check = |before_each: &str| {
        for (handle, expected) in &handles {
            sandbox.run(before_each);
            assert_eq!(handle.open(&sandbox).as_deref(), Ok(*expected));
        }
    };
    check(REMOUNT);
    // This makes the kernel drop the names and inodes of this one mount.
    check("mount -i -o remount m");
    sandbox.kill_server("tank.pool");
    sandbox.run(REMOUNT);
    check("true");
    sandbox.run("cenote recrypt -o encryption=aes-128-ccm tank/vault");
    check("true");
    sandbox.run(REMOUNT);
    check("true");
    assert_eq!(sandbox.run("ls -A m"), "d\ng\n");

    sandbox.run(&format!("mv m/d/e m/moved; {REMOUNT}"));
    assert_eq!(handles[0].0.open(&sandbox).as_deref(), Ok("new"));
    assert_eq!(handles[5].0.open(&sandbox).as_deref(), Ok("m/moved"));
}

#[test]
fn the_handle_of_what_has_gone_is_stale() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    sandbox.run("mkdir m/d; echo x | tee m/f m/g > /dev/null; cenote snapshot tank/vault@1");
    let handles = ["m/d", "m/f", "m/g", "m/.zfs/snapshot/1/f", "m/.zfs/snapshot/1/d"]
        .map(|path| Handle::of(&sandbox, path));
    sandbox.run(
        "cenote destroy tank/vault@1; cenote snapshot tank/vault@1; rmdir m/d; rm m/f; cenote rm tank/vault:/g",
    );
    for step in ["true", REMOUNT] {
        sandbox.run(step);
        assert_eq!(handles.map(|handle| handle.open(&sandbox)), [const { Err(libc::ESTALE) }; 5]);
    }
}

#[test]
fn a_handle_never_opens_the_next_file_with_its_number() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    sandbox.run(
        "echo kept > m/kept; echo other > f; cenote snapshot tank/vault@1
         cenote pool create far; cenote send tank/vault@1 | cenote receive -o keylocation=key far/copy
         cenote cp-in f far/copy:/; cenote snapshot far/copy@2",
    );
    let kept = Handle::of(&sandbox, "m/kept");
    let roll_back = "cenote unmount m; cenote rollback -r tank/vault@1";
    let mount = "cenote mount tank/vault m";
    for replace in [
        format!("{roll_back}; {mount}; cp f m/"),
        format!("{roll_back}; cenote cp-in f tank/vault:/; {mount}"),
        "cenote send -i @1 far/copy@2 | cenote receive -F tank/vault".into(),
    ] {
        let number = sandbox.number(&format!("{roll_back}; {mount}; echo first > m/f; stat -c %i m/f"));
        let handle = Handle::of(&sandbox, "m/f");
        assert_eq!(sandbox.number(&format!("{replace}; stat -c %i m/f")), number);
        for step in ["true", REMOUNT] {
            sandbox.run(step);
            assert_eq!(handle.open(&sandbox), Err(libc::ESTALE), "{replace}");
            assert_eq!(kept.open(&sandbox).as_deref(), Ok("kept"));
        }
    }

    // A commit may save the file before the server dies, and then it is tried again.
    let handle = (0..).find_map(|round| {
        let number = sandbox.number(&format!("echo lost > m/lost{round}; stat -c %i m/lost{round}"));
        let handle = Handle::of(&sandbox, &format!("m/lost{round}"));
        sandbox.kill_server("tank.pool");
        assert!(round < 20, "no number was given out again");
        let next = sandbox.number(&format!("{REMOUNT}; echo next > m/next{round}; stat -c %i m/next{round}"));
        (next == number).then_some(handle)
    });
    assert_eq!(handle.unwrap().open(&sandbox), Err(libc::ESTALE));

    sandbox.run("cenote unmount m; cenote mount tank/plain m; echo stranger > m/f");
    assert_eq!(kept.open(&sandbox), Err(libc::ESTALE));
}
