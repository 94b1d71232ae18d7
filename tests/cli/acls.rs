//! POSIX access control lists through copies, snapshots and streams.

use rustix::fs::{XattrFlags, getxattr, setxattr};
use rustix::io::Errno;

use crate::support::Sandbox;

const ACCESS: &str = "system.posix_acl_access";
const DEFAULT: &str = "system.posix_acl_default";

/// A list that lets the owner and one other user read, and shuts out the group.
fn give_acl(sandbox: &Sandbox, path: &str, name: &str, user: u32) {
    let entries = [(1, 7, !0), (2, 5, user), (4, 0, !0), (0x10, 5, !0), (0x20, 0, !0)];
    let words =
        entries.into_iter().flat_map(|(tag, permissions, id): (u32, u32, u32)| [tag | permissions << 16, id]);
    let acl: Vec<_> = [2].into_iter().chain(words).flat_map(u32::to_le_bytes).collect();
    setxattr(sandbox.path(path), name, &acl, XattrFlags::empty())
        .expect("the temporary directory takes ACLs");
}

fn acls(sandbox: &Sandbox, path: &str) -> [Option<Vec<u8>>; 2] {
    [ACCESS, DEFAULT].map(|name| {
        let mut value = [0; 256];
        match getxattr(sandbox.path(path), name, &mut value[..]) {
            Err(Errno::NODATA) => None,
            length => Some(value[..length.unwrap()].to_vec()),
        }
    })
}

#[test]
fn a_restored_tree_has_its_own_acls_and_none_of_its_destination() {
    let sandbox = Sandbox::with_pool();
    sandbox.run("mkdir -p out tree/{listed,bare}; touch tree/{listed,bare}/{listed,bare}; mkfifo tree/{listed,bare}/fifo");
    for path in ["tree/listed", "tree/listed/listed", "tree/bare/listed", "tree/listed/fifo"] {
        give_acl(&sandbox, path, ACCESS, 4000);
    }
    give_acl(&sandbox, "tree/listed", DEFAULT, 4001);
    give_acl(&sandbox, "out", DEFAULT, 4002);
    sandbox.run(
        "chmod 4710 tree/bare/listed
         cenote cp-in -r tree tank/vault; cenote snapshot tank/vault@1; cenote rm -r tank/vault:/tree
         cenote send tank/vault@1 | cenote receive -o keylocation=key tank/copy",
    );
    // The second copy goes over the first.
    for source in ["tank/vault@1", "tank/copy"] {
        assert_eq!(sandbox.run(&format!("cenote cp-out -r {source}:/tree out")), "");
        for path in sandbox.run("find tree").lines() {
            assert_eq!(acls(&sandbox, &format!("out/{path}")), acls(&sandbox, path), "{path}");
        }
        sandbox.run("modes() { find tree -printf '%p %m\\n' | sort; }; diff <(modes) <(cd out; modes)");
    }
}
