//! The states that a dataset's files may be found in.

use std::ops::{Index, IndexMut};

use crate::sim::mount::Seen;

/// Who changes a file. Each has names of its own, so that the order among them need not be known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Mount,
    Writer,
    Import,
}

impl Owner {
    pub(super) const ALL: [Self; 3] = [Self::Mount, Self::Writer, Self::Import];

    pub(super) fn name(self, number: usize) -> String {
        format!("{self:?}-{number}")
    }

    /// Those of `files` that it owns.
    pub(super) fn part(self, files: &Seen) -> Seen {
        let prefix = format!("{self:?}-");
        let own = files.iter().filter(|(name, _)| name.starts_with(&prefix));
        own.map(|(name, bytes)| (name.clone(), bytes.clone())).collect()
    }
}

/// For each owner, the states of its files from the last one that was made durable to the newest.
pub(super) struct History([Vec<Seen>; 3]);

impl History {
    pub(super) fn starting_at(files: &Seen) -> Self {
        Self(Owner::ALL.map(|owner| vec![owner.part(files)]))
    }

    pub(super) fn newest(&self, owner: Owner) -> &Seen {
        self[owner].last().expect("there is always a state")
    }

    /// Notes that an owner's newest state is durable.
    pub(super) fn settle(&mut self, owner: Owner) {
        self[owner] = vec![self.newest(owner).clone()];
    }

    /// Adds a state of all the files at once.
    pub(super) fn push(&mut self, files: &Seen) {
        Owner::ALL.into_iter().for_each(|owner| self[owner].push(owner.part(files)));
    }

    /// Fails unless each owner's files are in one of their states, and there are no other files.
    pub(super) fn admit(&self, files: &Seen) -> Result<(), String> {
        let parts = Owner::ALL.map(|owner| (owner, owner.part(files)));
        if parts.iter().map(|(_, part)| part.len()).sum::<usize>() != files.len() {
            return Err(format!("there is a stray among {:?}", files.keys()));
        }
        parts.iter().find(|(owner, part)| !self[*owner].contains(part)).map_or(Ok(()), |(owner, part)| {
            let legal: Vec<_> = self[*owner].iter().map(describe).collect();
            Err(format!("the files are {}, and should be one of {legal:#?}", describe(part)))
        })
    }
}

impl Index<Owner> for History {
    type Output = Vec<Seen>;

    fn index(&self, owner: Owner) -> &Vec<Seen> {
        &self.0[owner as usize]
    }
}

impl IndexMut<Owner> for History {
    fn index_mut(&mut self, owner: Owner) -> &mut Vec<Seen> {
        &mut self.0[owner as usize]
    }
}

pub(super) fn describe(files: &Seen) -> String {
    let each = files
        .iter()
        .map(|(name, bytes)| format!("{name}: {} bytes, {:08x}", bytes.len(), crc32fast::hash(bytes)));
    format!("[{}]", each.collect::<Vec<_>>().join("; "))
}
