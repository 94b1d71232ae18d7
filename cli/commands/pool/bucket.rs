//! What the `pool` commands do differently for a pool in a bucket.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cenote_store::{BucketOptions, BucketStatus, BucketUrl, DatasetName, Error, Pool, format_size};
use serde_json::json;

use super::settings::PoolSetting;
use crate::context::{Context, parse_pool_name};
use crate::discovery::quoted;
use crate::failure::{About, Failure, Result};
use crate::registry;
use crate::text::{self, escape};

/// The URL among a command's operands, if it has one.
pub fn url_among(operands: &[PathBuf]) -> Result<Option<BucketUrl>> {
    let mut urls = operands.iter().filter_map(|it| it.to_str()).filter(|it| BucketUrl::is_meant(it));
    match (urls.next(), operands.len()) {
        (None, _) => Ok(None),
        (Some(url), 1) => Ok(Some(url.parse()?)),
        _ => {
            Err(Failure::other("a bucket holds a whole pool, so give its URL and no other member or layout"))
        }
    }
}

/// The options that `settings` amount to, beside those that [`record`] sees to.
pub fn options(settings: &[PoolSetting], force: bool) -> Result<BucketOptions> {
    let mut options = BucketOptions::default();
    options.force = force;
    for setting in settings.iter().cloned() {
        match setting {
            PoolSetting::CacheDirectory(path) => options.cache_directory = Some(path),
            PoolSetting::CacheSize(bytes) => options.cache_bytes = Some(bytes),
            PoolSetting::BucketKey(path) => options.key_file = Some(path),
            PoolSetting::Credentials(credentials) => options.credentials = credentials,
            PoolSetting::ReadOnly(is_on) => options.read_only = is_on,
            PoolSetting::Size(_) | PoolSetting::SyncsToBucket(_) => {}
            PoolSetting::Fact(fact, value) => fact.check(&value, false)?,
        }
    }
    options.cache_directory = Some(options.cache_directory.take().map_or_else(registry::caches, Ok)?);
    Ok(options)
}

/// Records a pool that has just been made or imported, and gives it the settings that are stored in the bucket.
pub fn record(pool: &Pool, settings: &[PoolSetting]) -> Result {
    registry::set_read_only(pool.name().as_str(), false)?;
    super::members::record(pool)?;
    let stored = settings.iter().rfind(|setting| matches!(setting, PoolSetting::SyncsToBucket(_)));
    stored.map_or(Ok(()), |setting| setting.apply(pool))
}

pub fn import(url: &BucketUrl, settings: &[PoolSetting], force: bool) -> Result<DatasetName> {
    let options = options(settings, force)?;
    if settings.iter().any(|setting| matches!(setting, PoolSetting::Size(_))) {
        return Err(Failure::other("'size' is changed by 'cenote pool set', once the pool is imported"));
    } else if options.read_only && settings.iter().any(|it| matches!(it, PoolSetting::SyncsToBucket(_))) {
        return Err(Failure::other("'fsync' cannot be set by a read-only import"));
    }
    let accept = |name: &str, link: &Path| {
        let others = parse_pool_name(name).and_then(|_| super::namesakes(name, &[link.into()]));
        let reason = match others.as_deref() {
            Ok([]) => return Ok(()),
            Ok(others) => {
                format!("a pool named '{name}' is already imported from {}; export it first", quoted(others))
            }
            Err(failure) => failure.to_string(),
        };
        Err(Error::Refused { name: name.into(), reason })
    };
    let pool = Pool::import_bucket(url, registry::links()?, &options, accept)?;
    record(&pool, settings).map(|()| pool.name().clone())
}

/// Ends a command that has failed part of the way, by publishing what it has committed.
pub fn finish(context: &Context) {
    for pool in context.open_pools().iter().take_while(|_| !context.is_stopping()) {
        context.check(pool.publish_leftovers().about("publish", pool.name()));
    }
}

/// Warns of what every user of the pool should know.
pub fn warn(pool: &Pool) {
    if let Some(reason) = pool.fenced() {
        text::warn(format_args!("'{}' is read-only and out of date here: {}", pool.name(), escape(&reason)));
    }
}

/// What is wrong between the host and the bucket, with what to do about it.
pub fn trouble(status: &BucketStatus) -> Option<(String, &'static str)> {
    let fenced = status.fenced.clone().map(|reason| {
        (
            format!("the pool is read-only here: {reason}"),
            "Copy out whatever is unpublished, and run 'cenote pool export -f'.",
        )
    });
    fenced.or_else(|| {
        let cause = status.trouble.as_ref()?;
        Some((
            format!("the bucket is out of reach: {cause}"),
            "Mend the cause. The pool's server goes on by itself.",
        ))
    })
}

pub fn print(out: &mut impl Write, status: &BucketStatus) -> io::Result<()> {
    let server = status.endpoint.as_ref().map(|endpoint| format!(" at {endpoint}")).unwrap_or_default();
    let role = if status.is_follower { ", read-only" } else { "" };
    let (place, stored) = (format!("{}{server}", status.url), format_size(status.stored_bytes));
    writeln!(out, "bucket: {}{role}, with {stored} at generation {}", escape(&place), status.generation)?;
    let (cached, size) = (format_size(status.cached_bytes), format_size(status.cache_bytes));
    writeln!(out, " cache: {cached} of {size}, in {}", escape(&status.cache_directory.to_string_lossy()))?;
    match status.unpublished_bytes {
        0 => writeln!(out, "   lag: none"),
        bytes => writeln!(out, "   lag: {} s, with {} unpublished", status.lag.as_secs(), format_size(bytes)),
    }
}

pub fn to_json(status: &BucketStatus) -> serde_json::Value {
    json!({
        "url": status.url, "endpoint": status.endpoint, "readonly": status.is_follower,
        "generation": status.generation, "stored": status.stored_bytes,
        "cachedir": status.cache_directory.to_string_lossy(), "cachesize": status.cache_bytes,
        "cached": status.cached_bytes, "unpublished": status.unpublished_bytes, "lag": status.lag.as_secs(),
    })
}
