//! `cenote dataset`, whose commands also work without that word.

use clap::Subcommand;

use super::create::Create;
use super::destroy::Destroy;
use super::list::List;
use super::rename::Rename;
use crate::context::Context;
use crate::failure::{About, Result};

#[derive(Subcommand)]
pub enum Command {
    /// Create a file system or a volume
    #[command(after_long_help = super::properties_help())]
    Create(Create),
    /// Destroy a dataset, snapshots or a bookmark
    Destroy(Destroy),
    /// Rename a dataset, with all beneath it, or a snapshot
    Rename(Rename),
    /// List datasets, snapshots and bookmarks
    List(List),
}

impl Command {
    pub fn run(self, context: &Context) -> Result {
        match self {
            Self::Create(create) => create.run(context),
            Self::Destroy(destroy) => destroy.run(context).about("destroy", &destroy.name),
            Self::Rename(rename) => rename.run(context).about("rename", &rename.old),
            Self::List(list) => list.run(context),
        }
    }
}
