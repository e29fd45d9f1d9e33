//! The registry of jobs, and the front door that the API and the proxy share.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use http::{Request, Response, StatusCode, header};
use sbx_io::{Body, Clock, Listener, Random, ServeLimits, body, lock};
use sbx_protocol::ids::JobId;
use sbx_protocol::jobs::{self, Account, Initiator, Job, JobSpec, Stage, Status, Timestamp};
use sbx_protocol::json::{self, ErrorBody, Invalid};
use sbx_protocol::limits;
use sbx_protocol::token::Token;

use crate::job::JobRecord;
use crate::{Launcher, Logs, api, proxy};

const LIVE_JOBS: usize = 1024;
const FINISHED_JOBS: usize = 256;
pub(crate) const SERVE_LIMITS: ServeLimits = ServeLimits {
    connections: 8192,
    header_bytes: limits::HEADER_BYTES,
    idle: limits::CONNECTION_IDLE,
};

pub struct Settings {
    pub account: Account,
    /// The bearer token that every request must carry.
    pub token: Token,
    /// Exposed ports are served at `http://<job>--<port>.<proxy_authority>`.
    pub proxy_authority: String,
    /// How long a create waits to answer `RUNNING` rather than `SCHEDULING`.
    pub create_wait: Duration,
}

pub struct JobsService {
    pub(crate) settings: Settings,
    launcher: Arc<dyn Launcher>,
    clock: Arc<dyn Clock>,
    random: Arc<dyn Random>,
    jobs: Mutex<BTreeMap<JobId, Arc<JobRecord>>>,
}

pub(crate) struct Refusal(pub StatusCode, pub String);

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
        Arc::new(Self { settings, launcher, clock, random, jobs: Mutex::default() })
    }

    pub async fn serve(self: Arc<Self>, listener: &dyn Listener) -> Infallible {
        sbx_io::serve(listener, SERVE_LIMITS, move |request| self.clone().handle(request)).await
    }

    pub async fn handle(self: Arc<Self>, request: Request<Body>) -> Response<Body> {
        let host = request.headers().get(header::HOST).and_then(|host| host.to_str().ok());
        let outcome = match host.and_then(jobs::parse_exposed_host) {
            _ if !self.is_authorised(&request) => Err(Refusal(
                StatusCode::UNAUTHORIZED,
                "the bearer token is missing or wrong".into(),
            )),
            Some((job, port)) => proxy::forward(&self, &job, port, request).await,
            None => api::route(&self, request).await,
        };
        outcome.unwrap_or_else(|Refusal(status, error)| {
            body::json_response(status, json::to_vec(&ErrorBody { error }))
        })
    }

    pub(crate) fn is_authorised(&self, request: &Request<Body>) -> bool {
        let value = request.headers().get(header::AUTHORIZATION);
        let bearer = value.and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
        bearer.is_some_and(|bearer| self.settings.token.matches(bearer))
    }

    pub(crate) fn create(&self, spec: JobSpec) -> Result<Arc<JobRecord>, Refusal> {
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
        let Settings { account, proxy_authority, .. } = &self.settings;
        let url =
            |port: &u16| format!("http://{}.{proxy_authority}", jobs::exposed_label(&id, *port));
        let expose_urls = spec.expose.ports.iter().map(url).collect();
        let created = Job {
            id: id.clone(),
            owner: account.clone(),
            initiator: Some(Initiator { kind: account.kind.clone(), id: account.id.clone() }),
            status: Status { stage: Stage::Scheduling, message: None, expose_urls },
            created_at: Timestamp(self.clock.now()),
            workload: spec.workload.clone(),
        };
        let job =
            JobRecord::start(created, spec, Logs::new(self.clock.clone()), self.launcher.clone());
        jobs.insert(id, job.clone());
        Ok(job)
    }

    pub(crate) fn get(&self, id: &str) -> Result<Arc<JobRecord>, Refusal> {
        let job = id.parse().ok().and_then(|id: JobId| lock(&self.jobs).get(&id).cloned());
        job.ok_or_else(|| Refusal(StatusCode::NOT_FOUND, format!("no job {id}")))
    }

    /// Every job that is remembered, newest first.
    pub fn jobs(&self) -> Vec<Job> {
        let mut jobs: Vec<Job> = lock(&self.jobs).values().map(|job| job.describe()).collect();
        jobs.sort_by_key(|job| std::cmp::Reverse(job.created_at));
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
