//! Putting new sandboxes on hosts. Our idea of a host's room picks whom to ask; the host decides.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use futures_util::future::{join_all, try_join_all};
use http::{Method, StatusCode};
use sbx_io::{lock, planted};
use sbx_protocol::health::feature;
use sbx_protocol::ids::SandboxId;
use sbx_protocol::job_settings::label;
use sbx_protocol::pool::{CreateRequest, CreateResponse, ListedMember, NewMember};
use tokio::time::Instant;

use super::Pool;
use super::hosts::{Host, State};
use super::survey::Answers;
use crate::retry::Repeat;
use crate::server::Server;
use crate::{Error, Sandbox};

/// How often in a row others may take the room that was found, and hosts may fail to start.
const EMPTY_ROUNDS: u32 = 64;
const FAILED_BOOTS: u32 = 3;

/// One call's progress, which outlives its error so that it can be undone.
#[derive(Default)]
pub struct Order {
    pub made: Vec<Sandbox>,
    pub booted: Vec<Arc<Server>>,
    failed_boots: u32,
}

impl Pool {
    pub(super) async fn fill(
        self: &Arc<Self>,
        request: &CreateRequest,
        count: u32,
        order: &mut Order,
    ) -> Result<(), Error> {
        if let Some(key) = request.labels.get(label::KEY) {
            order.made.extend(self.find_by_key(key).await?);
        }
        let mut empty_rounds = 0;
        while let missing @ 1.. =
            count.saturating_sub(u32::try_from(order.made.len()).unwrap_or(count))
        {
            if empty_rounds == EMPTY_ROUNDS {
                return Err(Error::PoolBusy(self.id.clone()));
            }
            let mut shares = lock(&self.hosts).reserve(missing);
            if shares.is_empty() {
                empty_rounds += 1;
                shares = self.find_room(missing, order).await?;
            }
            let mut failure = Ok(());
            for placed in
                join_all(shares.iter().map(|(host, share)| self.place(host, request, *share))).await
            {
                match placed {
                    Ok(sandboxes) if sandboxes.is_empty() => {}
                    Ok(sandboxes) => {
                        empty_rounds = 0;
                        order.made.extend(sandboxes);
                    }
                    Err(error) => failure = failure.and(Err(error)),
                }
            }
            failure?;
        }
        Ok(())
    }

    async fn place(
        &self,
        host: &Arc<Server>,
        request: &CreateRequest,
        count: u32,
    ) -> Result<Vec<Sandbox>, Error> {
        if !request.labels.is_empty() {
            host.require(feature::LABELS)?;
        }
        if request.max_disk_mb.is_some() {
            host.require(feature::QUOTAS)?;
        }
        if request.max_lifetime_secs.is_some() {
            host.require(feature::LIFETIME)?;
        }
        let call = host
            .call(Method::POST, "/v1/sandboxes")
            .json(&CreateRequest { count: Some(count), ..request.clone() });
        let call = if host.has(feature::KEYS) {
            call.keyed(None).until_restart(host.greeting().boot)
        } else {
            call
        };
        let CreateResponse { sandboxes, room, .. } = match call.parse().await {
            Ok(created) => created,
            // Whatever it made has ended with it.
            Err(error) if matches!(error.cause(), Error::JobEnded(_)) || host.has_ended().await => {
                lock(&self.hosts).remove(&host.job);
                return Ok(Vec::new());
            }
            // A survey is to look at it again. If it has restarted, what it made is gone too.
            Err(error) => {
                lock(&host.usage).free = 0;
                let was_refused =
                    matches!(error.status().map(|status| status.as_u16()), Some(403 | 404))
                        || error.cause().status() == Some(StatusCode::PRECONDITION_FAILED);
                return if was_refused || planted("unknown-create-placed-again") {
                    Ok(Vec::new())
                } else {
                    Err(error)
                };
            }
        };
        if let Some(room) = room.filter(|room| room.retired) {
            lock(&self.hosts).heard(&host.job, room);
        }
        {
            let mut usage = lock(&host.usage);
            let is_full = sandboxes.len() < count as usize;
            usage.free =
                usage.free.min(room.map_or(if is_full { 0 } else { u32::MAX }, |room| room.free));
        }
        // What a key finds may have been narrowed since, or made with other options.
        let is_applied = |new: &NewMember| {
            new.info.network == request.network || request.labels.contains_key(label::KEY)
        };
        let are_applied = sandboxes.iter().all(is_applied);
        let sandboxes: Vec<_> =
            sandboxes.into_iter().map(|new| Sandbox::made_on(host, new)).collect();
        // An older server ignores a policy.
        if request.network.is_some() && !are_applied {
            let _ = Sandbox::kill_all(&sandboxes).await;
            return Err(Error::PolicyNotApplied(host.job.clone()));
        }
        Ok(sandboxes)
    }

