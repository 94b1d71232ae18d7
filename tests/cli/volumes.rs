//! Volumes as datasets: their properties, space, images, snapshots and streams.

use crate::support::{Sandbox, contains, noise};

/// With `tank/vault/vm` of 4 MiB, and `image`, which has 1 MiB of noise between two holes.
fn with_volume() -> Sandbox {
    let sandbox = Sandbox::with_pool();
    sandbox.write("noise", noise(1 << 20, 1));
    sandbox.run(
        "cenote create -V 4M tank/vault/vm
         truncate -s 4M image; dd if=noise of=image bs=1M seek=1 conv=notrunc status=none",
    );
    sandbox
}

#[test]
fn a_volume_has_its_own_type_and_properties() {
    with_volume().transcript(
        "
        $ cenote create -s -V 1000 -b 4K tank/thin; cenote snapshot tank/thin@a
        $ cenote list -H -t all -o name,type,volsize,volblocksize,refreservation,recordsize,quota -r tank/thin tank/vault
        tank/thin	volume	4K	4K	none	-	-
        tank/thin@a	snapshot	4K	-	-	-	-
        tank/vault	filesystem	-	-	none	128K	none
        tank/vault/vm	volume	4M	16K	12.1M	-	-
        $ cenote list -H -o name -t volume; cenote list -H -o name -t filesystem -r tank/vault; cenote list -H | wc -l
        tank/thin
        tank/vault/vm
        tank/vault
        5
        $ cenote get -H -o property,value used,usedbyrefreservation,encryptionroot tank/vault/vm
        used	12.1M
        usedbyrefreservation	12.1M
        encryptionroot	tank/vault
        $ cenote create -V 0 tank/bad
        cannot create 'tank/bad': 'volsize' must be a size above 0, up to 1E, not '0'
        [1]
        $ cenote create -V 1M -o volblocksize=512 tank/bad
        cannot create 'tank/bad': 'volblocksize' must be a power of two from 4K to 1M, not '512'
        [1]
        $ cenote create -V 1M -o quota=1G tank/bad
        cannot create 'tank/bad': 'quota' does not apply to a volume
        [1]
        $ cenote create -o volblocksize=8K tank/bad
        cannot create 'tank/bad': 'volblocksize' applies only to a volume
        [1]
        $ cenote set volsize=1G tank/plain
        cannot set property for 'tank/plain': 'volsize' applies only to a volume
        [1]
        $ cenote set volblocksize=8K tank/thin
        cannot set property for 'tank/thin': 'volblocksize' is fixed when the volume is created
        [1]
        $ cenote create -p tank/thin/a/b
        cannot create 'tank/thin/a/b': 'tank/thin' is a volume, which cannot have datasets beneath it
        [1]
        $ cenote rename tank/plain tank/thin/plain
        cannot rename 'tank/plain': 'tank/thin' is a volume, which cannot have datasets beneath it
        [1]
        $ cenote pool create -O volsize=1M other
        cannot create 'other': a pool's root dataset cannot be a volume
        [1]
        $ cenote diff tank/thin@a
        cannot diff 'tank/thin@a': 'tank/thin' is a volume, which has no files to compare
        [1]
        $ for command in ls mkdir 'rm -r'; do cenote $command tank/thin:/volume 2>&1 | cut -d: -f3; done | uniq -c
              3  a volume holds no files; it is copied whole, shared or mounted
        [1]
        ",
    );
}

