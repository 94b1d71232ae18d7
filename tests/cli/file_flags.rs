//! `chattr +i` and `+a`, on a mount and through commands.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;

use crate::support::{Sandbox, contains};

/// Tries every kind of change on fresh trees in which a file or its directory has a flag, and prints each outcome.
const PROBE: &str = r#"
import ctypes, errno, fcntl, os, shutil, struct, sys
from os import O_APPEND, O_RDONLY, O_RDWR, O_TRUNC, O_WRONLY

libc = ctypes.CDLL(None, use_errno=True)
GET_FLAGS, SET_FLAGS, IMMUTABLE, APPEND = 0x80086601, 0x40086602, 0x10, 0x20

def checked(result):
    if result: raise OSError(ctypes.get_errno(), "")
def chattr(fd, flag):
    [old] = struct.unpack("i", fcntl.ioctl(fd, GET_FLAGS, bytes(4)))
    fcntl.ioctl(fd, SET_FLAGS, struct.pack("i", old & ~(IMMUTABLE | APPEND) | flag))
def fallocate(fd, mode, length):
    checked(libc.fallocate(fd, mode, ctypes.c_long(0), ctypes.c_long(length)))
def exchange(one, other):
    checked(libc.renameat2(-100, one.encode(), -100, other.encode(), 2))
def opened(flags, path="d/f"):
    descriptors.append(os.open(path, flags))
    return descriptors[-1]
def overwrite_through_append():
    fd = opened(O_WRONLY | O_APPEND)
    fcntl.fcntl(fd, fcntl.F_SETFL, 0)
    os.pwrite(fd, b"x", 0)

CHANGES = """
opened(O_RDONLY)
opened(O_WRONLY)
opened(O_RDWR)
opened(O_RDONLY | O_TRUNC)
opened(O_WRONLY | O_APPEND | O_TRUNC)
os.write(opened(O_WRONLY | O_APPEND), b'more')
overwrite_through_append()
os.truncate('d/f', 1)
os.truncate('d/f', 1 << 20)
os.ftruncate(opened(O_WRONLY | O_APPEND), 1)
fallocate(opened(O_WRONLY | O_APPEND), 0, 1 << 20)
fallocate(opened(O_WRONLY | O_APPEND), 3, 4096)
os.write(early, b'more')
os.stat('d/f'), os.listdir('d'), os.write(early, b'more')
os.ftruncate(early, 1)
fallocate(early, 3, 4096)
fallocate(early, 0, 1 << 20)
os.chmod('d/f', 0o600)
os.chown('d/f', 7, 7)
os.utime('d/f')
os.utime('d/f', (1, 1))
os.setxattr('d/f', 'user.new', b'1')
os.removexattr('d/f', 'user.old')
os.link('d/f', 'link')
os.link('other', 'd/link')
os.unlink('d/f')
os.rename('d/f', 'moved')
os.rename('d/f', 'd/moved')
os.rename('other', 'd/f')
os.rename('other', 'd/new')
exchange('other', 'd/f')
os.rename('d', 'moved')
os.mkdir('d/new')
os.rmdir('d/empty')
os.symlink('f', 'd/new')
os.mkfifo('d/new')
opened(O_WRONLY | os.O_CREAT, 'd/new')
opened(O_WRONLY | os.O_TMPFILE, 'd')
os.chmod('d', 0o700)
os.utime('d')
os.setxattr('d', 'user.new', b'1')
"""
os.chdir(sys.argv[1])
for target in "d/f", "d":
    for flag in IMMUTABLE, APPEND:
        for change in CHANGES.strip().splitlines():
            os.makedirs("t/d/empty"), os.chdir("t")
            descriptors = []
            os.close(os.open("other", os.O_CREAT))
            early = opened(O_RDWR | os.O_CREAT)
            os.setxattr("d/f", "user.old", b"1")
            # This is still in the kernel's cache when the flag is set.
            os.write(early, b"a" * 8192)
            flagged = opened(O_RDONLY, target)
            chattr(flagged, flag)
            try:
                eval(change)
                outcome = "done"
            except OSError as error:
                outcome = errno.errorcode[error.errno]
            os.fsync(early)
            os.posix_fadvise(early, 0, 0, os.POSIX_FADV_DONTNEED)
            kept = os.pread(early, 1 << 21, 0)
            print(target, hex(flag), change, outcome, len(kept), kept.count(b"a"))
            chattr(flagged, 0)
            list(map(os.close, descriptors))
            os.chdir(".."), shutil.rmtree("t")
"#;

#[test]
fn a_mount_refuses_what_the_host_refuses() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    sandbox.write("probe.py", PROBE);
    let host = sandbox.run("mkdir host; python3 probe.py host");
    assert!(host.contains("d/f 0x10 os.unlink('d/f') EPERM 8192 8192"), "{host}");
    sandbox.write("expected", host);
    // With `sync=always`, writes bypass the kernel's cache.
    sandbox.run(
        "python3 probe.py m | diff expected -
         cenote set sync=always tank/vault; python3 probe.py m | diff expected -",
    );
}

