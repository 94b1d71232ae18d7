//! Stands in for `contents.rs` without the `fuse` feature. Such a server refuses to open a mount, so neither type has a value.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use super::MountOptions;
use crate::engine::Handle;
use crate::format::ids::Ino;
use crate::user::UserIds;
use crate::{Condition, Error, Result};

pub(crate) enum Contents {}
pub(crate) enum OpenFiles {}

impl Contents {
    pub(crate) fn new(handle: Handle, _: &MountOptions) -> Result<Self> {
        Err(Error::refused(&handle.name, Condition::FeatureLeftOut.with(&[&"fuse"])))
    }

    pub(crate) fn handle(&self) -> &Handle {
        match *self {}
    }

    pub(crate) fn files(&self) -> Option<&OpenFiles> {
        match *self {}
    }

    pub(crate) fn is_read_only(&self) -> bool {
        match *self {}
    }

    pub(crate) fn has_lost_writes(&self) -> bool {
        match *self {}
    }

    pub(crate) fn serve(&self, _: OwnedFd, _: usize, _: UserIds) -> Result<fn() -> Result<()>> {
        match *self {}
    }

    pub(crate) fn close(&self) -> Result<()> {
        match *self {}
    }
}

impl OpenFiles {
    pub(crate) fn all(&self) -> Vec<(Ino, Option<PathBuf>)> {
        match *self {}
    }

    pub(crate) fn evict(&self, _: Ino) -> bool {
        match *self {}
    }

    pub(crate) fn refuse_cached_writes(&self) {
        match *self {}
    }

    pub(crate) fn tick(&self) {
        match *self {}
    }
}
