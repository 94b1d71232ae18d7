//! Which datasets, snapshots and bookmarks `get` and `list` cover.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use cenote_store::{Entry, Error, MountPoint, Name, Property, Selection};
use clap::{Args, ValueEnum};

use crate::context::Context;
use crate::dialect;
use crate::failure::{Failure, Result};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Type {
    #[value(alias = "fs")]
    Filesystem,
    #[value(alias = "vol")]
    Volume,
    /// File systems and volumes
    #[value(hide = true)]
    Dataset,
    #[value(alias = "snap")]
    Snapshot,
    Bookmark,
    All,
}

/// The dataset or snapshot whose mount a path lies in.
fn mounted_at(context: &Context, path: &Path) -> Result<Name> {
    let (path, points) = (path.canonicalize()?, MountPoint::all()?);
    let device = path.metadata()?.dev();
    let point = points
        .iter()
        .find(|point| point.device == device)
        .ok_or(Failure::other("not a cenote file system"))?;
    let name: Name = point.name.parse()?;
    // It may have been renamed since it was mounted.
    let all = context.pool(name.dataset()).and_then(|pool| Ok(pool.placements(pool.name(), usize::MAX)?))?;
    let found = all.into_iter().find(|it| it.mounted.as_ref().is_some_and(|point| point.device == device));
    Ok(found.map_or(name, |it| it.name.into()))
}

/// Whether a property has to count what mounts have not committed yet. Tools ask for `written` to learn whether a snapshot
/// is due. Scripts for ZFS run `sync` before they ask about space, and that does not reach a FUSE mount.
fn must_be_fresh(property: &Property) -> bool {
    let is_of_space =
        ["used", "referenced", "available", "compressratio"].iter().any(|it| property.name().contains(it));
    (is_of_space && dialect::is_zfs()) || property.name().starts_with("written")
}

#[derive(Args)]
pub struct Scope {
    /// Include all descendants
    #[arg(short)]
    recursive: bool,
    /// Include descendants down to this depth
    #[arg(short, value_name = "N")]
    depth: Option<usize>,
    /// The types to include
    #[arg(short, value_name = "TYPE,...", value_delimiter = ',', ignore_case = true)]
    types: Vec<Type>,
}

impl Scope {
    fn includes(&self, wanted: Type, default: Type) -> bool {
        let types = if self.types.is_empty() { &[default][..] } else { &self.types };
        let is_dataset = matches!(wanted, Type::Filesystem | Type::Volume);
        types.iter().any(|&it| it == wanted || it == Type::All || (it == Type::Dataset && is_dataset))
    }

    fn selection(&self, has_names: bool, default: Type) -> Selection {
        let includes = |wanted| self.includes(wanted, default);
        let datasets = includes(Type::Filesystem) || includes(Type::Volume);
        // Asking for only the snapshots of a dataset implies looking beneath it.
        let depth = if self.recursive || !has_names { usize::MAX } else { usize::from(!datasets) };
        let mut selection = Selection::default();
        selection.depth = self.depth.unwrap_or(depth);
        selection.datasets = datasets;
        selection.snapshots = includes(Type::Snapshot);
        selection.bookmarks = includes(Type::Bookmark);
        selection
    }

    /// Visits what is selected at and beneath `names`, or in every pool. Bad names are reported and passed over.
    /// `default` is the type to visit if none is given, and `properties` are those that will be read.
    pub fn visit(
        &self,
        context: &Context,
        names: &[String],
        (default, properties): (Type, &[&Property]),
        mut visit: impl FnMut(&Entry<'_>) -> Result<(), Error>,
    ) -> Result {
        let selection = self.selection(!names.is_empty(), default);
        let names = if names.is_empty() { &context.pool_names()? } else { names };
        let mut by_pool: BTreeMap<String, Vec<Name>> = BTreeMap::new();
        context.for_each("open", names, |name| {
            let name = if name.starts_with(['/', '.']) {
                mounted_at(context, Path::new(name))?
            } else {
                name.parse()?
            };
            context.pool_holding(&name)?;
            by_pool.entry(name.dataset().pool().into()).or_default().push(name);
            Ok(())
        });
        let mut visit = |entry: &Entry<'_>| {
            let own = if entry.is_volume() { Type::Volume } else { Type::Filesystem };
            let is_left_out = matches!(entry.name(), Name::Dataset(_)) && !self.includes(own, default);
            if is_left_out { Ok(()) } else { visit(entry) }
        };
        let pools: Vec<_> = by_pool.keys().collect();
        context.for_each("list", &pools, |&pool| {
            let (pool, names) = (context.pool_named(pool)?, &by_pool[pool]);
            if selection.datasets && properties.iter().copied().any(must_be_fresh) {
                pool.commit_mounts_within(names);
            }
            Ok(pool.list(names, &selection, &mut visit)?)
        });
        Ok(())
    }
}
