//! Sharing volumes over NBD, listing the shares, and ending them.

use cenote_store::{Endpoint, Error, Name, Pool};

use super::background::with_server;
use crate::context::Context;
use crate::failure::{About, Result};
use crate::table::{Cell, Column, Style, Table, text};

pub fn share(context: &Context, name: &str, endpoint: &Endpoint) -> Result {
    let name: Name = name.parse()?;
    let pool = context.unlocked(&name)?;
    with_server(context, &pool, || Ok(pool.share(&name, endpoint).map(drop)?))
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
