//! Ending hosts: those that turn out not to be needed, those of one handle, or all.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::future::join_all;
use sbx_io::lock;
use sbx_protocol::health::feature;
use sbx_protocol::ids::JobId;

use super::hosts::Host;
use super::{Pool, SandboxPool};
use crate::server::Server;
use crate::{Error, Sandbox};

/// What became of the hosts that a handle had started.
#[derive(Debug, Default)]
#[must_use = "hosts in `failed` may still be running"]
pub struct Closed {
    pub cancelled: Vec<JobId>,
    /// Others have sandboxes there. Each admits no more, and exits once it is empty.
    pub retired: Vec<JobId>,
    /// These end only by their idle timeout.
    pub failed: Vec<(JobId, Error)>,
}

impl Pool {
    /// Racing clients each start a host. Under `max_hosts`, rank decides which of them stay.
    pub(super) async fn release_unused(&self, booted: &[Arc<Server>]) {
        let Ok(options) = self.options() else { return };
        if options.max_hosts.is_none() && self.demand.load(Ordering::Relaxed) == 0 {
            let is_unused = |host: &&Arc<Server>| {
                host.has(feature::RETIRE)
                    && lock(&self.hosts)
                        .get(&host.job)
                        .is_some_and(|host| host.free() >= options.per_host)
            };
            let releases: Vec<_> =
                booted.iter().filter(is_unused).map(|host| self.release(host, true)).collect();
            join_all(releases).await;
        }
    }

    /// Returns whether the host's job has been ended, and not just retired.
    async fn close_host(&self, host: &Host) -> Result<bool, Error> {
        if !host.has_answered {
            // Only the host itself can tell that nobody else has a sandbox on it.
            match host.server.wait_until_ready(self.options()?.job.start_timeout).await {
                Err(Error::JobEnded(_)) => return Ok(true),
                greeted => greeted?,
            };
        }
        self.release(&host.server, false).await
    }
}

impl SandboxPool {
    /// Kills the sandboxes that this handle made, and ends the hosts that it started without
    /// killing anyone else's sandbox. Creates that are under way are awaited, and no more start.
    pub async fn close(&self) -> Closed {
        let pool = &self.0;
        let _ = pool.closed.set(());
        let _alone = (pool.creating.write().await, pool.turn.lock().await);
        // A job whose reply was lost is ours too.
        if lock(&pool.hosts).has_unseen_nonces() {
            let _ = pool.discover().await;
        }
        let hosts: Vec<Host> = lock(&pool.hosts).iter().cloned().collect();
        let close = async |host: &Host| {
            let handle = |(id, proof)| Sandbox::at(id, host.server.clone(), proof, false);
            let made: Vec<Sandbox> =
                lock(&host.server.usage).made.clone().into_iter().map(handle).collect();
            let killed = Sandbox::kill_all(&made).await;
            if !lock(&pool.hosts).started(host) {
                return killed.map(|()| None);
            }
            let ended = pool.close_host(host).await?;
            if ended { Ok(Some(true)) } else { killed.map(|()| Some(false)) }
        };
        let mut closed = Closed::default();
        for (host, outcome) in
            hosts.iter().zip(join_all(hosts.iter().map(&close).collect::<Vec<_>>()).await)
        {
            let job = host.server.job.clone();
            match outcome {
                Ok(Some(true)) => closed.cancelled.push(job),
                Ok(Some(false)) => closed.retired.push(job),
                Ok(None) => {}
                Err(error) => closed.failed.push((job, error)),
            }
        }
        pool.save().await;
        closed
    }

    /// Cancels every host that this client could use, whoever is using it. Returns how many.
    pub async fn delete(&self) -> Result<usize, Error> {
        let pool = &self.0;
        let _turn = pool.turn.lock().await;
        pool.discover().await?;
        let jobs: Vec<JobId> =
            lock(&pool.hosts).iter().map(|host| host.server.job.clone()).collect();
        let cancelled = join_all(jobs.iter().map(|job| pool.client.cancel_job(job))).await;
        pool.forget().await;
        for (job, cancelled) in jobs.iter().zip(cancelled) {
            cancelled?;
            lock(&pool.hosts).remove(job);
        }
        Ok(jobs.len())
    }
}
