//! The calls of the Jobs API.

use std::time::Duration;

use http::{Method, StatusCode};
use sbx_io::body;
use sbx_protocol::ids::JobId;
use sbx_protocol::jobs::{Job, JobSpec, LogLine, OWN_NAMESPACE, Stage};
use sbx_protocol::query::Query;

use crate::call::Call;
use crate::{Client, Error};

impl Client {
    fn jobs_call(&self, method: Method, rest: impl std::fmt::Display) -> Call<'_> {
        Call::new(self, method, format!("{}/api/jobs/{OWN_NAMESPACE}{rest}", self.endpoint), None)
    }

    pub(crate) async fn create_job(&self, spec: &JobSpec) -> Result<Job, Error> {
        self.jobs_call(Method::POST, "").json(spec).parse().await
    }

    /// `None` if there is no such job, or it has ended.
    pub(crate) async fn live_job(&self, id: &JobId) -> Result<Option<Job>, Error> {
        Ok(self.inspect_job(id).await?.filter(|job| !job.status.stage.is_terminal()))
    }

    pub(crate) async fn inspect_job(&self, id: &JobId) -> Result<Option<Job>, Error> {
        match self.jobs_call(Method::GET, format!("/{id}")).parse().await {
            Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => Ok(None),
            job => job.map(Some),
        }
    }

    /// Jobs with this label that have not ended, oldest first.
    pub(crate) async fn live_jobs(&self, label: &str, value: &str) -> Result<Vec<Job>, Error> {
        let query = Query::default().with("stage", Stage::Scheduling).with("stage", Stage::Running);
        let query = query.with("label", format!("{label}={value}"));
        let mut jobs: Vec<Job> = self.jobs_call(Method::GET, query).parse().await?;
        jobs.sort_by(|a, b| (a.created_at, &a.id).cmp(&(b.created_at, &b.id)));
        Ok(jobs)
    }

    pub(crate) async fn cancel_job(&self, id: &JobId) -> Result<(), Error> {
        self.jobs_call(Method::POST, format!("/{id}/cancel")).send().await.map(drop)
    }

    /// The last lines of a job that has ended, as far as they can be had.
    pub(crate) async fn last_logs(&self, id: &JobId) -> Vec<String> {
        const WAIT: Duration = Duration::from_secs(5);
        let call = self.jobs_call(Method::GET, format!("/{id}/logs?tail=5")).patience(WAIT);
        let Ok(response) = call.send().await else { return Vec::new() };
        let events =
            body::collect(response.into_body(), 1024 * 1024, WAIT).await.unwrap_or_default();
        let events =
            events.split(|byte| *byte == b'\n').filter_map(|line| line.strip_prefix(b"data: "));
        events
            .filter_map(|json| serde_json::from_slice(json).ok())
            .map(|line: LogLine| line.data)
            .collect()
    }
}
