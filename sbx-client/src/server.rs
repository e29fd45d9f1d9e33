//! One job's server: starting it, finding it again, and calling it.

use std::sync::Arc;
use std::time::Duration;

use http::Method;
use sbx_protocol::health::Health;
use sbx_protocol::ids::{JobId, Nonce};
use sbx_protocol::job_settings::{SERVER_PROGRAM, label, var};
use sbx_protocol::jobs::{self, Job, JobSpec, Stage, Workload};
use sbx_protocol::token::Token;
use sbx_protocol::{PROTOCOL, SERVER_PORT};
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep};

use crate::call::Call;
use crate::{Client, Error};

const JOB_TIMEOUT_SECS: u64 = 86_400;
const HEALTH_PATIENCE: Duration = Duration::from_secs(5);
const SLOWEST_POLL: Duration = Duration::from_millis(150);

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

pub struct Server {
    pub client: Client,
    pub job: JobId,
    pub url: String,
    pub token: Token,
    /// What the Jobs API says the job lacks.
    pub notice: Option<String>,
    features: OnceCell<Vec<String>>,
}

impl Server {
    /// Starts a job and waits for its server. `spec` holds what is particular to the mode.
    pub async fn boot(
        client: &Client,
        options: &JobOptions,
        mut spec: JobSpec,
    ) -> Result<Arc<Self>, Error> {
        let nonce = Nonce::from_random(client.seams.random.bytes());
        let Workload { docker_image, command, flavor, environment, labels, .. } =
            &mut spec.workload;
        *docker_image = Some(options.image.clone());
        *command = vec![SERVER_PROGRAM.into()];
        flavor.clone_from(&options.flavor);
        environment.insert(var::PORT.into(), SERVER_PORT.to_string());
        let idle = options.idle_timeout.map(|idle| whole_secs(idle).to_string());
        environment.extend(idle.map(|secs| (var::IDLE_TIMEOUT.into(), secs)));
        labels.insert(label::SANDBOX.into(), "1".into());
        labels.insert(label::NONCE.into(), nonce.to_string());
        spec.secrets.insert(var::TOKEN.into(), client.token.for_job(&nonce).expose().into());
        spec.timeout_seconds = Some(JOB_TIMEOUT_SECS);
        spec.expose.ports = vec![SERVER_PORT];

        let job = client.create_job(&spec).await?;
        let started = async {
            let server = Self::of_job(client, &job)?;
            server.wait_until_ready(options.start_timeout).await?;
            Ok(server)
        };
        let started: Result<_, Error> = started.await;
        if started.is_err() {
            // Should this fail too, the job's idle timeout ends it.
            let _ = client.cancel_job(&job.id).await;
        }
        started
    }

    pub fn of_job(client: &Client, job: &Job) -> Result<Arc<Self>, Error> {
        let unfit = || Error::Invalid(format!("job {} is not a sandbox", job.id));
        let nonce: Nonce =
            job.label(label::NONCE).and_then(|n| n.parse().ok()).ok_or_else(unfit)?;
        let is_ours = |url: &&String| {
            let host =
                url.parse::<http::Uri>().ok().and_then(|url| jobs::parse_exposed_host(url.host()?));
            host == Some((job.id.clone(), SERVER_PORT))
        };
        Ok(Arc::new(Self {
            client: client.clone(),
            job: job.id.clone(),
            url: job.status.expose_urls.iter().find(is_ours).ok_or_else(unfit)?.clone(),
            token: client.token.for_job(&nonce),
            notice: job.status.message.clone().filter(|_| job.status.stage == Stage::Running),
            features: OnceCell::new(),
        }))
    }

    /// A call with the job's own token.
    pub fn call(&self, method: Method, path: &str) -> Call<'_> {
        Call::new(&self.client, method, format!("{}{path}", self.url), Some(&self.token))
    }

    async fn health(&self) -> Result<Vec<String>, Error> {
        let health: Health =
            self.call(Method::GET, "/health").patience(HEALTH_PATIENCE).parse().await?;
        if health.protocol < PROTOCOL {
            return Err(Error::Protocol(format!("the server speaks protocol {}", health.protocol)));
        }
        let refused = || Error::Protocol("the server does not accept the job's token".into());
        Ok(health.details.ok_or_else(refused)?.features)
    }

    pub async fn has_feature(&self, feature: &str) -> Result<bool, Error> {
        Ok(self
            .features
            .get_or_try_init(|| self.health())
            .await?
            .iter()
            .any(|name| name == feature))
    }

    pub async fn require(&self, feature: &'static str) -> Result<(), Error> {
        self.has_feature(feature).await?.then_some(()).ok_or(Error::MissingFeature(feature))
    }

    /// Polls ever more slowly, so that a local job is seen within a millisecond and a remote one
    /// is not flooded. The Jobs API is rate limited, and is asked more rarely still.
    pub async fn wait_until_ready(&self, timeout: Duration) -> Result<(), Error> {
        let began = Instant::now();
        let mut next_inspection = Duration::from_millis(100);
        let reason = loop {
            match self.features.get_or_try_init(|| self.health()).await {
                Ok(_) => return Ok(()),
                Err(Error::Protocol(reason)) => break reason,
                Err(error) if began.elapsed() >= timeout => break format!("timed out: {error}"),
                Err(_) => {}
            }
            if began.elapsed() >= next_inspection {
                next_inspection = began.elapsed() + next_inspection.min(Duration::from_secs(2));
                if let Ok(Some(job)) = self.client.inspect_job(&self.job).await
                    && job.status.stage.is_terminal()
                {
                    let status = job.status.message.unwrap_or_else(|| job.status.stage.to_string());
                    let last = self
                        .client
                        .last_logs(&self.job)
                        .await
                        .pop()
                        .filter(|l| !status.contains(l));
                    break [status]
                        .into_iter()
                        .chain(last)
                        .collect::<Vec<_>>()
                        .join("; its log ends: ");
                }
            }
            sleep((began.elapsed() / 8).min(SLOWEST_POLL)).await;
        };
        Err(Error::StartFailed { job: self.job.clone(), reason })
    }
}
