//! `cenote pool reopen`: readying the imported pools after a reboot.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use cenote_store::Pool;
use clap::Args;

use super::members;
use crate::context::Context;
use crate::discovery::quoted;
use crate::failure::{About, Failure, Result};
use crate::registry;
use crate::relocation::find_members;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Args)]
pub struct Reopen {
    /// Also look for missing members in this directory; it may be repeated
    #[arg(short = 'd', value_name = "DIR")]
    directories: Vec<PathBuf>,
    /// Wait this long, in all, for missing members to appear
    #[arg(long, value_name = "SECONDS", default_value_t = 0)]
    wait: u64,
    /// Leave stale members as they are
    #[arg(short, long)]
    no_resilver: bool,
    /// [default: every imported pool]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
}

impl Reopen {
    pub fn run(&self, context: &Context) -> Result {
        let names = if self.names.is_empty() { context.pool_names()? } else { self.names.clone() };
        let (start, mut incomplete) = (Instant::now(), names.clone());
        loop {
            incomplete.retain(|name| {
                context.check(find_members(name, &self.directories).about("reopen", name)) == Some(false)
            });
            if incomplete.is_empty() || start.elapsed().as_secs() >= self.wait {
                break;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        context.for_each("reopen", &names, |name| self.open(context, name));
        Ok(())
    }

    fn open(&self, context: &Context, name: &str) -> Result {
        let recorded = registry::find(name)?;
        if recorded.first().is_some_and(Pool::is_link) {
            return Ok(());
        }
        let pool = context.pool_named(name)?;
        let is_own =
            |file: &PathBuf| Pool::identify(file).is_ok_and(|it| Some(it.pool) == registry::guid(name));
        if !context.is_given(name)? && !recorded.iter().any(is_own) {
            return Err(Failure::other(format_args!(
                "another pool of that name is now in {}",
                quoted(recorded)
            )));
        }
        if !self.no_resilver && !registry::is_read_only(name) {
            members::catch_up(context, &pool);
        }
        Ok(())
    }
}
