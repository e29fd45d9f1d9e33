use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sbx_io::{Clock, Random, lock};
use sbx_protocol::ids::is_label_text;
use sbx_protocol::token::Token;
use tokio::sync::OnceCell;

use crate::{Adoption, CacheStore, Error, LocalBackend, ServerBinary, Transport};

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
    /// The same, for a service that has never answered and cannot be connected to.
    pub retry_unreached_for: Duration,
    /// The longest pause between two attempts, unless the service asks for more.
    pub longest_backoff: Duration,
    /// How far the Jobs API's lists are expected to lag.
    pub list_lag: Duration,
    /// How long a host that is ready waits for those that were started with it or before it.
    pub boot_grace: Duration,
    /// How far a command may run ahead of the output that has been read. It bounds the speed of
    /// output to this much for each round trip.
    pub window_bytes: u32,
}

impl Default for Timing {
    fn default() -> Self {
        Self {
            patience: Duration::from_secs(70),
            retry_for: Duration::from_secs(120),
            retry_unreached_for: Duration::from_secs(2),
            longest_backoff: Duration::from_secs(5),
            list_lag: Duration::from_secs(10),
            boot_grace: Duration::from_secs(2),
            window_bytes: 8 << 20,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Backend {
    /// It brings its own server, and its token is no Hugging Face token.
    Local,
    /// A job has to fetch its server.
    Hub,
    /// Whatever is behind a caller's own seams.
    Other,
}

type Listener = Arc<dyn Fn(&str) + Send + Sync>;

/// A Jobs API, and the token for it. Clones share their connections and their token.
#[derive(Clone)]
pub struct Client {
    pub(crate) endpoint: Arc<str>,
    /// `None` is the caller's own.
    pub(crate) namespace: Option<Arc<str>>,
    pub(crate) backend: Backend,
    pub(crate) server: Option<ServerBinary>,
    pub(crate) adoption: Adoption,
    pub(crate) timing: Timing,
    pub(crate) seams: Seams,
    /// Who the token belongs to. Asking is strictly rate limited.
    pub(crate) account_id: Arc<OnceCell<String>>,
    /// Whether the Jobs API, and whether its proxy, has ever answered.
    pub(crate) was_answered: Arc<[AtomicBool; 2]>,
    on_wait: Option<Listener>,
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
            backend: Backend::Other,
            server: None,
            adoption: Adoption::Own,
            timing: Timing::default(),
            seams,
            account_id: Arc::default(),
            was_answered: Arc::default(),
            on_wait: None,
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

    /// The server of new jobs, in place of that of [`ServerBinary::from_env`].
    #[must_use]
    pub fn with_server(self, server: ServerBinary) -> Self {
        Self { server: Some(server), ..self }
    }

    /// `listener` is told why a call is about to take long: a rate limit, or a wait for hardware.
    #[must_use]
    pub fn on_wait(self, listener: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { on_wait: Some(Arc::new(listener)), ..self }
    }

    pub(crate) fn announce_wait(&self, reason: std::fmt::Arguments<'_>) {
        self.on_wait.iter().for_each(|listener| listener(&reason.to_string()));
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

    pub(crate) fn token_to_forward(&self) -> Result<String, Error> {
        match self.backend {
            Backend::Local => Err(Error::Invalid(
                "a local client has no Hugging Face token to forward; pass one as a secret".into(),
            )),
            _ => Ok(self.token().expose().into()),
        }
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
