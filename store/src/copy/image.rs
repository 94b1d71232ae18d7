//! Copying a raw image into a volume, and out of one.
//!
//! An image comes in as any file does, and takes the place of the old one once it is whole.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use super::import_batches::{self, Batches, Destination};
use super::{Copier, Notice, ends_in_slash, export, host};
use crate::device::{Source, Vdev};
use crate::format::inode::{Attributes, FileType, Inode};
use crate::format::volume::{IMAGE_NAME, VolumeSize};
use crate::fs::{DirEntry, Fs};
use crate::session::{Incoming, Step};
use crate::{Condition, Error, Result, format_size};

/// The formats that are often taken for raw images, each with the offset and the bytes of its magic number.
const FOREIGN_FORMATS: [(&str, u64, [u8; 4]); 4] = [
    ("qcow2", 0, *b"QFI\xfb"),
    ("VMDK", 0, *b"KDMV"),
    ("VHDX", 0, *b"vhdx"),
    ("VDI", 64, *b"\x7f\x10\xda\xbe"),
];

/// Where an image comes from.
pub(crate) enum Image<'a> {
    File(&'a Path, File),
    Stream(&'a mut dyn Read),
}

/// Refuses a path within a volume.
pub(crate) fn check_is_whole(path: &Path) -> Result<()> {
    if path.components().all(|part| part == Component::RootDir) { Ok(()) } else { Err(Error::NO_FILES) }
}

impl<'a> Image<'a> {
    /// Opens the one source. A symlink is followed, since disks are often named by one.
    pub(crate) fn open(vdev: &Vdev, sources: &'a [PathBuf]) -> Result<Self> {
        let [path] = sources else { return Err(Error::InvalidPath { reason: "a volume takes one image" }) };
        let refused = |cause: &dyn std::fmt::Display| {
            Error::refused(path.display(), format!("'{}': {cause}", path.display()))
        };
        let file = File::open(path).map_err(|error| refused(&Error::host(error)))?;
        let stat = rustix::fs::fstat(&file)?;
        if FileType::of_mode(stat.st_mode)? == FileType::Directory {
            Err(refused(&"it is a directory, and a volume takes one raw image"))
        } else if host::members(vdev).contains(&host::identity(&stat)) {
            Err(refused(&"it is the pool's own file"))
        } else {
            Ok(Self::File(path, file))
        }
    }

    /// The format that it seems to have, if that is not raw. A raw disk may start with any bytes, so this is only a guess.
    fn foreign_format(&self) -> Option<&'static str> {
        let Self::File(_, file) = self else { return None };
        FOREIGN_FORMATS.into_iter().find_map(|(name, offset, magic)| {
            let mut found = [0; 4];
            (file.read_exact_at(&mut found, offset).is_ok() && found == magic).then_some(name)
        })
    }

    /// Queues its contents, unless there are none, or more than `limit` bytes.
    fn queue(self, batches: &mut Batches<'_, '_>, limit: u64) -> Result<()> {
        let check = |bytes: u64| {
            let reason = format!("is {}, and the image is larger; raise it first", format_size(limit));
            match bytes {
                // This is what a pipe gives whose writer has failed.
                0 => Err(Error::InvalidPath { reason: "the image is empty" }),
                _ if bytes > limit => Err(Error::InvalidProperty { property: "volsize".into(), reason }),
                _ => Ok(()),
            }
        };
        let mut file = match self {
            Self::File(_, file) => file,
            Self::Stream(stream) => {
                return check(batches.add_stream(&mut stream.take(limit + 1))?.map_err(Error::host)?);
            }
        };
        let stat = rustix::fs::fstat(&file)?;
        match FileType::of_mode(stat.st_mode)? {
            FileType::File if stat.st_size > 0 => {
                check(stat.st_size as u64)?;
                batches.add_file(file, &stat)?.map(drop)
            }
            FileType::BlockDevice => {
                let bytes = file.seek(SeekFrom::End(0)).map_err(Error::host)?;
                check(bytes)?;
                batches.copy.progress.expect_bytes(bytes);
                batches.add_range(&Arc::new(Source::new(file)), 0..bytes)
            }
            _ => Image::Stream(&mut file).queue(batches, limit),
        }
    }
}

/// Replaces all of a volume. What lies beyond the end of the image then reads as zeros.
pub(crate) fn import_image(
    session: &mut dyn Destination,
    size: VolumeSize,
    image: Image<'_>,
    destination: &Path,
    copy: &mut Copier<'_>,
) -> Result<()> {
    check_is_whole(destination)?;
    if copy.no_clobber {
        return Err(Error::InvalidPath { reason: Condition::ImageClobbers.text() });
    }
    let path = if let Image::File(path, _) = image { path } else { Path::new("-") };
    if let Some(format) = image.foreign_format() {
        copy.warn(
            path,
            format!("it looks like a {format} image, and is copied as it is; a guest needs a raw one"),
        );
    }
    import_batches::run(session, copy, |batches| {
        batches.push(Step::Begin(Box::new(Incoming {
            path: path.into(),
            dirent: DirEntry::of_image(),
            inode: Inode::of_image(size, Attributes::own(0)),
            xattrs: Vec::new(),
            is_stream: false,
            links: None,
        })));
        image.queue(batches, size.bytes).map(|()| batches.end_file(Ok(size.bytes)))
    })
}

/// Writes a volume's image to a file or device, or under `name` into a directory.
pub(crate) fn export_image(
    fs: &Fs,
    threads: usize,
    (sources, name): (&[PathBuf], &str),
    destination: &Path,
    copy: &mut Copier<'_>,
) -> Result<()> {
    sources.iter().try_for_each(|source| check_is_whole(source))?;
    let is_directory = destination.is_dir() || ends_in_slash(destination);
    let destination = if is_directory { destination.join(name) } else { destination.into() };
    if destination.is_dir() {
        return Err(Error::InvalidPath { reason: "a directory is in the way of the image" });
    }
    // The user knows the image as the volume itself.
    let mut report = |mut notice: Notice| {
        let (Notice::Failed { path, .. } | Notice::Warning { path, .. }) = &mut notice;
        *path = "/".into();
        (copy.report)(notice);
    };
    let mut own = Copier { no_clobber: copy.no_clobber, ..Copier::new(copy.progress, &mut report) };
    export(fs, threads, &[IMAGE_NAME.into()], &destination, &mut own)
}
