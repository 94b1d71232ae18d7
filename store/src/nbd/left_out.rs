//! Stands in for `listener.rs` without the `nbd` feature. Such a server refuses every share.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::Credentials;
use crate::volume::Volume;
use crate::{Condition, Error, Result};

pub(crate) enum Listener {}

impl Listener {
    pub(crate) fn serve(_: OwnedFd, _: Arc<Volume>, name: String, _: Option<&Credentials>) -> Result<Self> {
        Err(Error::refused(name, Condition::FeatureLeftOut.with(&[&"nbd"])))
    }

    pub(crate) fn clients(&self) -> usize {
        match *self {}
    }
}
