//! The name of a place in an object store.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::error::{Result, ensure, err};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Provider {
    S3,
    Google,
    Azure,
}

/// The first of each service's schemes is the one that is shown. Hadoop's `s3a` names the same objects.
const SCHEMES: [(&str, Provider); 4] =
    [("s3", Provider::S3), ("s3a", Provider::S3), ("gs", Provider::Google), ("az", Provider::Azure)];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Url {
    pub service: Provider,
    pub bucket: String,
    /// As it was typed, like the keys of the clouds' own commands: `%20` is three characters. No slash is doubled or
    /// at either end.
    pub key: String,
}

impl Url {
    /// `None` for anything that does not start with a store's scheme.
    pub fn parse(location: &Path) -> Result<Option<Url>> {
        let Some((scheme, rest)) = location.to_str().and_then(|text| text.trim().split_once("://")) else {
            return Ok(None);
        };
        let Some(&(_, service)) = SCHEMES.iter().find(|(name, _)| scheme.eq_ignore_ascii_case(name)) else {
            return Ok(None);
        };
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        // These two errors do not quote the URL, which may hold a secret. A secret key may have a slash in it, which
        // puts the `@` in the key.
        let has_login = bucket.contains('@') || (bucket.contains(':') && key.contains('@'));
        ensure!(
            !has_login,
            InvalidArgument,
            "a {scheme}:// URL takes no credentials; put them in the environment"
        );
        ensure!(
            !rest.contains('?'),
            InvalidArgument,
            "a {scheme}:// URL takes no query; put settings in the environment"
        );
        let is_bucket =
            !bucket.is_empty() && bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        ensure!(
            is_bucket,
            InvalidArgument,
            "{bucket:?} is not the name of a bucket, as in {scheme}://bucket/folder"
        );
        let steps: Vec<&str> = key.split('/').filter(|step| !step.is_empty()).collect();
        match steps.iter().find(|step| [".", ".."].contains(step) || step.contains(char::is_control)) {
            Some(step) => Err(err!(InvalidArgument, "{location:?} has {step:?} as the name of a folder")),
            None => Ok(Some(Url { service, bucket: bucket.into(), key: steps.join("/") })),
        }
    }

    /// Something under it. `name` has no slash at either end.
    #[cfg(feature = "object-stores")]
    pub fn join(&self, name: &str) -> Url {
        let key = if self.key.is_empty() { name.into() } else { format!("{}/{name}", self.key) };
        Url { key, ..self.clone() }
    }

    /// For where the API has a path.
    pub fn to_path(&self) -> PathBuf {
        self.to_string().into()
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, _) = SCHEMES.iter().find(|(_, service)| *service == self.service).expect("each has one");
        write!(f, "{scheme}://{}{}{}", self.bucket, if self.key.is_empty() { "" } else { "/" }, self.key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Option<String>> {
        Ok(Url::parse(text.as_ref())?.map(|url| url.to_string()))
    }

    #[test]
    fn each_place_has_one_spelling() {
        for text in ["s3://b/a b/é%20", "S3A://b//a b/é%20/", " s3://b/a b/é%20\r\n"] {
            assert_eq!(parse(text).unwrap().unwrap(), "s3://b/a b/é%20");
        }
        assert_eq!(parse("gs://b/").unwrap().unwrap(), "gs://b");
        for local in ["s3", "/s3://b", "hdfs://b/run"] {
            assert_eq!(parse(local).unwrap(), None);
        }
    }

    #[test]
    fn a_wrong_url_is_refused_and_its_secret_is_not_quoted() {
        for (text, cause) in [
            ("s3://id:SECRET@b/run", "credentials"),
            ("s3://id:SECRET/MORE@b/run", "credentials"),
            ("az://c/run?sig=SECRET", "query"),
            ("s3:///run", "bucket"),
            ("s3://localhost:9000/b", "bucket"),
            ("s3://b/a/../c", "\"..\""),
        ] {
            let message = parse(text).unwrap_err().to_string();
            assert!(message.contains(cause) && !message.contains("SECRET"), "{message}");
        }
    }
}
