//! A handle on one sandbox.

use std::sync::Arc;
use std::time::SystemTime;

use http::{HeaderMap, Method, Response, StatusCode};
use sbx_io::Body;
use sbx_protocol::env::Env;
use sbx_protocol::exec::{ProcessInfo, Started};
use sbx_protocol::ids::{PoolId, ProcessId, SandboxId};
use sbx_protocol::job_settings::label;
use sbx_protocol::jobs::{Job, JobSpec, Labels, Stage};
use sbx_protocol::pool::{ListedMember, MemberToken};
use sbx_protocol::token::Token;
use serde::de::DeserializeOwned;

use crate::call::{self, Call};
use crate::server::Server;
use crate::{Client, Command, Error, Execution, Files, JobOptions, Output, Process};

/// How to make a dedicated sandbox.
#[derive(Clone, Default)]
pub struct SandboxOptions {
    pub job: JobOptions,
    pub env: Env,
    /// Like `env`, but the Jobs API never shows them again.
    pub secrets: Env,
    pub labels: Labels,
}

#[derive(Debug, Clone)]
pub struct SandboxInfo {
    pub id: SandboxId,
    pub pool: Option<PoolId>,
    pub image: Option<String>,
    pub created_at: SystemTime,
}

#[derive(Clone)]
pub struct Sandbox {
    pub(crate) server: Arc<Server>,
    id: SandboxId,
    token: Token,
}

fn is_host(job: &Job) -> bool {
    job.label(label::MODE) == Some(label::MODE_POOL)
}

impl Sandbox {
    /// Starts a job that is this one sandbox.
    pub async fn create(client: &Client, options: SandboxOptions) -> Result<Self, Error> {
        let SandboxOptions { job, env, secrets, labels } = options;
        // They would configure the server, or pass the job off as another.
        let variables = env.keys().chain(secrets.keys()).filter(|name| name.starts_with("SBX_"));
        if let Some(name) =
            variables.chain(labels.keys().filter(|name| name.starts_with(label::SANDBOX))).next()
        {
            return Err(Error::Invalid(format!("the name {name} is reserved for sbx")));
        }
        let mut spec = JobSpec { secrets, ..JobSpec::default() };
        spec.workload.environment = env;
        spec.workload.labels = labels;
        spec.workload.labels.insert(label::MODE.into(), label::MODE_DEDICATED.into());
        Ok(Self::dedicated(Server::boot(client, &job, spec).await?))
    }

    fn dedicated(server: Arc<Server>) -> Self {
        let id = SandboxId { job: server.job.clone(), member: None };
        Self { id, token: server.token.clone(), server }
    }

    pub(crate) fn pooled(server: Arc<Server>, member: MemberToken) -> Self {
        let id = SandboxId { job: server.job.clone(), member: Some(member.id) };
        Self { id, token: member.token, server }
    }

    /// Finds a sandbox by its id alone, from any process that has the same token.
    pub async fn connect(client: &Client, id: &SandboxId) -> Result<Self, Error> {
        let gone = || Error::SandboxGone(id.clone());
        let job = client.live_job(&id.job).await?.ok_or_else(gone)?;
        let server = Server::of_job(client, &job)?;
        match (&id.member, is_host(&job)) {
            (None, false) => Ok(Self::dedicated(server)),
            (None, true) => Err(Error::Invalid(format!("{id} is a pool's host, not a sandbox"))),
            (Some(_), false) => Err(gone()),
            (Some(member), true) => {
                match server
                    .call(Method::GET, &format!("/v1/sandboxes/{member}/token"))
                    .parse()
                    .await
                {
                    Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => Err(gone()),
                    member => Ok(Self::pooled(server.clone(), member?)),
                }
            }
        }
    }

