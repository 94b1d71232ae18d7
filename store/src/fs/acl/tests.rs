use super::*;
use crate::block::{Compression, Contents, Encoding};
use crate::crypto::Seal;
use crate::device::memory::small_vdev;
use crate::format::inode::Attributes;
use crate::tree::{Limits, Tree};

const FILE: Ino = Ino(7);
const SHARED: &str = "u::7 u:4000:7 g::5 m::7 o::5";

/// Encodes entries such as `u:4000:6`, valid or not.
fn list(text: &str) -> Box<[u8]> {
    let entries = text.split_whitespace().flat_map(|entry| {
        let fields: Vec<_> = entry.split(':').collect();
        let tag = match (fields[0], fields[1]) {
            ("u", "") => Tag::Owner,
            ("u", _) => Tag::User,
            ("g", "") => Tag::OwningGroup,
            ("g", _) => Tag::Group,
            ("m", _) => Tag::Mask,
            _ => Tag::Other,
        };
        AclEntry { tag, id: fields[1].parse().unwrap_or(NO_ID), permissions: fields[2].parse().unwrap() }
            .encode()
    });
    VERSION.into_iter().chain(entries).collect()
}

fn empty_fs() -> Fs {
    let encoding = Encoding::new(Seal::PLAIN, Compression::Off);
    Fs::new(Tree::open(small_vdev(), None, encoding, Contents::DatasetNode, Limits::default()))
}

fn inode(file_type: FileType, mode: u32) -> Inode {
    Inode::new(file_type, Attributes::own(mode), 4096)
}

fn lists(fs: &Fs) -> [Option<Box<[u8]>>; 2] {
    [ACCESS_ACL, DEFAULT_ACL].map(|name| fs.xattr(FILE, name).unwrap())
}

#[test]
fn a_refused_list_changes_nothing() {
    let (mut fs, before) = (empty_fs(), inode(FileType::File, 0o600));
    let malformed = [
        "u::6 g::4",
        "g::4 u::6 o::0",
        "u::6 u::6 g::4 o::0",
        "u::6 u:1:4 g::4 o::0",
        "u::6 g::4 g:1:4 o::0",
        "u::6 g::4 m::4 m::4 o::0",
        "u::6 g::4 m::4 g:1:4 o::0",
        "u::8 g::4 o::0",
        "u::6 u:4294967295:4 g::4 m::4 o::0",
    ];
    let valid = list(SHARED);
    let altered = |at: usize| {
        let mut value = valid.clone();
        value[at] = 3;
        value
    };
    let mut refusal = |name, value: &[u8]| {
        let mut inode = before.clone();
        let errno = fs.set_acl(FILE, &mut inode, name, Some(value)).unwrap_err().errno();
        assert_eq!((&inode, fs.tree.edits()), (&before, 0));
        errno
    };
    for value in
        malformed.map(list).into_iter().chain([altered(0), altered(4), [&*valid, &[0]].concat().into()])
    {
        assert_eq!(refusal(ACCESS_ACL, &value), libc::EINVAL, "{value:?}");
    }
    assert_eq!(refusal(DEFAULT_ACL, &valid), libc::EACCES);
}

#[test]
fn the_mode_and_the_access_list_follow_each_other() {
    let (mut fs, mut file) = (empty_fs(), inode(FileType::File, 0o4600));
    fs.set_acl(FILE, &mut file, ACCESS_ACL, Some(&list(SHARED))).unwrap();
    assert_eq!((file.attributes.mode, lists(&fs)), (0o4775, [Some(list(SHARED)), None]));

    fs.chmod_acl(FILE, 0o640).unwrap();
    assert_eq!(lists(&fs), [Some(list("u::6 u:4000:7 g::5 m::4 o::0")), None]);

    fs.set_acl(FILE, &mut file, ACCESS_ACL, Some(&list("u::4 g::2 o::1"))).unwrap();
    assert_eq!((file.attributes.mode, lists(&fs)), (0o4421, [None, None]));

    for removal in [None, Some(&[][..]), Some(&VERSION[..])] {
        fs.set_acl(FILE, &mut file, ACCESS_ACL, Some(&list(SHARED))).unwrap();
        fs.set_acl(FILE, &mut file, ACCESS_ACL, removal).unwrap();
        assert_eq!((file.attributes.mode, lists(&fs)), (0o4775, [None, None]));
    }
}

#[test]
fn a_new_file_takes_the_default_list_or_else_the_umask() {
    let (minimal, narrowed) = ("u::7 g::7 o::0", "u::6 u:4000:7 g::5 m::6 o::4");
    for (default, file_type, asked, mode, expected) in [
        (None, FileType::File, 0o2666, 0o2600, [None, None]),
        (Some(SHARED), FileType::File, 0o666, 0o664, [Some(narrowed), None]),
        (Some(SHARED), FileType::Directory, 0o1777, 0o1775, [Some(SHARED), Some(SHARED)]),
        (Some(SHARED), FileType::Symlink, 0o777, 0o777, [None, None]),
        (Some(minimal), FileType::Directory, 0o777, 0o770, [None, Some(minimal)]),
    ] {
        let (mut fs, mut new) = (empty_fs(), inode(file_type, asked));
        let mut parent = inode(FileType::Directory, 0o700);
        fs.set_acl(Ino::ROOT, &mut parent, DEFAULT_ACL, default.map(list).as_deref()).unwrap();
        assert_eq!(parent.attributes.mode, 0o700);
        fs.inherit_acls(Ino::ROOT, FILE, &mut new, 0o077).unwrap();
        assert_eq!((new.attributes.mode, lists(&fs)), (mode, expected.map(|text| text.map(list))));
    }
}

#[test]
fn a_mode_that_stands_in_for_a_list_opens_the_file_to_nobody() {
    for (text, mode, expected) in [
        ("u::6 u:1:6 g::0 m::6 o::0", 0o660, 0o600),
        ("u::6 u:1:6 g::4 m::6 o::4", 0o2664, 0o2644),
        ("u::6 u:1:0 g::4 m::4 o::4", 0o644, 0o600),
        ("u::6 g::4 g:1:0 m::4 o::4", 0o644, 0o640),
        ("u::6 u:1:6 g::6 m::6 o::4", 0o640, 0o640),
        ("u::6 g::0 o::4", 0o604, 0o604),
        ("u::6", 0o664, 0o600),
    ] {
        assert_eq!(mode_without_acl(&list(text), mode), expected, "{text}");
    }
}
