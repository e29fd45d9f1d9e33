//! The server's life: serve until told to stop or until idle, then leave nothing running.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use sbx_io::{Listener, ServeLimits};
use sbx_protocol::ids::{BootId, JobId, SandboxId};
use sbx_protocol::job_settings::var;
use sbx_protocol::limits;
use tokio::time::Instant;

use crate::authority::Authority;
use crate::config::Config;
use crate::host::Host;
use crate::network::Network;
use crate::routes;
use crate::sandbox::Sandbox;
use crate::seams::Seams;

const IDLE_CHECK: Duration = Duration::from_secs(1);

pub struct Server {
    pub(crate) config: Config,
    pub(crate) seams: Seams,
    pub(crate) authority: Arc<Authority>,
    pub(crate) booted: Instant,
    pub(crate) role: Role,
}

pub(crate) enum Role {
    Dedicated(Arc<Sandbox>),
    Host(Arc<Host>),
}

impl Server {
    pub async fn new(config: Config, seams: Seams) -> io::Result<Arc<Self>> {
        let job = config
            .job_env
            .get(var::JOB_ID)
            .and_then(|job| job.parse().ok())
            .unwrap_or(JobId::from_random([0; 12]));
        let authority = Authority::new(
            job.clone(),
            BootId::from_random(seams.random.bytes()),
            config.keys.clone(),
            seams.clock.clone(),
        );
        let role = if config.host_mode {
            Role::Host(Host::new(seams.clone(), authority.clone(), config.capacity))
        } else {
            let network = Network::of(config.network.as_ref(), &*seams.machine)
                .await
                .map_err(io::Error::other)?;
            let cell =
                seams.machine.whole(network.as_ref().map(|network| network.rules.clone())).await?;
            Role::Dedicated(Sandbox::new(
                &seams,
                SandboxId { job, member: None },
                cell,
                None,
                config.job_env.clone(),
                network,
            ))
        };
        Ok(Arc::new(Self { config, authority, seams, booted: Instant::now(), role }))
    }

    pub async fn run(self: Arc<Self>, listener: impl Listener, stop: impl Future<Output = ()>) {
        let limits = ServeLimits {
            connections: self.config.max_connections,
            header_bytes: limits::HEADER_BYTES,
            idle: limits::CONNECTION_IDLE,
        };
        let server = self.clone();
        let handle = move |request| routes::handle(server.clone(), request);
        tokio::select! {
            biased;
            () = stop => {}
            () = self.until_idle() => {}
            never = sbx_io::serve(&listener, limits, handle) => match never {},
        }
        drop(listener);
        match &self.role {
            Role::Host(host) => host.close().await,
            Role::Dedicated(sandbox) => {
                if let Err(error) = sandbox.cell.destroy().await {
                    eprintln!("sbx-server: {error}");
                }
            }
        }
    }

    async fn until_idle(&self) {
        loop {
            tokio::time::sleep(IDLE_CHECK).await;
            let idle = match &self.role {
                Role::Host(host) => host.sweep(self.config.idle_timeout),
                Role::Dedicated(sandbox) => {
                    sandbox.tidy();
                    sandbox.has_idled_out(self.config.idle_timeout)
                }
            };
            if idle {
                return;
            }
        }
    }
}
