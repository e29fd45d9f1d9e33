//! One job, from scheduling to its end.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sbx_io::{Clock, HttpClient};
use sbx_protocol::jobs::{
    Durations, History, Job, JobSpec, Stage, Status, Timestamp, exposed_label,
};
use tokio::sync::{Notify, watch};

use crate::{Launched, Launcher, Logs, ProxyOrigin};

/// The Jobs API's own default.
const DEFAULT_TIMEOUT_SECS: u64 = 30 * 60;
const IDLE_CONNECTIONS: usize = 64;

pub struct JobRecord {
    /// As it was created. [`Self::describe`] gives it as it is now.
    pub created: Job,
    pub exposed: Vec<u16>,
    pub logs: Logs,
    state: watch::Sender<State>,
    cancelled: Notify,
    clock: Arc<dyn Clock>,
}

struct State {
    stage: Stage,
    message: Option<String>,
    upstream: Option<HttpClient>,
    started_at: Option<SystemTime>,
    finished_at: Option<SystemTime>,
}

impl JobRecord {
    pub fn start(
        created: Job,
        spec: JobSpec,
        clock: Arc<dyn Clock>,
        launcher: Arc<dyn Launcher>,
    ) -> Arc<Self> {
        let state = watch::Sender::new(State {
            stage: Stage::Scheduling,
            message: None,
            upstream: None,
            started_at: None,
            finished_at: None,
        });
        let (exposed, logs) = (spec.expose.ports.clone(), Logs::new(clock.clone()));
        let record =
            Arc::new(Self { created, exposed, logs, state, cancelled: Notify::new(), clock });
        let job = record.clone();
        tokio::spawn(async move {
            let (stage, message) = job.run(&*launcher, spec).await;
            job.logs.close();
            let (started_at, finished_at) = (job.state.borrow().started_at, Some(job.clock.now()));
            job.state.send_replace(State {
                stage,
                message,
                upstream: None,
                started_at,
                finished_at,
            });
        });
        record
    }

    async fn run(&self, launcher: &dyn Launcher, spec: JobSpec) -> (Stage, Option<String>) {
        let timeout = Duration::from_secs(spec.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECS));
        let scheduling_timeout =
            spec.workload.scheduling_timeout_seconds.map_or(Duration::MAX, Duration::from_secs);
        let launched = tokio::select! {
            biased;
            () = tokio::time::sleep(scheduling_timeout) => {
                return (Stage::Error, Some("Scheduling timeout".into()));
            }
            () = self.cancelled.notified() => return (Stage::Canceled, None),
            launched = launcher.launch(&self.created.id, spec, self.logs.clone()) => launched,
        };
        let Launched { ports, message, mut running } = match launched {
            Ok(launched) => launched,
            Err(error) => return (Stage::Error, Some(error.to_string())),
        };
        let upstream = Some(HttpClient::new(ports, IDLE_CONNECTIONS));
        let (started_at, finished_at) = (Some(self.clock.now()), None);
        self.state.send_replace(State {
            stage: Stage::Running,
            message,
            upstream,
            started_at,
            finished_at,
        });
        let outcome = tokio::select! {
            biased;
            () = self.cancelled.notified() => (Stage::Canceled, None),
            () = tokio::time::sleep(timeout) => (Stage::Error, Some("Job timeout".into())),
            code = running.wait() => match code {
                0 => (Stage::Completed, None),
                _ => (Stage::Error, Some(format!("Job failed with exit code: {code}"))),
            },
        };
        running.stop().await;
        outcome
    }

    pub fn stage(&self) -> Stage {
        self.state.borrow().stage
    }

    pub fn describe(&self, proxy: &ProxyOrigin) -> Job {
        let (mut job, state) = (self.created.clone(), self.state.borrow());
        let ProxyOrigin { scheme, authority } = proxy;
        let url = |port: &u16| format!("{scheme}://{}.{authority}", exposed_label(&job.id, *port));
        let expose_urls = self.exposed.iter().map(url).collect();
        job.status = Status { stage: state.stage, message: state.message.clone(), expose_urls };
        let secs = |from, to: SystemTime| to.duration_since(from).unwrap_or_default().as_secs();
        let end = state.finished_at.unwrap_or_else(|| self.clock.now());
        job.history = Some(History {
            started_at: state.started_at.map(Timestamp),
            finished_at: state.finished_at.map(Timestamp),
            durations: Durations {
                scheduling_secs: secs(job.created_at.0, state.started_at.unwrap_or(end)),
                running_secs: state.started_at.map(|start| secs(start, end)),
                total_secs: secs(job.created_at.0, end),
            },
        });
        job
    }

    /// Only while it runs.
    pub fn upstream(&self) -> Option<HttpClient> {
        self.state.borrow().upstream.clone()
    }

    pub async fn reaches(&self, wanted: impl Fn(Stage) -> bool) {
        let _ = self.state.subscribe().wait_for(|state| wanted(state.stage)).await;
    }

    /// Returns once the job has ended.
    pub async fn cancel(&self) {
        self.cancelled.notify_one();
        self.reaches(Stage::is_terminal).await;
    }
}
