//! The properties that a pool can be given, by `-o` or `pool set`.

use std::path::{Path, PathBuf};

use cenote_store::{Credentials, Pool, parse_size};

use super::facts::Fact;
use super::properties::{PoolProperty, has_block_devices};
use crate::failure::{Failure, Result};

#[derive(Clone)]
pub enum PoolSetting {
    Size(Option<u64>),
    CacheDirectory(PathBuf),
    CacheSize(u64),
    BucketKey(PathBuf),
    Credentials(Credentials),
    SyncsToBucket(bool),
    ReadOnly(bool),
    /// A value for a property that has only one, which is yet to be compared with that.
    Fact(Fact, String),
}

pub fn alternate_root(text: &str) -> Result<PathBuf, &'static str> {
    Some(Path::new(text).components().collect::<PathBuf>())
        .filter(|it| it.is_absolute())
        .ok_or("expected an absolute path")
}

/// Takes `altroot=DIR` out of the `-o` options of a command, as another way to write its `-R`.
pub fn take_alternate_root(settings: &mut Vec<String>, root: &mut Option<PathBuf>) -> Result {
    const PREFIX: &str = "altroot=";
    for setting in settings.extract_if(.., |setting| setting.to_ascii_lowercase().starts_with(PREFIX)) {
        let value = &setting[PREFIX.len()..];
        let given = alternate_root(value)
            .map_err(|_| Failure::other(format_args!("bad alternate root '{value}'")))?;
        if root.replace(given.clone()).is_some_and(|other| other != given) {
            return Err(Failure::other("two different alternate roots are given"));
        }
    }
    Ok(())
}

impl PoolSetting {
    pub fn parse(setting: &str) -> Result<Self> {
        let no_value = || Failure::other(format_args!("'{setting}' has no value; write PROPERTY=VALUE"));
        let (name, value) = setting.split_once('=').ok_or_else(no_value)?;
        let must_be = |what: &str| {
            Failure::other(format_args!("'{}' must be {what}, not '{value}'", name.to_lowercase()))
        };
        let either = |no: &str, yes: &str| match value.to_ascii_lowercase() {
            word if word == no || word == yes => Ok(word == yes),
            _ => Err(must_be(&format!("{no} or {yes}"))),
        };
        let path = || if value.is_empty() { Err(must_be("a path")) } else { Ok(PathBuf::from(value)) };
        let property =
            PoolProperty::parse(name).map_err(|cause| match name.parse::<cenote_store::Property>() {
                Ok(_) => Failure::other(cause)
                    .with_hint("it belongs to datasets: use 'pool create -O', or 'cenote set'"),
                Err(_) => Failure::other(cause),
            });
        Ok(match property? {
            PoolProperty::Size | PoolProperty::FileSize if value.eq_ignore_ascii_case("none") => {
                Self::Size(None)
            }
            PoolProperty::Size | PoolProperty::FileSize => {
                Self::Size(Some(parse_size(value).ok_or_else(|| must_be("a size or none"))?))
            }
            PoolProperty::CacheDir => Self::CacheDirectory(path()?),
            PoolProperty::CacheSize => Self::CacheSize(parse_size(value).ok_or_else(|| must_be("a size"))?),
            PoolProperty::BucketKey => Self::BucketKey(path()?),
            PoolProperty::Credentials => Self::Credentials(value.parse()?),
            PoolProperty::Fsync => Self::SyncsToBucket(either("cache", "bucket")?),
            PoolProperty::ReadOnly => Self::ReadOnly(either("off", "on")?),
            PoolProperty::AltRoot => {
                return Err(Failure::other(
                    "property 'altroot' can only be set during pool creation or import",
                ));
            }
            PoolProperty::Fact(fact) => Self::Fact(fact, value.into()),
            _ => return Err(Failure::other(format_args!("'{name}' is read-only"))),
        })
    }

    /// Parses the `-o` options of a command. Only a pool in a bucket takes any but `size`.
    pub fn parse_all(settings: &[String], is_in_bucket: bool) -> Result<Vec<Self>> {
        let parse = |setting: &String| match Self::parse(setting)? {
            parsed if is_in_bucket || matches!(parsed, Self::Size(_) | Self::Fact(..)) => Ok(parsed),
            Self::ReadOnly(_) => Err(Failure::other("'readonly' can only be given to 'pool import'")),
            _ => Err(Failure::other(format_args!(
                "'{setting}' applies only to a pool in a bucket, at an s3:// URL"
            ))),
        };
        settings.iter().map(parse).collect()
    }

    /// Refuses those of `settings` that would not be true of a pool.
    pub fn check_facts(settings: &[Self], has_block_devices: bool) -> Result {
        settings.iter().try_for_each(|setting| match setting {
            Self::Fact(fact, value) => fact.check(value, has_block_devices),
            _ => Ok(()),
        })
    }

    /// Checks the `-o` options of a command that adds members.
    pub fn check_for_members(settings: &[String]) -> Result {
        settings.iter().try_for_each(|setting| match Self::parse(setting)? {
            Self::Fact(fact, value) if fact.name == "ashift" => fact.check(&value, false),
            _ => {
                Err(Failure::other(format_args!("'{setting}' cannot be given to a member; only ashift can")))
            }
        })
    }

    /// Changes a pool that exists.
    pub fn apply(&self, pool: &Pool) -> Result {
        match self {
            Self::Size(size) => Ok(pool.set_size(*size)?),
            Self::Fact(fact, value) => fact.check(value, has_block_devices(&pool.members()?)),
            Self::CacheSize(bytes) => Ok(pool.set_cache_size(*bytes)?),
            Self::SyncsToBucket(is_on) => Ok(pool.set_syncs_to_bucket(*is_on)?),
            Self::ReadOnly(_) if !pool.is_in_bucket() => {
                Err(Failure::other("it can only be given to 'pool import'"))
            }
            _ => Err(Failure::other(
                "it can only be given to 'pool create' or 'pool import', for a pool in a bucket",
            )),
        }
    }
}
