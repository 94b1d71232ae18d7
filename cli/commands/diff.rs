//! `cenote diff`.

use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cenote_store::{Change, ChangeKind, FileType, Name, SnapshotName};
use clap::Args;

use super::replication::relative_to;
use crate::context::Context;
use crate::failure::{About, Result, host};
use crate::help_flag;
use crate::text::escape_bytes;

#[derive(Args)]
#[command(after_help = "Each line starts with + (added), - (removed), M (modified) or R (renamed).")]
#[command(disable_help_flag = true, args = help_flag::long_only("prints paths without escapes"))]
pub struct Command {
    /// Separate a rename's paths with a tab, and not an arrow
    #[arg(short = 'H')]
    scripted: bool,
    /// Show each file's type, as ls -F does, with F for a regular file
    #[arg(short = 'F')]
    types: bool,
    /// The earlier state; @NAME is enough if LATER names the dataset
    snapshot: String,
    /// A later snapshot, or the dataset as it is now, which is the default
    #[arg(value_name = "LATER")]
    later: Option<String>,
}

fn shown(path: &Path) -> String {
    escape_bytes(path.as_os_str().as_bytes())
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
        pool.diff(&earlier, &later, |change| writeln!(out, "{}", self.line(&change)).map_err(host))?;
        Ok(out.flush()?)
    }

    fn line(&self, change: &Change) -> String {
        let (mark, rest) = match &change.kind {
            ChangeKind::Added => ('+', String::new()),
            ChangeKind::Removed => ('-', String::new()),
            ChangeKind::Linked(more) => ('M', format!("\t({more:+})")),
            ChangeKind::Renamed(to) => {
                ('R', format!("{}{}", if self.scripted { "\t" } else { " -> " }, shown(to)))
            }
            _ => ('M', String::new()),
        };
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
        format!("{mark}\t{file_type}{}{rest}", shown(&change.path))
    }
}
