//! Making a sandbox that is a whole job.

use std::time::Duration;

use sbx_protocol::env::Env;
use sbx_protocol::ids::Nonce;
use sbx_protocol::job_settings::label;
use sbx_protocol::jobs::{JobSpec, Labels};
use sbx_protocol::token::digest;

use crate::jobs::Submitted;
use crate::launch::{self, whole_secs};
use crate::sandbox::check_names;
use crate::server::Server;
use crate::{Client, Error, JobOptions, Sandbox};

/// How to make a dedicated sandbox.
#[derive(Clone, Default)]
pub struct SandboxOptions {
    pub job: JobOptions,
    pub env: Env,
    /// Like `env`, but the Jobs API never shows them again.
    pub secrets: Env,
    pub labels: Labels,
    /// It ends this long after it started, busy or not. By default, after 24 hours.
    pub max_lifetime: Option<Duration>,
    /// While a sandbox that was made with this key is listed, it is returned and no other is made.
    pub key: Option<String>,
}

impl Sandbox {
    /// Starts a job that is this one sandbox.
    pub async fn create(client: &Client, options: SandboxOptions) -> Result<Self, Error> {
        let SandboxOptions { job: options, env, secrets, labels, max_lifetime, key } = options;
        // They would configure the server.
        check_names(env.keys().chain(secrets.keys()), "SBX_")?;
        check_names(labels.keys(), label::SANDBOX)?;
        let mut spec = JobSpec {
            secrets,
            timeout_seconds: max_lifetime.map(whole_secs),
            ..JobSpec::default()
        };
        spec.workload.environment = env;
        spec.workload.labels = labels;
        spec.workload.labels.insert(label::MODE.into(), label::MODE_DEDICATED.into());

        let keyed = key.map(|key| Nonce::from_random(digest(&[b"sbx-create", key.as_bytes()])));
        if let Some(nonce) = &keyed {
            for job in client.jobs_with_nonce(nonce).await? {
                let server = Server::of_job(client, &job)?;
                match server.wait_until_ready(options.start_timeout).await {
                    Err(Error::JobEnded(_)) => {}
                    ready => return ready.map(|_| Self::dedicated(server)),
                }
            }
        }
        let nonce =
            keyed.clone().unwrap_or_else(|| Nonce::from_random(client.seams.random.bytes()));
        let Submitted { job, may_have_twins } =
            launch::submit(client, &options, spec, &nonce).await?;
        let started = async {
            let server = Server::of_job(client, &job)?;
            match server.wait_until_ready(options.start_timeout).await {
                Ok(_) => Ok(Self::dedicated(server)),
                Err(error) => Err(server.start_failure(error).await),
            }
        };
        let started = started.await;
        // What cannot be cancelled idles out. With a key, a twin may be another caller's sandbox.
        if started.is_err() {
            let _ = client.cancel_job(&job.id).await;
        }
        if may_have_twins && keyed.is_none() {
            for twin in client.jobs_with_nonce(&nonce).await.unwrap_or_default() {
                if twin.id != job.id {
                    let _ = client.cancel_job(&twin.id).await;
                }
            }
        }
        started
    }
}
