//! FUSE: mounting a directory, and answering the kernel's requests from a [`Vfs`](crate::vfs::Vfs).
//! A [`Volume`](crate::volume::Volume) is mounted on a file.
//!
//! Whoever asks for a mount makes it, in its own namespace and with its own rights, and
//! hands the open `/dev/fuse` to the pool's server, which answers the requests.

mod adapter;
mod contents;
mod convert;
mod device;
mod ioctl;
mod open_files;
mod options;
mod requests;
mod table;
mod volume_file;
mod written;

pub(crate) use contents::Contents;
pub(crate) use device::mount;
pub use options::MountOptions;
pub use table::MountPoint;
