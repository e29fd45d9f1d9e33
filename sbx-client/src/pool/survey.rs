//! Bringing a handle's picture of its pool up to date, and retiring hosts that are too many.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use http::Method;
use sbx_io::lock;
use sbx_protocol::health::feature;
use sbx_protocol::ids::JobId;
use sbx_protocol::job_settings::label;
use sbx_protocol::jobs::Job;
use sbx_protocol::pool::Room;
use tokio::time::{Instant, sleep};

use super::hosts::{Host, State};
use super::{Pool, PoolOptions};
use crate::adoption::has_shape;
use crate::retry::Repeat;
use crate::sandbox::is_host;
use crate::server::Server;
use crate::{Adoption, Error};

/// Hosts that have just answered, and need not be asked again.
pub type Answers = BTreeMap<JobId, Room>;

impl Pool {
    /// The caller holds `self.turn`.
    pub(super) async fn survey(self: &Arc<Self>, answers: Answers) -> Result<(), Error> {
        let began = Instant::now();
        let found = self.discover().await?;
        self.ask_hosts(&found, answers).await;
        lock(&self.hosts).surveyed_from = Some(began);
        let surplus = lock(&self.hosts).mark_surplus();
        // One that cannot be retired now stays out of use, and is tried again by the next survey.
        join_all(surplus.iter().map(|host| self.release(host, false))).await;
        self.save().await;
        if !found.is_empty() {
            self.settle_later();
        }
        Ok(())
    }

    /// Returns the hosts that are new to this handle.
    pub(super) async fn discover(&self) -> Result<Vec<JobId>, Error> {
        let mut jobs = self.client.live_jobs(label::POOL, self.id.as_str()).await?;
        let unlisted = |job: &JobId| !jobs.iter().any(|listed| listed.id == *job);
        let unlisted: Vec<JobId> =
            lock(&self.hosts).iter().map(|host| host.server.job.clone()).filter(unlisted).collect();
        let inspected = try_join_all(unlisted.iter().map(|job| self.client.live_job(job))).await?;
        for (id, job) in unlisted.iter().zip(inspected) {
            match job {
                Some(job) => jobs.push(job),
                None => lock(&self.hosts).remove(id),
            }
        }
        jobs.sort_by(Job::by_rank);

        let mut found = Vec::new();
        for (rank, job) in jobs.iter().enumerate() {
            // Whoever copies a nonce would be sent the token of the job that had it first.
            let first = jobs[..rank]
                .iter()
                .find(|older| older.label(label::NONCE) == job.label(label::NONCE));
            let initiator =
                |job: &Job| job.initiator.as_ref().map(|initiator| initiator.id.clone());
            let is_copy = self.client.adoption == Adoption::Namespace
                && first.is_some_and(|first| initiator(first) != initiator(job));
            if !is_copy
                && is_host(job)
                && self.client.objection(job).await?.is_none()
                && self.adopt(job).await?
            {
                found.push(job.id.clone());
            }
        }
        Ok(found)
    }

    /// Returns whether `job`, which may be sent credentials, has been added.
    async fn adopt(&self, job: &Job) -> Result<bool, Error> {
        let is_own = self.client.started(job).await?;
        let Ok(server) = Server::of_job(&self.client, job) else { return Ok(false) };
        let mut hosts = lock(&self.hosts);
        if hosts.gone.contains(&job.id) {
            return Ok(false);
        }
        let options = hosts.options.get_or_insert_with(|| PoolOptions::of_host(job)).job.clone();
        let host =
            Host::pending(server, job, is_own, Instant::now() + options.patience_with_a_host());
        if !has_shape(&options, &host.image, &host.flavor)
            || (self.client.adoption == Adoption::Never && !hosts.started(&host))
        {
            hosts.remove(&job.id);
            return Ok(false);
        }
        if let Some(known) = hosts.get(&job.id) {
            known.confirmed_ms = host.confirmed_ms;
            return Ok(false);
        }
        hosts.add(host);
        Ok(true)
    }

