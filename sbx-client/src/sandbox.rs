//! A handle on one sandbox.

use std::sync::Arc;

use http::{HeaderMap, Method, StatusCode};
use sbx_io::{lock, planted};
use sbx_protocol::exec::{ExecRequest, ProcessInfo, Started};

use sbx_protocol::capability::Access;
use sbx_protocol::health::feature;
use sbx_protocol::identity::Identity;
use sbx_protocol::ids::{BootId, MemberId, PoolId, ProcessId, SandboxId};
use sbx_protocol::job_settings::label;
use sbx_protocol::jobs::Job;
use sbx_protocol::network::{Narrowing, Policy};
use sbx_protocol::pool::NewMember;
use sbx_protocol::quota::Stats;

use serde::de::DeserializeOwned;

use crate::call::{self, Call};
use crate::proof::Proof;
use crate::retry::Repeat;
use crate::route::{Entry, Router};
use crate::server::Server;
use crate::{Client, Command, Error, Execution, Files, Output, Process, locate};

#[derive(Clone)]
pub struct Sandbox {
    /// Where the handle first found it. Every host of a pool has the same features.
    pub(crate) server: Arc<Server>,
    pub(crate) router: Arc<Router>,
}

pub(crate) fn is_host(job: &Job) -> bool {
    job.label(label::MODE) == Some(label::MODE_POOL)
}

pub(crate) fn check_names<'a>(
    mut names: impl Iterator<Item = &'a String>,
    reserved: &str,
) -> Result<(), Error> {
    match names.find(|name| name.starts_with(reserved)) {
        Some(name) => Err(Error::Invalid(format!("the name {name} is reserved for sbx"))),
        None => Ok(()),
    }
}

impl Sandbox {
    pub(crate) fn at(
        id: SandboxId,
        server: Arc<Server>,
        proof: Arc<Proof>,
        is_pinned: bool,
    ) -> Self {
        Self { router: Router::new(id, server.clone(), proof, is_pinned), server }
    }

    /// `server` must have been greeted.
    pub(crate) fn dedicated(server: Arc<Server>) -> Self {
        let proof = server.own_proof();
        Self::at(SandboxId { job: server.job.clone(), member: None }, server, proof, false)
    }

    /// The pool handle that knows `host` kills it when it closes.
    pub(crate) fn made_on(host: &Arc<Server>, NewMember { info, token, route }: NewMember) -> Self {
        let id = SandboxId { job: info.origin.unwrap_or(host.job.clone()), member: Some(info.id) };
        let proof = Proof::new(host, token, route);
        lock(&host.usage).made.insert(id.clone(), proof.clone());
        Self::at(id, host.clone(), proof, false)
    }

    pub(crate) async fn find(host: &Arc<Server>, id: &SandboxId) -> Result<Self, Error> {
        locate::from(host, id)
            .await
            .map(|(server, proof)| Self::at(id.clone(), server, proof, false))
    }

    /// Finds a sandbox by its id alone, wherever it has moved, from any process that has the token
    /// it was started with.
    pub async fn connect(client: &Client, id: &SandboxId) -> Result<Self, Error> {
        let gone = || Error::SandboxGone(id.clone());
        let job = client.inspect_job(&id.job, Repeat::Harmless).await?.ok_or_else(gone)?;
        if !job.status.stage.is_terminal() {
            if let Some(reason) = client.objection(&job).await? {
                return Err(Error::NotTrusted { job: job.id, reason });
            }
            let server = Server::of_job(client, &job)?;
            match (
                locate::unless_ended(server.greet(Repeat::Harmless).await)?,
                &id.member,
                is_host(&job),
            ) {
                (None, ..) => {}
                (_, None, false) => return Ok(Self::dedicated(server)),
                (_, None, true) => {
                    return Err(Error::Invalid(format!("{id} is a pool's host, not a sandbox")));
                }
                (_, Some(_), false) => return Err(gone()),
                (_, Some(_), true) => return Self::find(&server, id).await,
            }
        }
        // A job that has ended still has its labels.
        let pool = job
            .label(label::POOL)
            .and_then(|pool| pool.parse().ok())
            .filter(|_| id.member.is_some());
        let (server, proof) = locate::in_pool(client, &pool.ok_or_else(gone)?, id).await?;
        Ok(Self::at(id.clone(), server, proof, false))
    }

    pub fn id(&self) -> &SandboxId {
        &self.router.id
    }

    /// The execution that this handle last knew of. `None` if its server has no verification keys.
    pub fn execution(&self) -> Option<Identity> {
        self.router.entry().proof.identity().cloned()
    }

    pub(crate) async fn refreshed(&self) -> Result<Arc<Entry>, Error> {
        self.router.repair(&self.router.entry()).await.map(|()| self.router.entry())
    }

    /// For what only a pooled sandbox can do, and only with a capability.
    pub(crate) fn in_pool(&self, feature: &'static str) -> Result<(&MemberId, &PoolId), Error> {
        let dedicated = || {
            Error::Invalid(format!("{} is dedicated, and this needs a pooled sandbox", self.id()))
        };
        let found =
            self.id().member.as_ref().zip(self.server.pool.as_ref()).ok_or_else(dedicated)?;
        self.server.require(feature)?;
        self.execution().map(|_| found).ok_or(Error::MissingFeature(feature::CAPABILITIES))
    }