    /// Every live sandbox, dedicated or pooled, oldest first.
    pub async fn list(client: &Client) -> Result<Vec<SandboxInfo>, Error> {
        let of_job = async |job: Job| {
            let info = |member, created_at| SandboxInfo {
                id: SandboxId { job: job.id.clone(), member },
                pool: job.label(label::POOL).and_then(|pool| pool.parse().ok()),
                image: job.workload.docker_image.clone(),
                created_at,
            };
            if !is_host(&job) {
                return Ok(vec![info(None, job.created_at.0)]);
            }
            if job.status.stage == Stage::Scheduling {
                return Ok(Vec::new());
            }
            let listed =
                Server::of_job(client, &job)?.call(Method::GET, "/v1/sandboxes").parse().await;
            let members: Vec<ListedMember> = match listed {
                Err(_) if client.live_job(&job.id).await?.is_none() => Vec::new(),
                listed => listed?,
            };
            let at = |ms| SystemTime::UNIX_EPOCH + std::time::Duration::from_millis(ms);
            Ok::<_, Error>(
                members.into_iter().map(|m| info(Some(m.info.id), at(m.created_at_ms))).collect(),
            )
        };
        let jobs = client.live_jobs(label::SANDBOX, "1").await?;
        let mut all =
            futures_util::future::try_join_all(jobs.into_iter().map(&of_job)).await?.concat();
        all.sort_by_key(|sandbox| sandbox.created_at);
        Ok(all)
    }

    pub fn id(&self) -> &SandboxId {
        &self.id
    }

    /// What the backend says this sandbox lacks, such as a network.
    pub fn notice(&self) -> Option<&str> {
        self.server.notice.as_deref()
    }

    /// Ends the sandbox and all its processes. One that has ended already is no error.
    pub async fn kill(&self) -> Result<(), Error> {
        let killed = match self.id.member {
            Some(_) => {
                self.parse::<serde::de::IgnoredAny>(self.call(Method::DELETE, "")).await.map(drop)
            }
            None => self.server.client.cancel_job(&self.id.job).await,
        };
        match killed {
            Err(Error::SandboxGone(_)) => Ok(()),
            killed => killed,
        }
    }

    /// Runs a command to its end and collects its output. A non-zero exit is not an error.
    pub async fn run(&self, command: Command) -> Result<Output, Error> {
        self.start(command).await?.collect().await
    }

    /// Starts a command whose output is streamed.
    pub async fn start(&self, command: Command) -> Result<Execution, Error> {
        Execution::start(self, command).await
    }

    /// Starts a command in the background. Its output is discarded.
    pub async fn spawn(&self, command: Command) -> Result<Started, Error> {
        let request = command.into_request(self).await?;
        self.parse(self.call(Method::POST, "/processes").json(&request)).await
    }

    /// Running commands, and the last finished ones that nobody was waiting for.
    pub async fn processes(&self) -> Result<Vec<ProcessInfo>, Error> {
        self.parse(self.call(Method::GET, "/processes")).await
    }

    pub fn process(&self, id: ProcessId) -> Process {
        Process::new(self.clone(), id)
    }

    pub fn files(&self) -> Files<'_> {
        Files::new(self)
    }

    /// Where `path` of the sandbox's `port` is served, to requests with [`Self::proxy_headers`].
    pub fn proxy_url(&self, port: u16, path: &str) -> String {
        self.url(&format!("/proxy/{port}/{}", path.strip_prefix('/').unwrap_or(path)))
    }

    /// These hold your tokens.
    pub fn proxy_headers(&self) -> Result<HeaderMap, Error> {
        call::credentials(&self.server.client, Some(&self.token))
    }

    fn url(&self, route: &str) -> String {
        match &self.id.member {
            Some(member) => format!("{}/v1/sandboxes/{member}{route}", self.server.url),
            None => format!("{}/v1{route}", self.server.url),
        }
    }

    pub(crate) fn call(&self, method: Method, route: &str) -> Call<'_> {
        Call::new(&self.server.client, method, self.url(route), Some(&self.token))
    }

    /// Sends `call`, telling a sandbox that has ended from one that is out of reach.
    pub(crate) async fn send(&self, call: Call<'_>) -> Result<Response<Body>, Error> {
        let error = match call.send().await {
            Ok(response) => return Ok(response),
            Err(error) => error,
        };
        let is_gone = match error.status().map(|status| status.as_u16()) {
            // A host does not say whether the token or the id was wrong, and our token is right.
            Some(403) => self.id.member.is_some(),
            Some(502..=504) => matches!(self.server.client.live_job(&self.id.job).await, Ok(None)),
            _ => false,
        };
        Err(if is_gone { Error::SandboxGone(self.id.clone()) } else { error })
    }

    pub(crate) async fn parse<T: DeserializeOwned>(&self, call: Call<'_>) -> Result<T, Error> {
        call::parse(self.send(call).await?).await
    }
}

impl std::fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Sandbox({})", self.id)
    }
}
