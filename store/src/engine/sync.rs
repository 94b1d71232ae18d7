//! `fsync`: making a dataset's changes durable through its intent log, or else by a commit.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::commit::Cut;
use super::handle::Handle;
use super::head::Log;
use crate::Result;
use crate::dataset::inherited::SyncMode;

/// A log starts at this size, and grows by this factor each time that it is outgrown.
const FIRST_LOG_BYTES: u64 = 4 << 20;
const LOG_GROWTH: u64 = 6;

impl Log {
    pub(super) fn capacity_bytes(&self) -> u64 {
        self.cursor.as_ref().map_or(0, |cursor| cursor.capacity_bytes())
    }

    /// Whether the log is no longer wanted, and a commit is due to free it.
    pub(super) fn is_due(&self) -> bool {
        self.has_area && self.wanted_bytes == 0
    }
}

impl Handle {
    /// Whether each change is to be durable before it returns. The caller must have checked that the dataset is writable.
    pub(crate) fn syncs_always(&self) -> bool {
        self.head.syncs_always.load(Relaxed)
    }

    /// Follows a program's change, and makes that durable if `sync` is `always`.
    pub(crate) fn sync_if_always(&self) -> Result<()> {
        if self.syncs_always() { self.sync() } else { Ok(()) }
    }

    /// Makes every change so far durable, unless `sync` is `disabled`. Callers that arrive together share a write and a flush.
    pub(crate) fn sync(&self) -> Result<()> {
        if !self.head.is_writable() || self.settings().is_ok_and(|it| it.sync == SyncMode::Disabled) {
            return self.head.check();
        }
        self.sync_locally()?;
        let bucket = self.engine.store.vdev.bucket().filter(|bucket| bucket.syncs_to_bucket());
        bucket.map_or(Ok(()), |bucket| bucket.publish_for_sync())
    }

    fn sync_locally(&self) -> Result<()> {
        let _timed = self.engine.foreground.time();
        let mut log = self.head.log.lock();
        let mut state = self.head.state_mut()?;
        if !state.is_changed() {
            return Ok(());
        }
        let (edits, seal) = (state.files.take_journal(), state.dataset.seal.clone());
        let load = state.report_load();
        drop(state);
        let began = *log.last_used.insert(Instant::now());
        // The space that is promised to the log must cover its replay.
        let fits = load.stored_bytes + load.due_bytes <= log.promised_bytes;
        match edits {
            Some(edits) if edits.is_empty() && log.cursor.is_some() => return Ok(()),
            // After a panic the log lacks these edits. Without its cursor, it is given no later ones.
            Some(edits) if let Some(mut cursor) = log.cursor.take() => {
                let appended = if fits { cursor.append(&seal, edits) } else { Ok(false) };
                log.cursor = Some(cursor);
                match appended {
                    Ok(true) => {
                        self.engine.foreground.note_sync(self.head.id, began);
                        self.engine.trickle_soon(&self.head, load.record_memory);
                        return Ok(());
                    }
                    Ok(false) => log.wanted_bytes = log.capacity_bytes().saturating_mul(LOG_GROWTH),
                    // A host that copies on write may have no room even to overwrite the log.
                    Err(error) if error.is_out_of_space() => {}
                    Err(error) => {
                        self.head.fail(&error);
                        return Err(error);
                    }
                }
            }
            _ => {}
        }
        log.wanted_bytes = log.wanted_bytes.max(FIRST_LOG_BYTES);
        self.head.state_mut()?.files.abandon_journal();
        drop(log);
        self.commit()
    }

    /// Commits every change so far.
    pub(crate) fn commit(&self) -> Result<()> {
        self.engine.commit(std::slice::from_ref(&self.head), Cut::Any)
    }
}
