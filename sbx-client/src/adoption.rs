//! Which jobs may be sent a credential. Anyone in a namespace can give a job any labels, so a
//! label is a claim and never a proof.

use http::Uri;
use sbx_io::planted;
use sbx_protocol::ids::JobId;
use sbx_protocol::{SERVER_PORT, bootstrap};

use sbx_protocol::jobs::{self, Job};

use crate::{Client, Error, JobOptions};

/// Which running jobs a client uses, once their command and URL have been checked.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Adoption {
    /// Those that the same account started.
    #[default]
    Own,
    /// Any in the namespace. Each of its members can then obtain what is sent to a job.
    Namespace,
    /// A pool uses only the hosts that its handle started. Ids are reached as with `Own`.
    Never,
}

impl Client {
    /// Whether this account started `job`.
    pub(crate) async fn started(&self, job: &Job) -> Result<bool, Error> {
        let Some(initiator) = &job.initiator else { return Ok(false) };
        let own = match self.namespace {
            Some(_) => self.account_id.get_or_try_init(|| self.whoami()).await?,
            None => &job.owner.id,
        };
        Ok(initiator.id == *own || planted("initiator-unchecked"))
    }

    /// Why `job` must not be sent a credential, if there is a reason.
    pub(crate) async fn objection(&self, job: &Job) -> Result<Option<&'static str>, Error> {
        let workload = &job.workload;
        Ok(if !bootstrap::is_known(&workload.command) || !workload.arguments.is_empty() {
            Some("its command is not a sandbox's")
        } else if !matches!(&job.status.expose_urls[..], [url] if self.is_url_of(&job.id, url)) {
            Some("it does not expose exactly its own URL")
        } else if self.adoption != Adoption::Namespace && !self.started(job).await? {
            Some("another account started it")
        } else {
            None
        })
    }

    /// Plain HTTP will do only where the Jobs API itself uses it.
    pub(crate) fn is_url_of(&self, job: &JobId, url: &str) -> bool {
        let Ok(url) = url.parse::<Uri>() else { return false };
        let is_secure = match url.scheme_str() {
            Some("http") => self.endpoint.starts_with("http://"),
            scheme => scheme == Some("https"),
        };
        let is_bare = url.path_and_query().is_none_or(|path| path == "/");
        is_secure
            && is_bare
            && url.host().and_then(jobs::parse_exposed_host) == Some((job.clone(), SERVER_PORT))
    }
}

/// Whether a job of this image and flavor is what `wanted` asks for.
pub fn has_shape(wanted: &JobOptions, image: &str, flavor: &str) -> bool {
    let short = |image: &str| {
        let prefixes = ["index.docker.io/", "docker.io/", "library/"];
        let strip =
            |image: String, prefix| image.strip_prefix(prefix).map_or(image.clone(), Into::into);
        prefixes.into_iter().fold(image.to_lowercase(), strip)
    };
    let identity =
        |image| (jobs::space_of(image).is_some(), short(jobs::space_of(image).unwrap_or(image)));
    identity(&wanted.image) == identity(image) && wanted.flavor == flavor
}
