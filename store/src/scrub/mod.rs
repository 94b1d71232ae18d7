//! Verifying a whole pool without a key: scrub for its blocks, check for its space accounting.

mod check;
mod counts;
mod damage;
mod findings;
mod inventory;
mod logs;
mod recount;
mod references;
mod resilver;
mod run;
mod scan;
mod sharers;
mod survey;
#[cfg(test)]
mod tests;

pub use check::CheckReport;
pub(crate) use check::check;
pub(crate) use damage::health;
pub use damage::{Damaged, Health, Loss, ScrubSummary};
pub(crate) use logs::heal_logs;
pub(crate) use recount::recount_if_due;
pub(crate) use resilver::{Resilver, Resilvered};
pub(crate) use run::Scrub;
pub use run::{ScrubOptions, ScrubReport};
