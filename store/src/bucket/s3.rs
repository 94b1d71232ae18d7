//! Requests to an S3-compatible server. Nothing asynchronous leaves this file.

use std::error::Error as _;
use std::ops::Range;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::path::Path;
use object_store::{
    Certificate, ClientOptions, GetOptions, ObjectStore, PutMode, RetryConfig, UpdateVersion,
};
use parking_lot::Mutex;
use reqwest::Url;
use tokio::runtime::{Builder, Runtime};

use super::credentials::{Credentials, variable};
use super::objects::{Answer, Condition, ETag, Objects, Refusal};
use super::{BucketOptions, BucketUrl};
use crate::format::bucket::MAX_PAGE_BYTES;
use crate::format::link::Settings;

const CONNECT_TIME: Duration = Duration::from_secs(5);

/// It is started by the first request, so a process may fork until then.
static RUNTIME: LazyLock<std::io::Result<Runtime>> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(2).thread_name("s3").enable_all().build());

pub(super) struct S3 {
    url: BucketUrl,
    endpoint: Option<Url>,
    region: Option<String>,
    credentials: Credentials,
    /// It is dropped when the server refuses a request, so that renewed credentials are found.
    client: Mutex<Option<Arc<AmazonS3>>>,
}

/// Checks an endpoint. The error leaves its text out, since that may hold a password.
fn parse_endpoint(text: &str) -> Result<Url, String> {
    let is_plain = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && url.password().or(url.query()).or(url.fragment()).is_none()
    };
    let reason = "the endpoint must be a URL such as https://HOST:PORT, with no user name or query";
    Url::parse(text).ok().filter(is_plain).ok_or(reason.into())
}

fn is_header_text(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ')
}

/// It makes no request.
pub(super) fn connect(settings: &Settings) -> Result<Box<dyn Objects>, String> {
    Ok(Box::new(S3::new(settings)?))
}

/// The endpoint and the region that `options` give, or else the environment or the profile.
pub(super) fn locate(options: &BucketOptions) -> Result<(Option<String>, Option<String>), String> {
    let endpoint =
        options.endpoint.clone().map_or_else(|| options.credentials.endpoint(), |it| Ok(Some(it)))?;
    endpoint.as_deref().map(parse_endpoint).transpose()?;
    Ok((endpoint, options.region.clone().map_or_else(|| options.credentials.region(), |it| Ok(Some(it)))?))
}

impl S3 {
    fn new(settings: &Settings) -> Result<Self, String> {
        let is_name = |text: &String| text.chars().all(|it| it.is_ascii_alphanumeric() || "-_".contains(it));
        if !settings.region.iter().all(is_name) {
            return Err("a region's name has only letters, digits, '-' and '_'".into());
        }
        Ok(Self {
            url: settings.url.parse().map_err(|error| format!("{error}"))?,
            endpoint: settings.endpoint.as_deref().map(parse_endpoint).transpose()?,
            region: settings.region.clone(),
            credentials: settings.credentials.parse().map_err(|error| format!("{error}"))?,
            client: Mutex::default(),
        })
    }

