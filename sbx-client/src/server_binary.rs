//! Which server a job fetches.

use http::Uri;
use sbx_protocol::job_settings::var;
use sbx_protocol::jobs::Workload;
use sbx_protocol::volume::Volume;

use crate::Error;

/// Release 0.9.0, as `huggingface_hub` 2.9.0 pins it.
const OFFICIAL_SHA256: &str = "f92a5a873983673c87576f92788f4b4ce5a264c05981cbb159f2f4172824872f";
const OFFICIAL_BUCKET: &str = "huggingface/sbx-server";
const MOUNT_PATH: &str = "/.sbx-server-volume";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ServerBinary {
    /// A file that anyone can download, as `just publish` makes it.
    Published { url: String, sha256: String },
    /// Hugging Face's own. It speaks protocol 3, with none of our extensions.
    Official,
}

impl ServerBinary {
    /// The one that `SBX_SERVER_URL` and `SBX_SERVER_SHA256` name, if either is set.
    pub fn from_env() -> Result<Option<Self>, Error> {
        let text = |name| Some(crate::environment::text(name)?.trim().to_owned());
        match (text(var::SERVER_URL), text(var::SERVER_SHA256)) {
            (Some(url), Some(sha256)) => Ok(Some(Self::Published { url, sha256 })),
            (None, None) => Ok(None),
            _ => Err(Error::Invalid(format!(
                "set both {} and {}, as `just publish` prints them",
                var::SERVER_URL,
                var::SERVER_SHA256
            ))),
        }
    }

    pub(crate) fn of_job(workload: &Workload) -> Option<Self> {
        let value = |name| workload.environment.get(name).cloned();
        Some(Self::Published { url: value(var::SERVER_URL)?, sha256: value(var::SERVER_SHA256)? })
    }

    /// Tells the bootstrap of `workload` where to find it.
    pub(crate) fn add_to(&self, workload: &mut Workload, endpoint: &str) -> Result<(), Error> {
        let (url, sha256) = match self {
            Self::Published { url, sha256 } => (url.clone(), sha256.to_ascii_lowercase()),
            Self::Official => (
                format!(
                    "{endpoint}/buckets/{OFFICIAL_BUCKET}/resolve/sbx-server-{OFFICIAL_SHA256}"
                ),
                OFFICIAL_SHA256.into(),
            ),
        };
        if !url.parse::<Uri>().is_ok_and(|url| matches!(url.scheme_str(), Some("http" | "https"))) {
            return Err(Error::Invalid(format!("the server's URL is not http(s): {url:?}")));
        }
        if sha256.len() != 64 || !sha256.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            let problem = format!("the server's SHA-256 is not 64 hex digits: {sha256:?}");
            return Err(Error::Invalid(problem));
        }
        let on_the_hub = url.strip_prefix(endpoint).and_then(|path| path.strip_prefix('/'));
        if let Some(volume) = on_the_hub.and_then(|path| Volume::holding(path, MOUNT_PATH)) {
            workload.volumes.push(volume);
            workload.environment.insert(var::SERVER_MOUNT.into(), MOUNT_PATH.into());
        }
        let found_at = [(var::SERVER_URL.into(), url), (var::SERVER_SHA256.into(), sha256)];
        workload.environment.extend(found_at);
        Ok(())
    }
}
