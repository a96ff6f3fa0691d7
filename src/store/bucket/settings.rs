//! How a bucket is reached: the environment's variables, and how long to keep trying.

use std::sync::Arc;
use std::time::Duration;

use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::{BackoffConfig, ObjectStore, RetryConfig};

use crate::error::{Result, ensure};
use crate::store::url::{Provider, Url};

/// How long one try may take, and how many may follow it. A small request fails promptly, and comes first, so that a
/// wrong setting does too. A shard has time for a slow link.
pub(super) const QUICK: (Duration, usize) = (Duration::from_secs(10), 4);
pub(super) const BULK: (Duration, usize) = (Duration::from_secs(120), 8);

/// The service's variables, by their names in lower case. One that is empty is unset.
pub(super) fn from_environment(service: Provider) -> Result<Vec<(String, String)>> {
    let prefixes: &[&str] = match service {
        Provider::S3 => &["AWS_"],
        Provider::Google => &["GOOGLE_"],
        Provider::Azure => &["AZURE_", "IDENTITY_ENDPOINT"],
    };
    let mut settings = Vec::new();
    for (name, value) in std::env::vars_os() {
        // A Kubernetes secret often ends in a newline.
        let (Some(name), Some(value)) = (name.to_str(), value.to_str().map(str::trim)) else { continue };
        if !value.is_empty() && prefixes.iter().any(|prefix| name.starts_with(prefix)) {
            check(name, value)?;
            settings.push((name.to_lowercase(), value.to_owned()));
        }
    }
    Ok(settings)
}

/// Refuses what `object_store` would panic on. The message quotes no value, since that may be a secret.
fn check(name: &str, value: &str) -> Result<()> {
    let is_plain = value.chars().all(|c| c.is_ascii_graphic() && c != '"');
    if name.starts_with("AWS_ENDPOINT") || name == "AZURE_STORAGE_ENDPOINT" {
        let is_url = reqwest::Url::parse(value).is_ok_and(|url| ["http", "https"].contains(&url.scheme()));
        ensure!(
            is_url && is_plain,
            InvalidArgument,
            "{name} must be a URL that starts with http:// or https://"
        );
    }
    let is_sent =
        ["AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION"].contains(&name);
    ensure!(
        !is_sent || is_plain,
        InvalidArgument,
        "{name} holds a space, a quote or a character that is not ASCII"
    );
    Ok(())
}

/// Settings that `object_store` does not know are ignored: other tools share these variables' prefixes.
pub(super) fn connect(
    url: &Url,
    settings: &[(String, String)],
    (timeout, max_retries): (Duration, usize),
) -> object_store::Result<Arc<dyn ObjectStore>> {
    let backoff = BackoffConfig {
        init_backoff: Duration::from_millis(100),
        max_backoff: Duration::from_secs(5),
        base: 5.0,
    };
    // With a timeout of the user's own, only the number of tries ends them.
    let has_own = settings
        .iter()
        .any(|(key, _)| ["aws_timeout", "google_timeout", "azure_timeout"].contains(&key.as_str()));
    let retry = RetryConfig {
        backoff,
        max_retries,
        retry_timeout: if has_own { Duration::MAX } else { 3 * timeout },
    };
    // Allowing HTTP is safe: it is used only for an endpoint that the user has written with http://.
    let defaults =
        [("allow_http".into(), "true".into()), ("timeout".into(), format!("{}s", timeout.as_secs()))];
    macro_rules! build {
        ($builder:ident, $with_bucket:ident) => {{
            let known =
                defaults.iter().chain(settings).filter_map(|(key, value)| Some((key.parse().ok()?, value)));
            let builder =
                known.fold($builder::new(), |builder, (key, value)| builder.with_config(key, value));
            Ok(Arc::new(builder.$with_bucket(&url.bucket).with_retry(retry).build()?))
        }};
    }
    match url.service {
        Provider::S3 => build!(AmazonS3Builder, with_bucket_name),
        Provider::Google => build!(GoogleCloudStorageBuilder, with_bucket_name),
        Provider::Azure => build!(MicrosoftAzureBuilder, with_container_name),
    }
}
