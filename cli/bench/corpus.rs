//! Real data to compress and deduplicate: the user's, or what this machine has.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use cenote_store::format_size;

use super::measure;
use super::scratch::{Scratch, about};

/// The directory of the scratch space that holds the disk images.
pub const IMAGES: &str = "images";

const SOURCE_TREES: [&str; 3] = ["/usr/include", "/usr/lib/python3", "/usr/share/doc"];
const BINARIES: &str = "/usr/bin";

/// The lengths of the regular files at and beneath `path`, each rounded up to whole blocks.
fn bytes_beneath(path: &Path) -> io::Result<u64> {
    let metadata = path.symlink_metadata().map_err(about(path))?;
    if !metadata.is_dir() {
        return Ok(if metadata.is_file() { metadata.len().next_multiple_of(4096) } else { 0 });
    }
    path.read_dir().map_err(about(path))?.map(|entry| bytes_beneath(&entry?.path())).sum()
}

/// A tool of e2fsprogs, which is often not on a user's path.
fn tool(name: &str) -> Command {
    let installed = Path::new("/sbin").join(name);
    Command::new(if installed.exists() { installed } else { name.into() })
}

/// Makes an ext4 image of `tree`, and a later version of it that has gained a program.
fn make_images(tree: &Path, directory: &Path) -> io::Result<()> {
    let ([old, new], program) =
        (["old.img", "new.img"].map(|name| directory.join(name)), std::env::current_exe()?);
    fs::create_dir(directory)?;
    File::create(&old)?.set_len((bytes_beneath(tree)? + bytes_beneath(&program)?) * 3 / 2 + (32 << 20))?;
    measure::output(tool("mke2fs").args(["-q", "-t", "ext4", "-b", "4096", "-d"]).args([tree, &old]))?;
    fs::copy(&old, &new)?;
    let request = format!("write \"{}\" added", program.display());
    measure::output(tool("debugfs").args(["-w", "-R", &request]).arg(&new)).map(drop)
}

/// The files and trees to store, and a description of them.
pub fn gather(given: &[PathBuf], home: &Scratch) -> io::Result<(Vec<PathBuf>, String)> {
    let (mut paths, mut remark) = (given.to_vec(), String::new());
    if paths.is_empty() {
        let tree = SOURCE_TREES.into_iter().map(Path::new).find(|tree| tree.is_dir());
        let tree =
            tree.ok_or_else(|| io::Error::other("no source tree was found; name one with --corpus"))?;
        paths.extend([tree.into(), BINARIES.into()]);
        match make_images(tree, &home.join(IMAGES)) {
            Ok(()) => paths.push(home.join(IMAGES)),
            Err(error) => remark = format!("; no disk images, since {error}"),
        }
    }
    let describe = |path: &PathBuf| {
        let name = if *path == home.join(IMAGES) { Path::new("two versions of an ext4 image") } else { path };
        Ok(format!("{} ({})", name.display(), format_size(bytes_beneath(path)?)))
    };
    let parts = paths.iter().map(describe).collect::<io::Result<Vec<_>>>()?;
    Ok((paths, parts.join(", ") + &remark))
}