    /// One caller at a time looks for room, and starts hosts for all who are waiting.
    async fn find_room(
        self: &Arc<Self>,
        missing: u32,
        order: &mut Order,
    ) -> Result<Vec<(Arc<Server>, u32)>, Error> {
        let (_waiting, since) = (Waiting::join(&self.demand, missing), Instant::now());
        let _turn = self.turn.lock().await;
        let mut answers = Answers::new();
        // The Jobs API is rate limited: a survey made while we queued is as good as our own.
        let mut has_surveyed = lock(&self.hosts).surveyed_from.is_some_and(|began| began > since);
        for _ in 0..EMPTY_ROUNDS {
            self.check_open()?;
            let shares = lock(&self.hosts).reserve(missing);
            if !shares.is_empty() {
                return Ok(shares);
            }
            if has_surveyed {
                let options = self.options()?;
                order.booted.extend(
                    self.boot(self.demand.load(Ordering::Relaxed).div_ceil(options.per_host))
                        .await?,
                );
                if !lock(&self.hosts).iter().any(Host::is_pending) {
                    return Err(Error::PoolFull {
                        pool: self.id.clone(),
                        max_hosts: options.max_hosts.unwrap_or(0),
                    });
                }
                let failure;
                (answers, failure) = self.await_pending(Some(self.client.timing.boot_grace)).await;
                order.failed_boots += u32::from(failure.is_some());
                if let Some(failure) = failure.filter(|_| order.failed_boots >= FAILED_BOOTS) {
                    return Err(failure);
                }
            }
            self.survey(std::mem::take(&mut answers)).await?;
            has_surveyed = true;
        }
        Err(Error::PoolBusy(self.id.clone()))
    }

    /// Any host may have it, so every host must have answered.
    async fn find_by_key(self: &Arc<Self>, key: &str) -> Result<Option<Sandbox>, Error> {
        {
            let _turn = self.turn.lock().await;
            self.survey(Answers::new()).await?;
        }
        let may_have_it = |host: &&Host| host.state != State::Unusable;
        let hosts: Vec<_> =
            lock(&self.hosts).iter().filter(may_have_it).map(|host| host.server.clone()).collect();
        Ok(try_join_all(hosts.iter().map(|host| find_on(host, key)))
            .await?
            .into_iter()
            .flatten()
            .next())
    }
}

async fn find_on(host: &Arc<Server>, key: &str) -> Result<Option<Sandbox>, Error> {
    let found = async {
        let members: Vec<ListedMember> = host.call(Method::GET, "/v1/sandboxes").parse().await?;
        match members
            .iter()
            .find(|member| member.labels.get(label::KEY).is_some_and(|value| value == key))
        {
            Some(ListedMember { info, .. }) => {
                // Another task may still be waiting for its first answer.
                if host.greeting().features.is_empty() {
                    host.greet(Repeat::Harmless).await?;
                }
                let id = SandboxId {
                    job: info.origin.clone().unwrap_or(host.job.clone()),
                    member: Some(info.id.clone()),
                };
                Sandbox::find(host, &id).await.map(Some)
            }
            None => Ok(None),
        }
    };
    match found.await {
        Err(Error::JobEnded(_) | Error::SandboxGone(_)) => Ok(None),
        found => found,
    }
}

/// One caller's part of the demand for room.
struct Waiting<'a>(&'a AtomicU32, u32);

impl<'a> Waiting<'a> {
    fn join(demand: &'a AtomicU32, count: u32) -> Self {
        demand.fetch_add(count, Ordering::Relaxed);
        Self(demand, count)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}
