//! The URLs that name pools in buckets.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

const SCHEME: &str = "s3://";
/// S3 takes keys of up to 1,024 bytes, and the pool's own names need some of that.
const MAX_PREFIX_BYTES: usize = 900;

/// `s3://BUCKET/PREFIX`. The prefix may be empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BucketUrl {
    pub(super) bucket: String,
    pub(super) prefix: String,
}

impl BucketUrl {
    /// Whether `text` is meant as a URL, and not as the name of a file.
    #[doc(hidden)]
    pub fn is_meant(text: &str) -> bool {
        text.split_once("://").is_some_and(|(scheme, _)| scheme.chars().all(|it| it.is_ascii_alphanumeric()))
    }
}

impl FromStr for BucketUrl {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // What stands before an '@' may be credentials, which no error shows.
        let shown = || text.rsplit_once('@').map_or(text.into(), |(_, rest)| format!("...@{rest}"));
        let invalid = |reason: &str| Err(Error::InvalidName { name: shown(), reason: reason.into() });
        let rest = text.split_at_checked(SCHEME.len()).filter(|(it, _)| it.eq_ignore_ascii_case(SCHEME));
        let Some((_, rest)) = rest else {
            return invalid(
                "a bucket is named by s3://BUCKET/PREFIX; for a server other than AWS, set AWS_ENDPOINT_URL",
            );
        };
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let prefix = prefix.trim_end_matches('/');
        let is_in_name = |it: char| it.is_ascii_alphanumeric() || "._-".contains(it);
        if !bucket.starts_with(|it: char| it.is_ascii_alphanumeric()) || !bucket.chars().all(is_in_name) {
            return invalid("a bucket's name has only letters, digits, '.', '_' and '-'");
        } else if prefix.len() > MAX_PREFIX_BYTES {
            return Err(Error::Limit { what: "the length of the prefix", limit: "900 bytes" });
        } else if prefix.contains(char::is_control)
            || (!prefix.is_empty() && prefix.split('/').any(|part| matches!(part, "" | "." | "..")))
        {
            return invalid("a prefix has no control characters, and no part that is empty, '.' or '..'");
        }
        Ok(Self { bucket: bucket.into(), prefix: prefix.into() })
    }
}

impl fmt::Display for BucketUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.prefix.is_empty() { "" } else { "/" };
        write!(f, "{SCHEME}{}{slash}{}", self.bucket, self.prefix)
    }
}

#[test]
fn a_url_has_one_spelling_or_is_refused() {
    let spelt = |text: &str| text.parse::<BucketUrl>().map(|url| url.to_string()).ok();
    assert_eq!(spelt("S3://b/a b/c%2F//").as_deref(), Some("s3://b/a b/c%2F"));
    assert_eq!(spelt("s3://b/").as_deref(), Some("s3://b"));
    for bad in
        ["s3://", "gs://b/p", "s3://key:secret@b/p", "s3://b//p", "s3://b/../p", "s3://b/p\n", "s3://../p"]
    {
        assert_eq!(spelt(bad), None, "{bad}");
    }
    for bad in ["s3://key:secret@b/p", "s3://key:secret/x@b/p", "https://key:secret@host/b"] {
        assert!(!bad.parse::<BucketUrl>().unwrap_err().to_string().contains("secret"), "{bad}");
    }
}
