//! A pool: the running hosts that share a label.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::try_join_all;
use http::Method;
use sbx_io::lock;
use sbx_protocol::env::Env;
use sbx_protocol::ids::{JobId, PoolId};
use sbx_protocol::job_settings::{label, var};
use sbx_protocol::jobs::{Job, JobSpec};
use sbx_protocol::limits;
use sbx_protocol::pool::{CreateRequest, CreateResponse, MemberToken};

use crate::server::{Server, whole_secs};
use crate::{Client, Error, JobOptions, Sandbox};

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
    /// A pool has no record but its hosts.
    fn of_host(job: &Job) -> Self {
        let env = &job.workload.environment;
        let number = |name: &str| env.get(name).and_then(|text| text.parse::<u32>().ok());
        let job = JobOptions {
            image: job.workload.docker_image.clone().unwrap_or_default(),
            flavor: job.workload.flavor.clone(),
            idle_timeout: number(var::IDLE_TIMEOUT).map(|secs| Duration::from_secs(secs.into())),
            ..JobOptions::default()
        };
        let per_host = number(var::CAPACITY).unwrap_or(limits::DEFAULT_CAPACITY);
        Self { job, per_host, max_hosts: number(var::MAX_HOSTS) }
    }
}

/// How to make a pooled sandbox.
#[derive(Debug, Clone)]
pub struct MemberOptions {
    pub env: Env,
    /// `None`: it lives as long as its host.
    pub idle_timeout: Option<Duration>,
    pub max_procs: Option<u32>,
    pub max_mem_mb: Option<u32>,
}

impl Default for MemberOptions {
    fn default() -> Self {
        let idle_timeout = JobOptions::default().idle_timeout;
        Self { env: Env::new(), idle_timeout, max_procs: None, max_mem_mb: None }
    }
}

#[derive(Debug, Clone)]
pub struct PoolInfo {
    pub id: PoolId,
    pub options: PoolOptions,
    pub hosts: Vec<JobId>,
}

pub struct SandboxPool {
    client: Client,
    id: PoolId,
    options: PoolOptions,
    hosts: Mutex<Vec<Arc<Server>>>,
    /// One caller at a time looks for room, so that a burst boots one host and not one each.
    growing: tokio::sync::Mutex<()>,
}

impl SandboxPool {
    /// Starts a new pool with `warm` hosts, and at least one.
    pub async fn create(client: &Client, options: PoolOptions, warm: u32) -> Result<Self, Error> {
        if !(1..=limits::CAPACITY).contains(&options.per_host) {
            return Err(Error::Invalid(format!(
                "a host takes 1 to {} sandboxes",
                limits::CAPACITY
            )));
        }
        if options.max_hosts.is_some_and(|most| most < warm.max(1)) {
            return Err(Error::Invalid(format!(
                "max_hosts is below the {} to start with",
                warm.max(1)
            )));
        }
        let pool = Self::new(client, PoolId::from_random(client.seams.random.bytes()), options);
        let booted =
            futures_util::future::join_all((0..warm.max(1)).map(|_| pool.boot_host())).await;
        if let Some(error) = booted.into_iter().find_map(Result::err) {
            let _ = pool.delete().await;
            return Err(error);
        }
        Ok(pool)
    }

    pub async fn connect(client: &Client, id: &PoolId) -> Result<Self, Error> {
        let jobs = client.live_jobs(label::POOL, id.as_str()).await?;
        let oldest = jobs.first().ok_or_else(|| Error::PoolGone(id.clone()))?;
        let pool = Self::new(client, id.clone(), PoolOptions::of_host(oldest));
        *lock(&pool.hosts) =
            jobs.iter().map(|job| Server::of_job(client, job)).collect::<Result<_, _>>()?;
        Ok(pool)
    }

    fn new(client: &Client, id: PoolId, options: PoolOptions) -> Self {
        Self {
            client: client.clone(),
            id,
            options,
            hosts: Mutex::default(),
            growing: Default::default(),
        }
    }