    fn connect(&self) -> Result<AmazonS3, String> {
        // This fails only if the program has chosen a provider already.
        let _ = crate::crypto::tls_algorithms().install_default();
        let is_http = self.endpoint.as_ref().is_some_and(|url| url.scheme() == "http");
        let is_local = matches!(
            self.endpoint.as_ref().and_then(Url::host_str),
            Some("127.0.0.1" | "[::1]" | "localhost")
        );
        let mut options = ClientOptions::new()
            .with_allow_http(is_http)
            .with_no_system_certificates(is_http)
            .with_timeout_disabled()
            .with_connect_timeout(CONNECT_TIME);
        if let Some(path) = variable("AWS_CA_BUNDLE") {
            let pem = std::fs::read(&path).map_err(|error| format!("cannot read '{path}': {error}"))?;
            let roots =
                Certificate::from_pem_bundle(&pem).map_err(|_| format!("'{path}' is not a PEM file"))?;
            options = roots.into_iter().fold(options, ClientOptions::with_root_certificate);
        }
        let mut builder = AmazonS3Builder::new()
            .with_bucket_name(&self.url.bucket)
            .with_client_options(options)
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
            // Only plain HTTP across a network needs a hash to show the server that an upload is intact.
            .with_unsigned_payload(!is_http || is_local);
        if let Some(endpoint) = &self.endpoint {
            builder = builder.with_endpoint(endpoint.as_str());
        }
        if let Some(region) = &self.region {
            builder = builder.with_region(region);
        }
        // Without a key the crate asks the metadata service, so only a role that was asked for may lack one.
        builder = match (self.credentials.access_key()?, variable("AWS_EC2_METADATA_SERVICE_ENDPOINT")) {
            (Some(key), _) if !is_header_text(&key.id) || !key.token.iter().all(|it| is_header_text(it)) => {
                return Err("the credentials have characters that no access key has".into());
            }
            (Some(key), _) => (key.token.into_iter().fold(builder, AmazonS3Builder::with_token))
                .with_access_key_id(key.id)
                .with_secret_access_key(key.secret),
            (None, Some(service)) => {
                builder.with_metadata_endpoint(parse_endpoint(&service)?.as_str().trim_end_matches('/'))
            }
            (None, None) => builder,
        };
        builder.build().map_err(|error| innermost(&error))
    }

    /// A key with the pool's prefix before it.
    fn within(&self, key: &str) -> String {
        if self.url.prefix.is_empty() { key.into() } else { format!("{}/{key}", self.url.prefix) }
    }

    fn path(&self, key: &str) -> Answer<Path> {
        Path::parse(self.within(key)).map_err(|error| Refusal::Lasting(error.to_string()))
    }

    fn run<T: Send + 'static, F: Future<Output = object_store::Result<T>> + Send + 'static>(
        &self,
        time: Duration,
        request: impl FnOnce(Arc<AmazonS3>) -> F,
    ) -> Answer<T> {
        let client = match &mut *self.client.lock() {
            Some(client) => client.clone(),
            none => none.insert(Arc::new(self.connect().map_err(Refusal::Lasting)?)).clone(),
        };
        let runtime = RUNTIME.as_ref().map_err(|error| Refusal::Lasting(error.to_string()))?;
        let (request, (sender, answer)) = (request(client), crossbeam_channel::bounded(1));
        let task = runtime.spawn(async move { drop(sender.send(request.await)) });
        let Ok(answer) = answer.recv_timeout(time) else {
            task.abort();
            return Err(Refusal::Passing(format!(
                "{} has not answered in {} s",
                self.server(),
                time.as_secs()
            )));
        };
        answer.map_err(|error| self.refusal(&error)).inspect_err(|refusal| {
            self.client.lock().take_if(|_| matches!(refusal, Refusal::Lasting(_)));
        })
    }

    /// Of the server's reply it keeps only the status and the code, since the rest may repeat the credentials.
    fn refusal(&self, error: &object_store::Error) -> Refusal {
        use object_store::Error::{AlreadyExists, NotFound, Precondition};
        let (text, server) = (error.to_string(), self.server());
        let word_after = |mark: &str| {
            let rest = text.split_once(mark).map_or("", |(_, rest)| rest);
            rest.chars().take_while(char::is_ascii_alphanumeric).take(64).collect::<String>()
        };
        let (status, code) = (word_after("status code: ").parse::<u16>().ok(), word_after("<Code>"));
        let answer = format!("{} {code}", status.unwrap_or_default());
        let answer = answer.trim_end();
        match (status, code.as_str()) {
            (_, "NoSuchBucket") => {
                Refusal::Lasting(format!("the bucket '{}' does not exist at {server}", self.url.bucket))
            }
            // Two conditional writes have met, and neither need have won.
            (Some(409), _) => Refusal::Passing(format!("{server} answers {answer}")),
            _ if matches!(error, Precondition { .. } | AlreadyExists { .. }) => Refusal::Conflict,
            _ if matches!(error, NotFound { .. }) || status == Some(416) => Refusal::Missing,
            (_, "RequestTimeTooSkewed") => {
                Refusal::Lasting(format!("this host's clock differs too much from that of {server}"))
            }
            (Some(401 | 403), _) | (_, "ExpiredToken" | "InvalidToken" | "InvalidTokenId") => {
                Refusal::Lasting(format!("access denied: {server} has refused the credentials ({answer})"))
            }
            (Some(408 | 429 | 500 | 502..), _) | (_, "RequestTimeout" | "IncompleteBody") => {
                Refusal::Passing(format!("{server} answers {answer}"))
            }
            _ if code == "AuthorizationHeaderMalformed" || text.contains("Received redirect") => {
                Refusal::Lasting("the bucket is in another region; set AWS_REGION".into())
            }
            (Some(_), _) => Refusal::Lasting(format!("{server} answers {answer}")),
            (None, _) => match innermost(error) {
                cause if cause.contains("certificate") => {
                    Refusal::Lasting(format!("cannot trust {server}: {cause}"))
                }
                cause => Refusal::Passing(format!("cannot reach {server}: {cause}")),
            },
        }
    }
}

