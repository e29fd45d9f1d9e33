//! A pool: the running hosts that share a label. `docs/pools.md` explains the rules.

mod cache;
mod growth;
mod hosts;
mod options;
mod placement;
mod store;
mod survey;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use sbx_io::lock;
use sbx_protocol::ids::{JobId, PoolId};
use sbx_protocol::job_settings::label;
use sbx_protocol::pool::MemberToken;
use tokio::sync::{RwLock, SetOnce};

use self::hosts::{Host, Hosts};
pub use self::options::{MemberOptions, PoolOptions};
use self::placement::Order;
pub use self::store::{CacheStore, DirectoryStore};
use self::survey::Answers;

use crate::{Client, Error, Sandbox};

#[derive(Debug, Clone)]
pub struct PoolInfo {
    pub id: PoolId,
    pub options: PoolOptions,
    /// Oldest first.
    pub hosts: Vec<JobId>,
}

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

/// A handle on a pool. Clones share what they know.
#[derive(Clone)]
pub struct SandboxPool(Arc<Pool>);

struct Pool {
    client: Client,
    id: PoolId,
    hosts: Mutex<Hosts>,
    /// What this handle last read from the cache or wrote to it.
    saved: Mutex<Vec<cache::Entry>>,
    /// Held to survey or to grow the pool.
    turn: tokio::sync::Mutex<()>,
    /// The sandboxes that callers are waiting for room for.
    demand: AtomicU32,
    /// Quiet surveys that the background task has yet to make. 0 while there is no such task.
    looks_owed: AtomicU32,
    closed: SetOnce<()>,
    /// Creates share this, and `close` takes it to wait for them.
    creating: RwLock<()>,
}

impl Pool {
    fn new(client: &Client, id: PoolId, options: Option<PoolOptions>) -> Arc<Self> {
        let mut hosts = Hosts::default();
        hosts.options = options;
        Arc::new(Self {
            client: client.clone(),
            id,
            hosts: Mutex::new(hosts),
            saved: Mutex::default(),
            turn: Default::default(),
            demand: AtomicU32::new(0),
            looks_owed: AtomicU32::new(0),
            closed: SetOnce::new(),
            creating: RwLock::default(),
        })
    }

    fn check_open(&self) -> Result<(), Error> {
        if self.closed.initialized() { Err(Error::PoolClosed(self.id.clone())) } else { Ok(()) }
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
    /// Starts a new pool, and waits for `warm` hosts. With none, it exists only in this handle
    /// until its first sandbox.
    pub async fn create(client: &Client, options: PoolOptions, warm: u32) -> Result<Self, Error> {
        options.check(warm)?;
        Self(Pool::new(client, PoolId::from_random(client.seams.random.bytes()), Some(options)))
            .warmed(warm)
            .await
    }

    /// Joins the pool of this name, or starts it. Hosts that run already count towards `warm`;
    /// those of another image or flavor are ignored.
    pub async fn open(
        client: &Client,
        id: &PoolId,
        options: PoolOptions,
        warm: u32,
    ) -> Result<Self, Error> {
        options.check(warm)?;
        let pool = Pool::new(client, id.clone(), Some(options));
        pool.load().await;
        if lock(&pool.hosts).iter().count() < warm as usize {
            let _turn = pool.turn.lock().await;
            pool.survey(Answers::new()).await?;
        }
        Self(pool).warmed(warm).await
    }

    async fn warmed(self, count: u32) -> Result<Self, Error> {
        let turn = self.0.turn.lock().await;
        let warmed = self.0.warm(count).await;
        drop(turn);
        if let Err(error) = warmed {
            let _ = self.close().await;
            return Err(error);
        }
        Ok(self)
    }

    /// Joins a running pool, from any machine; its options are read from its oldest host. With a
    /// warm cache this sends nothing, and a pool that has ended is noticed at its first use.
    pub async fn connect(client: &Client, id: &PoolId) -> Result<Self, Error> {
        let pool = Self(Pool::new(client, id.clone(), None));
        if !pool.0.load().await {
            pool.info().await?;
        }
        Ok(pool)
    }

    /// Every pool that has a host which this client could use.
    pub async fn list(client: &Client) -> Result<Vec<PoolInfo>, Error> {
        let mut pools = BTreeMap::<PoolId, PoolInfo>::new();
        for job in client.live_jobs(label::MODE, label::MODE_POOL).await? {
            let Some(id) = job.label(label::POOL).and_then(|id| id.parse::<PoolId>().ok()) else {
                continue;
            };
            if client.objection(&job).await?.is_none() {
                let info = PoolInfo {
                    id: id.clone(),
                    options: PoolOptions::of_host(&job),
                    hosts: Vec::new(),
                };
                pools.entry(id).or_insert(info).hosts.push(job.id);
            }
        }
        Ok(pools.into_values().collect())
    }

    pub fn id(&self) -> &PoolId {
        &self.0.id
    }

    /// The pool as it is now.
    pub async fn info(&self) -> Result<PoolInfo, Error> {
        let _turn = self.0.turn.lock().await;
        self.0.survey(Answers::new()).await?;
        let hosts = lock(&self.0.hosts).iter().map(|host| host.server.job.clone()).collect();
        Ok(PoolInfo { id: self.0.id.clone(), options: self.0.options()?, hosts })
    }

    /// What the backend says this pool's hosts lack, such as a network.
    pub fn notice(&self) -> Option<String> {
        lock(&self.0.hosts).iter().find_map(|host| host.server.notice.clone())
    }

    /// A new sandbox, on the oldest host with room or else on a new one.
    pub async fn sandbox(&self, options: MemberOptions) -> Result<Sandbox, Error> {
        let made = self.sandboxes(1, options).await?.pop();
        made.ok_or_else(|| Error::Protocol("the host made no sandbox".into()))
    }

    /// `count` new sandboxes, with one request a host and hosts booting in parallel. On an error,
    /// those that were made are killed.
    pub async fn sandboxes(
        &self,
        count: u32,
        options: MemberOptions,
    ) -> Result<Vec<Sandbox>, Error> {
        let (pool, request) = (&self.0, options.into_request(count)?);
        let _creating = pool.creating.read().await;
        pool.check_open()?;
        let mut order = Order::default();
        let filled = pool.fill(&request, count, &mut order).await;
        if filled.is_err() && !request.labels.contains_key(label::KEY) {
            let _ = Sandbox::kill_all(&order.made).await;
        }
        // Racing clients each start a host. Under `max_hosts`, rank decides which of them stay.
        if pool.demand.load(Ordering::Relaxed) == 0
            && pool.options().is_ok_and(|options| options.max_hosts.is_none())
        {
            let is_unused = |host: &&Arc<crate::server::Server>| {
                let room = lock(&pool.hosts).get(&host.job).map_or(0, |host| host.free());
                pool.options().is_ok_and(|options| room >= options.per_host)
            };
            let unused: Vec<_> = order
                .booted
                .iter()
                .filter(is_unused)
                .map(|host| pool.release(host, true))
                .collect();
            join_all(unused).await;
        }
        pool.save().await;
        filled.map(|()| order.made)
    }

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
            let handle =
                |(id, token)| Sandbox::pooled(host.server.clone(), MemberToken { id, token });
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