#[test]
fn a_mapping_changes_no_protected_file() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    sandbox.write(
        "store.py",
        "
import mmap, os
for name, flags, before, after in ('m/i', 0, 'true', 'chattr +i'), ('m/a', os.O_APPEND, 'chattr +a', 'true'):
    os.system(f'{before} {name}')
    mapping = mmap.mmap(os.open(name, os.O_RDWR | flags), 0)
    os.system(f'{after} {name}')
    mapping[0] = ord('X')
    try:
        mapping.flush()
    except OSError:
        print('refused')
",
    );
    assert_eq!(sandbox.run("echo kept | tee m/i > m/a; python3 store.py"), "refused\nrefused\n");
    assert_eq!(sandbox.run("cenote unmount m; cenote mount tank/vault m; cat m/i m/a"), "kept\nkept\n");
}

#[test]
fn a_descriptor_works_again_once_the_flag_is_cleared() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    let mut file = File::create(sandbox.path("m/f")).unwrap();
    file.write_all(b"one").unwrap();
    sandbox.run("chattr +i m/f");
    assert_eq!(file.write_at(b"two", 0).unwrap_err().raw_os_error(), Some(libc::EPERM));
    sandbox.run("chattr -i m/f");
    file.write_all(b" three").unwrap();
    drop(file);
    assert_eq!(sandbox.run("cenote cp-out tank/vault:/f out; cat out"), "one three");
}

#[test]
fn commands_and_other_users_honour_flags() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    sandbox.run(
        "mkdir -p m/d m/top/inner d; echo old | tee m/i m/a m/d/f m/top/inner/f m/free > /dev/null
         echo new | tee i a d/new > /dev/null; chown 4000 m/i m/free; chattr +i m/i m/d m/top/inner/f; chattr +a m/a
         cenote unmount m",
    );
    for mount in ["true", "cenote mount -o allow_other tank/vault m"] {
        sandbox.run(mount);
        for command in [
            "cp-in i tank/vault:/",
            "cp-in a tank/vault:/",
            "cp-in -r d tank/vault:/",
            "rm tank/vault:/i",
            "rm tank/vault:/a",
            "rm tank/vault:/d/f",
            "rm -r tank/vault:/top",
            "mkdir tank/vault:/d/new",
            "mv tank/vault:/i tank/vault:/j",
            "mv tank/vault:/free tank/vault:/a",
            "mv tank/vault:/free tank/vault:/d/new",
        ] {
            let (status, printed) = sandbox.outcome(&format!("cenote {command}"));
            assert!(status == 1 && printed.contains("not permitted"), "{command}: {status}, {printed}");
        }
    }
    sandbox.transcript(
        "
        $ cat m/i m/a m/d/* m/top/inner/f m/free | uniq -c
              5 old
        $ as 4000 chattr -i m/i; as 4000 chattr +a m/free; as 4000 chattr +d m/free; chattr +S m/free
        chattr: Operation not permitted while setting flags on m/i
        chattr: Operation not permitted while setting flags on m/free
        chattr: Operation not supported while setting flags on m/free
        [1]
        $ lsattr -l m/i m/free | tr -s ' '; getfattr -dm- m/i
        m/i Immutable
        m/free No_Dump
        ",
    );
}

#[test]
fn a_file_can_be_exempt_from_access_times() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    let unchanged = sandbox.run(
        "cenote set atime=on tank; echo x | tee m/exempt m/other > /dev/null; chattr +A m/exempt
         touch -ad @1000 m/*; cat m/* > /dev/null; stat -c '%n %X' m/* | grep ' 1000$'",
    );
    assert_eq!(unchanged, "m/exempt 1000\n");
}

#[test]
fn flags_survive_and_bring_their_feature() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    let has_feature = |file: &str| contains(&sandbox.read(file), b"\x0afile_flags");
    sandbox.run(
        "echo x | tee m/i m/a > /dev/null; lsattr m > /dev/null; chattr -i m/i; sync m/i; cenote snapshot tank/vault@before
         cenote pool create far; cenote send tank/vault@before | tee before | cenote receive -o keylocation=key far/copy",
    );
    assert!(!["tank.pool", "before", "far.pool"].into_iter().any(has_feature));

    sandbox.run("sync m/i; chattr +i m/i; chattr +a m/a; sync m/i");
    sandbox.kill_server("tank.pool");
    assert!(has_feature("tank.pool"));
    sandbox.run(
        "cenote unmount m; cenote mount tank/vault m; cenote snapshot tank/vault@after tank/plain@after
         cenote send tank/plain@after > plain
         cenote send -i @before tank/vault@after | tee after | cenote receive far/copy",
    );
    assert!(has_feature("after") && has_feature("far.pool") && !has_feature("plain"));

    let check = |directory: &str| {
        let listed =
            sandbox.run(&format!("cd {directory}; lsattr -l a i | tr -s ' '; ! rm -f i 2> /dev/null"));
        assert_eq!(listed, "a Append_Only\ni Immutable\n", "{directory}");
    };
    sandbox.run("mkdir copy; cenote mount far/copy copy");
    ["m", "m/.zfs/snapshot/after", "copy"].into_iter().for_each(check);
    sandbox.run("cenote recrypt -o encryption=aes-128-ccm tank/vault");
    ["m", "m/.zfs/snapshot/after"].into_iter().for_each(check);
    sandbox.run("cenote rollback -r tank/vault@before; rm m/i m/a");
}
