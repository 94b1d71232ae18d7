//! What a search of the pool's file turns up.

use rustix::fs::{XattrFlags, setxattr};

use crate::support::{Sandbox, contains};

const PASSPHRASE: &str = "marker-passphrase";

/// Stores marked files in a dataset. Returns the markers planted, and those that the pool's file shows.
fn markers_in_pool(options: &str) -> (Vec<&'static str>, Vec<&'static str>) {
    let sandbox = Sandbox::new();
    let mut planted =
        vec!["marker-small", "marker-large", "marker-file", "marker-directory", "marker-target"];
    sandbox.run(
        "mkdir -p tree/marker-directory; echo marker-small > tree/marker-file; ln -s marker-target tree/link",
    );
    sandbox.write("tree/large", "marker-large".repeat(50_000));
    if setxattr(sandbox.path("tree/large"), "user.marker-attribute", b"marker-value", XattrFlags::empty())
        .is_ok()
    {
        planted.extend(["marker-attribute", "marker-value"]);
    }
    sandbox.run(&format!(
        "cenote pool create t
         cenote create -o compression=off {options} t/d <<< {PASSPHRASE}
         cenote cp-in -r tree t/d <<< {PASSPHRASE}"
    ));
    let pool = sandbox.read("t.pool");
    let found = planted
        .iter()
        .copied()
        .chain([PASSPHRASE])
        .filter(|marker| contains(&pool, marker.as_bytes()))
        .collect();
    (planted, found)
}

#[test]
fn the_search_finds_every_marker_in_a_plain_dataset() {
    let (planted, found) = markers_in_pool("");
    assert_eq!(found, planted);
}

#[test]
fn an_encrypted_dataset_shows_no_contents_names_targets_or_attributes() {
    for options in ["$ENCRYPTED", "${ENCRYPTED/=on/=aes-256-ccm}"] {
        assert_eq!(markers_in_pool(options).1, [""; 0], "{options}");
    }
}
