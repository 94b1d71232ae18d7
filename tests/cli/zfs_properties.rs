//! The properties that are there for ZFS's sake: those that describe cenote, and those that it reckons.

use crate::support::{Sandbox, noise};

#[test]
fn a_descriptive_property_takes_only_what_is_true() {
    Sandbox::with_pool().transcript(
        "
        $ cenote get -H -o property all tank/plain | grep -cE 'xattr|acltype|objsetid' || true
        0
        $ cenote set xattr=sa acltype=posixacl snapshot_limit=none tank; cenote snapshot tank/plain@s
        $ cenote get -H -o property,value,source all tank/plain | grep -E 'xattr|acltype|checksum|limit'
        xattr\tsa\tinherited from tank
        acltype\tposix\tinherited from tank
        $ cenote get -H -o value,source xattr,checksum,overlay,snapshot_limit,snapshot_count tank/plain
        sa\tinherited from tank
        on\tdefault
        off\tdefault
        none\tdefault
        none\tdefault
        $ cenote list -H -o xattr,checksum,compress,recsize,rdonly tank/plain@s tank/plain
        sa\ton\ton\t128K\toff
        sa\t-\t-\t-\t-
        $ cenote inherit xattr tank; cenote list -H -o xattr tank/plain
        on
        $ cenote set checksum=off tank
        cannot set property for 'tank': 'checksum' must be on, not 'off': cenote checksums every block, with XXH3-128
        [1]
        $ cenote create -o normalization=formD tank/new
        cannot create 'tank/new': 'normalization' must be none, not 'formD': cenote compares file names byte for byte
        [1]
        $ cenote create -V 1M -o xattr=sa tank/disk
        cannot create 'tank/disk': 'xattr' does not apply to a volume
        [1]
        $ cenote set userquota@ann=1G tank
        cannot set property for 'tank': 'userquota@ann' is a ZFS property that cenote lacks: it does not count space by user, group or project
        [1]
        $ cenote set written@s=1 tank
        cannot set property for 'tank': 'written@s' is read-only
        [1]
        ",
    );
}

#[test]
fn properties_travel_as_received_values() {
    Sandbox::with_pool().transcript(
        "
        $ cenote set xattr=sa copies=2 refreservation=4M tank/plain; cenote snapshot tank/plain@s
        $ cenote send -p tank/plain@s | cenote receive tank/copy
        $ cenote get -H -o value,received,source xattr,copies,refreservation tank/copy
        sa\tsa\treceived
        2\t2\treceived
        4M\t4M\treceived
        $ cenote set xattr=on copies=1 tank/copy; cenote inherit -S copies tank/copy
        $ cenote get -H -o value,received,source xattr,copies tank/copy
        on\tsa\tlocal
        2\t2\treceived
        ",
    );
}

#[test]
fn a_snapshot_lists_its_clones() {
    Sandbox::with_pool().transcript(
        "
        $ cenote snapshot tank/plain@s; echo \"[$(cenote get -H -o value clones tank/plain@s)]\"
        []
        $ cenote clone tank/plain@s tank/b; cenote clone tank/plain@s tank/a
        $ cenote get -H -o value clones tank/plain tank/plain@s
        -
        tank/a,tank/b
        $ cenote promote tank/a; cenote destroy tank/b; cenote get -H -o value clones tank/a@s
        tank/plain
        ",
    );
}

#[test]
fn written_counts_from_any_earlier_snapshot_or_bookmark_without_the_key() {
    let sandbox = Sandbox::with_pool();
    (1..=4).for_each(|size| sandbox.write(size.to_string(), noise(size << 20, size as u64)));
    sandbox.run(
        "for n in 1 2 3; do cenote cp-in $n tank/vault; cenote snapshot tank/vault@$n; done
         cenote bookmark tank/vault@1 'tank/vault#one'; cenote clone tank/vault@2 tank/clone
         cenote cp-in 4 tank/vault; cenote cp-in 4 tank/clone; cenote rm tank/vault:/2; mv key away",
    );
    let bytes =
        |property: &str, name: &str| sandbox.number(&format!("cenote get -Hp -o value '{property}' {name}"));
    for (property, name, mebibytes) in [
        ("written@3", "tank/vault", 4),
        ("written@1", "tank/vault", 7),
        ("written#one", "tank/vault", 7),
        ("written@tank/vault@1", "tank/vault@3", 5),
        ("written#tank/vault#one", "tank/clone", 6),
        ("written@tank/vault@2", "tank/clone", 4),
        ("logicalreferenced", "tank/vault@2", 3),
    ] {
        assert_eq!(bytes(property, name) >> 20, mebibytes, "{property} of {name}");
    }
    assert_eq!(bytes("written@2", "tank/vault@2"), 0);
    // With the snapshots between them gone, the dead list gives the figure that the walk of the tree gave.
    let walked = bytes("written@1", "tank/vault");
    sandbox.transcript(
        "
        $ cenote list -H -o written@3,written@gone,written@tank/vault@3 tank/vault@2 tank/clone
        -\t-\t-
        -\t-\t-
        $ cenote destroy -R tank/vault@2,3; mv away key
        ",
    );
    assert_eq!(bytes("written", "tank/vault"), walked);
}
