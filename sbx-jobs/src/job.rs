//! One job, from scheduling to its end.

use std::sync::Arc;
use std::time::Duration;

use sbx_io::HttpClient;
use sbx_protocol::jobs::{Job, JobSpec, Stage};
use tokio::sync::{Notify, watch};

use crate::{Launched, Launcher, Logs};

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
}

struct State {
    stage: Stage,
    message: Option<String>,
    upstream: Option<HttpClient>,
}

impl JobRecord {
    pub fn start(
        created: Job,
        spec: JobSpec,
        logs: Logs,
        launcher: Arc<dyn Launcher>,
    ) -> Arc<Self> {
        let state =
            watch::Sender::new(State { stage: Stage::Scheduling, message: None, upstream: None });
        let exposed = spec.expose.ports.clone();
        let record = Arc::new(Self { created, exposed, logs, state, cancelled: Notify::new() });
        let job = record.clone();
        tokio::spawn(async move {
            let (stage, message) = job.run(&*launcher, spec).await;
            job.logs.close();
            job.state.send_replace(State { stage, message, upstream: None });
        });
        record
    }

    async fn run(&self, launcher: &dyn Launcher, spec: JobSpec) -> (Stage, Option<String>) {
        let timeout = Duration::from_secs(spec.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECS));
        let scheduling_timeout =
            spec.scheduling_timeout_seconds.map_or(Duration::MAX, Duration::from_secs);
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
        self.state.send_replace(State { stage: Stage::Running, message, upstream });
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

    pub fn describe(&self) -> Job {
        let (mut job, state) = (self.created.clone(), self.state.borrow());
        job.status.stage = state.stage;
        job.status.message.clone_from(&state.message);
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
