//! The registry of jobs, and the front door that the API and the proxy share.

use std::collections::BTreeMap;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use http::{Request, Response, StatusCode, header};
use sbx_io::{Body, Clock, Random, ServeLimits, body, lock};
use sbx_protocol::ids::JobId;
use sbx_protocol::jobs::{self, Account, Initiator, Job, JobSpec, Stage, Status, Timestamp};
use sbx_protocol::json::{self, ErrorBody, Invalid};
use sbx_protocol::limits;
use sbx_protocol::token::Token;

use crate::job::JobRecord;
use crate::{Launcher, api, proxy};

const LIVE_JOBS: usize = 1024;
const FINISHED_JOBS: usize = 256;
pub const SERVE_LIMITS: ServeLimits = ServeLimits {
    connections: 8192,
    header_bytes: limits::HEADER_BYTES,
    idle: limits::CONNECTION_IDLE,
};

/// Exposed ports are served at `<scheme>://<job>--<port>.<authority>`.
#[derive(Clone)]
pub struct ProxyOrigin {
    pub scheme: &'static str,
    pub authority: String,
}

pub struct Settings {
    /// A namespace that every caller may use, beside their own.
    pub organisation: Option<Account>,
    /// Unless a request carries another among its extensions.
    pub proxy: ProxyOrigin,
    /// Jobs on one page of a list.
    pub page_size: usize,
    /// How long a create waits to answer `RUNNING` rather than `SCHEDULING`.
    pub create_wait: Duration,
    /// How long the proxy holds each request, to stand in for a network.
    pub proxy_delay: Option<Duration>,
}

pub struct JobsService {
    pub(crate) settings: Settings,
    launcher: Arc<dyn Launcher>,
    pub(crate) clock: Arc<dyn Clock>,
    random: Arc<dyn Random>,
    callers: Mutex<Vec<(Token, Account)>>,
    jobs: Mutex<BTreeMap<JobId, Arc<JobRecord>>>,
}

pub(crate) struct Refusal(pub StatusCode, pub String);

impl Refusal {
    pub fn into_response(self) -> Response<Body> {
        body::json_response(self.0, json::to_vec(&ErrorBody { error: self.1 }))
    }
}

impl From<Invalid> for Refusal {
    fn from(error: Invalid) -> Self {
        Self(StatusCode::BAD_REQUEST, error.0)
    }
}

impl JobsService {
    pub fn new(
        settings: Settings,
        launcher: Arc<dyn Launcher>,
        clock: Arc<dyn Clock>,
        random: Arc<dyn Random>,
    ) -> Arc<Self> {
        Arc::new(Self {
            settings,
            launcher,
            clock,
            random,
            callers: Mutex::default(),
            jobs: Mutex::default(),
        })
    }

    /// Accepts `token` as a bearer for `account`.
    pub fn grant(&self, token: Token, account: Account) {
        lock(&self.callers).push((token, account));
    }

    pub fn revoke(&self, token: &Token) {
        lock(&self.callers).retain(|(known, _)| !known.matches(token.expose().as_bytes()));
    }

    pub async fn handle(self: Arc<Self>, request: Request<Body>) -> Response<Body> {
        let host = request.headers().get(header::HOST).and_then(|host| host.to_str().ok());
        let outcome = match (self.caller(&request), host.and_then(jobs::parse_exposed_host)) {
            (None, _) => Err(Refusal(
                StatusCode::UNAUTHORIZED,
                "the bearer token is missing or wrong".into(),
            )),
            (Some(caller), Some((job, port))) => {
                proxy::forward(&self, &caller, &job, port, request).await
            }
            (Some(caller), None) => api::route(&self, &caller, request).await,
        };
        outcome.unwrap_or_else(Refusal::into_response)
    }

    pub(crate) fn caller(&self, request: &Request<Body>) -> Option<Account> {
        let value = request.headers().get(header::AUTHORIZATION);
        let bearer = value.and_then(|value| value.as_bytes().strip_prefix(b"Bearer "))?;
        lock(&self.callers)
            .iter()
            .find(|(token, _)| token.matches(bearer))
            .map(|(_, account)| account.clone())
    }

    /// The namespaces that `caller` may use, their own first.
    pub(crate) fn namespaces<'a>(
        &'a self,
        caller: &'a Account,
    ) -> impl Iterator<Item = &'a Account> {
        [caller].into_iter().chain(&self.settings.organisation)
    }

    pub(crate) fn create(
        &self,
        owner: &Account,
        caller: &Account,
        spec: JobSpec,
    ) -> Result<Arc<JobRecord>, Refusal> {
        self.launcher.check(&spec)?;
        let mut jobs = lock(&self.jobs);
        let mut finished: Vec<_> =
            jobs.values().filter(|job| job.stage().is_terminal()).cloned().collect();
        if jobs.len() - finished.len() >= LIVE_JOBS {
            let message = format!("{LIVE_JOBS} jobs are running already");
            return Err(Refusal(StatusCode::BAD_REQUEST, message));
        }
        finished.sort_by_key(|job| std::cmp::Reverse(job.created.created_at));
        for forgotten in finished.iter().skip(FINISHED_JOBS) {
            jobs.remove(&forgotten.created.id);
        }

        let id = JobId::from_random(self.random.bytes());

        // Times are reported in milliseconds. Clients rank hosts by them, so no two may tie.
        let after_the_last =
            jobs.values().map(|job| job.created.created_at.0 + Duration::from_millis(1)).max();

        let created = Job {
            id: id.clone(),
            owner: owner.clone(),
            initiator: Some(Initiator { kind: caller.kind.clone(), id: caller.id.clone() }),
            status: Status { stage: Stage::Scheduling, message: None, expose_urls: Vec::new() },
            created_at: Timestamp(after_the_last.into_iter().fold(self.clock.now(), Ord::max)),
            history: None,
            workload: spec.workload.clone(),
        };
        let job = JobRecord::start(created, spec, self.clock.clone(), self.launcher.clone());
        jobs.insert(id, job.clone());
        Ok(job)
    }

    pub(crate) fn get(
        &self,
        id: &str,
        is_visible: impl Fn(&Account) -> bool,
    ) -> Result<Arc<JobRecord>, Refusal> {
        let job = id.parse().ok().and_then(|id: JobId| lock(&self.jobs).get(&id).cloned());
        job.filter(|job| is_visible(&job.created.owner))
            .ok_or_else(|| Refusal(StatusCode::NOT_FOUND, format!("no job {id}")))
    }

    /// Every job that is remembered, newest first.
    pub fn jobs(&self) -> Vec<Job> {
        self.records().iter().map(|job| job.describe(&self.settings.proxy)).collect()
    }

    pub(crate) fn records(&self) -> Vec<Arc<JobRecord>> {
        let mut jobs: Vec<_> = lock(&self.jobs).values().cloned().collect();
        jobs.sort_by_key(|job| std::cmp::Reverse(job.created.created_at));
        jobs
    }

    pub fn has_live_jobs(&self) -> bool {
        lock(&self.jobs).values().any(|job| !job.stage().is_terminal())
    }

    pub async fn cancel_all(&self) {
        let jobs: Vec<_> = lock(&self.jobs).values().cloned().collect();
        join_all(jobs.iter().map(|job| job.cancel())).await;
    }
}
