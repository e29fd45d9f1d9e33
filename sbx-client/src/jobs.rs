//! The calls of the Jobs API.

use http::{HeaderMap, Method, StatusCode, header};
use sbx_io::planted;
use sbx_protocol::ids::{JobId, Nonce};
use sbx_protocol::job_settings::label;
use sbx_protocol::jobs::{Account, Job, JobSpec, OWN_NAMESPACE, Stage};
use sbx_protocol::query::Query;
use tokio::time::{Instant, sleep};

use crate::call::Call;
use crate::retry::Repeat;
use crate::{Client, Error};

const LIST_PAGES: usize = 500;

/// A job that was asked for, and whether the asking may have made another like it.
pub struct Submitted {
    pub job: Job,
    pub may_have_twins: bool,
}

impl Client {
    pub(crate) fn jobs_call(&self, method: Method, rest: impl std::fmt::Display) -> Call {
        let namespace = self.namespace.as_deref().unwrap_or(OWN_NAMESPACE);
        Call::new(self, method, format!("{}/api/jobs/{namespace}{rest}", self.endpoint))
    }

    pub(crate) async fn whoami(&self) -> Result<String, Error> {
        let call = Call::new(self, Method::GET, format!("{}/api/whoami-v2", self.endpoint));
        Ok(call.parse::<Account>().await?.id)
    }

    /// The Jobs API has no idempotency key. After a lost reply the job is looked for by its
    /// nonce, and asked for again only if lists do not show it in time.
    pub(crate) async fn submit_job(
        &self,
        spec: &JobSpec,
        nonce: &Nonce,
    ) -> Result<Submitted, Error> {
        let (began, mut may_have_twins) = (Instant::now(), false);
        loop {
            let unknown = match self.jobs_call(Method::POST, "").json(spec).parse::<Job>().await {
                Ok(job) => {
                    if let Some(initiator) = &job.initiator {
                        let _ = self.account_id.set(initiator.id.clone());
                    }
                    return Ok(Submitted { job, may_have_twins });
                }
                Err(unknown @ Error::OutcomeUnknown(_)) => unknown,
                Err(error) if may_have_twins => return Err(Error::OutcomeUnknown(Box::new(error))),
                Err(error) => return Err(error),
            };
            for _ in 0..4 {
                sleep(self.timing.list_lag / 4).await;
                let Ok(found) = self.jobs_with_nonce(nonce).await else { return Err(unknown) };
                if let Some(job) = found.into_iter().next() {
                    return Ok(Submitted { job, may_have_twins });
                }
            }
            if began.elapsed() > self.timing.retry_for {
                return Err(unknown);
            }
            may_have_twins = true;
        }
    }

    /// Those that we started: anyone can copy a nonce.
    pub(crate) async fn jobs_with_nonce(&self, nonce: &Nonce) -> Result<Vec<Job>, Error> {
        let mut ours = Vec::new();
        for job in self.live_jobs(label::NONCE, nonce.as_str()).await? {
            if self.started(&job).await? {
                ours.push(job);
            }
        }
        Ok(ours)
    }

    /// `None` if there is no such job, or it has ended.
    pub(crate) async fn live_job(&self, id: &JobId) -> Result<Option<Job>, Error> {
        Ok(self
            .inspect_job(id, Repeat::Harmless)
            .await?
            .filter(|job| !job.status.stage.is_terminal()))
    }

    pub(crate) async fn inspect_job(
        &self,
        id: &JobId,
        repeat: Repeat,
    ) -> Result<Option<Job>, Error> {
        // Boxed, as a failed call to a job leads here.
        match Box::pin(self.jobs_call(Method::GET, format!("/{id}")).repeated(repeat).parse()).await
        {
            Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => Ok(None),
            job => job.map(Some),
        }
    }

    /// Jobs with this label that have not ended, oldest first, as far as the list knows.
    pub(crate) async fn live_jobs(&self, label: &str, value: &str) -> Result<Vec<Job>, Error> {
        let query = Query::default().with("stage", Stage::Scheduling).with("stage", Stage::Running);
        let query = query.with("label", format!("{label}={value}"));
        let (mut call, mut jobs) = (self.jobs_call(Method::GET, query), Vec::new());
        for _ in 0..LIST_PAGES {
            let (head, page) = call.parse_with_head::<Vec<Job>>().await?.into_parts();
            jobs.extend(page);
            let Some(next) = next_page(&head.headers).filter(|_| !planted("first-page-only"))
            else {
                jobs.sort_by(Job::by_rank);
                // A job that is created meanwhile pushes another onto the next page.
                jobs.dedup_by(|a, b| a.id == b.id);
                return Ok(jobs);
            };
            if !next.starts_with(&format!("{}/", self.endpoint)) {
                return Err(Error::Protocol(format!(
                    "the list goes on at {next}, where no credential is sent"
                )));
            }
            call = Call::new(self, Method::GET, next);
        }
        Err(Error::Protocol(format!("the list of jobs has over {LIST_PAGES} pages")))
    }

    /// A job that has ended already is no error.
    pub(crate) async fn cancel_job(&self, id: &JobId) -> Result<(), Error> {
        match self
            .jobs_call(Method::POST, format!("/{id}/cancel"))
            .repeated(Repeat::Harmless)
            .send()
            .await
        {
            Err(_)
                if self
                    .inspect_job(id, Repeat::Pointless)
                    .await
                    .is_ok_and(|job| job.is_none_or(|job| job.status.stage.is_terminal())) =>
            {
                Ok(())
            }
            cancelled => cancelled,
        }
    }
}

/// The target of `Link: <URL>; rel="next"`.
fn next_page(headers: &HeaderMap) -> Option<String> {
    let values = headers.get_all(header::LINK).iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split('<')).find_map(|link| {
        let (url, parameters) = link.split_once('>')?;
        let is_next = |parameter: &str| matches!(parameter.trim(), "rel=\"next\"" | "rel=next");
        parameters.split([';', ',']).any(is_next).then(|| url.into())
    })
}
