//! Asking for the job of a dedicated sandbox or of a pool's host.

use std::time::Duration;

use sbx_protocol::SERVER_PORT;
use sbx_protocol::ids::Nonce;
use sbx_protocol::job_settings::{SERVER_PROGRAM, label, var};
use sbx_protocol::jobs::{JobSpec, SCHEDULING_TIMEOUT_SECS, Workload};

use crate::jobs::Submitted;
use crate::{Client, Error};

const JOB_TIMEOUT_SECS: u64 = 86_400;

/// What a dedicated sandbox and a pool's host have in common.
#[derive(Debug, Clone, PartialEq)]
pub struct JobOptions {
    pub image: String,
    pub flavor: String,
    /// The job ends once it has been idle this long. `None`: only after its 24 hours.
    pub idle_timeout: Option<Duration>,
    /// How long the job may take to answer.
    pub start_timeout: Duration,
}

impl Default for JobOptions {
    fn default() -> Self {
        Self {
            image: "python:3.12".into(),
            flavor: "cpu-basic".into(),
            idle_timeout: Some(Duration::from_secs(600)),
            start_timeout: Duration::from_secs(120),
        }
    }
}

/// The protocol counts whole seconds, and reads 0 as "never".
pub fn whole_secs(duration: Duration) -> u64 {
    duration.as_secs().saturating_add(u64::from(duration.subsec_nanos() > 0)).max(1)
}

/// `spec` holds what is particular to the mode.
pub async fn submit(
    client: &Client,
    options: &JobOptions,
    mut spec: JobSpec,
    nonce: &Nonce,
) -> Result<Submitted, Error> {
    let Workload { docker_image, command, flavor, environment, labels, .. } = &mut spec.workload;
    *docker_image = Some(options.image.clone());
    *command = vec![SERVER_PROGRAM.into()];
    flavor.clone_from(&options.flavor);
    environment.insert(var::PORT.into(), SERVER_PORT.to_string());
    let idle = options.idle_timeout.map(|idle| whole_secs(idle).to_string());
    environment.extend(idle.map(|secs| (var::IDLE_TIMEOUT.into(), secs)));
    labels.insert(label::SANDBOX.into(), "1".into());
    labels.insert(label::NONCE.into(), nonce.to_string());
    spec.secrets.insert(var::TOKEN.into(), client.token().for_job(nonce).expose().into());
    spec.timeout_seconds.get_or_insert(JOB_TIMEOUT_SECS);
    let (shortest, longest) = SCHEDULING_TIMEOUT_SECS.into_inner();
    spec.scheduling_timeout_seconds =
        Some(whole_secs(options.start_timeout).clamp(shortest, longest));
    spec.expose.ports = vec![SERVER_PORT];
    client.submit_job(&spec, nonce).await
}
