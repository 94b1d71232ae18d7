//! Finishing what a command writes to the host.
//!
//! NFS and FUSE may report a failed write only at `close`, and only at the first. Dropping a
//! file would discard that report, so every file that has been written ends here.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;

/// With the default of 64 KiB, the two ends of a pipe spend their time waking each other.
const PIPE_BYTES: usize = 1 << 20;

/// A standard stream without the library's buffer, which would copy every byte once more.
pub fn unbuffered(stream: impl AsFd) -> io::Result<File> {
    // It fails if this is no pipe, or the system allows less.
    let _ = rustix::pipe::fcntl_setpipe_size(&stream, PIPE_BYTES);
    Ok(stream.as_fd().try_clone_to_owned()?.into())
}

pub fn close(file: File) -> io::Result<()> {
    Ok(nix::unistd::close(file)?)
}

/// Closes a file once its contents are on stable storage. A pipe or a terminal has none.
pub fn sync_and_close(file: File) -> io::Result<()> {
    let file_type = file.metadata()?.file_type();
    if file_type.is_file() || file_type.is_block_device() {
        file.sync_all()?;
    }
    close(file)
}

/// Another descriptor for standard output, without a buffer. All that was printed before is written first.
pub fn stdout() -> io::Result<File> {
    io::stdout().flush()?;
    Ok(io::stdout().as_fd().try_clone_to_owned()?.into())
}

/// Prints something that must not be lost, such as a key.
pub fn print_durably(bytes: &[u8]) -> io::Result<()> {
    let mut out = stdout()?;
    out.write_all(bytes)?;
    sync_and_close(out)
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Puts the arrival or removal of a name on stable storage.
pub fn sync_name(path: &Path) -> io::Result<()> {
    File::open(parent(path))?.sync_all()
}

/// Makes a directory and its missing parents, durably.
pub fn create_directory(path: &Path) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|path| !Path::new(".").join(path).exists()).collect();
    fs::create_dir_all(path)?;
    missing.into_iter().try_for_each(sync_name)
}

/// Makes or replaces a file, durably. A failure leaves the old file whole.
/// As with a shell's redirection, a symbolic link is followed and a file keeps its mode.
pub fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let old = path.metadata().ok();
    if old.as_ref().map_or(path.is_symlink(), |old| !old.is_file()) {
        // A device, a pipe or a dangling link has no contents to keep, and must stay what it is.
        let mut file = File::create(path)?;
        return file.write_all(contents).and_then(|()| sync_and_close(file));
    }
    let path = path.canonicalize().unwrap_or(path.into());
    let draft =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(parent(&path));
    let (mut file, draft) = draft?.into_parts();
    old.map_or(Ok(()), |old| file.set_permissions(old.permissions()))?;
    file.write_all(contents)?;
    sync_and_close(file)?;
    draft.persist(&path)?;
    sync_name(&path)
}