    pub async fn list(client: &Client) -> Result<Vec<PoolInfo>, Error> {
        let mut pools = BTreeMap::<PoolId, PoolInfo>::new();
        for job in client.live_jobs(label::MODE, label::MODE_POOL).await? {
            let Some(id) = job.label(label::POOL).and_then(|id| id.parse::<PoolId>().ok()) else {
                continue;
            };
            let info =
                PoolInfo { id: id.clone(), options: PoolOptions::of_host(&job), hosts: Vec::new() };
            pools.entry(id).or_insert(info).hosts.push(job.id);
        }
        Ok(pools.into_values().collect())
    }

    pub fn id(&self) -> &PoolId {
        &self.id
    }

    /// The pool, as far as this handle knows it.
    pub fn info(&self) -> PoolInfo {
        let hosts = lock(&self.hosts).iter().map(|host| host.job.clone()).collect();
        PoolInfo { id: self.id.clone(), options: self.options.clone(), hosts }
    }

    /// What the backend says this pool's hosts lack, such as a network.
    pub fn notice(&self) -> Option<String> {
        lock(&self.hosts).iter().find_map(|host| host.notice.clone())
    }

    /// A new sandbox, on the first host with room or else on a new one.
    pub async fn sandbox(&self, options: MemberOptions) -> Result<Sandbox, Error> {
        let request = CreateRequest {
            count: Some(1),
            env: options.env,
            idle_timeout_secs: options.idle_timeout.map(whole_secs),
            network: None,
            max_procs: options.max_procs,
            max_mem_mb: options.max_mem_mb,
        };
        request.check()?;
        if let Ok(Some(sandbox)) = self.place(&request).await {
            return Ok(sandbox);
        }
        let _growing = self.growing.lock().await;
        loop {
            let hosts = self.refresh().await?;
            if let Some(sandbox) = self.place(&request).await? {
                return Ok(sandbox);
            }
            if let Some(max_hosts) = self.options.max_hosts.filter(|most| hosts >= *most as usize) {
                return Err(Error::PoolFull { pool: self.id.clone(), max_hosts });
            }
            self.boot_host().await?;
        }
    }

    async fn place(&self, request: &CreateRequest) -> Result<Option<Sandbox>, Error> {
        let hosts = lock(&self.hosts).clone();
        for host in hosts {
            let created: CreateResponse =
                host.call(Method::POST, "/v1/sandboxes").json(request).parse().await?;
            if let Some(new) = created.sandboxes.into_iter().next() {
                return Ok(Some(Sandbox::pooled(
                    host,
                    MemberToken { id: new.info.id, token: new.token },
                )));
            }
        }
        Ok(None)
    }

    /// Takes the hosts that the Jobs API lists, once they answer. Returns how many there are.
    async fn refresh(&self) -> Result<usize, Error> {
        let mut hosts = Vec::new();
        for job in self.client.live_jobs(label::POOL, self.id.as_str()).await? {
            let host = Server::of_job(&self.client, &job)?;
            if host.wait_until_ready(self.options.job.start_timeout).await.is_ok() {
                hosts.push(host);
            }
        }
        let count = hosts.len();
        *lock(&self.hosts) = hosts;
        Ok(count)
    }

    async fn boot_host(&self) -> Result<(), Error> {
        let mut spec = JobSpec::default();
        spec.workload.labels.insert(label::MODE.into(), label::MODE_POOL.into());
        spec.workload.labels.insert(label::POOL.into(), self.id.to_string());
        let env = &mut spec.workload.environment;
        env.insert(var::HOST_MODE.into(), "1".into());
        env.insert(var::CAPACITY.into(), self.options.per_host.to_string());
        env.extend(self.options.max_hosts.map(|most| (var::MAX_HOSTS.into(), most.to_string())));
        let host = Server::boot(&self.client, &self.options.job, spec).await?;
        lock(&self.hosts).push(host);
        Ok(())
    }

    /// Cancels every host, whoever started it, with all its sandboxes. Returns how many.
    pub async fn delete(&self) -> Result<usize, Error> {
        let jobs = self.client.live_jobs(label::POOL, self.id.as_str()).await?;
        try_join_all(jobs.iter().map(|job| self.client.cancel_job(&job.id))).await?;
        lock(&self.hosts).clear();
        Ok(jobs.len())
    }
}
