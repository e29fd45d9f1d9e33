//! Asking for the job of a dedicated sandbox or of a pool's host.

use std::time::Duration;

use sbx_protocol::ids::Nonce;
use sbx_protocol::job_settings::{label, var};
use sbx_protocol::jobs::{JobSpec, SCHEDULING_TIMEOUT_SECS, Workload};
use sbx_protocol::signing::Signer;
use sbx_protocol::{SERVER_PORT, bootstrap};

use crate::client::Backend;
use crate::jobs::Submitted;
use crate::{Client, Error, ServerBinary};

const JOB_TIMEOUT_SECS: u64 = 86_400;

/// What a dedicated sandbox and a pool's host have in common.
#[derive(Debug, Clone, PartialEq)]
pub struct JobOptions {
    pub image: String,
    pub flavor: String,
    /// The job ends once it has been idle this long. `None`: only after its 24 hours.
    pub idle_timeout: Option<Duration>,
    /// How long the job may wait for hardware: 5 seconds to a day.
    pub scheduling_timeout: Duration,
    /// How long it may then take to answer.
    pub start_timeout: Duration,
    /// `None` is the client's.
    pub server: Option<ServerBinary>,
}

impl Default for JobOptions {
    fn default() -> Self {
        Self {
            image: "python:3.12".into(),
            flavor: "cpu-basic".into(),
            idle_timeout: Some(Duration::from_secs(600)),
            scheduling_timeout: Duration::from_secs(1800),
            start_timeout: Duration::from_secs(120),
            server: None,
        }
    }
}

impl JobOptions {
    pub(crate) fn time_to_answer(&self) -> Duration {
        self.scheduling_timeout.saturating_add(self.start_timeout)
    }

    /// A host that runs by then gets another start timeout before it is cancelled.
    pub(crate) fn patience_with_a_host(&self) -> Duration {
        self.scheduling_timeout.max(self.start_timeout)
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
    key_epoch: u32,
) -> Result<Submitted, Error> {
    let chosen = options.server.as_ref().or(client.server.as_ref()).cloned();
    let server = match (client.backend, chosen) {
        (Backend::Local, _) => None,
        (Backend::Hub, None) => Some(ServerBinary::from_env()?.ok_or(Error::NoServer)?),
        (_, chosen) => chosen,
    };
    let has_capabilities = server != Some(ServerBinary::Official);
    server.map(|server| server.add_to(&mut spec.workload, &client.endpoint)).transpose()?;
    spec.workload.set_image(&options.image);
    let Workload { command, flavor, environment, labels, .. } = &mut spec.workload;
    *command = bootstrap::command();
    flavor.clone_from(&options.flavor);
    environment.insert(var::PORT.into(), SERVER_PORT.to_string());
    let idle = options.idle_timeout.map(|idle| whole_secs(idle).to_string());
    environment.extend(idle.map(|secs| (var::IDLE_TIMEOUT.into(), secs)));
    let key = Signer::derive(
        &client.token(),
        labels.get(label::POOL).map_or(nonce.as_str(), String::as_str),
        key_epoch,
    );
    environment
        .extend(has_capabilities.then(|| (var::VERIFY_KEYS.into(), key.public().to_string())));
    labels.insert(label::SANDBOX.into(), "1".into());
    labels.insert(label::NONCE.into(), nonce.to_string());
    spec.secrets.insert(var::TOKEN.into(), client.token().for_job(nonce).expose().into());
    spec.timeout_seconds.get_or_insert(JOB_TIMEOUT_SECS);
    let (shortest, longest) = SCHEDULING_TIMEOUT_SECS.into_inner();
    spec.workload.scheduling_timeout_seconds =
        Some(whole_secs(options.scheduling_timeout).clamp(shortest, longest));
    spec.expose.ports = vec![SERVER_PORT];
    check_that_no_token_shows(client, &spec.workload)?;
    client.submit_job(&spec, nonce).await
}

/// Everyone who can list a job reads its environment and labels, and an `.env` file often holds
/// the token.
fn check_that_no_token_shows(client: &Client, workload: &Workload) -> Result<(), Error> {
    let tokens = client.all_tokens();
    let holds_one = |value: &str| tokens.iter().any(|token| value.contains(token.expose()));
    match workload.environment.iter().chain(&workload.labels).find(|(_, value)| holds_one(value)) {
        Some((name, _)) => Err(Error::Invalid(format!(
            "{name} holds your token, which the job would show; forward it, or pass it as a secret"
        ))),
        None => Ok(()),
    }
}
