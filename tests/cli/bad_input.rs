//! Each mistake gets a message of its own.

use crate::support::{Sandbox, noise};

#[test]
fn bad_names() {
    let sandbox = Sandbox::with_pool();
    sandbox.transcript(
        "
        $ cenote create tank/plain
        cannot create 'tank/plain': dataset already exists
        [1]
        $ cenote create tank/a/b
        cannot create 'tank/a/b': parent does not exist; use -p to create it
        [1]
        $ cenote create pond/a
        cannot create 'pond/a': no such pool 'pond'
        [1]
        $ cenote create 'tank/a*'
        cannot create 'tank/a*': invalid character '*' in name
        [1]
        $ cenote create tank/..
        cannot create 'tank/..': invalid component '..' in name
        [1]
        $ cenote pool create mirror
        cannot create 'mirror': invalid name: 'mirror' is reserved for a layout
        [1]
        $ cenote pool create 1st
        cannot create '1st': invalid name: a pool name must begin with a letter
        [1]
        $ cenote pool destroy tank/plain
        cannot open 'tank/plain': invalid character '/' in pool name
        [1]
        $ cenote pool export pond
        cannot open 'pond': no such pool
        [1]
        $ cenote snapshot tank/plain
        cannot create snapshot 'tank/plain': invalid name: a snapshot needs a '@'
        [1]
        $ cenote rename tank/plain pond/plain
        cannot rename 'tank/plain': datasets must be within the same pool
        [1]
        $ cenote cp-out tank/plain:file .
        cannot open 'tank/plain:file': dataset does not exist
        did you mean 'tank/plain:/file'?
        [1]
        $ cenote cp-out tank/plain/dir/file .
        cannot open 'tank/plain/dir/file': dataset does not exist
        did you mean 'tank/plain:/dir/file'?
        [1]
        ",
    );
    for (command, limit) in [
        (format!("create tank/{}", "x".repeat(251)), "255 bytes"),
        (format!("create -p tank{}", "/x".repeat(49)), "49 levels"),
        (format!("mkdir tank/plain:/{}", "x".repeat(256)), "255 bytes"),
        (format!("set my:note={} tank", "x".repeat(8193)), "8 KiB"),
    ] {
        let (status, printed) = sandbox.outcome(&format!("cenote {command}"));
        assert!(status == 1 && printed.contains(limit), "{printed}");
    }
}

#[test]
fn bad_properties() {
    Sandbox::with_pool().transcript(
        "
        $ cenote set colour=red tank
        cannot set property for 'tank': invalid property 'colour'
        [1]
        $ cenote set used=1 tank
        cannot set property for 'tank': 'used' is read-only
        [1]
        $ cenote set recordsize=3K tank
        cannot set property for 'tank': 'recordsize' must be a power of two from 4K to 1M, not '3K'
        [1]
        $ cenote set encryption=on tank/plain
        cannot set property for 'tank/plain': 'encryption' is set at creation; changing it means rewriting the data, with recrypt
        [1]
        $ cenote create -o encryption=rot13 tank/a
        cannot create 'tank/a': 'encryption' must be off, on, or aes-{128,192,256}-{ccm,gcm}, not 'rot13'
        [1]
        $ cenote create -o keyformat=raw tank/a
        cannot create 'tank/a': 'keyformat' applies only to an encrypted dataset; add -o encryption=on
        [1]
        $ cenote create -o encryption=on -o kdfmemory=5G tank/a
        cannot create 'tank/a': 'kdfmemory' must be a size from 8M to 4G, not '5G'
        [1]
        $ cenote pool create -o compression=off pond
        cannot create 'pond': invalid pool property 'compression'
        it belongs to datasets: use 'pool create -O', or 'cenote set'
        [1]
        $ cenote pool set size=1M tank
        cannot set property for 'tank': 'size' must be at least 8M
        [1]
        ",
    );
}

#[test]
fn bad_usage_exits_2() {
    let sandbox = Sandbox::with_pool();
    for command in [
        "",
        "frobnicate",
        "get colour",
        "list -o colour",
        "list -t pond",
        "set tank",
        "cp-in key",
        "cp-in - key tank",
        "--threads 0 list",
    ] {
        let output = sandbox.shell(&format!("cenote {command}")).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{command}");
        assert!(output.stdout.is_empty() && !output.stderr.is_empty(), "{command}");
    }
}

#[test]
fn files_that_are_not_whole_pools() {
    let sandbox = Sandbox::with_pool();
    sandbox.write("noise", noise(6 << 20, 1));
    sandbox.transcript(
        "
        $ cenote pool import noise
        cannot import 'noise': 'noise' is not a cenote pool
        [1]
        $ touch empty && cenote --pool empty list
        cannot open 'empty': 'empty' is not a cenote pool
        [1]
        $ cenote --pool nope list
        cannot open 'nope': nope: no such file or directory
        [1]
        $ cenote cp-in noise tank/plain && truncate -s -3M tank.pool
        $ cenote cp-out tank/plain:/noise out 2> errors
        [4]
        $ grep -om 1 truncated errors && test ! -e out
        truncated
        ",
    );
}
