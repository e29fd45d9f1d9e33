use std::sync::{Arc, Mutex};
use std::time::Duration;

use sbx_io::{Clock, Random, lock};
use sbx_protocol::ids::is_label_text;
use sbx_protocol::token::Token;
use tokio::sync::OnceCell;

use crate::{Adoption, CacheStore, Error, LocalBackend, Transport};

/// More rotations than are likely within the 24 hours of a job.
const EARLIER_TOKENS: usize = 16;

/// Everything through which the client reaches the world.
#[derive(Clone)]
pub struct Seams {
    pub transport: Arc<dyn Transport>,
    pub clock: Arc<dyn Clock>,
    pub random: Arc<dyn Random>,
    /// Without one, pools are always found through the Jobs API.
    pub cache: Option<Arc<dyn CacheStore>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Timing {
    /// How long an answer may stall. A running command pings every 15 s.
    pub patience: Duration,
    /// How long a request is repeated.
    pub retry_for: Duration,
    /// The longest pause between two attempts, unless the service asks for more.
    pub longest_backoff: Duration,
    /// How far the Jobs API's lists are expected to lag.
    pub list_lag: Duration,
    /// How long a host that is ready waits for those that were started with it or before it.
    pub boot_grace: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        Self {
            patience: Duration::from_secs(70),
            retry_for: Duration::from_secs(120),
            longest_backoff: Duration::from_secs(5),
            list_lag: Duration::from_secs(10),
            boot_grace: Duration::from_secs(2),
        }
    }
}

/// A Jobs API, and the token for it. Clones share their connections and their token.
#[derive(Clone)]
pub struct Client {
    pub(crate) endpoint: Arc<str>,
    /// `None` is the caller's own.
    pub(crate) namespace: Option<Arc<str>>,
    pub(crate) adoption: Adoption,
    pub(crate) timing: Timing,
    pub(crate) seams: Seams,
    /// Who the token belongs to. Asking is strictly rate limited.
    pub(crate) account_id: Arc<OnceCell<String>>,
    tokens: Arc<Mutex<Tokens>>,
}

struct Tokens {
    current: Token,
    /// Newest first.
    earlier: Vec<Token>,
}

impl Client {
    /// The local backend of `SBX_HOME`, started with the `sbx` on `PATH` if it is not running.
    pub fn local() -> Result<Self, Error> {
        LocalBackend::from_env()?.start("sbx")
    }

    pub fn with_seams(endpoint: &str, token: Token, seams: Seams) -> Self {
        Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            namespace: None,
            adoption: Adoption::Own,
            timing: Timing::default(),
            seams,
            account_id: Arc::default(),
            tokens: Arc::new(Mutex::new(Tokens { current: token, earlier: Vec::new() })),
        }
    }

    /// Runs and finds jobs under an organisation.
    pub fn with_namespace(self, namespace: &str) -> Result<Self, Error> {
        if !namespace.split('.').all(|part| !part.is_empty() && is_label_text(part)) {
            return Err(Error::Invalid(format!("{namespace:?} is not a namespace")));
        }
        Ok(Self { namespace: Some(namespace.into()), ..self })
    }

    #[must_use]
    pub fn with_adoption(self, adoption: Adoption) -> Self {
        Self { adoption, ..self }
    }

    #[must_use]
    pub fn with_timing(self, timing: Timing) -> Self {
        Self { timing, ..self }
    }

    /// Uses `token`, of the same account, from now on. Every handle keeps working.
    pub fn rotate_token(&self, token: Token) {
        let earlier = std::mem::replace(&mut lock(&self.tokens).current, token);
        self.accept_earlier_token(earlier);
    }

    /// Lets `connect` reach jobs that were started with `token`, which is never sent anywhere.
    pub fn accept_earlier_token(&self, token: Token) {
        let earlier = &mut lock(&self.tokens).earlier;
        earlier.insert(0, token);
        earlier.truncate(EARLIER_TOKENS);
    }

    pub(crate) fn token(&self) -> Token {
        lock(&self.tokens).current.clone()
    }

    /// Newest first.
    pub(crate) fn all_tokens(&self) -> Vec<Token> {
        let tokens = lock(&self.tokens);
        [&tokens.current].into_iter().chain(&tokens.earlier).cloned().collect()
    }
}
