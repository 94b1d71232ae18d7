//! Removing an inode's items, a leaf at a time, past damage.

use std::ops::Range;

use super::Fs;
use crate::Result;
use crate::format::ids::Ino;
use crate::format::inode::FileType;
use crate::format::node::Key;
use crate::tree::Lost;

/// A range of keys that is being removed.
pub(crate) struct Removal {
    range: Option<Range<Key>>,
    pub met_damage: bool,
}

impl Removal {
    pub(crate) fn new(range: Range<Key>) -> Self {
        Self { range: Some(range), met_damage: false }
    }

    /// Removes the next part. False once nothing is left.
    pub(crate) fn step(&mut self, fs: &mut Fs) -> Result<bool> {
        let Some(range) = self.range.clone() else { return Ok(false) };
        let step = fs.tree.remove_step(range.clone(), Lost::Pass)?;
        self.met_damage |= step.met_damage;
        self.range = step.resume.map(|resume| resume..range.end);
        Ok(true)
    }
}

impl Fs {
    /// The key ranges that belong to no named inode or orphan. `None` if a directory is unreadable, since
    /// they cannot be known then.
    ///
    /// A damaged leaf holds items of many files, and can be dropped only once all of those are removed. It
    /// then lies wholly within one of these ranges.
    pub(crate) fn unnamed_ranges(&self) -> Option<Vec<Range<Key>>> {
        let mut named = std::collections::BTreeSet::from([Ino::ROOT]);
        let mut due = vec![Ino::ROOT];
        while let Some(directory) = due.pop() {
            for entry in self.entries(directory, 0) {
                let entry = entry.ok()?.value;
                if named.insert(entry.ino) && entry.file_type == FileType::Directory {
                    due.push(entry.ino);
                }
            }
        }
        for orphan in self.orphans(Ino::ROOT) {
            named.insert(orphan.ok()?);
        }
        let starts = named.iter().map(|ino| Key::object(ino.0).end);
        let ends = named.iter().skip(1).map(|ino| Key::object(ino.0).start).chain([Key::MAX]);
        Some(starts.zip(ends).map(|(start, end)| start..end).filter(|range| !range.is_empty()).collect())
    }
}
