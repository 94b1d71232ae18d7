//! Finding credentials, the endpoint and the region where the AWS tools keep them.

use std::path::PathBuf;
use std::{env, io};

use ini::{Ini, ParseOption};

use super::credentials::{Credentials, variable};

pub(super) struct AccessKey {
    pub id: String,
    pub secret: String,
    pub token: Option<String>,
}

/// The settings of one profile. Those from the file of credentials come first.
struct Profile {
    name: String,
    settings: Vec<(String, String)>,
}

impl Profile {
    fn read(name: String) -> Result<Self, String> {
        let mut settings = Vec::new();
        for (variable_name, default) in
            [("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials"), ("AWS_CONFIG_FILE", ".aws/config")]
        {
            let path = variable(variable_name).map(PathBuf::from);
            let Some(path) = path.or_else(|| Some(env::home_dir()?.join(default))) else { continue };
            let options = ParseOption { enabled_quote: false, enabled_escape: false, ..Default::default() };
            let file = match Ini::load_from_file_opt(&path, options) {
                Ok(file) => file,
                Err(ini::Error::Io(error)) if error.kind() == io::ErrorKind::NotFound => continue,
                Err(ini::Error::Io(error)) => {
                    return Err(format!("cannot read '{}': {error}", path.display()));
                }
                Err(ini::Error::Parse(error)) => {
                    return Err(format!("'{}' is malformed near line {}", path.display(), error.line));
                }
            };
            let is_own = |section: &str| section.strip_prefix("profile ").unwrap_or(section).trim() == name;
            let sections = file.iter().filter(|(section, _)| section.is_some_and(is_own));
            let pairs = sections.flat_map(|(_, pairs)| pairs.iter());
            settings.extend(pairs.map(|(key, value)| (key.into(), value.into())));
        }
        Ok(Self { name, settings })
    }

    fn get(&self, key: &str) -> Option<String> {
        let mut found = self.settings.iter().filter(|(own, _)| own.eq_ignore_ascii_case(key));
        found.find(|(_, value)| !value.is_empty()).map(|(_, value)| value.clone())
    }
}

impl Credentials {
    fn profile(&self) -> Result<Profile, String> {
        Profile::read(match self {
            Self::Profile(name) => name.clone(),
            _ => variable("AWS_PROFILE").unwrap_or("default".into()),
        })
    }

    /// A setting from the first of `variables` that is set, or from the profile. A named profile goes first.
    fn setting(&self, variables: [&str; 2], key: &str) -> Result<Option<String>, String> {
        match (variables.into_iter().find_map(variable), self) {
            (Some(value), Self::Environment | Self::InstanceRole) => Ok(Some(value)),
            (value, _) => Ok(self.profile()?.get(key).or(value)),
        }
    }

    pub(super) fn endpoint(&self) -> Result<Option<String>, String> {
        let endpoint = self.setting(["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"], "endpoint_url")?;
        Ok(endpoint.or_else(|| variable("AWS_ENDPOINT")))
    }

    pub(super) fn region(&self) -> Result<Option<String>, String> {
        self.setting(["AWS_REGION", "AWS_DEFAULT_REGION"], "region")
    }

    /// `None` stands for the instance's role.
    pub(super) fn access_key(&self) -> Result<Option<AccessKey>, String> {
        match (self, variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY")) {
            (Self::InstanceRole, ..) => return Ok(None),
            (Self::Profile(_), ..) | (_, None, None) => {}
            (_, Some(id), Some(secret)) => {
                return Ok(Some(AccessKey { id, secret, token: variable("AWS_SESSION_TOKEN") }));
            }
            _ => {
                return Err(
                    "the credentials are incomplete: set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
                        .into(),
                );
            }
        }
        let profile = self.profile()?;
        match profile.get("aws_access_key_id").zip(profile.get("aws_secret_access_key")) {
            Some((id, secret)) => Ok(Some(AccessKey { id, secret, token: profile.get("aws_session_token") })),
            None if *self == Self::Environment => Err(format!(
                "no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give the profile '{}' an access key",
                profile.name
            )),
            None => Err(format!("no credentials: the profile '{}' has no access key", profile.name)),
        }
    }
}
