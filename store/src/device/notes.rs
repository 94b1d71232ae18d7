//! Keeping the members' last known paths and their error counts.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use super::member_set::{Member, MemberSet};
use super::{ALL_COLUMNS, Lock, Vdev};
use crate::Result;
use crate::error::as_path;
use crate::format::UNIT;
use crate::format::geometry::{NOTES_UNITS, notes_offset};
use crate::format::ids::Guid;
use crate::format::members::{ErrorCounts, MAX_ENTRIES, MAX_NOTED_PATH_BYTES, Notes};

/// The lock that is held while the notes are rewritten. It is below those of transactions.
const NOTING: u64 = 1 << 60;

impl MemberSet {
    /// A member's path, or the last that it was known by, or else its guid.
    pub(crate) fn name_of(&self, guid: Guid, notes: &Notes) -> PathBuf {
        match (self.member(guid), notes.of(guid).path) {
            (Some(member), _) => member.path().into(),
            (None, path) if path.is_empty() => guid.number().to_string().into(),
            (None, path) => as_path(&path).into(),
        }
    }
}

impl Member {
    /// Its errors, with those that this handle has yet to store.
    pub(crate) fn errors(&self, notes: &Notes) -> ErrorCounts {
        notes.of(self.guid).errors.plus(*self.errors.lock())
    }
}

impl Vdev {
    /// The newest notes that any member has, or blank ones.
    pub(crate) fn notes(&self) -> Notes {
        let (member_set, pool, mut units) =
            (self.member_set(), self.label().pool, vec![0; NOTES_UNITS as usize * UNIT]);
        let read = member_set.open.iter().filter_map(|member| {
            member.read(notes_offset(), &mut units).ok().and_then(|()| Notes::from_units(&units).ok())
        });
        let newest = read.filter(|notes| notes.pool == pool).max_by_key(|notes| notes.revision);
        newest.unwrap_or(Notes { pool, ..Notes::default() })
    }

    /// Stores the errors that this handle has met. A writer also stores the members' paths, once. Nothing
    /// depends on the notes, so this waits for no lock and reports no failure.
    pub(crate) fn update_notes(&self, is_writer: bool) {
        let has_errors = self.member_set().present().any(|(_, member)| !member.errors.lock().is_zero());
        let has_paths = is_writer && self.is_redundant() && !*self.noting.lock();
        // A reader leaves a single file exactly as it is.
        let is_welcome = is_writer || (self.is_redundant() && self.may_heal.load(Relaxed));
        if (has_errors || has_paths) && is_welcome && self.is_writable() {
            let _ = self.rewrite_notes(false, |errors| errors);
        }
    }

    /// Stores the members' paths, and their error counts as `adjust` leaves them.
    pub(crate) fn rewrite_notes(
        &self,
        waits: bool,
        adjust: impl Fn(ErrorCounts) -> ErrorCounts,
    ) -> Result<()> {
        self.rewrite_notes_by_member(waits, |_, errors| adjust(errors))
    }

    pub(crate) fn rewrite_notes_by_member(
        &self,
        waits: bool,
        adjust: impl Fn(Guid, ErrorCounts) -> ErrorCounts,
    ) -> Result<()> {
        let mut has_paths = self.noting.lock();
        match waits {
            true => self.locks(|locks| locks.wait_lock(NOTING))?,
            false if self.locks(|locks| locks.try_lock(NOTING, Lock::Exclusive))? => {}
            false => return Ok(()),
        }
        let (old, member_set) = (self.notes(), self.member_set());
        // Members that a root is about to list are noted first, so that they can be found as soon as it does.
        let listed = member_set.entries.iter().map(|(entry, _)| entry.member);
        let arriving = member_set
            .open
            .iter()
            .map(|member| member.guid)
            .filter(|&guid| listed.clone().all(|it| it != guid));
        let guids: Vec<_> = listed.clone().chain(arriving).take(MAX_ENTRIES).collect();
        let members = guids.iter().map(|&guid| {
            let mut note = old.of(guid);
            if let Some(member) = member_set.member(guid) {
                let path = std::path::absolute(member.path()).unwrap_or_default().into_os_string();
                let is_wanted = guids.len() > 1 && path.len() <= MAX_NOTED_PATH_BYTES;
                note.path = if is_wanted { path.as_bytes().into() } else { Box::default() };
                note.errors = note.errors.plus(std::mem::take(&mut member.errors.lock()));
            }
            note.errors = adjust(guid, note.errors);
            note
        });
        let new = Notes { revision: old.revision.next(), members: members.collect(), ..old };
        let is_news = waits || new.members != old.members;
        let written =
            if is_news { self.write_fixed(ALL_COLUMNS, &[notes_offset()], &new.to_units()) } else { Ok(()) };
        *has_paths = written.is_ok();
        self.locks(|locks| locks.try_lock(NOTING, Lock::Released)).and(written)
    }
}

/// A reader never commits, so its repairs are flushed and its error counts stored when it closes the pool.
impl Drop for Vdev {
    fn drop(&mut self) {
        self.update_notes(false);
        if self.healed_bytes.load(Relaxed) > 0 {
            let _ = self.flush();
        }
    }
}
