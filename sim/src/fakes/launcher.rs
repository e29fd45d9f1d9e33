//! Jobs as simulated hosts, each running the real server.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use sbx_io::{Random, lock};
use sbx_jobs::{Launched, Launcher, Logs, Running};
use sbx_protocol::env::Env;
use sbx_protocol::ids::JobId;
use sbx_protocol::jobs::JobSpec;
use sbx_protocol::json::Invalid;
use sbx_server::seams::Seams;
use sbx_server::{Config, Server};
use tokio::sync::SetOnce;

use super::machine::SimMachine;
use super::{SimClock, SimDial, SimListener};

pub struct SimLauncher {
    pub scheduling: Duration,
    /// Only the simulation's driver can add a host, between two steps.
    pub boots: Arc<Mutex<Vec<Arc<Boot>>>>,
}

/// One job's host, as its launcher and the driver share it.
pub struct Boot {
    pub name: String,
    env: Env,
    logs: Logs,
    listening: SetOnce<()>,
    cancelled: SetOnce<()>,
    exit_code: SetOnce<i32>,
}

impl Boot {
    /// The host's whole software.
    pub async fn serve(self: Arc<Self>, random: Arc<dyn Random>) -> turmoil::Result {
        let served = async {
            let config = Config::from_env(self.env.clone()).map_err(io::Error::other)?;
            let listener = SimListener::bind(config.address.port()).await?;
            let seams = Seams {
                machine: Arc::new(SimMachine::default()),
                clock: Arc::new(SimClock),
                random,
            };
            let server = Server::new(config, seams).await?;
            let _ = self.listening.set(());
            server.run(listener, async { *self.cancelled.wait().await }).await;
            io::Result::Ok(())
        };
        let outcome = served.await.inspect_err(|error| self.logs.push(error.to_string()));
        let _ = self.listening.set(());
        let _ = self.exit_code.set(i32::from(outcome.is_err()));
        Ok(())
    }

    pub fn has_ended(&self) -> bool {
        self.exit_code.initialized()
    }
}

#[async_trait]
impl Launcher for SimLauncher {
    fn check(&self, _: &JobSpec) -> Result<(), Invalid> {
        Ok(())
    }

    async fn launch(&self, id: &JobId, spec: JobSpec, logs: Logs) -> io::Result<Launched> {
        tokio::time::sleep(self.scheduling).await;
        let boot = Arc::new(Boot {
            name: format!("job-{id}"),
            env: spec.workload.environment.into_iter().chain(spec.secrets).collect(),
            logs,
            listening: SetOnce::new(),
            cancelled: SetOnce::new(),
            exit_code: SetOnce::new(),
        });
        lock(&self.boots).push(boot.clone());
        let running = Box::new(SimJob(boot.clone()));
        boot.listening.wait().await;
        Ok(Launched { ports: Arc::new(SimDial(boot.name.clone())), message: None, running })
    }
}

struct SimJob(Arc<Boot>);

#[async_trait]
impl Running for SimJob {
    async fn wait(&mut self) -> i32 {
        *self.0.exit_code.wait().await
    }

    async fn stop(&mut self) {
        let _ = self.0.cancelled.set(());
        self.wait().await;
    }
}

impl Drop for SimJob {
    fn drop(&mut self) {
        let _ = self.0.cancelled.set(());
    }
}
