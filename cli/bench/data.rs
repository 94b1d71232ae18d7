//! The data that benchmarks copy: making it, checking it, and moving it in and out of the page cache.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use fastrand::Rng;
use rustix::fs::Advice;

use super::measure::check_interrupt;
use super::scratch::about;

const CHUNK_BYTES: u64 = 1 << 20;
const FILES_PER_DIRECTORY: u64 = 64;
const DIRECTORIES_PER_GROUP: u64 = 32;
const MEDIAN_FILE_BYTES: f64 = 2.4 * 1024.0;
/// For a sigma of 1, the median times the square root of e.
pub const MEAN_FILE_BYTES: u64 = (MEDIAN_FILE_BYTES * 1.6487) as u64;

/// The room that a file of [`write_tree`] takes on average, in 4 KiB blocks and with its inode.
pub const ROOM_PER_SMALL_FILE: u64 = 7 << 10;

/// Writes a file that neither compresses nor repeats.
pub fn write_file(path: &Path, bytes: u64, rng: &mut Rng) -> io::Result<()> {
    let mut file = File::create(path).map_err(about(path))?;
    let mut buffer = vec![0; bytes.min(CHUNK_BYTES) as usize];
    for offset in (0..bytes).step_by(CHUNK_BYTES as usize) {
        check_interrupt()?;
        let chunk = &mut buffer[..(bytes - offset).min(CHUNK_BYTES) as usize];
        rng.fill(chunk);
        file.write_all(chunk).map_err(about(path))?;
    }
    Ok(())
}

/// Log-normal with a sigma of 1, by the Box-Muller transform.
fn small_file_bytes(rng: &mut Rng) -> u64 {
    let normal = (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos();
    (MEDIAN_FILE_BYTES * normal.exp()).ceil() as u64
}

/// Where [`write_tree`] puts a file, below its root.
pub fn tree_path(index: u64) -> String {
    let directory = index / FILES_PER_DIRECTORY;
    format!("group-{}/directory-{directory}/file-{index}", directory / DIRECTORIES_PER_GROUP)
}

/// Writes a tree of small files, and returns the sum of their lengths.
pub fn write_tree(root: &Path, files: u64, rng: &mut Rng) -> io::Result<u64> {
    let mut total = 0;
    for index in 0..files {
        let path = root.join(tree_path(index));
        if let Some(directory) = path.parent().filter(|_| index % FILES_PER_DIRECTORY == 0) {
            fs::create_dir_all(directory).map_err(about(directory))?;
        }
        let bytes = small_file_bytes(rng);
        write_file(&path, bytes, rng)?;
        total += bytes;
    }
    Ok(total)
}

/// Fails unless `copy` has the names and bytes of `original`, a file or a tree.
pub fn verify(original: &Path, copy: &Path) -> io::Result<()> {
    let differs = || Err(io::Error::other(format!("'{}' differs from its source", copy.display())));
    let metadata = original.metadata()?;
    if metadata.is_dir() {
        let mut entries = 0;
        for entry in original.read_dir()? {
            let entry = entry?;
            verify(&entry.path(), &copy.join(entry.file_name()))?;
            entries += 1;
        }
        return if copy.read_dir().map_err(about(copy))?.count() == entries { Ok(()) } else { differs() };
    }
    let (mut expected, mut actual) = (File::open(original)?, File::open(copy).map_err(about(copy))?);
    let bytes = metadata.len();
    if actual.metadata()?.len() != bytes {
        return differs();
    }
    let [mut left, mut right] = [(); 2].map(|()| vec![0; bytes.min(CHUNK_BYTES) as usize]);
    for offset in (0..bytes).step_by(CHUNK_BYTES as usize) {
        check_interrupt()?;
        let length = (bytes - offset).min(CHUNK_BYTES) as usize;
        expected.read_exact(&mut left[..length])?;
        actual.read_exact(&mut right[..length])?;
        if left[..length] != right[..length] {
            return differs();
        }
    }
    Ok(())
}

/// Drops the clean pages of a file or tree from the page cache. Inodes and directories stay.
pub fn evict(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return path.read_dir()?.try_for_each(|entry| evict(&entry?.path()));
    }
    Ok(rustix::fs::fadvise(File::open(path)?, 0, None, Advice::DontNeed)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_files_have_the_stated_median() {
        let mut rng = Rng::with_seed(1);
        let mut sizes: Vec<_> = (0..20_000).map(|_| small_file_bytes(&mut rng)).collect();
        sizes.sort_unstable();
        assert!((2350..2560).contains(&sizes[10_000]), "{}", sizes[10_000]);
    }

    #[test]
    fn verify_notices_a_changed_byte_and_a_missing_or_extra_file() {
        let directory = tempfile::tempdir().unwrap();
        let [original, copy] = ["original", "copy"].map(|name| directory.path().join(name));
        for root in [&original, &copy] {
            write_tree(root, 70, &mut Rng::with_seed(2)).unwrap();
        }
        verify(&original, &copy).unwrap();

        let victim = copy.join(tree_path(69));
        let mut bytes = fs::read(&victim).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(&victim, bytes).unwrap();
        verify(&original, &copy).unwrap_err();

        fs::remove_file(victim).unwrap();
        verify(&original, &copy).unwrap_err();
        verify(&copy, &original).unwrap_err();
    }
}
