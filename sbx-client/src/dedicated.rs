//! Making a sandbox that is a whole job.

use std::time::Duration;

use sbx_protocol::env::Env;
use sbx_protocol::ids::Nonce;
use sbx_protocol::job_settings::{label, var};
use sbx_protocol::jobs::{JobSpec, Labels, check_labels};
use sbx_protocol::network::Policy;
use sbx_protocol::token::digest;
use sbx_protocol::volume::Volume;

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
    pub volumes: Vec<Volume>,
    /// `None` is unrestricted, and cannot be narrowed later.
    pub network: Option<Policy>,
    /// Gives the sandbox your Hugging Face token, as the secret `HF_TOKEN`.
    pub forward_hf_token: bool,
    /// It ends this long after it started, busy or not. By default, after 24 hours.
    pub max_lifetime: Option<Duration>,
    /// While a sandbox that was made with this key is listed, it is returned and no other is made.
    pub key: Option<String>,
}

impl SandboxOptions {
    fn spec(&self, client: &Client) -> Result<JobSpec, Error> {
        // They would configure the server.
        let names = self.env.keys().chain(self.secrets.keys());
        check_names(names.filter(|name| *name != var::ALLOW_UNVERIFIED_SERVER), "SBX_")?;
        check_names(self.labels.keys(), label::SANDBOX)?;
        check_labels(&self.labels)?;
        let mut spec = JobSpec {
            secrets: self.secrets.clone(),
            timeout_seconds: self.max_lifetime.map(whole_secs),
            ..JobSpec::default()
        };
        if self.forward_hf_token {
            spec.secrets.insert(var::HF_TOKEN.into(), client.token_to_forward()?);
        }
        spec.workload.environment = self.env.clone();
        if let Some(policy) = &self.network {
            policy.entries()?;
            spec.workload
                .environment
                .insert(var::NETWORK.into(), serde_json::json!(policy).to_string());
        }
        spec.workload.volumes = self.volumes.clone();
        spec.workload.labels = self.labels.clone();
        spec.workload.labels.insert(label::MODE.into(), label::MODE_DEDICATED.into());
        Ok(spec)
    }
}

impl Sandbox {
    /// Starts a job that is this one sandbox. If this is dropped half way, the job idles out.
    pub async fn create(client: &Client, options: SandboxOptions) -> Result<Self, Error> {
        Self::create_unless(client, options, std::future::pending()).await
    }

    /// Like [`Self::create`], but once `abandoned` completes, the job is cancelled and this fails.
    pub async fn create_unless(
        client: &Client,
        options: SandboxOptions,
        abandoned: impl Future<Output = ()>,
    ) -> Result<Self, Error> {
        let spec = options.spec(client)?;
        let SandboxOptions { job: options, key, network, .. } = options;
        let keyed = key.map(|key| Nonce::from_random(digest(&[b"sbx-create", key.as_bytes()])));
        if let Some(nonce) = &keyed {
            for job in client.jobs_with_nonce(nonce).await? {
                let server = Server::of_job(client, &job)?;
                match server.wait_for_start(options.time_to_answer(), options.start_timeout).await {
                    Err(Error::JobEnded(_)) => {}
                    ready => return ready.map(|_| Self::dedicated(server)),
                }
            }
        }
        let nonce =
            keyed.clone().unwrap_or_else(|| Nonce::from_random(client.seams.random.bytes()));
        let Submitted { job, may_have_twins } =
            launch::submit(client, &options, spec, &nonce, 0).await?;
        let started = async {
            let server = Server::of_job(client, &job)?;
            match server.wait_for_start(options.time_to_answer(), options.start_timeout).await {
                // An older server ignores a policy.
                Ok(_) if network.is_some() && server.greeting().network != network => {
                    Err(Error::PolicyNotApplied(job.id.clone()))
                }
                Ok(_) => Ok(Self::dedicated(server)),
                Err(error) => Err(server.start_failure(error).await),
            }
        };
        let started = tokio::select! {
            biased;
            started = started => started,
            () = abandoned => Err(Error::StartFailed { job: job.id.clone(), reason: "it was abandoned".into() }),
        };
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