    /// Asks every host how full it is. All answers take effect together, so that nobody fills a
    /// young host while an older one is about to be seen.
    async fn ask_hosts(&self, found: &[JobId], mut answers: Answers) {
        let servers: Vec<_> = lock(&self.hosts).iter().map(|host| host.server.clone()).collect();
        let asked = servers.iter().enumerate().map(|(rank, server)| {
            let is_ahead = found.contains(&server.job) && rank + 1 < servers.len();
            let wait = if is_ahead { self.client.timing.boot_grace } else { Duration::ZERO };
            ask(server, answers.remove(&server.job), wait)
        });
        let outcomes = join_all(asked.collect::<Vec<_>>()).await;
        let mut hosts = lock(&self.hosts);
        let start_timeout =
            hosts.options.as_ref().map_or(Duration::ZERO, |options| options.job.start_timeout);
        for (server, outcome) in servers.iter().zip(outcomes) {
            match (outcome, hosts.get(&server.job)) {
                (Ok(room), _) => hosts.heard(&server.job, room),
                (Err(Error::JobEnded(_)), _) => hosts.remove(&server.job),
                (Err(Error::NotTrusted { .. } | Error::Protocol(_)), Some(host)) => {
                    host.state = State::Unusable
                }
                (Err(_), Some(host)) if matches!(host.state, State::Ready | State::Surplus) => {
                    host.state = State::Pending(Instant::now() + start_timeout);
                }
                _ => {}
            }
        }
    }

    /// Retires `host`, and cancels it if it is then empty and this handle started it. Returns
    /// whether its job has been ended.
    pub(super) async fn release(
        &self,
        host: &Arc<Server>,
        only_if_empty: bool,
    ) -> Result<bool, Error> {
        if !host.has(feature::RETIRE) {
            return self.cancel_if_empty(host).await;
        }
        let call = host.call(Method::POST, &format!("/v1/host/retire?if_empty={only_if_empty}"));
        let room: Room = match call.repeated(Repeat::Harmless).parse().await {
            Err(Error::JobEnded(_)) => {
                lock(&self.hosts).remove(&host.job);
                return Ok(true);
            }
            room => room?,
        };
        let started = {
            let mut hosts = lock(&self.hosts);
            if room.retired {
                hosts.heard(&host.job, room);
            }
            hosts.nonces.contains(&host.nonce)
        };
        let cancels = started && (room.is_spent() || sbx_io::planted("host-in-use-cancelled"));
        if cancels {
            self.client.cancel_job(&host.job).await?;
        }
        Ok(cancels)
    }

    /// The nearest thing to a retirement on the official server. A sandbox that someone makes
    /// between the look and the cancel is lost.
    async fn cancel_if_empty(&self, host: &Arc<Server>) -> Result<bool, Error> {
        let started = lock(&self.hosts).nonces.contains(&host.nonce);
        match host.greet(Repeat::Harmless).await {
            Ok(room) if room.used > 0 || !started => return Ok(false),
            Ok(_) => self.client.cancel_job(&host.job).await?,
            Err(Error::JobEnded(_)) => {}
            Err(error) => return Err(error),
        }
        lock(&self.hosts).remove(&host.job);
        Ok(true)
    }

    /// Lists lag, so the hosts that racing clients started show only later. While the handle
    /// lives, it looks again until two looks in a row find nothing left to do.
    pub(super) fn settle_later(self: &Arc<Self>) {
        let has_limit =
            lock(&self.hosts).options.as_ref().is_some_and(|options| options.max_hosts.is_some());
        if has_limit && self.looks_owed.swap(2, Ordering::Relaxed) == 0 {
            tokio::spawn(settle(Arc::downgrade(self), self.client.timing.list_lag));
        }
    }
}

async fn ask(server: &Arc<Server>, answer: Option<Room>, wait: Duration) -> Result<Room, Error> {
    match answer {
        Some(room) => Ok(room),
        None => server.wait_until_ready(wait).await,
    }
}

// Boxed, because a survey starts this and this surveys.
fn settle(pool: Weak<Pool>, interval: Duration) -> futures_util::future::BoxFuture<'static, ()> {
    Box::pin(async move {
        loop {
            sleep(interval).await;
            let Some(pool) = pool.upgrade().filter(|pool| !pool.closed.initialized()) else {
                return;
            };
            let _turn = pool.turn.lock().await;
            let surveyed = pool.survey(Answers::new()).await.is_ok();
            let is_unsettled = |host: &Host| match host.state {
                State::Pending(until) => Instant::now() < until,
                state => state == State::Surplus,
            };
            let is_quiet = surveyed && !lock(&pool.hosts).iter().any(is_unsettled);
            if is_quiet && pool.looks_owed.fetch_sub(1, Ordering::Relaxed) == 1 {
                return;
            }
        }
    })
}
