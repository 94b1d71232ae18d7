//! A file system in one tree: inodes, directories, records and attributes.
//!
//! Nothing here accounts for space. The owner drains the tree's changes after
//! each call, and each call is bounded: removing a large file takes many.

mod acl;
mod census;
mod contents;
mod data;
mod file_type;
mod flags;
mod image;
mod namespace;
mod orphans;
mod path;
mod removal;
mod staged;
mod trail;

use std::ops::Range;
use std::sync::OnceLock;

pub(crate) use contents::parts;

use parking_lot::Mutex;

pub(crate) use acl::{ACCESS_ACL, DEFAULT_ACL, acl_in_step, is_acl, mode_without_acl};
pub(crate) use flags::PROTECTIVE_FLAGS;
pub(crate) use path::{DirEntry, Follow, check_depth};
pub(crate) use removal::Removal;
pub(crate) use staged::{Batch, Preread, Staged, is_inline};
use trail::Trail;

use self::census::Census;
use crate::crypto::NameHasher;
use crate::format::ids::Ino;
use crate::format::inode::{
    Attributes, Entry, FileType, Inode, Kind, MAX_NAME_BYTES, MAX_XATTR_BYTES, Timestamp, is_file_name,
    new_generation,
};
use crate::format::node::Key;
use crate::format::wire::ensure;
use crate::format::{Malformed, Wire};
use crate::tree::{Named, Names, Tree, Value};
use crate::user::UserIds;
use crate::{Error, Result};

/// An extended attribute's name and bytes.
pub(crate) type Xattr = (Box<[u8]>, Box<[u8]>);

pub(crate) struct Fs {
    pub tree: Tree,
    hasher: NameHasher,
    /// The next inode number, once one has been handed out.
    next_ino: Option<Ino>,
    /// The generation of the inodes that it makes. One `Fs` never hands out a number twice.
    generation: u32,
    census: Census,
    trail: Mutex<Trail>,
    /// Whether any file has had flags, once that has been looked up.
    uses_flags: OnceLock<bool>,
}

impl Attributes {
    /// The attributes of a file that this process makes now.
    pub(crate) fn own(mode: u32) -> Self {
        let UserIds { uid, gid } = UserIds::own();
        Self::of(mode, uid, gid)
    }

    /// The attributes of a file that is made now for the given user and group.
    pub(crate) fn of(mode: u32, uid: u32, gid: u32) -> Self {
        let now = Timestamp::for_files();
        Self { mode, uid, gid, accessed: now, modified: now }
    }
}

impl Inode {
    /// An empty inode that nothing names yet.
    pub(crate) fn new(file_type: FileType, attributes: Attributes, record_bytes: u32) -> Self {
        Self {
            file_type,
            attributes,
            changed: Timestamp::for_files(),
            links: u32::from(file_type == FileType::Directory),
            first_link: None,
            size: 0,
            allocated_bytes: 0,
            record_bytes,
            device_major: 0,
            device_minor: 0,
        }
    }

    pub(crate) fn touch(&mut self) {
        self.changed = Timestamp::for_files();
        self.attributes.modified = self.changed;
    }
}

/// Refuses an extended attribute that is too long to be stored.
pub(crate) fn check_xattr((name, value): &Xattr) -> Result<()> {
    match (1..=MAX_NAME_BYTES).contains(&name.len()) && value.len() <= MAX_XATTR_BYTES {
        true => Ok(()),
        false => Err(rustix::io::Errno::RANGE.into()),
    }
}

/// Refuses a name outside the namespaces that ext4 has. The kernel guards only those.
pub(crate) fn check_namespace(name: &[u8]) -> Result<()> {
    match [&b"user."[..], b"trusted.", b"security."].iter().find_map(|prefix| name.strip_prefix(*prefix)) {
        Some([]) => Err(rustix::io::Errno::INVAL.into()),
        None if !is_acl(name) => Err(rustix::io::Errno::NOTSUP.into()),
        _ => Ok(()),
    }
}

/// Sorts names as their directory will, so that adding many touches each leaf once.
pub(crate) fn entry_order(hasher: &NameHasher, directory: Ino, name: &[u8]) -> u64 {
    Names::<Entry>::new(Kind::Entry.of(directory), hasher.clone()).bucket(name)
}

/// Every key of one inode.
pub(crate) fn keys_of(ino: Ino) -> Range<Key> {
    Key::object(ino.0)
}

impl Fs {
    pub(crate) fn new(tree: Tree) -> Self {
        Self {
            hasher: tree.encoding().seal.name_hasher(),
            tree,
            next_ino: None,
            generation: new_generation(),
            census: Census::START,
            trail: Mutex::default(),
            uses_flags: OnceLock::new(),
        }
    }

    /// A copy to try changes on, which must never be stored.
    pub(crate) fn fork(&self) -> Self {
        Self {
            tree: self.tree.fork(),
            hasher: self.hasher.clone(),
            trail: Mutex::default(),
            uses_flags: self.uses_flags.clone(),
            ..*self
        }
    }

    /// Gives an empty tree its root directory, which belongs to `owner`, or else to this process's user.
    pub(crate) fn format(&mut self, record_bytes: u32, owner: Option<UserIds>) -> Result<()> {
        let UserIds { uid, gid } = owner.unwrap_or_else(UserIds::own);
        let attributes = Attributes::of(0o755, uid, gid);
        let root = Inode { links: 2, ..Inode::new(FileType::Directory, attributes, record_bytes) };
        self.next_ino = Some(Ino(Ino::ROOT.0 + 1));
        self.put_inode(Ino::ROOT, &root)
    }

