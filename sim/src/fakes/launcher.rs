//! Jobs as simulated hosts, each running the real server.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use sbx_io::lock;
use sbx_jobs::{Launched, Launcher, Logs, Running};
use sbx_protocol::env::Env;
use sbx_protocol::ids::JobId;
use sbx_protocol::job_settings::var;
use sbx_protocol::jobs::JobSpec;
use sbx_protocol::json::Invalid;
use sbx_server::seams::Seams;
use sbx_server::{Config, Server};
use tokio::sync::SetOnce;

use super::machine::SimMachine;
use super::{SimClock, SimDial, SimListener};
use crate::Scene;
use crate::scene::HUB;
use crate::trace::Event;

pub struct SimLauncher {
    pub scene: Arc<Scene>,
    pub scheduling: Duration,
}

/// What the simulation's driver is to do to a host.
#[derive(Clone, Copy)]
pub enum Mishap {
    End,
    Restart,
}

/// One job's host, as its launcher and the driver share it.
pub struct Boot {
    pub job: JobId,
    env: Env,
    pub clock: Arc<SimClock>,

    logs: Logs,
    retired: Arc<AtomicBool>,
    mishap: Mutex<Option<Mishap>>,
    listening: SetOnce<()>,
    cancelled: SetOnce<()>,
    exit_code: SetOnce<i32>,
}

impl Boot {
    /// The host's whole software.
    pub async fn serve(self: Arc<Self>, scene: Arc<Scene>) -> turmoil::Result {
        let served = async {
            let config = Config::from_env(self.env.clone()).map_err(io::Error::other)?;
            let listener =
                SimListener::bind(config.address.port(), scene.clone(), self.job.as_str()).await?;
            let (token, capacity) =
                (config.token.expose().into(), config.host_mode.then_some(config.capacity));
            scene
                .record(self.job.as_str(), Event::JobUp { job: self.job.clone(), token, capacity });
            let machine =
                Arc::new(SimMachine::new(scene.clone(), self.job.clone(), self.retired.clone()));
            let server = Server::new(
                config,
                Seams { machine, clock: self.clock.clone(), random: scene.random.clone() },
            )
            .await?;
            let _ = self.listening.set(());
            server.run(listener, async { *self.cancelled.wait().await }).await;
            io::Result::Ok(())
        };
        let outcome = served.await.inspect_err(|error| self.logs.push(error.to_string()));
        let _ = self.exit_code.set(i32::from(outcome.is_err()));
        self.befall(Mishap::End);
        // turmoil closes a host's sockets only if it is crashed while it runs.
        std::future::pending().await
    }

    pub fn is_up(&self) -> bool {
        self.listening.initialized() && !self.exit_code.initialized()
    }

    pub fn befall(&self, mishap: Mishap) {
        let mut pending = lock(&self.mishap);
        if !matches!(*pending, Some(Mishap::End)) {
            *pending = Some(mishap);
        }
    }

    pub fn take_mishap(&self) -> Option<Mishap> {
        lock(&self.mishap).take()
    }

    pub fn note_crash(&self) {
        let _ = self.listening.set(());
        let _ = self.exit_code.set(137);
    }
}

#[async_trait]
impl Launcher for SimLauncher {
    fn check(&self, _: &JobSpec) -> Result<(), Invalid> {
        Ok(())
    }

    async fn launch(&self, id: &JobId, spec: JobSpec, logs: Logs) -> io::Result<Launched> {
        let fault = lock(&self.scene.armed).schedulings.pop();
        if let Some(fault) = fault {
            self.scene.record(
                HUB,
                Event::Fault(
                    if fault.is_some() { "scheduling-slow" } else { "scheduling-failed" },
                    id.to_string(),
                ),
            );
        }
        tokio::time::sleep(self.scheduling + fault.flatten().unwrap_or_default()).await;
        if fault == Some(None) {
            return Err(io::Error::other("no hardware is available"));
        }

        let boot = Arc::new(Boot {
            job: id.clone(),
            env: spec
                .workload
                .environment
                .into_iter()
                .chain(spec.secrets)
                .chain([(var::JOB_ID.into(), id.to_string())])
                .collect(),
            logs,
            clock: Arc::default(),
            retired: Arc::default(),
            mishap: Mutex::default(),
            listening: SetOnce::new(),
            cancelled: SetOnce::new(),
            exit_code: SetOnce::new(),
        });
        lock(&self.scene.boots).push(boot.clone());
        let running = Box::new(SimJob(boot.clone()));
        boot.listening.wait().await;
        Ok(Launched { ports: Arc::new(SimDial(id.to_string())), message: None, running })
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
