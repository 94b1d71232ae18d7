//! `cp-in` and `cp-out`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{XattrFlags, lgetxattr, lsetxattr};

use crate::skip::requires;
use crate::support::{Sandbox, noise};

/// All that a copy must keep of each file beneath `root`.
fn survey(root: &Path) -> BTreeMap<PathBuf, (String, Vec<u8>)> {
    let (mut files, mut pending) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(path) = pending.pop() {
        let stat = path.symlink_metadata().unwrap();
        let mut contents = Vec::new();
        if stat.is_dir() {
            pending.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        } else if stat.is_symlink() {
            contents = fs::read_link(&path).unwrap().as_os_str().as_bytes().to_vec();
        } else if stat.is_file() {
            contents = fs::read(&path).unwrap();
        }
        let mut xattr = [0; 64];
        let xattr = lgetxattr(&path, "user.note", &mut xattr[..]).ok().map(|length| &xattr[..length]);
        let attributes = (
            stat.mode(),
            stat.uid(),
            stat.gid(),
            stat.nlink(),
            stat.rdev(),
            stat.mtime(),
            stat.mtime_nsec(),
            xattr,
        );
        files.insert(path.strip_prefix(root).unwrap().to_owned(), (format!("{attributes:?}"), contents));
    }
    files
}

fn plant_tree(sandbox: &Sandbox) {
    sandbox.run("mkdir -p tree/{empty,a/b/c,locked}");
    for length in [0, 1, 1000, 4095, 4096, 4097, 131_071, 131_072, 131_073, 5_000_001] {
        sandbox.write(format!("tree/a/{length}"), noise(length, length as u64));
    }
    let sparse = File::create(sandbox.path("tree/sparse")).unwrap();
    sparse.write_all_at(b"island", 7_000_000).and_then(|()| sparse.set_len(16 << 20)).unwrap();
    let set_note = |name| lsetxattr(sandbox.path(name), "user.note", b"any\0bytes\xff", XattrFlags::empty());
    let has_xattrs = ["tree/a", "tree/a/1", "tree/a/5000001"].into_iter().try_for_each(set_note).is_ok();
    requires(has_xattrs, "extended attributes in the temporary directory");
    sandbox.run(
        r"cd tree
          seq 100000 > text; echo odd > $'new\nline \xff\xfe'; echo long > $(printf 'n%.0s' {1..255})
          echo inside > locked/file; ln a/4097 a/b/c/hard; ln a/4097 hard; ln -s a/b link; ln -s /no/where dangling
          mkfifo fifo",
    );
    let (status, cause) = sandbox.outcome("cd tree; chown -h 1234:5678 text link a/b && mknod null c 1 3");
    requires(status == 0, format!("root, for owners and devices: {cause}"));
    sandbox.run(
        "cd tree
          chmod 4711 text; chmod 400 a/1; chmod 1777 empty; chmod 2750 locked
          touch -hd '1969-07-20 20:17:40.123456789' text link a/b fifo",
    );
}

#[test]
fn a_tree_comes_back_as_it_went_in() {
    let sandbox = Sandbox::with_pool();
    plant_tree(&sandbox);
    let original = survey(&sandbox.path("tree"));
    for (dataset, threads) in [("plain", 1), ("vault", 4)] {
        let printed = sandbox.run(&format!(
            "cenote --threads {threads} cp-in -r tree tank/{dataset}
             CENOTE_THREADS={threads} cenote cp-out -r tank/{dataset}:/tree {dataset}"
        ));
        assert_eq!(printed, "");
        let copy = survey(&sandbox.path(dataset));
        assert!(copy.keys().eq(original.keys()));
        for (path, (attributes, contents)) in &original {
            assert_eq!(&copy[path].0, attributes, "{path:?}");
            assert!(&copy[path].1 == contents, "{path:?}");
        }
        let stat = |name| sandbox.path(dataset).join(name).metadata().unwrap();
        assert_eq!(stat("hard").ino(), stat("a/b/c/hard").ino());
        assert!(stat("sparse").blocks() * 512 < 1 << 20, "holes were filled");
    }
}

