//! Stands in for `s3.rs` without the `buckets` feature. No bucket's pool can then be made, imported or opened.

use super::BucketOptions;
use super::objects::Objects;
use crate::Condition;
use crate::format::link::Settings;

fn refuse<T>() -> Result<T, String> {
    Err(Condition::FeatureLeftOut.with(&[&"buckets"]))
}

pub(super) fn connect(_: &Settings) -> Result<Box<dyn Objects>, String> {
    refuse()
}

pub(super) fn locate(_: &BucketOptions) -> Result<(Option<String>, Option<String>), String> {
    refuse()
}
