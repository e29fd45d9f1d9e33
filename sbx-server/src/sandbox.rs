//! One sandbox, dedicated or pooled: what the sandbox routes act on.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sbx_io::lock;
use sbx_protocol::env::Env;
use sbx_protocol::ids::SandboxId;
use sbx_protocol::json::Invalid;
use sbx_protocol::network::Policy;

use crate::activity::Activity;
use crate::authority::Verified;
use crate::commands::Commands;
use crate::error::ApiError;
use crate::life::{Life, Work};
use crate::network::Network;
use crate::seams::{Cell, Disk, Machine, Seams, on_disk};
use crate::uploads::Uploads;

pub struct Sandbox {
    pub id: SandboxId,
    pub life: Life,
    pub verified: Verified,
    pub cell: Arc<dyn Cell>,
    /// In a pool, the root of the file API.
    pub home: Option<PathBuf>,
    /// What every command starts with.
    pub env: Arc<Env>,
    pub activity: Activity,
    pub commands: Commands,
    pub uploads: Uploads,

    /// `None` is unrestricted.
    network: Mutex<Option<Arc<Network>>>,
    narrowing: tokio::sync::Mutex<()>,
}

impl Sandbox {
    pub fn new(
        seams: &Seams,
        id: SandboxId,
        cell: Arc<dyn Cell>,
        home: Option<PathBuf>,
        env: Env,
        network: Option<Arc<Network>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            id,
            life: Life::new(cell.clone()),
            verified: Verified::default(),
            network: network.into(),
            narrowing: Default::default(),

            cell,
            home,
            env: Arc::new(env),
            activity: Activity::new(),
            commands: Commands::new(seams.clock.clone()),
            uploads: Uploads::new(seams.random.clone()),
        })
    }

    pub fn policy(&self) -> Option<Policy> {
        lock(&self.network).as_ref().map(|network| network.policy.clone())
    }

    pub async fn narrow(&self, policy: Policy, machine: &dyn Machine) -> Result<(), ApiError> {
        let (_turn, _entered) = (self.narrowing.lock().await, self.life.enter(Work::Write).await?);
        let (current, is_pooled) = (lock(&self.network).clone(), self.home.is_some());
        let new = match current {
            // A dedicated sandbox's commands could have replaced the programs that resolve names.
            Some(current) => current.narrowed(policy, is_pooled.then_some(machine)).await?,
            None if is_pooled => Network::new(policy, machine).await?,
            None => {
                let problem =
                    "a dedicated sandbox can be narrowed only if it was created with a policy";
                return Err(Invalid::field("network", problem).into());
            }
        };
        let failed = |error| ApiError::internal(format!("cannot narrow the network: {error}"));
        self.cell.restrict(new.rules.clone()).await.map_err(failed)?;
        *lock(&self.network) = Some(Arc::new(new));
        Ok(())
    }

    /// Runs `work` on its disk, and words the error for the caller.
    pub async fn at_path<T: Send + 'static>(
        &self,
        path: &Path,
        work: impl FnOnce(&dyn Disk, &Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T, ApiError> {
        let owned = path.to_owned();
        on_disk(&self.cell.disk(), move |disk| work(disk, &owned))
            .await
            .map_err(|error| ApiError::at_path(path, &error))
    }

    /// The same for a change. A freeze waits for it, even if its caller does not.
    pub async fn change_path<T: Send + 'static>(
        &self,
        path: &Path,
        work: impl FnOnce(&dyn Disk, &Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T, ApiError> {
        let entered = self.life.enter(Work::Write).await?;
        self.at_path(path, move |disk, path| (work(disk, path), entered).0).await
    }

    pub fn has_idled_out(&self, timeout: Option<Duration>) -> bool {
        if self.life.is_waiting() {
            drop(self.activity.busy());
            return false;
        }
        self.activity.expired(timeout)
    }

    /// Drops what was kept for callers who have not come back.
    pub fn tidy(&self) {
        self.uploads.drop_abandoned();
        self.commands.forget_expired();
    }
}