#[test]
fn destinations_follow_the_rules_of_cp() {
    Sandbox::with_pool().transcript(
        "
        $ mkdir dir out && echo one > dir/f && echo two > g
        $ cenote cp-in dir nope g tank/plain
        cannot copy 'dir': it is a directory; use -r to copy it
        cannot copy 'nope': no such file or directory
        [1]
        $ cenote cp-in -r dir tank/plain:/new && cenote cp-in -r dir tank/plain:/new && cenote cp-in -r dir/. tank/plain
        $ cenote ls tank/plain tank/plain:/new
        tank/plain:/:
        f
        g
        new

        tank/plain:/new:
        dir
        f
        $ cenote cp-in -n g tank/plain:/f && cenote cp-out tank/plain:/f tank/plain:/g -
        one
        two
        $ cenote cp-in g tank/plain:/f && cenote cp-out tank/plain:/f -
        two
        $ cenote cp-out -n tank/plain:/f dir && cat dir/f
        one
        $ cenote cp-out tank/plain:/f dir && cat dir/f
        two
        $ cenote cp-out -r tank/plain:/new/. tank/plain:/nope out
        cannot copy 'tank/plain:/nope': no such file or directory
        [1]
        $ ls out
        dir
        f
        $ cenote cp-out tank/plain:/f tank/plain:/g g
        cannot copy to 'g': not a directory
        [1]
        $ cenote cp-in - tank/plain:/empty && cenote cp-out tank/plain:/empty - | wc -c
        0
        ",
    );
}

#[test]
fn a_copy_spares_the_pool_and_what_symlinks_lead_to() {
    Sandbox::with_pool().transcript(
        "
        $ cenote cp-in -r . tank/plain:/all
        warning: './tank.pool': skipped: it is the pool's own file
        $ cenote cp-out tank/plain:/all/key tank.pool
        cannot copy to 'tank.pool': the destination is the pool's own file
        [1]
        $ mkdir -p tree/sub out outside && echo new | tee tree/f > tree/sub/f && cenote cp-in -r tree tank/plain
        $ echo old > outside/f && ln -s ../outside out/sub && ln -s ../outside/f out/f
        $ cenote cp-out -r tank/plain:/tree/. out 2>/dev/null; cat outside/f out/f
        old
        new
        ",
    );
}

#[test]
fn a_damaged_file_is_named_and_the_rest_is_copied() {
    let sandbox = Sandbox::with_pool();
    sandbox.write("bad", noise(300_000, 1));
    sandbox.write("good", noise(300_000, 2));
    sandbox.run("cenote cp-in bad good tank/vault; mkdir out; echo old > out/bad");
    let offset = sandbox.number("cenote inspect blocks -H tank/vault:/bad | sed -n 2p | cut -f 4");
    let pool = File::options().write(true).open(sandbox.path("tank.pool")).unwrap();
    pool.write_all_at(b"scribble", offset).unwrap();
    sandbox.transcript(&format!(
        "
        $ cenote cp-out -r tank/vault:/. out
        cannot copy 'tank/vault:/./bad': data is damaged: checksum mismatch (offset {offset} of '$PWD/tank.pool')
        [4]
        $ cmp good out/good && cat out/bad && ls -A out
        old
        bad
        good
        $ cenote rm tank/vault:/bad
        "
    ));
}

#[test]
fn a_copy_that_does_not_fit_leaves_the_old_file() {
    let sandbox = Sandbox::new();
    sandbox.write("large", noise(20 << 20, 1));
    sandbox.transcript(
        "
        $ cenote pool create -o size=16M t && echo old | cenote cp-in - t:/large
        $ cenote cp-in large t
        cannot copy to 't:/': out of space in the pool; remove files or snapshots, or raise its size
        [1]
        $ cenote cp-out t:/large - && cenote list -Ho used t
        old
        8K
        $ cenote pool set size=none t && cenote cp-in large t && mkdir out && echo old > out/large
        $ ulimit -f 1024; cenote cp-out t:/large out
        cannot copy 't:/large': file too large
        [1]
        $ ls -A out && cat out/large
        large
        old
        ",
    );
}

#[test]
fn stats_stay_out_of_the_data() {
    Sandbox::with_pool().transcript(
        "
        $ cenote cp-in --stats key tank/vault 2>/dev/null | sed -E 's/[0-9]+[.][0-9]+/N/'
        bytes        32 (32B)
        files        1
        unlock time  N s
        copy time    N s
        throughput   N MiB/s
        CPU time     N s
        $ cenote cp-out -j tank/vault:/key - 2> stats | cmp - key
        $ grep -oE '\"(bytes|files)\":[0-9]+' stats
        \"bytes\":32
        \"files\":1
        ",
    );
}

#[test]
fn options_may_stand_between_the_operands() {
    let sandbox = Sandbox::with_pool();
    sandbox.write("file", "contents");
    sandbox.run("cenote cp-in file --threads 1 tank:/a && cenote mv tank:/a -q tank:/b");
    assert_eq!(sandbox.run("cenote cp-out tank:/b --threads 1 -"), "contents");
    assert_eq!(sandbox.outcome("cenote cp-in file").0, 2);
}
