//! Listing every sandbox.

use std::time::{Duration, SystemTime};

use futures_util::future::try_join_all;
use http::Method;
use sbx_protocol::ids::{JobId, PoolId, SandboxId};
use sbx_protocol::job_settings::label;
use sbx_protocol::jobs::{Job, Labels, Stage};
use sbx_protocol::pool::ListedMember;

use crate::retry::Repeat;
use crate::sandbox::is_host;
use crate::server::Server;
use crate::{Client, Error, Sandbox};

#[derive(Debug, Clone)]
pub struct SandboxInfo {
    pub id: SandboxId,
    /// The job that it is in now.
    pub host: JobId,
    /// Known only of a pooled one.
    pub paused: Option<bool>,
    pub pool: Option<PoolId>,
    pub image: Option<String>,
    pub labels: Labels,
    pub created_at: SystemTime,
}

impl Sandbox {
    /// Every live sandbox that this client could connect to, oldest first.
    pub async fn list(client: &Client) -> Result<Vec<SandboxInfo>, Error> {
        let jobs = client.live_jobs(label::SANDBOX, "1").await?;
        let mut all = try_join_all(jobs.iter().map(|job| in_job(client, job))).await?.concat();
        all.sort_by_key(|sandbox| sandbox.created_at);
        Ok(all)
    }
}

async fn in_job(client: &Client, job: &Job) -> Result<Vec<SandboxInfo>, Error> {
    let info = |member, mut labels: Labels, created_at| {
        labels.retain(|name, _| !name.starts_with(label::SANDBOX));
        let (id, image) = (SandboxId { job: job.id.clone(), member }, job.workload.image());
        SandboxInfo {
            id,
            host: job.id.clone(),
            paused: None,
            pool: job.label(label::POOL).and_then(|pool| pool.parse().ok()),
            image,
            labels,
            created_at,
        }
    };
    let server = match (client.objection(job).await?, Server::of_job(client, job)) {
        (None, Ok(_)) if !is_host(job) => {
            return Ok(vec![info(None, job.workload.labels.clone(), job.created_at.0)]);
        }
        (None, Ok(server)) if job.status.stage == Stage::Running => server,
        _ => return Ok(Vec::new()),
    };
    let members = async {
        server.greet(Repeat::Harmless).await?;
        server.call(Method::GET, "/v1/sandboxes").parse::<Vec<ListedMember>>().await
    };
    let members = match members.await {
        Err(Error::JobEnded(_) | Error::NotTrusted { .. }) => Vec::new(),
        members => members?,
    };
    let at = |ms| SystemTime::UNIX_EPOCH + Duration::from_millis(ms);
    Ok(members
        .into_iter()
        .map(|member| {
            let mut listed = info(Some(member.info.id), member.labels, at(member.created_at_ms));
            (listed.id.job, listed.paused) =
                (member.info.origin.unwrap_or(listed.id.job), Some(member.paused));
            listed
        })
        .collect())
}
