//! Changes to files: chosen at random, made to the model, and made to a dataset.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::rc::Rc;

use fastrand::Rng;

use crate::{Copier, Error, FileType, FileWriter, Progress, Reader, Result, Writer};

/// The contents of a file.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Bytes(Rc<Vec<u8>>);

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} bytes, crc {:08x}>", self.0.len(), crc32fast::hash(&self.0))
    }
}

impl Bytes {
    /// Runs of noise, of one byte and of zeros, so that records are stored in every way.
    /// Some records are from a small stock, so that they recur.
    fn random(rng: &mut Rng, most: usize) -> Self {
        let mut bytes = vec![0; random_length(rng, most)];
        for run in bytes.chunks_mut(rng.usize(2000..12_000)) {
            match rng.u32(..6) {
                0 => {}
                1 => run.fill(rng.u8(..)),
                _ => rng.fill(run),
            }
        }
        let stocked = rng.u32(..4);
        for record in bytes.chunks_mut(4096) {
            if rng.u32(..4) < stocked {
                Rng::with_seed(rng.u64(..6)).fill(record);
            }
        }
        Self(Rc::new(bytes))
    }
}

fn random_length(rng: &mut Rng, most: usize) -> usize {
    match rng.u32(..4) {
        0 => rng.usize(..300),
        1 => (rng.usize(..4) * 4096 + rng.usize(..3)).saturating_sub(1),
        _ => rng.usize(..most),
    }
}

/// Each path, with its contents unless it is a directory.
pub(super) type Files = BTreeMap<String, Option<Bytes>>;

