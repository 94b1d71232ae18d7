//! `ls`, `rm`, `mkdir`, `mv` and `inspect blocks`.

use crate::support::{Sandbox, noise};

#[test]
fn files_are_made_moved_and_removed() {
    Sandbox::with_pool().transcript(
        "
        $ cenote mkdir tank/vault:/a/b tank/vault:/c
        cannot create directory 'tank/vault:/a/b': no such file or directory
        [1]
        $ cenote mkdir -p tank/vault:/a/b tank/vault:/c && cenote cp-in key tank/vault
        $ cenote mv tank/vault:/key tank/vault:/c tank/vault:/a
        $ cenote mv tank/vault:/a/key tank/vault:/a/b/renamed && cenote ls -R tank/vault
        tank/vault:/:
        a

        tank/vault:/a:
        b
        c

        tank/vault:/a/b:
        renamed

        tank/vault:/a/c:
        $ cenote mv tank/vault:/a tank/vault:/a/b 2>/dev/null
        [1]
        $ cenote mv tank/vault:/a tank/plain
        cannot move 'tank/vault:/a': the destination is in another dataset; use cp-out and cp-in
        [1]
        $ cenote mv tank/vault:/a/b tank/vault:/a/c tank/vault:/a/b/renamed
        cannot move 'tank/vault:/a/b': 'tank/vault:/a/b/renamed' is not a directory
        cannot move 'tank/vault:/a/c': 'tank/vault:/a/b/renamed' is not a directory
        [1]
        $ cenote rm tank/vault:/a tank/vault:/nope tank/vault:/a/b/renamed
        cannot remove 'tank/vault:/a': is a directory; use -r to remove it and all in it
        cannot remove 'tank/vault:/nope': no such file or directory
        [1]
        $ cenote ls tank/vault:/a/b
        $ cenote rm -rf tank/vault:/a tank/vault:/nope && cenote ls tank/vault
        ",
    );
}

#[test]
fn ls_shows_attributes() {
    let sandbox = Sandbox::with_pool();
    sandbox.transcript(
        "
        $ echo hello > file; chmod 4751 file; ln -s file link; touch -hd '2001-02-03 04:05' file link
        $ cenote cp-in file link tank/vault
        $ cenote ls -l tank/vault | awk '{ $3 = $4 = \"id\"; print }'
        -rwsr-x--x 1 id id 6 2001-02-03 04:05 file
        lrwxrwxrwx 1 id id 4 2001-02-03 04:05 link -> file
        ",
    );
    let listed: serde_json::Value = serde_json::from_str(&sandbox.run("cenote ls -j tank/vault")).unwrap();
    assert_eq!((&listed[0]["path"], &listed[0]["size"]), (&"/file".into(), &6.into()));
    assert_eq!((&listed[1]["type"], &listed[1]["target"]), (&"symlink".into(), &"file".into()));
}

#[test]
fn inspect_points_at_the_stored_bytes() {
    let sandbox = Sandbox::with_pool();
    let data = noise(40_000, 1);
    sandbox.write("data", &data);
    sandbox.run("cenote set recordsize=16K compression=off tank/plain; cenote cp-in data tank/plain");
    let (pool, mut stored) = (sandbox.read("tank.pool"), Vec::new());
    for row in sandbox.run("cenote inspect blocks -H tank/plain:/data").lines() {
        let fields: Vec<_> = row.split('\t').collect();
        let [file_offset, length, member_offset, bytes] =
            [0, 1, 3, 4].map(|at| fields[at].parse::<usize>().unwrap());
        assert_eq!(
            (file_offset, length, fields[2]),
            (stored.len(), (data.len() - file_offset).min(16 << 10), "$PWD/tank.pool")
        );
        stored.extend_from_slice(&pool[member_offset..][..bytes]);
    }
    assert!(stored == data);
}
