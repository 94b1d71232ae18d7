//! When the last scrub or resilver of each imported pool ran, which the pool itself does not record.
//!
//! Like the counts of I/O, these notes are only statistics, so no failure is reported.

use std::path::PathBuf;

use cenote_store::Pool;
use serde_json::json;

use crate::{io_counts, output, registry};

#[derive(Clone, Copy)]
pub struct Scan {
    pub is_resilver: bool,
    /// In seconds since the epoch.
    pub started: i64,
    pub outcome: Option<Outcome>,
}

#[derive(Clone, Copy)]
pub struct Outcome {
    pub finished: i64,
    /// The bytes that were repaired or resilvered.
    pub bytes: u64,
    pub errors: u64,
}

fn now() -> i64 {
    io_counts::now().as_secs() as i64
}

fn path_of(name: &str) -> Option<PathBuf> {
    Some(registry::home()?.join("scans").join(name))
}

impl Scan {
    pub fn starting(is_resilver: bool) -> Self {
        Self { is_resilver, started: now(), outcome: None }
    }

    pub fn ended(self, bytes: u64, errors: u64) -> Self {
        Self { outcome: Some(Outcome { finished: now(), bytes, errors }), ..self }
    }

    pub fn note(self, pool: &Pool) {
        let (Some(path), Ok(status)) = (path_of(pool.name().as_str()), pool.status()) else { return };
        let outcome = self.outcome.map(|it| (it.finished, it.bytes, it.errors));
        let text = json!([status.guid, self.is_resilver, self.started, outcome]).to_string();
        let _ = path.parent().map(std::fs::create_dir);
        let _ = output::replace(&path, text.as_bytes());
    }

    /// What was last noted of the pool with this name and guid.
    pub fn last(name: &str, guid: u64) -> Option<Self> {
        let (noted, is_resilver, started, outcome): (u64, _, _, Option<_>) =
            serde_json::from_slice(&std::fs::read(path_of(name)?).ok()?).ok()?;
        let outcome = outcome.map(|(finished, bytes, errors)| Outcome { finished, bytes, errors });
        (noted == guid).then_some(Self { is_resilver, started, outcome })
    }
}

pub fn forget(name: &str) {
    let _ = path_of(name).map(std::fs::remove_file);
}
