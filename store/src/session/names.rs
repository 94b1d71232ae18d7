//! Giving and taking names on a writer's behalf, so that a mount of the dataset learns of it.

use crate::engine::{Head, State};
use crate::format::ids::Ino;
use crate::format::inode::{FileType, Inode};
use crate::fs::{DirEntry, Fs};
use crate::{Error, Result};

/// One change to the names of a file system.
#[derive(Clone, Debug)]
pub(super) enum NameChange {
    /// Names an inode, in the place of any file that has the name.
    Link {
        dirent: DirEntry,
        ino: Ino,
    },
    /// Gives a file one more name, which no file may have.
    HardLink {
        dirent: DirEntry,
        ino: Ino,
    },
    /// Removes a name. A directory that is not empty is refused, unless `is_forced`.
    Unlink {
        dirent: DirEntry,
        is_forced: bool,
    },
    Rename {
        from: DirEntry,
        to: DirEntry,
    },
}

/// What a change has done.
#[derive(Default)]
pub(super) struct Effects {
    /// Names, with the inodes that they no longer stand for.
    vacated: Vec<(DirEntry, Ino)>,
    /// Directories and files whose attributes have changed.
    touched: Vec<Ino>,
    named: Option<Ino>,
    orphaned: Option<Ino>,
}

impl NameChange {
    /// Makes the change, or refuses it before anything has been touched.
    pub(super) fn make(&self, fs: &mut Fs) -> Result<Effects> {
        let occupant = |fs: &Fs, dirent: &DirEntry| {
            Ok::<_, Error>(
                fs.lookup(dirent.directory, &dirent.name)?.map(|entry| (dirent.clone(), entry.ino)),
            )
        };
        let mut effects = Effects::default();
        match self {
            Self::Link { dirent, .. } | Self::HardLink { dirent, .. } | Self::Unlink { dirent, .. } => {
                fs.check_may_change_name(dirent)?
            }
            Self::Rename { from, to } => {
                [from, to].into_iter().try_for_each(|it| fs.check_may_change_name(it))?
            }
        }
        match self {
            Self::Link { dirent, ino } => {
                let inode = fs.try_inode(*ino)?.ok_or(Error::NotFound)?;
                fs.named_inode(dirent.directory)?;
                match fs.occupant(dirent, inode.file_type)? {
                    Some(same) if same.ino == *ino => return Ok(effects),
                    Some(_) if inode.file_type == FileType::Directory => return Err(Error::Exists),
                    Some(old) => {
                        (effects.vacated, effects.orphaned) =
                            (vec![(dirent.clone(), old.ino)], fs.unlink(dirent)?)
                    }
                    None => {}
                }
                fs.link(dirent, *ino, inode)?;
                fs.remove_orphan(*ino)?;
                (effects.touched, effects.named) = (vec![dirent.directory, *ino], Some(*ino));
            }
            Self::HardLink { dirent, ino } => {
                let inode = fs.named_inode(*ino)?;
                fs.check_unprotected(*ino)?;
                if inode.file_type == FileType::Directory {
                    return Err(Error::IsADirectory);
                } else if occupant(fs, dirent)?.is_some() {
                    return Err(Error::Exists);
                }
                fs.link(dirent, *ino, inode)?;
                effects.touched = vec![dirent.directory, *ino];
            }
            Self::Unlink { dirent, is_forced } => {
                let entry = fs.lookup(dirent.directory, &dirent.name)?.ok_or(Error::NotFound)?;
                if !is_forced {
                    fs.check_empty(entry)?;
                }
                (effects.vacated, effects.touched) =
                    (vec![(dirent.clone(), entry.ino)], vec![dirent.directory]);
                effects.orphaned = fs.unlink(dirent)?;
            }
            Self::Rename { from, to } => {
                effects.vacated = occupant(fs, from)?.into_iter().chain(occupant(fs, to)?).collect();
                (effects.touched, effects.orphaned) =
                    (vec![from.directory, to.directory], fs.rename(from, to)?);
            }
        }
        effects.orphaned.map_or(Ok(()), |ino| fs.add_orphan(ino)).map(|()| effects)
    }

    /// Makes the change in an open dataset.
    pub(super) fn apply(&self, head: &Head, state: &mut State) -> Result<()> {
        let Effects { vacated, touched, named, orphaned } = state.edit(|fs| self.make(fs))?;
        let mut inodes = head.inodes.lock();
        if head.is_mounted() {
            vacated.iter().for_each(|(dirent, ino)| inodes.expire_name(dirent, *ino));
            for ino in touched {
                // The kernel has never heard of a file that is only now being given its first name.
                if Some(ino) != named || !inodes.is_orphan(ino) {
                    inodes.expire_attributes(ino);
                }
            }
        }
        named.into_iter().for_each(|ino| inodes.adopt(ino));
        orphaned.into_iter().for_each(|ino| inodes.orphan(ino));
        Ok(())
    }
}

/// Adds an inode without a name, which stays until the caller has named or released it.
/// `prepare` may change it first, and give it extended attributes.
pub(super) fn create_orphan(
    head: &Head,
    state: &mut State,
    mut inode: Inode,
    prepare: impl FnOnce(&mut Fs, Ino, &mut Inode) -> Result<()>,
) -> Result<Ino> {
    let ino = state.edit(|fs| {
        let ino = fs.allocate_ino(&mut inode)?;
        prepare(fs, ino, &mut inode)?;
        fs.put_inode(ino, &inode)?;
        fs.add_orphan(ino)?;
        fs.sync().map(|()| ino)
    })?;
    let mut inodes = head.inodes.lock();
    inodes.hold(ino);
    inodes.orphan(ino);
    Ok(ino)
}