    /// The lowest inode number that has never been used.
    pub(crate) fn next_ino(&self) -> Result<Ino> {
        match self.next_ino {
            Some(ino) => Ok(ino),
            None => Ok(self.tree.get_as(Kind::Inode.of(Ino(0)))?.ok_or(Malformed("inode counter"))?),
        }
    }

    /// Gives a new inode its generation, and returns its number.
    pub(crate) fn allocate_ino(&mut self, inode: &mut Inode) -> Result<Ino> {
        let ino = self.next_ino()?;
        inode.set_generation(self.generation);
        self.next_ino = Some(Ino(ino.0 + 1));
        Ok(ino)
    }

    /// Uses no inode number below `first`, and has [`Self::sync`] store the counter even if it is unchanged.
    pub(crate) fn skip_inos(&mut self, first: Ino) -> Result<()> {
        self.next_ino = Some(self.next_ino()?.max(first));
        Ok(())
    }

    /// Stores the counter of inode numbers, which is otherwise kept in memory.
    pub(crate) fn sync(&mut self) -> Result<()> {
        if let Some(next) = self.next_ino {
            self.tree.put(Kind::Inode.of(Ino(0)), &next)?;
            self.next_ino = None;
        }
        Ok(())
    }

    pub(crate) fn try_inode(&self, ino: Ino) -> Result<Option<Inode>> {
        self.tree.get_as(Kind::Inode.of(ino))
    }

    /// An inode that something in the tree refers to.
    pub(crate) fn inode(&self, ino: Ino) -> Result<Inode> {
        Ok(self.try_inode(ino)?.ok_or(Malformed("reference to an inode"))?)
    }

    /// An inode that had a name when its number was learnt, and may have lost it since.
    pub(crate) fn named_inode(&self, ino: Ino) -> Result<Inode> {
        self.try_inode(ino)?
            .filter(|inode| inode.first_link.is_some() || ino == Ino::ROOT)
            .ok_or(Error::NotFound)
    }

    pub(crate) fn put_inode(&mut self, ino: Ino, inode: &Inode) -> Result<()> {
        if self.tree.insert(Kind::Inode.of(ino), Value::Bytes(inode.encode().into()))?.is_none() {
            self.census.note(ino, 1);
        }
        Ok(())
    }

    /// Removes an inode's own item, and none of its others.
    pub(crate) fn remove_inode(&mut self, ino: Ino) -> Result<()> {
        if self.tree.remove(Kind::Inode.of(ino))?.is_some() {
            self.census.note(ino, -1);
        }
        Ok(())
    }

    pub(crate) fn update_inode(&mut self, ino: Ino, change: impl FnOnce(&mut Inode)) -> Result<()> {
        let mut inode = self.inode(ino)?;
        change(&mut inode);
        self.put_inode(ino, &inode)
    }

    pub(crate) fn directory(&self, ino: Ino) -> Names<Entry> {
        Names::new(Kind::Entry.of(ino), self.hasher.clone())
    }

    pub(crate) fn entry_order(&self, directory: Ino, name: &[u8]) -> u64 {
        entry_order(&self.hasher, directory, name)
    }

    pub(crate) fn lookup(&self, directory: Ino, name: &[u8]) -> Result<Option<Entry>> {
        self.directory(directory).get(&self.tree, name)
    }

    /// A directory's entries from index `from` on. Their names are safe to give the host.
    pub(crate) fn entries(
        &self,
        directory: Ino,
        from: u64,
    ) -> impl Iterator<Item = Result<Named<Entry>>> + use<'_> {
        self.directory(directory).from(&self.tree, from).map(|entry| {
            let entry = entry?;
            ensure(is_file_name(&entry.name), "file name")?;
            Ok(entry)
        })
    }

    pub(crate) fn xattr_names(&self, ino: Ino) -> Names<Box<[u8]>> {
        Names::new(Kind::Xattr.of(ino), self.hasher.clone())
    }

    pub(crate) fn xattrs(&self, ino: Ino) -> Result<Vec<Xattr>> {
        self.xattr_names(ino)
            .all(&self.tree)
            .map(|xattr| xattr.map(|xattr| (xattr.name, xattr.value)))
            .collect()
    }

    pub(crate) fn xattr(&self, ino: Ino, name: &[u8]) -> Result<Option<Box<[u8]>>> {
        self.xattr_names(ino).get(&self.tree, name)
    }

    /// An extended attribute as a program sees it: an access list agrees with the file's mode.
    pub(crate) fn visible_xattr(&self, ino: Ino, name: &[u8]) -> Result<Option<Box<[u8]>>> {
        Ok(match self.xattr(ino, name)? {
            Some(list) if name == ACCESS_ACL => Some(acl_in_step(&list, self.inode(ino)?.attributes.mode)),
            value => value,
        })
    }

    pub(crate) fn remove_xattr(&mut self, ino: Ino, name: &[u8]) -> Result<()> {
        self.xattr_names(ino).remove(&mut self.tree, name).map(drop)
    }

    pub(crate) fn set_xattr(&mut self, ino: Ino, (name, value): &Xattr) -> Result<()> {
        self.xattr_names(ino).set(&mut self.tree, name, value).map(drop)
    }
}
