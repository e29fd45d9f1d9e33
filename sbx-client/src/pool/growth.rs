//! Starting hosts, waiting for them, and giving up on those that do not come.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use sbx_io::lock;
use sbx_protocol::ids::Nonce;
use sbx_protocol::jobs::Stage;
use sbx_protocol::pool::Room;
use tokio::time::{Instant, timeout_at};

use super::hosts::{Host, State};
use super::survey::Answers;
use super::{Pool, PoolOptions};

use crate::server::Server;
use crate::{Error, launch};

impl Pool {
    pub(super) fn options(&self) -> Result<PoolOptions, Error> {
        lock(&self.hosts).options.clone().ok_or_else(|| Error::PoolGone(self.id.clone()))
    }

    /// Starts hosts, in parallel, until `wanted` are on their way or `max_hosts` is reached.
    pub(super) async fn boot(self: &Arc<Self>, wanted: u32) -> Result<Vec<Arc<Server>>, Error> {
        let options = self.options()?;
        let shortfall = {
            let hosts = lock(&self.hosts);
            let allowed = options
                .max_hosts
                .map_or(usize::MAX, |most| (most as usize).saturating_sub(hosts.iter().count()));
            (wanted as usize)
                .saturating_sub(hosts.iter().filter(|host| host.is_pending()).count())
                .min(allowed)
        };
        let (booted, failed): (Vec<_>, Vec<_>) =
            join_all((0..shortfall).map(|_| self.submit_host(&options)))
                .await
                .into_iter()
                .partition(Result::is_ok);
        if shortfall > 0 {
            self.settle_later();
        }
        // The hosts that did start may be enough.
        if booted.is_empty() { failed } else { booted }.into_iter().collect()
    }

    async fn submit_host(&self, options: &PoolOptions) -> Result<Arc<Server>, Error> {
        let nonce = Nonce::from_random(self.client.seams.random.bytes());
        lock(&self.hosts).nonces.insert(nonce.clone());
        // So that a key which was revoked does not come back with a new host.
        let epoch = lock(&self.hosts)
            .iter()
            .filter_map(|host| host.server.newest_epoch())
            .max()
            .unwrap_or(0);
        let job =
            launch::submit(&self.client, &options.job, options.host_spec(&self.id), &nonce, epoch)
                .await?
                .job;
        let server = Server::of_job(&self.client, &job)?;
        lock(&self.hosts).add(Host::pending(
            server.clone(),
            &job,
            true,
            Instant::now() + options.job.patience_with_a_host(),
        ));
        Ok(server)
    }

    /// Waits for every pending host, but only for `grace` once the first has answered. Also
    /// returns why one that this handle started has failed.
    pub(super) async fn await_pending(&self, grace: Option<Duration>) -> (Answers, Option<Error>) {
        let once_running =
            self.options().map_or(Duration::ZERO, |options| options.job.start_timeout);
        let wait = |host: &Host| match host.state {
            State::Pending(until) => Some(wait_for(host.clone(), until, once_running)),
            _ => None,
        };
        let mut waits: FuturesUnordered<_> = lock(&self.hosts).iter().filter_map(wait).collect();
        let (mut answers, mut failed, mut deadline) = (Answers::new(), Vec::new(), None);
        loop {
            let next = match deadline {
                Some(deadline) => timeout_at(deadline, waits.next()).await.unwrap_or(None),
                None => waits.next().await,
            };
            let Some((host, outcome)) = next else { break };
            deadline = deadline.or(grace.map(|grace| Instant::now() + grace));
            match outcome {
                Ok(room) => drop(answers.insert(host.server.job.clone(), room)),
                Err(error) => failed.push((host, error)),
            }
        }
        drop(waits);
        let failures =
            join_all(failed.into_iter().map(|(host, error)| self.give_up_on(host, error))).await;
        (answers, failures.into_iter().flatten().next())
    }

    async fn give_up_on(&self, host: Host, mut error: Error) -> Option<Error> {
        let server = &host.server;
        let failed_to_start = lock(&self.hosts).started(&host) && !host.has_answered;
        if failed_to_start && !matches!(error, Error::JobEnded(_)) {
            error = self.cancel_if_hung(server, error).await?;
        }
        match (matches!(error, Error::JobEnded(_)), &mut *lock(&self.hosts)) {
            (true, hosts) => hosts.remove(&server.job),
            (false, hosts) => {
                hosts.get(&server.job).into_iter().for_each(|host| host.state = State::Unusable)
            }
        }
        if failed_to_start { Some(server.start_failure(error).await) } else { None }
    }

    /// A cancel can land late, when the host has come up and serves others. So one that is being
    /// scheduled is left to its scheduling timeout, and one that runs is cancelled only after a
    /// whole start timeout of silence. Returns `None` if it answers after all.
    async fn cancel_if_hung(&self, host: &Arc<Server>, error: Error) -> Option<Error> {
        let job = self.client.live_job(&host.job).await;
        let (Ok(Some(Stage::Running)), Ok(options)) =
            (job.map(|job| Some(job?.status.stage)), self.options())
        else {
            return Some(error);
        };
        let error = host.wait_until_ready(options.job.start_timeout).await.err()?;
        // A refusal by the proxy says nothing about the host.
        if !matches!(error, Error::RateLimited { .. }) {
            let _ = self.client.cancel_job(&host.job).await;
        }
        Some(error)
    }

    /// Returns once `count` hosts admit sandboxes, or all that may have been started.
    pub(super) async fn warm(self: &Arc<Self>, count: u32) -> Result<(), Error> {
        let ready = lock(&self.hosts).iter().filter(|host| host.state == State::Ready).count();
        if ready >= count as usize {
            return Ok(());
        }
        self.boot(count - u32::try_from(ready).unwrap_or(count)).await?;
        let (answers, failure) = self.await_pending(None).await;
        self.survey(answers).await?;
        failure.map_or(Ok(()), Err)
    }
}

async fn wait_for(
    host: Host,
    until: Instant,
    once_running: Duration,
) -> (Host, Result<Room, Error>) {
    let timeout = until.saturating_duration_since(Instant::now());
    let outcome = host.server.wait_for_start(timeout, once_running).await;
    (host, outcome)
}
