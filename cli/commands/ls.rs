//! `cenote ls`.

use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use cenote_store::{FileType, Metadata, Name, Reader};
use clap::Args;

use crate::context::Context;
use crate::failure::{About, Result};
use crate::location::{Location, spell};
use crate::table::{Cell, Column, Style, Table, text};
use crate::text::{escape_bytes, local_time};

#[derive(Args)]
pub struct Ls {
    /// Show mode, links, owner, group, size and time too
    #[arg(short)]
    long: bool,
    /// List subdirectories too
    #[arg(short = 'R')]
    recursive: bool,
    /// Accepted out of habit: names that start with a dot are always listed
    #[arg(short = 'a', short_alias = 'A', hide = true)]
    _all: bool,
    /// Print a JSON array with an object for each file
    #[arg(short, long)]
    json: bool,
    #[arg(required = true, value_name = "DATASET[@SNAPSHOT][:/PATH]")]
    locations: Vec<OsString>,
}

const JSON_KEYS: [&str; 12] = [
    "name",
    "path",
    "type",
    "size",
    "allocated",
    "mode",
    "links",
    "uid",
    "gid",
    "modified",
    "inode",
    "target",
];

/// A type's letter in a mode, and its name in JSON.
fn describe(file_type: FileType) -> (char, &'static str) {
    match file_type {
        FileType::File => ('-', "file"),
        FileType::Directory => ('d', "directory"),
        FileType::Symlink => ('l', "symlink"),
        FileType::Fifo => ('p', "fifo"),
        FileType::CharDevice => ('c', "character device"),
        FileType::BlockDevice => ('b', "block device"),
        FileType::Socket => ('s', "socket"),
        _ => ('?', "unknown"),
    }
}

fn mode_string(metadata: &Metadata) -> String {
    let mut letters = String::from(describe(metadata.file_type).0);
    for (shift, special_bit, special) in [(6, 0o4000, 's'), (3, 0o2000, 's'), (0, 0o1000, 't')] {
        let bits = metadata.mode >> shift;
        letters.push(if bits & 4 != 0 { 'r' } else { '-' });
        letters.push(if bits & 2 != 0 { 'w' } else { '-' });
        letters.push(match (metadata.mode & special_bit != 0, bits & 1 != 0) {
            (true, true) => special,
            (true, false) => special.to_ascii_uppercase(),
            (false, true) => 'x',
            (false, false) => '-',
        });
    }
    letters
}

fn epoch_seconds(time: SystemTime) -> i64 {
    match time.duration_since(UNIX_EPOCH) {
        Ok(after) => after.as_secs() as i64,
        Err(before) => 0i64.saturating_sub_unsigned(before.duration().as_secs()),
    }
}

/// One run of `ls`.
struct Listing<'a> {
    options: &'a Ls,
    context: &'a Context,
    out: io::BufWriter<io::Stdout>,
    is_terminal: bool,
    json: Option<Table>,
    /// What comes before the next directory's heading.
    separator: &'static str,
}

impl Ls {
    pub fn run(&self, context: &Context) -> Result {
        let json = self
            .json
            .then(|| Table::new(Style { json: true, ..Style::default() }, JSON_KEYS.map(Column::left)));
        let (out, is_terminal) = (io::BufWriter::new(io::stdout()), io::stdout().is_terminal());
        let mut listing = Listing { options: self, context, out, is_terminal, json, separator: "" };
        for (name, paths) in Location::find_grouped(context, &self.locations) {
            let reader = context.unlocked(&name).and_then(|pool| pool.read(&name).about("open", &name));
            let Some(reader) = context.check(reader) else { continue };
            paths.iter().try_for_each(|path| listing.operand(&reader, &name, path))?;
        }
        listing.out.flush()?;
        Ok(listing.json.map_or(Ok(()), Table::finish)?)
    }
}

impl Listing<'_> {
    fn operand(&mut self, reader: &Reader, name: &Name, path: &Path) -> io::Result<()> {
        let Some(metadata) = self.context.check(reader.metadata(path).about("access", spell(name, path)))
        else {
            return Ok(());
        };
        if metadata.file_type != FileType::Directory {
            return self.file(reader, name, path, path.file_name().unwrap_or_default());
        }
        let mut pending = vec![path.to_owned()];
        while let Some(directory) = pending.pop() {
            pending.extend(self.directory(reader, name, &directory)?.into_iter().rev());
        }
        Ok(())
    }

    /// Lists a directory, and returns those in it that are to be listed next.
    fn directory(&mut self, reader: &Reader, name: &Name, path: &Path) -> io::Result<Vec<PathBuf>> {
        let (context, location) = (self.context, spell(name, path));
        let entries = context.check(reader.read_dir(path).about("read", &location)).into_iter().flatten();
        let mut entries: Vec<_> =
            entries.filter_map(|entry| context.check(entry.about("read", &location))).collect();
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        if self.json.is_none() && (self.options.recursive || self.options.locations.len() > 1) {
            writeln!(self.out, "{}{location}:", std::mem::replace(&mut self.separator, "\n"))?;
        }
        entries.iter().try_for_each(|entry| self.file(reader, name, &path.join(&entry.name), &entry.name))?;
        entries.retain(|entry| self.options.recursive && entry.file_type == FileType::Directory);
        Ok(entries.iter().map(|entry| path.join(&entry.name)).collect())
    }

    /// A pipe gets a name's exact bytes, as it does from `ls`.
    fn write_name(&mut self, name: &OsStr) -> io::Result<()> {
        match self.is_terminal {
            true => self.out.write_all(escape_bytes(name.as_bytes()).as_bytes()),
            false => self.out.write_all(name.as_bytes()),
        }
    }

    fn file(&mut self, reader: &Reader, name: &Name, path: &Path, file_name: &OsStr) -> io::Result<()> {
        self.separator = "\n";
        if !self.options.long && self.json.is_none() {
            self.write_name(file_name)?;
            return writeln!(self.out);
        }
        let details = reader.metadata(path).and_then(|metadata| {
            let target =
                (metadata.file_type == FileType::Symlink).then(|| reader.read_link(path)).transpose()?;
            Ok((metadata, target))
        });
        let Some((metadata, target)) = self.context.check(details.about("access", spell(name, path))) else {
            return Ok(());
        };
        let Metadata { links, uid, gid, device: (major, minor), .. } = metadata;
        let modified = epoch_seconds(metadata.modified);
        if let Some(table) = &mut self.json {
            return table.row(&[
                text(file_name.display()),
                text(path.display()),
                text(describe(metadata.file_type).1),
                Cell::Bytes(metadata.size),
                Cell::Bytes(metadata.allocated_bytes),
                text(format_args!("{:04o}", metadata.mode)),
                Cell::Number(links.into()),
                Cell::Number(uid.into()),
                Cell::Number(gid.into()),
                Cell::Time(modified),
                Cell::Number(metadata.inode),
                target.map_or(Cell::Absent, |target| text(target.display())),
            ]);
        }
        let size = match metadata.file_type {
            FileType::CharDevice | FileType::BlockDevice => format!("{major},{minor}"),
            _ => metadata.size.to_string(),
        };
        let (mode, modified) = (mode_string(&metadata), local_time(modified, "%Y-%m-%d %H:%M"));
        write!(self.out, "{mode} {links:>2} {uid:>5} {gid:>5} {size:>11} {modified} ")?;
        self.write_name(file_name)?;
        if let Some(target) = target {
            write!(self.out, " -> ")?;
            self.write_name(target.as_os_str())?;
        }
        writeln!(self.out)
    }
}
