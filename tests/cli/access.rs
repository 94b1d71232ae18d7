//! Who may do what on a mount: access control lists, set-ID bits and extended attributes. The host's file system is the reference.

use crate::support::Sandbox;

fn shared_mount() -> Option<Sandbox> {
    let sandbox = Sandbox::with_mount_as_root()?;
    sandbox.run("mkdir host; cenote unmount m; cenote mount -o allow_other,suid tank/vault m");
    Some(sandbox)
}

/// Runs a script on the host and on the mount, which must print the same. Returns that.
#[track_caller]
fn as_on_the_host(sandbox: &Sandbox, script: &str) -> String {
    let [expected, actual] = ["host", "m"].map(|place| sandbox.outcome(&format!("cd {place}\n{script}")));
    assert_eq!(actual, expected);
    actual.1
}

#[test]
fn acls_are_enforced_inherited_and_kept_in_step_with_the_mode() {
    let Some(sandbox) = shared_mount() else { return };
    let script = "
        echo private > f; chown 0:4001 f; chmod 600 f; setfacl -m u:4000:r f
        as 4000 cat f; as 4001 cat f; stat -c %a f
        chmod g-r f; as 4000 cat f; getfacl -n f
        setfacl -m m::rw,u:4000:rw f; as 4000 sh -c 'echo more >> f'; as 4000 setfacl -b f; stat -c %a f
        mkdir d; setfacl -dm u:4000:rwx,o::- d; (umask 077; echo new > d/f; mkdir d/d; mkfifo d/p; ln -s f d/l)
        getfacl -n d d/f d/d d/p; as 4000 cat d/f; as 4001 cat d/f
        setfacl -m u::rw,g::r,o::- d/f; setfacl -b d/f; getfattr -dm- d/f; stat -c %a d/f
        setfacl -k d; (umask 027; touch d/bare); stat -c %a d/bare
        touch g; chown 4000:4001 g; chmod 2755 g; as 4000 setfacl -m u:4002:r g; stat -c %a g";
    assert!(as_on_the_host(&sandbox, script).starts_with("private\ncat: f: Permission denied\n640\n"));
    sandbox.run(
        "rsync -aHAX host/ m/synced/; cenote cp-in -r host tank/vault:/copied; cenote snapshot tank/vault@s
         cenote unmount m; cenote mount -o allow_other tank/vault m
         lists() { (cd $1; find . | sort | xargs getfacl -nP); }
         for copy in synced copied .snapshots/s/synced; do diff <(lists host) <(lists m/$copy); done
         as 4000 cat m/copied/f; ! as 4001 cat m/copied/f",
    );
}

#[test]
fn every_change_to_a_files_data_clears_its_set_id_bits() {
    let Some(sandbox) = shared_mount() else { return };
    sandbox.run("head -c 256K /dev/urandom | tee host/source > m/source");
    let script = r#"
        for mode in 6777 2767; do for user in 4000 4001 0; do
            for change in 'echo y >> s' ': > s' 'truncate -s 1 s' 'fallocate -l 1M s' 'fallocate -p -l 4K s' \
                'dd if=source of=s bs=4K oflag=direct conv=notrunc status=none' 'cat source 1<> s'; do
                rm -f s; cp source s; chgrp 4000 s; chmod $mode s; stat s > /dev/null
                as $user bash -c "$change"; echo "$mode $user $change: $(stat -c %a s)"
            done
        done; done"#;
    assert!(as_on_the_host(&sandbox, script).starts_with("6777 4000 echo y >> s: 777\n"));
}

#[test]
fn attribute_namespaces_are_guarded() {
    let Some(sandbox) = shared_mount() else { return };
    let script = "
        echo x | tee private open > /dev/null; chmod 600 private; chmod 666 open; setfattr -n trusted.root -v 1 open
        for file in private open; do for space in user trusted security system other; do
            as 4000 setfattr -n $space.name -v 1 $file
        done; done
        setfattr -n system.name -v 1 open; as 4000 getfattr -dm- open; getfattr -dm- private";
    assert!(as_on_the_host(&sandbox, script).ends_with("# file: open\nuser.name=\"1\"\n\n"));
}