/// Whether a path or dataset name is `top`, or lies beneath it.
pub(super) fn is_within(name: &str, top: &str) -> bool {
    name.strip_prefix(top).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub(super) fn parent(name: &str) -> &str {
    name.rsplit_once('/').map_or("", |(parent, _)| parent)
}

/// Renames `from`, and all beneath it.
pub(super) fn move_keys<T>(map: &mut BTreeMap<String, T>, from: &str, to: &str) {
    let moved: Vec<_> = map.extract_if(.., |name, _| is_within(name, from)).collect();
    map.extend(moved.into_iter().map(|(name, value)| (name.replacen(from, to, 1), value)));
}

fn store_error(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(Error::host)
}

/// Reads every file.
pub(super) fn read_all(reader: &Reader) -> Result<Files> {
    let (mut files, mut due) = (Files::new(), vec![String::new()]);
    while let Some(directory) = due.pop() {
        for entry in reader.read_dir(&directory)? {
            let entry = entry?;
            let path = format!("{directory}/{}", entry.name.display());
            if entry.file_type == FileType::Directory {
                files.insert(path.clone(), None);
                due.push(path);
            } else {
                let mut bytes = Vec::with_capacity(16 << 10);
                reader.open(&path)?.read_to_end(&mut bytes).map_err(store_error)?;
                files.insert(path, Some(Bytes(Rc::new(bytes))));
            }
        }
    }
    Ok(files)
}

#[derive(Clone, Debug)]
pub(super) enum Edit {
    Create(String, Bytes),
    Stream(String, Bytes),
    Overwrite(String, usize, Bytes),
    Truncate(String, usize),
    MakeDirectory(String),
    Rename(String, String),
    Remove(String),
    RemoveAll(String),
}

impl Edit {
    pub(super) fn random(rng: &mut Rng, files: &Files, most_bytes: usize) -> Self {
        let directories: Vec<_> = files.iter().filter(|(_, bytes)| bytes.is_none()).collect();
        let directory = rng.choice(directories).filter(|_| rng.bool()).map_or("", |(path, _)| path);
        let new = format!("{directory}/{}", rng.char('a'..='f'));
        let old = rng.choice(files.keys()).unwrap_or(&new).clone();
        match rng.u32(..16) {
            0..3 => Self::Create(new, Bytes::random(rng, most_bytes)),
            3..6 => Self::Stream(new, Bytes::random(rng, most_bytes)),
            6..8 => Self::Overwrite(old, random_length(rng, most_bytes), Bytes::random(rng, 9000)),
            8 => Self::Truncate(old, random_length(rng, most_bytes)),
            9..11 => Self::MakeDirectory(new),
            11..13 => Self::Rename(old, new),
            13..15 => Self::Remove(old),
            _ => Self::RemoveAll(old),
        }
    }

    pub(super) fn is_removal(&self) -> bool {
        matches!(self, Self::Remove(_) | Self::RemoveAll(_))
    }

    /// Whether it takes several calls, so that a failure can leave it half made.
    pub(super) fn is_piecemeal(&self) -> bool {
        matches!(self, Self::Create(..) | Self::Overwrite(..))
    }

    /// Changes the model. `None`, with nothing changed, if the store must refuse.
    pub(super) fn predict(&self, files: &mut Files) -> Option<()> {
        let is_directory = |files: &Files, path: &str| path.is_empty() || files.get(path) == Some(&None);
        match self {
            Self::Create(path, bytes) | Self::Stream(path, bytes) => {
                (is_directory(files, parent(path)) && !is_directory(files, path)).then_some(())?;
                files.insert(path.clone(), Some(bytes.clone()));
            }
            Self::Overwrite(path, offset, Bytes(new)) => {
                let bytes = Rc::make_mut(&mut files.get_mut(path)?.as_mut()?.0);
                if !new.is_empty() {
                    bytes.resize(bytes.len().max(offset + new.len()), 0);
                    bytes[*offset..][..new.len()].copy_from_slice(new);
                }
            }
            Self::Truncate(path, size) => {
                Rc::make_mut(&mut files.get_mut(path)?.as_mut()?.0).resize(*size, 0)
            }
            Self::MakeDirectory(path) => {
                (is_directory(files, parent(path)) && !files.contains_key(path)).then_some(())?;
                files.insert(path.clone(), None);
            }
            Self::Rename(from, to) if from == to => drop(files.get(from)?),
            Self::Rename(from, to) => {
                let moved = files.get(from)?;
                let is_alike = files.get(to).is_none_or(|old| old.is_some() == moved.is_some());
                let is_empty = !files.keys().any(|path| parent(path) == to);
                (is_alike && is_empty && is_directory(files, parent(to)) && !is_within(to, from))
                    .then_some(())?;
                move_keys(files, from, to);
            }
            Self::Remove(path) => {
                files.get(path)?.as_ref()?;
                files.remove(path);
            }
            Self::RemoveAll(top) => {
                files.get(top)?;
                files.retain(|path, _| !is_within(path, top));
            }
        }
        Some(())
    }

    pub(super) fn run(&self, writer: &mut Writer) -> Result<()> {
        let write_at = |mut file: FileWriter<'_>, offset: usize, bytes: &Bytes| {
            file.seek(SeekFrom::Start(offset as u64))?;
            file.write_all(&bytes.0).and_then(|()| file.flush())
        };
        match self {
            Self::Create(path, bytes) => write_at(writer.create(path)?, 0, bytes).map_err(store_error),
            Self::Stream(path, bytes) => {
                let (progress, report) = (&Progress::default(), &mut |_| {});
                let mut copy = Copier { recursive: false, no_clobber: false, progress, report };
                writer.copy_from_stream(&mut bytes.0.as_slice(), path, &mut copy)
            }
            Self::Overwrite(path, at, bytes) => write_at(writer.open(path)?, *at, bytes).map_err(store_error),
            Self::Truncate(path, size) => writer.open(path)?.set_len(*size as u64),
            Self::MakeDirectory(path) => writer.create_dir(path),
            Self::Rename(from, to) => writer.rename(from, to),
            Self::Remove(path) => writer.remove(path),
            Self::RemoveAll(path) => writer.remove_all(path),
        }
    }
}
