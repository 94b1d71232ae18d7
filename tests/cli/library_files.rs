//! Links and attributes through a `Writer`, with and without a server.

use std::io::Write;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use cenote_store::{DatasetName, Error, FileType, Pool, Reader, Secret, Writer};

use crate::support::Sandbox;

fn vault() -> DatasetName {
    "tank/vault".parse().unwrap()
}

fn open(sandbox: &Sandbox) -> Pool {
    let pool = Pool::open(sandbox.path("tank.pool")).unwrap();
    pool.unlock(&vault(), &Secret::new(sandbox.read("key"))).unwrap();
    pool
}

fn read(pool: &Pool) -> Reader {
    pool.read(&vault().into()).unwrap()
}

fn at(seconds: u64) -> SystemTime {
    UNIX_EPOCH + Duration::new(seconds, 5)
}

fn errno<T>(outcome: Result<T, Error>) -> i32 {
    outcome.err().expect("it fails").errno()
}

/// A default list that lets user 7 read and write.
fn default_acl() -> Vec<u8> {
    let entries =
        [(1u16, 7u16, u32::MAX), (2, 6, 7), (4, 5, u32::MAX), (0x10, 7, u32::MAX), (0x20, 0, u32::MAX)];
    let encode = |(tag, bits, id): (u16, u16, u32)| {
        [&tag.to_le_bytes()[..], &bits.to_le_bytes(), &id.to_le_bytes()].concat()
    };
    2u32.to_le_bytes().into_iter().chain(entries.into_iter().flat_map(encode)).collect()
}

fn prepare(pool: &Pool) -> Result<(), Box<dyn std::error::Error>> {
    let mut writer = pool.write(&vault())?;
    writer.create("/old")?.write_all(b"old")?;
    writer.set_xattr("/old", "user.gone", b"soon")?;
    Ok(writer.commit()?)
}

fn change(writer: &mut Writer) -> Result<(), Box<dyn std::error::Error>> {
    writer.create_dir("/d")?;
    writer.set_xattr("/d", "system.posix_acl_default", &default_acl())?;
    writer.create("/d/new")?.write_all(b"new")?;
    writer.symlink("../old", "/d/link")?;
    writer.hard_link("/old", "/d/twin")?;
    writer.hard_link("/d/new", "/again")?;
    writer.open("/d/link")?.write_all(b"OLDER")?;
    writer.set_mode("/old", 0o4751)?;
    writer.set_owner("/old", Some(12), None)?;
    writer.set_owner("/d/link", Some(3), Some(4))?;
    writer.set_times("/old", Some(at(1000)), Some(at(2000)))?;
    writer.set_times("/d", None, Some(at(3000)))?;
    writer.set_xattr("/old", "user.big", &[7; 60_000])?;
    writer.remove_xattr("/old", "user.gone")?;
    // A later write outdates the time that was set.
    writer.set_times("/d/new", Some(at(1)), Some(at(2)))?;
    Ok(writer.open("/d/new")?.write_all(b"N")?)
}

/// A writer and a reader have these methods in common, and no trait for them.
macro_rules! assert_changed {
    ($files:expr) => {{
        let (files, old) = (&$files, $files.metadata("/d/twin").unwrap());
        assert_eq!((old.mode, old.uid, old.links, old.size), (0o4751, 12, 2, 5));
        assert_eq!((old.accessed, old.modified), (at(1000), at(2000)));
        assert_eq!(old.inode, files.metadata("/old").unwrap().inode);
        let (link, new) = (files.metadata("/d/link").unwrap(), files.metadata("/again").unwrap());
        assert_eq!((link.file_type, link.uid, link.gid, link.size), (FileType::Symlink, 3, 4, 6));
        assert_eq!(files.read_link("/d/link").unwrap().to_str(), Some("../old"));
        assert!(
            new.links == 2 && new.mode == 0o660 && new.accessed == at(1) && new.modified > at(3000),
            "{new:?}"
        );
        assert_eq!(files.metadata("/d").unwrap().modified, at(3000));
        assert_eq!(files.xattr_names("/old").unwrap(), ["user.big"]);
        assert_eq!(files.xattr_names("/again").unwrap(), ["system.posix_acl_access"]);
        assert_eq!(files.xattr("/old", "user.big").unwrap(), Some(vec![7; 60_000]));
        assert_eq!(files.xattr("/old", "user.gone").unwrap(), None);
    }};
}

