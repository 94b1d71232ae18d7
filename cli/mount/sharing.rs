//! Sharing volumes over NBD, listing the shares, and ending them.

use cenote_store::{Endpoint, Error, Name, Pool};

use super::daemon::{self, Role};
use super::serving;
use crate::context::Context;
use crate::failure::{About, Exit, Result};
use crate::signals;
use crate::table::{Cell, Column, Style, Table, text};

/// Shares from a child process, which becomes the pool's server if that has none.
pub fn share(context: &Context, name: &str, endpoint: &Endpoint) -> Result {
    let name: Name = name.parse()?;
    let parent = match daemon::fork()? {
        Role::Parent(child) => return child.await_release(),
        Role::Child(parent) => parent,
    };
    let share = serving::pool_to_serve(context, &name)?.share(&name, endpoint)?;
    if share.is_served_here() {
        signals::on_termination(serving::stop_serving)?;
        parent.release(Exit::Success)?;
        share.serve_until_exit();
    }
    Ok(())
}

pub fn unshare(context: &Context, name: &str) -> Result {
    let name: Name = name.parse()?;
    Ok(context.pool_holding(&name)?.unshare(&name)?)
}

pub fn list(context: &Context, style: Style) -> Result {
    let mut table = Table::new(style, [Column::left("name"), Column::left("uri"), Column::right("clients")]);
    context.for_each("list the shares of", &context.pool_names()?, |pool| {
        for share in context.pool_named(pool)?.shares()? {
            table.row(&[text(share.name), text(share.uri), Cell::Number(share.clients as u64)])?;
        }
        Ok(())
    });
    Ok(table.finish()?)
}

/// Ends all of a pool's shares, unless any has a client.
pub fn unshare_idle(pool: &Pool) -> Result {
    let shares = pool.shares()?;
    if let Some(share) = shares.iter().find(|share| share.clients > 0) {
        let reason = format!("'{}' is shared, and has a client; stop that, or unshare it first", share.name);
        return Err(Error::Busy { reason }.into());
    }
    shares.iter().try_for_each(|share| pool.unshare(&share.name).about("unshare", &share.name))
}