#[test]
fn an_image_goes_in_and_out_with_its_holes_or_not_at_all() {
    let sandbox = with_volume();
    sandbox.transcript(
        "
        $ cenote cp-in image tank/vault/vm; cenote cp-out tank/vault/vm copy; cmp image copy; du -m copy
        1	copy
        $ cenote get -Hp -o value referenced tank/vault/vm | awk '{ print ($1 > 1048576 && $1 < 1100000) }'
        1
        $ head -c 4097K /dev/urandom > large; cenote cp-in large tank/vault/vm
        cannot copy to 'tank/vault/vm:/': 'volsize' is 4M, and the image is larger; raise it first
        [1]
        $ cenote cp-in - tank/vault/vm < large
        cannot copy to 'tank/vault/vm:/': 'volsize' is 4M, and the image is larger; raise it first
        [1]
        $ true | cenote cp-in - tank/vault/vm
        cannot copy to 'tank/vault/vm:/': the image is empty
        [1]
        $ cenote cp-in image noise tank/vault/vm
        cannot copy to 'tank/vault/vm:/': a volume takes one image
        [1]
        $ cenote cp-in tank.pool tank/vault/vm
        cannot copy to 'tank/vault/vm:/': 'tank.pool': it is the pool's own file
        [1]
        $ mkdir out; cenote cp-out tank/vault/vm out; cmp image out/vm
        $ printf 'QFI\\xfb' > cloud.img; cenote cp-in cloud.img tank/vault/vm
        warning: 'cloud.img': it looks like a qcow2 image, and is copied as it is; a guest needs a raw one
        $ head -c 70000 noise > short; cenote cp-in - tank/vault/vm < short
        $ truncate -s 4M short; cenote cp-out tank/vault/vm - | cmp - short
        ",
    );
    assert!(!contains(&sandbox.read("tank.pool"), &sandbox.read("noise")[..64]));
}

#[test]
fn the_size_grows_freely_and_shrinks_only_by_force() {
    with_volume().transcript(
        "
        $ cenote cp-in image tank/vault/vm; cenote snapshot tank/vault/vm@4M
        $ cenote set volsize=1536K tank/vault/vm
        cannot set property for 'tank/vault/vm': 'volsize' is less than the present 4M; use -f to discard the volume's end
        [1]
        $ cenote set volsize=5000000 tank/vault/vm
        cannot set property for 'tank/vault/vm': 'volsize' must be a multiple of volblocksize (16K)
        [1]
        $ mv key away; cenote set volsize=8M tank/vault/vm 2> /dev/null; echo $?; mv away key
        3
        $ cenote set -f volsize=1536K tank/vault/vm; cenote set volsize=64M tank/vault/vm
        $ head -c 1536K image > cut; truncate -s 64M cut; cenote cp-out tank/vault/vm - | cmp - cut
        $ cenote list -H -o volsize,refreservation tank/vault/vm
        64M	74M
        $ cenote clone tank/vault/vm@4M tank/vault/copy; cenote rollback tank/vault/vm@4M
        $ cenote list -H -o volsize,refreservation tank/vault/vm tank/vault/copy
        4M	none
        4M	12.1M
        $ for name in vm copy; do cenote cp-out tank/vault/$name - | cmp - image; done
        $ cenote set refreservation=5M tank/vault/vm; cenote set volsize=8M tank/vault/vm
        $ cenote promote tank/vault/copy; cenote list -H -o volsize,refreservation,origin tank/vault/vm
        8M	5M	tank/vault/copy@4M
        ",
    );
}

#[test]
fn what_cannot_be_reserved_is_refused() {
    let sandbox = Sandbox::with_pool();
    sandbox.write("image", noise(16 << 20, 1));
    sandbox.transcript(
        "
        $ cenote pool set size=48M tank; cenote create -V 1G tank/vm 2>&1 | sed 's/(.*)/(N)/'
        cannot create 'tank/vm': 'refreservation' of 1.04G is more than the space that is available (N); a sparse volume has refreservation=none
        [1]
        $ cenote create -s -V 1T tank/thin; cenote create -V 16M tank/vm; cenote snapshot tank/vm@empty
        $ cenote set volsize=1G tank/vm 2> /dev/null; cenote list -H -o volsize,refreservation tank/vm
        16M	24.5M
        $ cenote pool set size=24M tank 2>&1 | sed 's/leave [^ ]*/leave N/'
        cannot set property for 'tank': 'size' would leave N free, and datasets have reserved 24.5M
        [1]
        $ cenote cp-in image tank/plain:/first; cenote cp-in image tank/vm
        $ cenote snapshot tank/vm@full 2>&1 | sed 's/needs [^ ]*/needs N/'
        cannot create snapshot 'tank/vm@full': out of space: the volume's refreservation needs N more beside a snapshot; free some, or set refreservation=none
        [1]
        $ cenote rm tank/plain:/first; cenote snapshot tank/vm@full
        $ cenote list -H -o usedbyrefreservation,written tank/vm
        24.5M	0B
        $ cenote cp-in image tank/plain:/second
        cannot copy to 'tank/plain:/second': out of space in the pool; remove files or snapshots, or raise its size
        [1]
        $ cenote set quota=10M tank/plain; cenote create -V 2M tank/plain/vm 2>&1 | grep -c 'is more than the space'
        1
        [1]
        ",
    );
}

