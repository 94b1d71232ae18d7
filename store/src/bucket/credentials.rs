//! The choice of where a pool's credentials come from.

use std::str::FromStr;
use std::{env, fmt};

use crate::Error;

/// Where a pool's credentials come from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Credentials {
    /// `AWS_ACCESS_KEY_ID` and its companions, or else the profile in `AWS_PROFILE`, or else the default profile.
    #[default]
    Environment,
    /// This profile, whatever the environment says.
    Profile(String),
    /// The role of the cloud instance, from its metadata service.
    InstanceRole,
}

impl FromStr for Credentials {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.split_once(':') {
            None if text.eq_ignore_ascii_case("environment") => Ok(Self::Environment),
            None if text.eq_ignore_ascii_case("instance-role") => Ok(Self::InstanceRole),
            Some((word, name)) if word.eq_ignore_ascii_case("profile") && !name.is_empty() => {
                Ok(Self::Profile(name.into()))
            }
            _ => Err(Error::InvalidProperty {
                property: "credentials".into(),
                reason: "must be environment, profile:NAME or instance-role".into(),
            }),
        }
    }
}

impl fmt::Display for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Environment => f.write_str("environment"),
            Self::Profile(name) => write!(f, "profile:{name}"),
            Self::InstanceRole => f.write_str("instance-role"),
        }
    }
}

/// A variable of the environment, unless it is empty.
pub(super) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}