    /// What the backend says this sandbox lacks, such as a network.
    pub fn notice(&self) -> Option<&str> {
        self.server.notice.as_deref()
    }

    /// Whether its server has this extension of the protocol, such as `stdin`.
    pub fn has_feature(&self, feature: &str) -> bool {
        self.server.has(feature)
    }

    /// Runs a command to its end and collects its output. A non-zero exit is not an error.
    pub async fn run(&self, command: Command) -> Result<Output, Error> {
        self.start(command).await?.collect().await
    }

    /// Starts a command whose output is streamed.
    pub async fn start(&self, command: Command) -> Result<Execution, Error> {
        Execution::start(self, command).await
    }

    /// Starts a command in the background. [`Process::logs`] has its latest output.
    pub async fn spawn(&self, command: Command) -> Result<Started, Error> {
        let (request, key) = command.into_request(self)?;
        self.parse(self.start_call("/processes", &request, key).await?).await
    }

    /// A call that starts a command, and may be repeated if the server can tell that it is.
    pub(crate) async fn start_call(
        &self,
        route: &str,
        request: &ExecRequest,
        key: Option<String>,
    ) -> Result<Call, Error> {
        let call = self.call(request.access(), Method::POST, route).json(request);
        if key.is_some() {
            self.server.require(feature::KEYS)?;
        } else if !self.server.has(feature::KEYS) {
            return Ok(call);
        }
        let call = if planted("command-without-key") {
            call.repeated(Repeat::Keyed)
        } else {
            call.keyed(key.as_deref())
        };
        Ok(call.until_restart(self.boot().await?))
    }

    /// The run of its server that knows its keys and its commands. A pooled sandbox ends with that
    /// run, so it needs none. A dedicated one can outlive it.
    pub(crate) async fn boot(&self) -> Result<Option<BootId>, Error> {
        if self.id().member.is_some() {
            return Ok(None);
        }
        if self.server.greeting().boot.is_none() {
            self.server.greet(Repeat::Harmless).await.map_err(|error| self.explain(error))?;
        }
        Ok(self.server.greeting().boot)
    }

    /// Running commands, and the last finished ones that nobody was waiting for.
    pub async fn processes(&self) -> Result<Vec<ProcessInfo>, Error> {
        self.parse(self.call(Access::Exec, Method::GET, "/processes")).await
    }

    pub fn process(&self, id: ProcessId) -> Process {
        Process::new(self.clone(), id, Access::Exec)
    }

    pub async fn stats(&self) -> Result<Stats, Error> {
        self.server.require(feature::STATS)?;
        self.parse(self.call(Access::Manage, Method::GET, "/stats")).await
    }

    /// Replaces the network policy with one that allows no more, and cuts the connections that it
    /// does not allow. A dedicated sandbox must have been created with a policy.
    pub async fn narrow_network(&self, network: Policy) -> Result<(), Error> {
        self.server.require(feature::NARROW)?;
        let member = self.id().member.as_ref().map(|member| format!("/host/sandboxes/{member}"));
        let call = match member.filter(|_| self.execution().is_none()) {
            Some(member) => self.server.call(Method::PUT, &format!("/v1{member}/network")),
            None => self.call(Access::Manage, Method::PUT, "/network"),
        };
        match call.json(&Narrowing { network }).repeated(Repeat::Harmless).send().await {
            Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => {
                Err(Error::SandboxGone(self.id().clone()))
            }
            narrowed => narrowed.map_err(|error| self.explain(error)),
        }
    }

    pub fn files(&self) -> Files<'_> {
        Files::new(self)
    }

    /// Where `path` of the sandbox's `port` is served, to requests with [`Self::proxy_headers`].
    pub fn proxy_url(&self, port: u16, path: &str) -> String {
        format!(
            "{}{}/proxy/{port}/{}",
            self.router.entry().server.url,
            self.prefix(),
            path.strip_prefix('/').unwrap_or(path)
        )
    }

    /// These hold your tokens, and last until the sandbox moves. [`Self::grant`] gives narrower ones.
    pub fn proxy_headers(&self) -> Result<HeaderMap, Error> {
        call::credentials(&self.server.client.token(), Some(&self.router.entry().proof.token))
    }

    pub(crate) fn prefix(&self) -> String {
        self.id().member.as_ref().map_or("/v1".into(), |member| format!("/v1/sandboxes/{member}"))
    }

    pub(crate) fn call(&self, access: Access, method: Method, route: &str) -> Call {
        Call::routed(&self.router, access, method, self.prefix() + route)
    }

    /// Tells a sandbox that has ended from one that is out of reach.
    pub(crate) fn explain(&self, error: Error) -> Error {
        match error {
            Error::OutcomeUnknown(cause) => Error::OutcomeUnknown(Box::new(self.explain(*cause))),
            Error::JobEnded(_) => Error::SandboxGone(self.id().clone()),
            // A host does not say whether the token or the id was wrong, and our token is right.
            Error::Http { status: StatusCode::FORBIDDEN, .. } if self.id().member.is_some() => {
                Error::SandboxGone(self.id().clone())
            }
            Error::Http { status: StatusCode::PRECONDITION_FAILED, .. } => {
                self.server.forget_boot();
                error
            }
            _ => error,
        }
    }

    pub(crate) async fn parse<T: DeserializeOwned>(&self, call: Call) -> Result<T, Error> {
        call.parse().await.map_err(|error| self.explain(error))
    }
}

impl std::fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Sandbox({})", self.id())
    }
}
