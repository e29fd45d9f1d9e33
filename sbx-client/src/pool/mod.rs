//! A pool: the running hosts that share a label. `docs/pools.md` explains the rules.

mod cache;
mod draining;
mod ending;
mod growth;
mod hosts;
mod options;
mod placement;
mod store;
mod survey;

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex};

use sbx_io::lock;
use sbx_protocol::ids::{JobId, PoolId};
use sbx_protocol::job_settings::label;
use sbx_protocol::pool::CreateRequest;
use tokio::sync::{RwLock, SetOnce};

pub use self::draining::Drained;
pub use self::ending::Closed;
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
        if let Err(error) = self.warm(count).await {
            let _ = self.close().await;
            return Err(error);
        }
        Ok(self)
    }

    /// Starts hosts until `count` admit sandboxes, or `max_hosts` is reached.
    pub async fn warm(&self, count: u32) -> Result<(), Error> {
        let _turn = self.0.turn.lock().await;
        self.0.check_open()?;
        self.0.warm(count).await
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
        self.make(&options.into_request(&self.0.client, count)?, count).await
    }

    pub(crate) async fn make(
        &self,
        request: &CreateRequest,
        count: u32,
    ) -> Result<Vec<Sandbox>, Error> {
        let pool = &self.0;
        let _creating = pool.creating.read().await;
        pool.check_open()?;
        let mut order = Order::default();
        let filled = pool.fill(request, count, &mut order).await;
        if filled.is_err() && !request.labels.contains_key(label::KEY) {
            let _ = Sandbox::kill_all(&order.made).await;
        }
        pool.release_unused(&order.booted).await;
        pool.save().await;
        filled.map(|()| order.made)
    }
}