fn check_changes(sandbox: &Sandbox, before_commit: impl Fn()) {
    let pool = open(sandbox);
    prepare(&pool).unwrap();
    let before = read(&pool).metadata("/old").unwrap();
    for commits in [false, true] {
        let mut writer = pool.write(&vault()).unwrap();
        change(&mut writer).unwrap();
        assert_changed!(writer);
        let mut names: Vec<_> = writer.read_dir("/d").unwrap().into_iter().map(|entry| entry.name).collect();
        names.sort();
        assert_eq!(names, ["link", "new", "twin"]);

        // Not even a commit of the dataset shows any of it.
        pool.snapshot(&[vault().snapshot(&commits.to_string()).unwrap()], false, &[]).unwrap();
        assert_eq!(read(&pool).metadata("/old").unwrap(), before);
        assert_eq!(read(&pool).xattr_names("/old").unwrap(), ["user.gone"]);
        assert_eq!(read(&pool).read_dir("/").unwrap().count(), 1);
        before_commit();
        commits.then(|| writer.commit().unwrap());
    }
    assert_changed!(read(&open(sandbox)));
}

#[test]
fn links_and_attributes_appear_at_the_commit() {
    check_changes(&Sandbox::with_pool(), || {});
}

#[test]
fn a_mount_shows_links_and_attributes_after_the_commit() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    check_changes(&sandbox, || assert_eq!(sandbox.run("stat -c '%a %h' m/old; ls m"), "644 1\nold\n"));
    sandbox.transcript(
        "
        $ stat -c '%a %u %h %s %Y' m/old; stat -c %Y m/d; readlink m/d/link; cat m/again; echo
        4751 12 2 5 2000
        3000
        ../old
        New
        ",
    );
    // Attributes alone reach a kernel that has the file cached.
    let mut writer = open(&sandbox).write(&vault()).unwrap();
    writer.set_mode("/old", 0o644).unwrap();
    writer.set_times("/again", None, Some(at(4000))).unwrap();
    writer.hard_link("/old", "/third").unwrap();
    writer.commit().unwrap();
    assert_eq!(sandbox.run("stat -c '%a %h' m/old; stat -c %Y m/again"), "644 3\n4000\n");
}

#[test]
fn a_bad_link_or_attribute_is_refused_and_changes_nothing() {
    let sandbox = Sandbox::with_pool();
    let pool = open(&sandbox);
    prepare(&pool).unwrap();
    let mut writer = pool.write(&vault()).unwrap();
    change(&mut writer).unwrap();
    assert_eq!(errno(writer.symlink("x", "/old")), libc::EEXIST);
    assert_eq!(errno(writer.symlink("", "/x")), libc::EINVAL);
    assert_eq!(errno(writer.symlink("x".repeat(4096), "/x")), libc::EINVAL);
    assert_eq!(errno(writer.hard_link("/old", "/again")), libc::EEXIST);
    assert_eq!(errno(writer.hard_link("/d", "/x")), libc::EISDIR);
    assert_eq!(errno(writer.hard_link("/x", "/y")), libc::ENOENT);
    assert_eq!(errno(writer.set_mode("/old", 0o100644)), libc::EINVAL);
    assert_eq!(errno(writer.set_mode("/d/link", 0o600)), libc::ENOTSUP);
    assert_eq!(errno(writer.set_owner("/old", Some(u32::MAX), None)), libc::EINVAL);
    assert_eq!(errno(writer.set_xattr("/old", "plain", b"")), libc::ENOTSUP);
    assert_eq!(errno(writer.set_xattr("/old", "user.big", &[0; 65_537])), libc::ERANGE);
    assert_eq!(errno(writer.set_xattr("/old", "system.posix_acl_access", b"nonsense")), libc::EINVAL);
    assert_eq!(errno(writer.set_xattr("/d/link", "user.a", b"")), libc::EPERM);
    assert_eq!(errno(writer.remove_xattr("/old", "user.gone")), libc::ENODATA);
    assert_eq!(errno(writer.read_dir("/old")), libc::ENOTDIR);
    assert_eq!(errno(writer.read_link("/old")), libc::EINVAL);
    writer.commit().unwrap();
    assert_changed!(read(&pool));
}

