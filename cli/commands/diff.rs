//! `cenote diff`.

use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cenote_store::{Change, ChangeKind, FileType, Name, SnapshotName};
use clap::Args;

use super::send::relative_to;
use crate::context::Context;
use crate::failure::{About, Result, host};
use crate::text::escape_bytes;
use crate::{dialect, help_flag, zfs};

#[derive(Args)]
#[command(after_help = "Each line starts with + (added), - (removed), M (modified) or R (renamed).")]
#[command(disable_help_flag = true, arg = help_flag::long())]
pub struct Command {
    /// Separate a rename's paths with a tab, and not an arrow
    #[arg(short = 'H')]
    scripted: bool,
    /// Show each file's type, as ls -F does, with F for a regular file
    #[arg(short = 'F')]
    types: bool,
    /// Start each line with the time of the file's last change
    #[arg(short)]
    times: bool,
    /// Print paths as they are, without escapes
    #[arg(short = 'h')]
    raw_paths: bool,
    /// The earlier state; @NAME is enough if LATER names the dataset
    snapshot: String,
    /// A later snapshot, or the dataset as it is now, which is the default
    #[arg(value_name = "LATER")]
    later: Option<String>,
}

impl Command {
    pub fn run(self, context: &Context) -> Result {
        self.compare(context).about("diff", &self.snapshot)
    }

    fn operands(&self) -> Result<(SnapshotName, Name)> {
        if let Some(later) = self.later.as_ref().filter(|_| self.snapshot.starts_with('@')) {
            let later: Name = later.parse()?;
            return Ok((later.dataset().snapshot(&self.snapshot[1..])?, later));
        }
        let earlier: SnapshotName = self.snapshot.parse()?;
        let later = match &self.later {
            Some(later) if later.starts_with('@') => relative_to(earlier.dataset(), later)?,
            Some(later) => later.parse()?,
            None => earlier.dataset().clone().into(),
        };
        Ok((earlier, later))
    }

    fn compare(&self, context: &Context) -> Result {
        let (earlier, later) = self.operands()?;
        context.pool_holding(&earlier.clone().into())?;
        let pool = context.unlocked(&later)?;
        let mut out = BufWriter::new(io::stdout().lock());
        let root = if dialect::is_zfs() {
            zfs::values::root_of_paths(&pool, later.dataset())?
        } else {
            PathBuf::new()
        };
        pool.diff(&earlier, &later, |change| out.write_all(&self.line(&change, &root)).map_err(host))?;
        Ok(out.flush()?)
    }

    /// A path within the dataset, as it is printed after `root`.
    fn spell(&self, root: &Path, path: &Path) -> Vec<u8> {
        let path = [root.as_os_str().as_bytes(), path.as_os_str().as_bytes()].concat();
        match self.raw_paths {
            true => path,
            false if dialect::is_zfs() => zfs::values::escape_path(&path).into(),
            false => escape_bytes(&path).into(),
        }
    }

    fn line(&self, change: &Change, root: &Path) -> Vec<u8> {
        let (mark, rest) = match &change.kind {
            ChangeKind::Added => ('+', Vec::new()),
            ChangeKind::Removed => ('-', Vec::new()),
            ChangeKind::Linked(more) => ('M', format!("\t({more:+})").into()),
            ChangeKind::Renamed(to) => {
                ('R', [if self.scripted { "\t" } else { " -> " }.into(), self.spell(root, to)].concat())
            }
            _ => ('M', Vec::new()),
        };
        let (seconds, nanos) = change.changed;
        let time = if self.times { format!("{seconds:10}.{nanos:09}\t") } else { String::new() };
        let file_type = match change.file_type {
            _ if !self.types => "",
            FileType::Directory => "/\t",
            FileType::Symlink => "@\t",
            FileType::Fifo => "|\t",
            FileType::Socket => "=\t",
            FileType::BlockDevice => "B\t",
            FileType::CharDevice => "C\t",
            _ => "F\t",
        };
        [format!("{time}{mark}\t{file_type}").into(), self.spell(root, &change.path), rest, vec![b'\n']]
            .concat()
    }
}
