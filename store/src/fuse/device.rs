//! Attaching a FUSE file system to a directory, and taking it off again.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::fs::{AtFlags, CWD, StatVfsMountFlags, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::process::{getgid, getuid};

use super::options::KernelOptions;
use super::table::MountPoint;
use crate::dataset::mounting::StoredOptions;
use crate::{Condition, Error, Name, Result};

const DEVICE: &str = "/dev/fuse";
/// The set-user-ID program that mounts and unmounts for users other than root.
const HELPER: &str = "fusermount3";

fn unavailable(kind: io::ErrorKind, reason: impl std::fmt::Display) -> Error {
    Error::host(io::Error::new(kind, format!("FUSE is not available: {reason}")))
}

/// Mounts `name` on a canonical directory, or a volume on a file. Programs that use it wait until the returned device is served.
pub(crate) fn mount(name: &Name, directory: &Path, options: &KernelOptions) -> Result<(OwnedFd, MountPoint)> {
    let opened = File::options().read(true).write(true).open(DEVICE).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => unavailable(
            error.kind(),
            format_args!("there is no {DEVICE}; load the fuse module, or give the container that device"),
        ),
        kind => unavailable(kind, format_args!("cannot open {DEVICE}: {}", Error::host(error))),
    })?;
    let device = match mount_device(name, directory, options, opened.as_fd()) {
        Err(Errno::PERM) => mount_by_helper(name, directory, options)?,
        Err(errno) => {
            return Err(unavailable(
                errno.kind(),
                format_args!("the kernel refuses to mount {DEVICE}: {}", Error::from(errno)),
            ));
        }
        Ok(()) => opened.into(),
    };
    let point = MountPoint::just_made(name, directory)?;
    // The kernel then reads a batch of records at a time, and not one. Only root may, and nothing depends on it.
    let (major, minor) = (rustix::fs::major(point.device), rustix::fs::minor(point.device));
    let _ = std::fs::write(format!("/sys/class/bdi/{major}:{minor}/read_ahead_kb"), "1024");
    Ok((device, point))
}

/// Gives a file system that is being served another mount, as Linux allows since 5.15. It keeps its `allow_other`, and
/// stays read-only if it began so.
pub(crate) fn mount_again(
    name: &Name,
    directory: &Path,
    options: &KernelOptions,
    device: BorrowedFd<'_>,
) -> Result<MountPoint> {
    mount_device(name, directory, options, device)?;
    MountPoint::just_made(name, directory)
}

fn mount_device(
    name: &Name,
    directory: &Path,
    options: &KernelOptions,
    device: BorrowedFd<'_>,
) -> Result<(), Errno> {
    let data = format!(
        "fd={},rootmode={:o},user_id={},group_id={},{}",
        device.as_raw_fd(),
        if directory.is_dir() { libc::S_IFDIR } else { libc::S_IFREG },
        getuid().as_raw(),
        getgid().as_raw(),
        options.for_fuse()
    );
    let data = CString::new(data).map_err(|_| Errno::INVAL)?;
    rustix::mount::mount(name.to_string(), directory, "fuse.cenote", options.flags(), &*data)
}

fn mount_by_helper(name: &Name, directory: &Path, options: &KernelOptions) -> Result<OwnedFd> {
    let (ours, theirs) = UnixStream::pair().map_err(Error::host)?;
    // A name holds no comma or backslash, so it cannot add an option.
    let list = format!("fsname={name},subtype=cenote,{},{}", options.for_helper(), options.for_fuse());
    let mut helper = Command::new(HELPER);
    // The helper sends the device over the socket that this variable names, which is its standard input.
    helper
        .env("_FUSE_COMMFD", "0")
        .stdin(Stdio::from(OwnedFd::from(theirs)))
        .args(["-o", &list, "--"])
        .arg(directory);
    let output = helper.output().map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => unavailable(
            error.kind(),
            format_args!("only root can mount {DEVICE} without {HELPER}; install fuse3"),
        ),
        _ => Error::host(error),
    })?;
    drop(helper);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(&ours, &mut [IoSliceMut::new(&mut [0])], &mut ancillary, RecvFlags::CMSG_CLOEXEC)?;
    let device = ancillary.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    let complaint = String::from_utf8_lossy(&output.stderr);
    device.ok_or_else(|| {
        // The helper runs as root, and the kernel keeps even root out of a user's mount.
        if let Some(outer) = MountPoint::closed_around(directory) {
            let (outer, remedy) = (outer.name, "allow_other, which takes user_allow_other in /etc/fuse.conf");
            return Error::refused(
                name,
                format!("only root can mount inside '{outer}', unless that has {remedy}"),
            );
        }
        unavailable(
            io::ErrorKind::PermissionDenied,
            format_args!("mounting {DEVICE} is refused: {}", complaint.trim_end()),
        )
    })
}