#[test]
fn a_writer_lists_more_names_than_one_reply_holds() {
    let sandbox = Sandbox::with_pool();
    let mut writer = open(&sandbox).write(&vault()).unwrap();
    drop(writer.create("/0").unwrap());
    (1..2100).for_each(|number| writer.hard_link("/0", format!("/{number}")).unwrap());
    let names: std::collections::BTreeSet<_> =
        writer.read_dir("/").unwrap().into_iter().map(|it| it.name).collect();
    assert_eq!((names.len(), writer.read_dir("/").unwrap().len()), (2100, 2100));
    writer.commit().unwrap();
}

#[test]
fn attributes_stop_at_the_quota() {
    let sandbox = Sandbox::with_pool();
    sandbox.run("cenote set quota=1M tank/vault");
    let pool = open(&sandbox);
    let mut writer = pool.write(&vault()).unwrap();
    let mut set =
        |number: u64| writer.set_xattr("/", format!("user.{number}"), &crate::support::noise(60_000, number));
    let (stored, error) = (0..100).find_map(|number| Some((number, set(number).err()?))).unwrap();
    assert!(stored > 2 && matches!(error, Error::QuotaExceeded { .. }), "{stored}: {error}");
    writer.commit().unwrap();
    assert_eq!(read(&pool).xattr_names("/").unwrap().len() as u64, stored);
    assert!(sandbox.number("cenote get -Hpo value used tank/vault") <= 1 << 20);
}

#[test]
fn flags_and_changes_through_a_mount_stop_a_writer() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    let chattr = |path: &str| {
        let ioctl = "fcntl.ioctl(os.open(sys.argv[1], 0), 0x40086602, bytes([0x10, 0, 0, 0]))";
        sandbox.run(&format!("python3 -c 'import fcntl, os, sys; {ioctl}' {path}"))
    };
    sandbox.run("mkdir m/fixed; touch m/frozen m/later m/gone");
    chattr("m/fixed");
    chattr("m/frozen");
    let pool = open(&sandbox);
    let mut writer = pool.write(&vault()).unwrap();
    let refusals = [
        writer.set_mode("/frozen", 0),
        writer.set_owner("/frozen", Some(1), None),
        writer.set_times("/frozen", None, Some(at(1))),
        writer.set_xattr("/frozen", "user.a", b""),
        writer.hard_link("/frozen", "/x"),
        writer.hard_link("/later", "/fixed/x"),
        writer.symlink("x", "/fixed/x"),
    ];
    assert_eq!(refusals.map(errno), [libc::EPERM; 7]);

    // A conflict at the commit leaves out every change.
    writer.symlink("x", "/link").unwrap();
    writer.set_mode("/later", 0).unwrap();
    chattr("m/later");
    assert_eq!(errno(writer.commit()), libc::EPERM);
    let mut writer = pool.write(&vault()).unwrap();
    writer.symlink("x", "/link").unwrap();
    writer.hard_link("/gone", "/kept").unwrap();
    sandbox.run("rm m/gone");
    assert_eq!(errno(writer.commit()), libc::ENOENT);
    assert_eq!(sandbox.run("ls m"), "fixed\nfrozen\nlater\n");

    pool.unmount(&vault().into()).unwrap();
    assert_eq!(sandbox.run("ls m"), "");
}
