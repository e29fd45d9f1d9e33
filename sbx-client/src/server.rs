//! One job's server: learning its token and features, and noticing that it has ended.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::Method;
use sbx_io::lock;
use sbx_protocol::PROTOCOL;
use sbx_protocol::health::Health;
use sbx_protocol::identity::Route;
use sbx_protocol::ids::{BootId, JobId, MemberId, Nonce, PoolId, SandboxId};
use sbx_protocol::job_settings::label;
use sbx_protocol::jobs::{Job, Stage};
use sbx_protocol::network::Policy;
use sbx_protocol::pool::Room;
use sbx_protocol::signing::{KeySet, Signer};
use sbx_protocol::token::Token;
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep};

use crate::call::Call;
use crate::client::Backend;
use crate::proof::Proof;
use crate::retry::Repeat;
use crate::{Client, Error, PoolOptions};

const HEALTH_PATIENCE: Duration = Duration::from_secs(5);
const SLOWEST_POLL: Duration = Duration::from_millis(150);
/// The Jobs API is rate limited, so one job is inspected at most this often.
const SLOWEST_INSPECTION: Duration = Duration::from_secs(2);

/// A job that has waited this long for hardware is inspected only this often. Its server is
/// still polled.
const LONG_SCHEDULING: Duration = Duration::from_secs(15);

pub struct Server {
    pub client: Client,
    pub job: JobId,
    pub url: String,
    pub nonce: Nonce,
    /// What the Jobs API says the job lacks.
    pub notice: Option<String>,
    /// What a host was told to admit.
    pub capacity: u32,
    pub pool: Option<PoolId>,
    greeting: Mutex<Greeting>,
    signer: Mutex<Option<Signer>>,
    /// Once a host has ended: every sandbox of its pool that had moved by then.
    pub moved_in_its_pool: OnceCell<BTreeSet<MemberId>>,
    fate: tokio::sync::Mutex<Fate>,
    /// On a host: what one pool handle knows of it.
    pub usage: Mutex<Usage>,
}

/// What `/health` told us.
#[derive(Clone)]
pub struct Greeting {
    pub token: Token,
    pub features: Arc<[String]>,
    /// `None` once the server is known to have restarted.
    pub boot: Option<BootId>,
    /// Of a dedicated sandbox.
    pub network: Option<Policy>,
    /// Of a dedicated sandbox.
    pub route: Option<Route>,
    pub keys: KeySet,
}

impl Greeting {
    pub fn guess(token: Token) -> Self {
        Self {
            token,
            features: Arc::new([]),
            boot: None,
            network: None,
            route: None,
            keys: KeySet::default(),
        }
    }
}

struct Fate {
    /// How the job ended.
    end: Option<String>,
    /// When the Jobs API first showed it running.
    running_since: Option<Instant>,
    next_inspection: Instant,
    interval: Duration,
}

#[derive(Default)]
pub struct Usage {
    /// Only a guess: the host decides.
    pub free: u32,
    /// The sandboxes that the handle made, and has not killed.
    pub made: BTreeMap<SandboxId, Arc<Proof>>,
}

impl Server {
    /// Sends nothing. `job` must be one that we submitted, or have been checked.
    pub fn of_job(client: &Client, job: &Job) -> Result<Arc<Self>, Error> {
        let unfit = || Error::Invalid(format!("job {} is not a sandbox", job.id));
        let nonce: Nonce =
            job.label(label::NONCE).and_then(|n| n.parse().ok()).ok_or_else(unfit)?;
        let url = job
            .status
            .expose_urls
            .iter()
            .find(|url| client.is_url_of(&job.id, url))
            .ok_or_else(unfit)?;
        let guess = Greeting::guess(client.token().for_job(&nonce));
        let notice = job.status.message.clone().filter(|_| job.status.stage == Stage::Running);
        let notice = notice.filter(|_| client.backend == Backend::Local);
        Ok(Self::new(
            client,
            job.id.clone(),
            url,
            nonce,
            notice,
            job.label(label::POOL)
                .and_then(|pool| pool.parse().ok())
                .map(|pool| (pool, PoolOptions::of_host(job).per_host)),
            guess,
        ))
    }