#[test]
fn volumes_are_replicated_without_a_key_and_survive_recrypt() {
    with_volume().transcript(
        "
        $ cenote cp-in image tank/vault/vm; cenote snapshot -r tank/vault@a
        $ cenote set volsize=8M tank/vault/vm; cenote cp-in noise tank/vault/vm; cenote snapshot -r tank/vault@b
        $ cp noise grown; truncate -s 8M grown; cenote pool create spare
        $ mv key away; cenote send -R tank/vault@b | cenote receive spare/vault; cenote pool scrub spare > /dev/null
        $ cenote send tank/vault/vm@a | cenote receive spare/vm; cenote send -i @a tank/vault/vm@b | cenote receive spare/vm
        $ mv away key; cenote list -H -t volume,snapshot -o name,volsize,refreservation -r spare/vault/vm spare/vm
        spare/vault/vm	8M	16.2M
        spare/vault/vm@a	4M	-
        spare/vault/vm@b	8M	-
        spare/vm	8M	none
        spare/vm@a	4M	-
        spare/vm@b	8M	-
        $ cenote --key-file key cp-out spare/vm@a - | cmp - image; cenote --key-file key cp-out spare/vault/vm - | cmp - grown
        $ cenote create -V 1M spare/plain; cenote snapshot tank/plain@a; cenote send tank/plain@a > stream
        $ cenote receive -F spare/plain < stream
        cannot receive 'spare/plain': destination 'spare/plain' is a volume, and the stream holds a file system; receive it under a new name
        [1]
        $ cenote receive spare/plain/child < stream
        cannot receive 'spare/plain/child': 'spare/plain' is a volume, which cannot have datasets beneath it
        [1]
        $ cenote recrypt -o encryption=aes-256-ccm tank/vault > /dev/null
        $ cenote list -H -t all -o volsize,encryption -r tank/vault/vm
        8M	aes-256-ccm
        4M	aes-256-ccm
        8M	aes-256-ccm
        $ cenote cp-out tank/vault/vm@a - | cmp - image; cenote cp-out tank/vault/vm - | cmp - grown
        ",
    );
}

#[test]
fn only_a_pool_or_stream_with_a_volume_names_the_feature() {
    let sandbox = Sandbox::with_pool();
    // The four slots of the root ring, where each frame's list of features follows its first 16 bytes.
    let frames_with_feature = || {
        let pool = sandbox.read("tank.pool");
        pool.chunks(4096)
            .skip(1)
            .take(4)
            .filter(|frame| frame[16..].starts_with(b"\x01\x07volumes\0"))
            .count()
    };
    sandbox.run("cenote snapshot tank/plain@a; cenote create -V 1M -o quota=1M tank/vm || true");
    assert_eq!(frames_with_feature(), 0);
    sandbox.run("cenote create -V 1M tank/vm; cenote snapshot tank/vm@a");
    assert!(frames_with_feature() >= 2);
    sandbox.run("cenote send tank/plain@a > files; cenote send tank/vm@a > volume");
    assert!(!contains(&sandbox.read("files"), b"volumes"));
    // The first message follows the preamble and a frame's header.
    assert!(sandbox.read("volume")[12 + 13..].starts_with(b"\x04\x01\x07volumes\0"));
}
