//! Keys in the kernel keyring, and in the memory of a process.
//!
//! Each test has a session keyring of its own, which the kernel destroys when the test ends.

use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::{fs, io};

use crate::support::{Sandbox, join_private_keyring, wait_until};

/// With `t/a`, its child `t/a/child`, and `t/b`. `None` where the kernel has no keyring to give.
fn with_keyring() -> Option<Sandbox> {
    if !join_private_keyring() {
        return None;
    }
    let sandbox = Sandbox::new();
    sandbox.run(
        "cenote pool create t; cenote create $ENCRYPTED t/b <<< 'secret of b'
         for name in '$ENCRYPTED t/a' t/a/child; do eval cenote create $name <<< 'secret of a'; done",
    );
    Some(sandbox)
}

/// The permissions of each key that the kernel holds for a pool.
fn loaded(guid: &str) -> Vec<String> {
    let keys = fs::read_to_string("/proc/keys").unwrap();
    let rows = keys.lines().filter(|row| row.contains(&format!("cenote:{guid}:")));
    let rows = rows.map(|row| row.split_whitespace().collect::<Vec<_>>());
    // An invalidated key is listed until the kernel has collected it.
    rows.filter(|row| !row[1].contains('i')).map(|row| row[4].into()).collect()
}

fn guid(sandbox: &Sandbox) -> String {
    cenote_store::Pool::open(sandbox.path("t.pool")).unwrap().status().unwrap().guid.to_string()
}

#[test]
fn a_loaded_key_lasts_across_commands_until_it_is_unloaded() {
    let Some(sandbox) = with_keyring() else { return };
    let before = sandbox.read("t.pool");
    sandbox.transcript(
        r"
        $ cenote load-key t/a <<< 'secret of b'
        cannot load key for 't/a': wrong key for 't/a'
        [3]
        $ cenote load-key -n t/a <<< 'secret of a' && cenote list -Ho keystatus t/a
        unavailable
        $ cenote load-key t/a <<< 'secret of a' && cenote list -Hro keystatus t | xargs
        - available available unavailable
        $ cenote ls t/a/child
        $ cenote load-key t/a; cenote load-key t/a/child; cenote load-key t
        cannot load key for 't/a': key already loaded
        cannot load key for 't/a/child': it uses the key of its encryption root, 't/a'; name that dataset instead
        cannot load key for 't': it is not encrypted
        [1]
        $ cenote load-key -n t/a <<< 'secret of b'; cenote --key-file <(echo 'secret of b') ls t/a
        cannot load key for 't/a': wrong key for 't/a'
        cannot unlock 't/a': wrong key for 't/a'
        [3]
        $ printf 'secret of b\nnew secret\n' | cenote change-key t/a
        cannot change key for 't/a': wrong key for 't/a'
        [3]
        ",
    );
    assert_eq!(loaded(&guid(&sandbox)), ["003f0000"], "only its owner has any right to it");
    sandbox.transcript(
        "
        $ cenote unload-key t/a && cenote list -Ho keystatus t/a && cenote ls t/a
        unavailable
        cannot unlock 't/a': no passphrase on standard input; pipe one in, or use --key-file
        [3]
        $ cenote unload-key t/a
        cannot unload key for 't/a': key already unloaded
        [1]
        ",
    );
    assert!(sandbox.read("t.pool") == before);
}

#[test]
fn several_keys_load_at_once_and_from_elsewhere() {
    let Some(sandbox) = with_keyring() else { return };
    sandbox.write("b", "secret of b");
    sandbox.transcript(
        r"
        $ printf 'secret of a\nsecret of a\n' | cenote load-key -a
        cannot load key for 't/b': wrong key for 't/b'
        1 / 2 key(s) successfully loaded
        [3]
        $ cenote load-key -r -L file://$PWD/b t
        1 / 1 key(s) successfully loaded
        $ cenote load-key -a && cenote unload-key -r t/b && cenote set keylocation=gone t/b
        1 / 1 key(s) successfully unloaded
        $ cenote load-key -L prompt t/b < b && cenote ls t/b && cenote unload-key -a
        2 / 2 key(s) successfully unloaded
        ",
    );
}

