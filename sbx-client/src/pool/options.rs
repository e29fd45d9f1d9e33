//! What a pool and its sandboxes are to be like.

use std::time::Duration;

use sbx_protocol::env::Env;
use sbx_protocol::ids::PoolId;
use sbx_protocol::job_settings::{label, var};
use sbx_protocol::jobs::{Job, JobSpec, Labels, SCHEDULING_TIMEOUT_SECS};
use sbx_protocol::limits;
use sbx_protocol::network::Policy;
use sbx_protocol::pool::CreateRequest;
use sbx_protocol::token::hex_digest;

use crate::launch::whole_secs;
use crate::sandbox::check_names;
use crate::{Client, Error, JobOptions, ServerBinary};

#[derive(Debug, Clone, PartialEq)]
pub struct PoolOptions {
    pub job: JobOptions,
    pub per_host: u32,
    pub max_hosts: Option<u32>,
}

impl Default for PoolOptions {
    fn default() -> Self {
        Self { job: JobOptions::default(), per_host: 50, max_hosts: None }
    }
}

impl PoolOptions {
    /// Whether a pool can be started with these options and `warm` hosts.
    pub fn check(&self, warm: u32) -> Result<(), Error> {
        if !(1..=limits::CAPACITY).contains(&self.per_host) {
            return Err(Error::Invalid(format!(
                "a host takes 1 to {} sandboxes",
                limits::CAPACITY
            )));
        }
        match self.max_hosts.is_some_and(|most| most < warm.max(1)) {
            true => {
                Err(Error::Invalid(format!("max_hosts is below the {} to start with", warm.max(1))))
            }
            false => Ok(()),
        }
    }

    /// A pool has no record but its hosts.
    pub(crate) fn of_host(job: &Job) -> Self {
        let env = &job.workload.environment;
        let number =
            |name: &str| env.get(name).and_then(|text| text.parse::<u32>().ok()).filter(|n| *n > 0);
        let default = JobOptions::default();
        let scheduling = job
            .workload
            .scheduling_timeout_seconds
            .map(|secs| secs.min(*SCHEDULING_TIMEOUT_SECS.end()));
        let job = JobOptions {
            image: job.workload.image().unwrap_or_default(),
            flavor: job.workload.flavor.clone(),
            idle_timeout: number(var::IDLE_TIMEOUT).map(|secs| Duration::from_secs(secs.into())),
            scheduling_timeout: scheduling.map_or(default.scheduling_timeout, Duration::from_secs),
            server: ServerBinary::of_job(&job.workload),
            ..default
        };
        let per_host = number(var::CAPACITY).unwrap_or(limits::DEFAULT_CAPACITY);
        Self { job, per_host, max_hosts: number(var::MAX_HOSTS) }
    }

    pub(super) fn host_spec(&self, pool: &PoolId) -> JobSpec {
        let mut spec = JobSpec::default();
        spec.workload.labels.insert(label::MODE.into(), label::MODE_POOL.into());
        spec.workload.labels.insert(label::POOL.into(), pool.to_string());
        let env = &mut spec.workload.environment;
        env.insert(var::HOST_MODE.into(), "1".into());
        env.insert(var::CAPACITY.into(), self.per_host.to_string());
        env.extend(self.max_hosts.map(|most| (var::MAX_HOSTS.into(), most.to_string())));
        spec
    }
}

/// How to make a pooled sandbox.
#[derive(Debug, Clone)]
pub struct MemberOptions {
    pub env: Env,
    pub labels: Labels,
    /// Gives the sandbox your Hugging Face token, as `HF_TOKEN`.
    pub forward_hf_token: bool,
    /// `None`: it lives as long as its host.
    pub idle_timeout: Option<Duration>,
    /// It ends this long after it was made, busy or not.
    pub max_lifetime: Option<Duration>,
    /// Processes and threads; by default 256. Past any quota, all its processes are killed.
    pub max_procs: Option<u32>,
    /// Resident memory of all its processes; by default 2048.
    pub max_mem_mb: Option<u32>,
    /// By default 8192.
    pub max_disk_mb: Option<u32>,
    /// `None` is unrestricted.
    pub network: Option<Policy>,
    /// While a sandbox that was made with this key lives, it is returned and no other is made.
    pub key: Option<String>,
}

impl Default for MemberOptions {
    fn default() -> Self {
        Self {
            env: Env::new(),
            labels: Labels::new(),
            forward_hf_token: false,
            idle_timeout: JobOptions::default().idle_timeout,
            max_lifetime: None,
            max_procs: None,
            max_mem_mb: None,
            max_disk_mb: None,
            network: None,
            key: None,
        }
    }
}

impl MemberOptions {
    pub(super) fn into_request(
        mut self,
        client: &Client,
        count: u32,
    ) -> Result<CreateRequest, Error> {
        if self.forward_hf_token {
            self.env.insert(var::HF_TOKEN.into(), client.token_to_forward()?);
        }
        check_names(self.labels.keys(), label::SANDBOX)?;
        self.labels.extend(self.key.map(|key| (label::KEY.into(), hex_digest(&[key.as_bytes()]))));
        let request = CreateRequest {
            count: Some(count.max(1)),
            env: self.env,
            idle_timeout_secs: self.idle_timeout.map(whole_secs),
            network: self.network,
            max_disk_mb: self.max_disk_mb,
            max_procs: self.max_procs,
            max_mem_mb: self.max_mem_mb,
            labels: self.labels,
            max_lifetime_secs: self.max_lifetime.map(whole_secs),
        };
        request.check()?;
        Ok(request)
    }
}