fn innermost(error: &object_store::Error) -> String {
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    causes.last().map_or(error.to_string(), |cause| cause.to_string())
}

impl Objects for S3 {
    fn get(&self, key: &str, range: Range<u64>, time: Duration) -> Answer<(Vec<u8>, Option<ETag>)> {
        // Some servers answer a range that covers a whole object in a way that the crate refuses.
        let (path, most) = (self.path(key)?, range.end - range.start);
        let options = GetOptions::default().with_range(Some(range).filter(|it| *it != (0..MAX_PAGE_BYTES)));
        self.run(time, |client| async move {
            let reply = client.get_opts(&path, options).await?;
            let (tag, length) = (
                reply.meta.e_tag.clone().map(ETag),
                (reply.range.end - reply.range.start).min(most) as usize,
            );
            // The crate has checked the range, but a server could send more than that.
            let (mut bytes, mut pieces) = (Vec::with_capacity(length), reply.into_stream());
            while let Some(piece) = pieces.try_next().await?.filter(|it| bytes.len() + it.len() <= length) {
                bytes.extend_from_slice(&piece);
            }
            Ok((bytes, tag))
        })
    }

    fn put(&self, key: &str, bytes: Bytes, condition: Condition, time: Duration) -> Answer<()> {
        let (path, mode) = (
            self.path(key)?,
            match condition {
                Condition::None => PutMode::Overwrite,
                Condition::Absent => PutMode::Create,
                Condition::Matches(ETag(tag)) => {
                    PutMode::Update(UpdateVersion { e_tag: Some(tag), version: None })
                }
            },
        );
        self.run(
            time,
            |client| async move { client.put_opts(&path, bytes.into(), mode.into()).await.map(drop) },
        )
    }

    fn delete(&self, keys: &[String], time: Duration) -> Answer<()> {
        let paths = keys.iter().map(|key| self.path(key)).collect::<Answer<Vec<_>>>()?;
        self.run(time, |client| {
            client.delete_stream(stream::iter(paths).map(Ok).boxed()).try_for_each(async |_| Ok(()))
        })
    }

    fn list(&self, folder: &str, after: Option<&str>, time: Duration) -> Answer<Vec<String>> {
        let (own, offset) = (self.within(""), after.map(|key| self.within(key)));
        let prefix = if folder.is_empty() { own.clone() } else { format!("{own}{folder}/") };
        let page = self.run(time, |client| async move {
            let options = PaginatedListOptions { offset, ..PaginatedListOptions::default() };
            client.list_paginated(Some(&prefix), options).await
        })?;
        let keys =
            page.result.objects.iter().filter_map(|object| object.location.as_ref().strip_prefix(&own));
        Ok(keys.map(Into::into).collect())
    }

    fn server(&self) -> String {
        self.endpoint.as_ref().map_or("Amazon S3".into(), |url| url.as_str().trim_end_matches('/').into())
    }
}