#[test]
fn a_key_is_unloaded_with_its_last_dataset_or_its_pool() {
    for last in ["cenote pool export t", "cenote pool destroy t"] {
        let Some(sandbox) = with_keyring() else { return };
        let guid = guid(&sandbox);
        sandbox.run(r"printf 'secret of a\nsecret of b\n' | cenote load-key -a");
        for (command, left) in [("cenote destroy t/a/child", 2), ("cenote destroy t/a", 1), (last, 0)] {
            sandbox.run(command);
            assert_eq!(loaded(&guid).len(), left, "{command}");
        }
    }
}

#[test]
fn recrypt_loads_the_new_key_in_the_place_of_the_old() {
    let Some(sandbox) = with_keyring() else { return };
    sandbox.run("cenote load-key t/a <<< 'secret of a'");
    for (piped, new) in [("second secret", "second secret"), (r"second secret\nthird secret", "third secret")]
    {
        sandbox.run(&format!(
            "printf '{piped}' | cenote recrypt t/a; cenote ls t/a/child; cenote load-key -n t/a <<< '{new}'"
        ));
        assert_eq!(loaded(&guid(&sandbox)).len(), 1);
    }
}

/// Makes `keyctl` fail, as a container's default filter does.
#[expect(unsafe_code, reason = "a filter can only be installed between fork and exec")]
fn without_keyring(command: &mut std::process::Command) -> &mut std::process::Command {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, libc::SYS_keyctl as u32),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    // SAFETY: the closure makes system calls only, and the filter outlives the one that copies it.
    unsafe {
        command.pre_exec(move || {
            let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
            let failed = libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize) != 0
                || libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as usize, &raw const filter)
                    != 0;
            if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
        })
    }
}

#[test]
fn without_a_keyring_load_key_says_so_and_all_else_works() {
    let sandbox = Sandbox::with_pool();
    let script =
        "set -e; cenote load-key -n tank/vault; cenote ls tank/vault; cenote list -Ho keystatus tank/vault
                  cenote load-key tank/vault 2>&1 || cenote destroy tank/vault";
    let output = without_keyring(&mut sandbox.shell(script)).output().unwrap();
    let printed = "unavailable\ncannot load key for 'tank/vault': the kernel keyring cannot be used: \
        it is blocked, as it is in many containers; give each command --key-file instead\n";
    assert_eq!((output.status.code(), &*String::from_utf8_lossy(&output.stdout)), (Some(0), printed));
}

#[test]
fn a_process_that_holds_a_key_has_it_locked_and_dumps_no_core() {
    let sandbox = Sandbox::with_pool();
    let may_lock = sandbox.run("ulimit -l").trim() != "0";
    let script = "ulimit -Sc hard; exec cenote --key-file key cp-in - tank/vault:/f";
    let mut child = sandbox.shell(script).stdin(Stdio::piped()).spawn().unwrap();
    let field = |file: &str, name: &str| {
        let text = fs::read_to_string(format!("/proc/{}/{file}", child.id())).unwrap();
        text.lines()
            .find_map(|line| Some(line.strip_prefix(name)?.split_whitespace().take(2).collect::<String>()))
    };
    wait_until("core dumps are off", || field("limits", "Max core file size").unwrap() == "00");
    wait_until("memory is locked", || !may_lock || field("status", "VmLck:").unwrap() != "0kB");
    drop(child.stdin.take());
    assert!(child.wait().unwrap().success());
}

#[test]
#[expect(unsafe_code, reason = "no crate in use wraps this call")]
fn a_login_without_a_session_keyring_loads_no_key() {
    let Some(sandbox) = with_keyring() else { return };
    // The kernel gives such a login the keyring of this name, which outlives it.
    let name = std::ffi::CString::new(format!("_uid_ses.{}", rustix::process::getuid().as_raw())).unwrap();
    // SAFETY: the name outlives the call, which changes only this thread's keyring.
    let ring = unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, name.as_ptr()) };
    assert!(ring >= 0);
    let (status, printed) = sandbox.outcome("cenote load-key t/a <<< 'secret of a'");
    let left = loaded(&guid(&sandbox));
    sandbox.run("cenote pool export t");
    assert!(status == 1 && printed.contains("no session keyring") && left.is_empty(), "{printed}");
}
