//! `cenote ls`, `rm`, `mkdir` and `mv`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cenote_store::{DatasetName, Error, FileType, Name, Pool, Writer};
use clap::Subcommand;

use super::ls::Ls;
use crate::context::Context;
use crate::failure::{About, Exit, Failure, Result};
use crate::location::{Location, spell, writable};

#[derive(Subcommand)]
pub enum Command {
    /// List files in a dataset or snapshot
    Ls(Ls),
    /// Remove files from a dataset
    Rm {
        /// Remove directories, and all in them
        #[arg(short, short_alias = 'R')]
        recursive: bool,
        /// Do not complain of files that are missing
        #[arg(short)]
        force: bool,
        #[arg(required = true, value_name = "DATASET:/PATH")]
        locations: Vec<OsString>,
    },
    /// Make directories in a dataset
    Mkdir {
        /// Make missing parents too, and accept a directory that exists
        #[arg(short)]
        parents: bool,
        #[arg(required = true, value_name = "DATASET:/PATH")]
        locations: Vec<OsString>,
    },
    /// Move or rename files within a dataset
    #[command(override_usage = "cenote mv [OPTIONS] <DATASET:/PATH>... <DESTINATION>")]
    Mv {
        /// The files; then the new name, or a directory to move them into
        #[arg(required = true, value_name = "OPERAND")]
        operands: Vec<OsString>,
    },
}

/// The sources and the destination. Declared apart, they would allow no option between them.
pub fn split_destination(operands: &[OsString]) -> Result<(&[OsString], &OsString)> {
    match operands {
        [sources @ .., destination] if !sources.is_empty() => Ok((sources, destination)),
        _ => Err(Failure::new(Exit::Usage, "a source and a destination are both needed")),
    }
}

type Open = fn(&Pool, &DatasetName) -> Result<Writer, Error>;

impl Command {
    pub fn run(self, context: &Context) -> Result {
        match self {
            Self::Ls(ls) => ls.run(context),
            Self::Rm { recursive, force, locations } => {
                change_each(context, "remove", &locations, Pool::write_to_remove, |writer, path| {
                    match if recursive { writer.remove_all(path) } else { writer.remove(path) } {
                        Err(Error::NotFound) if force => Ok(()),
                        Err(Error::IsADirectory) => {
                            Err(Failure::other("is a directory; use -r to remove it and all in it"))
                        }
                        removed => Ok(removed?),
                    }
                })
            }
            Self::Mkdir { parents, locations } => {
                change_each(context, "create directory", &locations, Pool::write, |writer, path| {
                    Ok(if parents { writer.create_dir_all(path) } else { writer.create_dir(path) }?)
                })
            }
            Self::Mv { operands } => {
                let (sources, destination) = split_destination(&operands)?;
                move_files(context, sources, &Location::find(context, destination)?)
            }
        }
    }
}

/// Commits, unless a failure that was already reported has left nothing to commit.
pub fn commit_after_failure(writer: Writer) -> Result<(), Error> {
    match writer.commit() {
        Err(Error::Aborted) => Ok(()),
        committed => committed,
    }
}

/// Changes paths of one dataset in one commit, whichever of them fail.
fn change(
    context: &Context,
    verb: &str,
    name: &Name,
    paths: &[PathBuf],
    open: Open,
    act: impl Fn(&mut Writer, &Path) -> Result,
) -> Result {
    let dataset = writable(name)?;
    let mut writer = open(&*context.unlocked(name)?, dataset).about("write to", name)?;
    let done = paths
        .iter()
        .filter_map(|path| context.check(act(&mut writer, path).about(verb, spell(name, path))))
        .count();
    if done == 0 { Ok(()) } else { writer.commit().about("write to", name) }
}

fn change_each(
    context: &Context,
    verb: &str,
    operands: &[OsString],
    open: Open,
    act: impl Fn(&mut Writer, &Path) -> Result,
) -> Result {
    for (name, paths) in Location::find_grouped(context, operands) {
        context.check(change(context, verb, &name, &paths, open, &act));
    }
    Ok(())
}

fn is_directory(writer: &Writer, path: &Path) -> bool {
    writer.metadata(path.join(".")).is_ok_and(|metadata| metadata.file_type == FileType::Directory)
}

fn move_files(context: &Context, sources: &[OsString], destination: &Location) -> Result {
    let mut paths = Vec::new();
    for source in sources.iter().filter_map(|source| context.check(Location::find(context, source))) {
        if source.name == destination.name {
            paths.push(source.path);
        } else {
            context.report(
                Failure::other("the destination is in another dataset; use cp-out and cp-in")
                    .about("move", &source),
            );
        }
    }
    if paths.is_empty() {
        return Ok(());
    }
    change(context, "move", &destination.name, &paths, Pool::write_to_remove, |writer, source| {
        let has_slash = destination.path.as_os_str().as_bytes().ends_with(b"/");
        match source.file_name() {
            Some(file_name) if is_directory(writer, &destination.path) => {
                Ok(writer.rename(source, destination.path.join(file_name))?)
            }
            Some(_) if sources.len() > 1 || (has_slash && !is_directory(writer, source)) => {
                Err(Failure::other(format_args!("'{destination}' is not a directory")))
            }
            _ => Ok(writer.rename(source, &destination.path)?),
        }
    })
}