    pub fn new(
        client: &Client,
        job: JobId,
        url: &str,
        nonce: Nonce,
        notice: Option<String>,
        pool_and_capacity: Option<(PoolId, u32)>,
        greeting: Greeting,
    ) -> Arc<Self> {
        let fate = Fate {
            end: None,
            running_since: None,
            next_inspection: Instant::now(),
            interval: Duration::from_millis(50),
        };
        let (client, url) = (client.clone(), url.trim_end_matches('/').into());
        Arc::new(Self {
            client,
            job,
            url,
            nonce,
            notice,
            capacity: pool_and_capacity.as_ref().map_or(0, |(_, capacity)| *capacity),
            pool: pool_and_capacity.map(|(pool, _)| pool),
            signer: Mutex::default(),
            moved_in_its_pool: OnceCell::new(),
            greeting: greeting.into(),
            fate: fate.into(),
            usage: Mutex::default(),
        })
    }

    pub fn greeting(&self) -> Greeting {
        lock(&self.greeting).clone()
    }

    /// What its signing keys are derived for.
    pub fn scope(&self) -> &str {
        self.pool.as_ref().map_or(self.nonce.as_str(), PoolId::as_str)
    }

    pub fn newest_epoch(&self) -> Option<u32> {
        lock(&self.greeting).keys.epochs().next_back()
    }

    /// For the newest of `keys` that one of our tokens leads to.
    pub fn signer(&self, keys: &KeySet) -> Option<Signer> {
        let mut known = lock(&self.signer);
        if !known
            .as_ref()
            .is_some_and(|known| keys.epochs().next_back() == Some(known.epoch) && keys.has(known))
        {
            let tokens = self.client.all_tokens();
            let of_epoch =
                |epoch| tokens.iter().map(move |token| Signer::derive(token, self.scope(), epoch));
            *known = keys.epochs().rev().flat_map(of_epoch).find(|signer| keys.has(signer));
        }
        known.clone()
    }

    /// Of a dedicated sandbox that has just been greeted.
    pub fn own_proof(&self) -> Arc<Proof> {
        let Greeting { token, route, .. } = self.greeting();
        Proof::new(self, token, route)
    }

    pub fn is_known_to_have_ended(&self) -> bool {
        self.fate.try_lock().is_ok_and(|fate| fate.end.is_some())
    }

    pub fn forget_boot(&self) {
        lock(&self.greeting).boot = None;
    }

    pub fn has(&self, feature: &str) -> bool {
        lock(&self.greeting).features.iter().any(|name| name == feature)
    }

    pub fn require(&self, feature: &'static str) -> Result<(), Error> {
        self.has(feature).then_some(()).ok_or(Error::MissingFeature(feature))
    }

    /// A call with the job's own token.
    pub fn call(self: &Arc<Self>, method: Method, path: &str) -> Call {
        Call::to(self, self.greeting().token, method, path)
    }

    /// Finds the token that the job was started with, and learns its features. Returns how full it
    /// is, which means something only for a host.
    pub async fn greet(self: &Arc<Self>, repeat: Repeat) -> Result<Room, Error> {
        let known = self.greeting().token;
        let others = self.client.all_tokens().into_iter().map(|token| token.for_job(&self.nonce));
        let others: Vec<Token> =
            others.filter(|token| !token.matches(known.expose().as_bytes())).collect();
        for token in [known].into_iter().chain(others) {
            let call = Call::to(self, token.clone(), Method::GET, "/health").repeated(repeat);
            let health: Health =
                call.patience(HEALTH_PATIENCE.min(self.client.timing.patience)).parse().await?;
            if health.protocol < PROTOCOL {
                return Err(Error::Protocol(format!(
                    "the server speaks protocol {}",
                    health.protocol
                )));
            }
            if let Some(details) = health.details {
                *lock(&self.greeting) = Greeting {
                    token,
                    features: details.features.into(),
                    boot: details.boot,
                    network: details.network,
                    route: details.route,
                    keys: details.keys,
                };
                let used = u32::try_from(details.sandboxes).unwrap_or(u32::MAX);
                let counted =
                    Room { used, free: self.capacity.saturating_sub(used), retired: false };
                return Ok(details.room.unwrap_or(counted));
            }
        }
        Err(Error::NotTrusted {
            job: self.job.clone(),
            reason: "it was started with another token",
        })
    }

