//! The problems and the damage that a check collects.

use super::inventory::Owner;
use crate::{Error, Result};

/// The most problems, and the most damage, that are described.
const MAX_FINDINGS: usize = 1000;

/// What is wrong with a pool.
#[derive(Default)]
pub(super) struct Findings {
    pub problems: Vec<(Owner, String)>,
    pub damage: Vec<(Owner, Error)>,
}

impl Findings {
    pub(super) fn problem(&mut self, owner: Owner, problem: impl Into<String>) {
        if self.problems.len() < MAX_FINDINGS {
            self.problems.push((owner, problem.into()));
        }
    }

    /// Notes damage, and passes any other error on.
    pub(super) fn lost(&mut self, owner: Owner, error: Error) -> Result<()> {
        if !error.is_damage() {
            return Err(error);
        } else if self.damage.len() < MAX_FINDINGS {
            self.damage.push((owner, error));
        }
        Ok(())
    }
}
