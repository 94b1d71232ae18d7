//! FUSE: mounting a directory, and answering the kernel's requests from a [`Vfs`](crate::vfs::Vfs).
//! A [`Volume`](crate::volume::Volume) is mounted on a file.
//!
//! Whoever asks for a mount makes it, in its own namespace and with its own rights, and
//! hands the open `/dev/fuse` to the pool's server, which answers the requests.

#[cfg(feature = "fuse")]
mod adapter;
#[cfg_attr(not(feature = "fuse"), path = "left_out.rs")]
mod contents;
#[cfg(feature = "fuse")]
mod convert;
mod device;
#[cfg(feature = "fuse")]
mod ioctl;
#[cfg(feature = "fuse")]
mod open_files;
mod options;
#[cfg(feature = "fuse")]
mod requests;
mod table;
#[cfg(feature = "fuse")]
mod volume_file;
#[cfg(feature = "fuse")]
mod written;

pub(crate) use contents::Contents;
pub(crate) use device::{mount, mount_again};
pub(crate) use options::KernelOptions;
pub use options::MountOptions;
pub use table::MountPoint;