    /// False also if the Jobs API could not be asked just now.
    pub async fn has_ended(&self) -> bool {
        let mut fate = self.fate.lock().await;
        if fate.end.is_none() && fate.next_inspection <= Instant::now() {
            let mut pause = fate.interval;
            match self.client.inspect_job(&self.job, Repeat::Pointless).await {
                Ok(Some(job)) if job.status.stage == Stage::Running => {
                    fate.running_since.get_or_insert_with(Instant::now);
                }
                Ok(Some(job)) if !job.status.stage.is_terminal() => {}
                Ok(Some(job)) => {
                    fate.end =
                        Some(job.status.message.unwrap_or_else(|| job.status.stage.to_string()))
                }
                Ok(None) => fate.end = Some("there is no such job".into()),
                Err(error) => pause = pause.max(error.retry_after()),
            }
            fate.next_inspection = Instant::now() + pause;
            fate.interval = (fate.interval * 2).min(SLOWEST_INSPECTION);
        }
        fate.end.is_some()
    }

    pub async fn wait_until_ready(self: &Arc<Self>, timeout: Duration) -> Result<Room, Error> {
        self.wait_for_start(timeout, timeout).await
    }

    /// Waits for `timeout`, but only for `once_running` after the job has been scheduled. Polls ever
    /// more slowly, so that a local job is seen within a millisecond and a remote one is not
    /// flooded. Asks at least once.
    pub async fn wait_for_start(
        self: &Arc<Self>,
        timeout: Duration,
        once_running: Duration,
    ) -> Result<Room, Error> {
        let began = Instant::now();
        let (mut next_look, mut has_announced) = (began, false);
        loop {
            let error = match self.greet(Repeat::Pointless).await {
                Err(error) if !matches!(error, Error::Protocol(_) | Error::NotTrusted { .. }) => {
                    error
                }
                answered => return answered,
            };
            let is_late = began.elapsed() + SLOWEST_POLL.max(error.retry_after()) >= timeout;
            let is_looking = is_late || next_look <= Instant::now();
            if is_looking && self.has_ended().await {
                return Err(Error::JobEnded(self.job.clone()));
            }
            let running_since = self.fate.lock().await.running_since;
            if is_looking && running_since.is_none() && began.elapsed() > LONG_SCHEDULING {
                next_look = Instant::now() + LONG_SCHEDULING;
                if !std::mem::replace(&mut has_announced, true) {
                    self.client
                        .announce_wait(format_args!("job {} is waiting for hardware", self.job));
                }
            }
            let pause = (began.elapsed() / 8).min(SLOWEST_POLL).max(error.retry_after());
            let silence = running_since.map_or(Duration::ZERO, |since| since.max(began).elapsed());
            if began.elapsed() + pause >= timeout || silence >= once_running {
                return Err(error);
            }
            sleep(pause).await;
        }
    }

    /// Words an error of [`Self::wait_until_ready`] for whoever started the job.
    pub async fn start_failure(&self, error: Error) -> Error {
        let (end, has_run) = {
            let fate = self.fate.lock().await;
            (fate.end.clone(), fate.running_since.is_some())
        };
        let mut reason = end.unwrap_or_else(|| match has_run {
            true => format!("it ran for the whole start timeout, and its last answer was: {error}"),
            false => format!("it was not seen running, and its last answer was: {error}"),
        });
        let lines = self.client.last_log_lines(&self.job).await;
        if !lines.is_empty() {
            reason += &format!("; its log ends: {}", lines.join(" | "));
        }
        Error::StartFailed { job: self.job.clone(), reason }
    }
}