impl MountPoint {
    fn just_made(name: &Name, directory: &Path) -> Result<Self> {
        // Nothing may be answering the kernel yet, so this must not make it ask.
        let status = rustix::fs::statx(CWD, directory, AtFlags::STATX_DONT_SYNC, StatxFlags::empty())?;
        let device = rustix::fs::makedev(status.stx_dev_major, status.stx_dev_minor);
        Ok(Self { name: name.to_string(), directory: directory.into(), device })
    }

    /// Takes the mount off its directory. If `is_lazy`, programs that are using it may go on.
    #[doc(hidden)]
    pub fn detach(&self, is_lazy: bool) -> Result<()> {
        let flags =
            UnmountFlags::NOFOLLOW | if is_lazy { UnmountFlags::DETACH } else { UnmountFlags::empty() };
        match rustix::mount::unmount(&self.directory, flags) {
            Err(Errno::BUSY) => return Err(self.busy()),
            Err(Errno::PERM) => {}
            unmounted => return Ok(unmounted?),
        }
        let mut helper = Command::new(HELPER);
        helper.env("LC_ALL", "C").arg(if is_lazy { "-uz" } else { "-u" }).arg("--").arg(&self.directory);
        let output = helper.output().map_err(|error| {
            Error::host(io::Error::other(format!("cannot run {HELPER}: {}", Error::host(error))))
        })?;
        match String::from_utf8_lossy(&output.stderr).trim_end() {
            _ if output.status.success() => Ok(()),
            complaint if complaint.ends_with("busy") => Err(self.busy()),
            complaint => Err(Error::host(io::Error::other(complaint))),
        }
    }

    /// Takes the mount off its directory, and breaks its connection to the server. Only root can do the latter, so
    /// another user's mount lingers.
    pub(crate) fn cut_off(&self) -> Result<()> {
        let flags = UnmountFlags::NOFOLLOW | UnmountFlags::FORCE | UnmountFlags::DETACH;
        match rustix::mount::unmount(&self.directory, flags) {
            Err(Errno::PERM) => self.detach(true),
            unmounted => Ok(unmounted?),
        }
    }

    /// Changes those of `exec`, `suid`, `dev`, `atime` and, if it `is_automatic`, `ro` that differ between `old` and `new`,
    /// while the mount is in use. False if it has to be mounted again for them all to hold.
    #[doc(hidden)]
    pub fn change_options(
        &self,
        old: StoredOptions,
        mut new: StoredOptions,
        is_automatic: bool,
    ) -> Result<bool> {
        new.is_read_only = if is_automatic { new.is_read_only } else { old.is_read_only };
        let wanted = KernelOptions(new).flags();
        let (changed, present) = (KernelOptions(old).flags() ^ wanted, self.flags()?);
        let flags = (present - changed) | (wanted & changed);
        let remount = |flags| rustix::mount::mount_remount(&self.directory, flags | MountFlags::BIND, "");
        // The server refuses changes and keeps access times whatever the kernel shows. Only root's mounts honour set-ID bits or devices.
        let is_changed = match if flags == present { Ok(()) } else { remount(flags) } {
            Err(Errno::BUSY) => remount(flags - MountFlags::RDONLY).map(|()| true)?,
            Err(Errno::PERM) => !(flags ^ present).contains(MountFlags::NOEXEC),
            changed => changed.map(|()| true)?,
        };
        let stays_read_only = old.is_read_only
            && !new.is_read_only
            && rustix::fs::statvfs(&self.directory)?.f_flag.contains(StatVfsMountFlags::RDONLY);
        Ok(is_changed && !stays_read_only && old.allows_others == new.allows_others)
    }

    /// Gives it the flags of `options`, while it is in use. It refuses what was settled when it was mounted.
    pub(crate) fn remount(&self, options: &KernelOptions, sets_atime: bool) -> Result<()> {
        let atime = MountFlags::NOATIME | MountFlags::RELATIME | MountFlags::STRICTATIME;
        let (wanted, present, fixed) =
            (options.flags(), self.flags()?, self.fixed_options().unwrap_or_default());
        let has = |option| fixed.split(',').any(|it| it == option);
        let obstacle = if has("ro") && !options.0.is_read_only {
            "it was mounted read-only"
        } else if options.0.allows_others == Some(true) && !has("allow_other") {
            "it was mounted without allow_other"
        } else if sets_atime && (wanted ^ present).intersects(atime) {
            "a remount cannot change how access times are kept"
        } else {
            let flags = (wanted - atime) | (present & atime) | MountFlags::BIND;
            return match rustix::mount::mount_remount(&self.directory, flags, "") {
                Err(Errno::BUSY) => {
                    Err(Error::Busy { reason: "a program has a file open for writing in it".into() })
                }
                outcome => Ok(outcome?),
            };
        };
        Err(Error::refused(&self.name, format!("{obstacle}; unmount it first")))
    }

    fn busy(&self) -> Error {
        let reason = match self.mount_beneath() {
            Some(inner) => format!("'{}' is mounted inside it; unmount that first", inner.display()),
            None => Condition::MountInUse.text().into(),
        };
        Error::Busy { reason }
    }
}
