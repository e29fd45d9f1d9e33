//! One HTTP request: its credentials, its attempts, and its refusal as an [`Error`].

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, header};
use sbx_io::{Body, body, lock};
use sbx_protocol::capability::Access;
use sbx_protocol::exec::{START_FAILURE_HEADER, StartFailure};
use sbx_protocol::identity::Verdict;
use sbx_protocol::ids::BootId;
use sbx_protocol::json::{self, ErrorBody};
use sbx_protocol::token::{Token, hex_digest};
use sbx_protocol::{TOKEN_HEADER, headers};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::retry::{Repeat, Retry};
use crate::route::{Entry, Router};
use crate::server::Server;
use crate::{Client, Error};

const JSON_BYTES: usize = 256 * 1024 * 1024;
const REFUSAL_BYTES: usize = 1024 * 1024;

enum Addressee {
    JobsApi,
    Job(Arc<Server>, Token),
    /// Wherever it is. The URL is then only a path.
    Sandbox {
        router: Arc<Router>,
        access: Access,
        used: Mutex<Arc<Entry>>,
        has_repaired: AtomicBool,
    },
}

#[must_use]
pub struct Call {
    client: Client,
    to: Addressee,
    method: Method,
    url: String,
    headers: Vec<(&'static str, String)>,
    body: Bytes,
    patience: Duration,
    repeat: Repeat,
}

impl Call {
    pub fn new(client: &Client, method: Method, url: String) -> Self {
        let repeat = if method == Method::GET { Repeat::Harmless } else { Repeat::Harmful };
        let (headers, body, patience) = (Vec::new(), Bytes::new(), client.timing.patience);
        Self {
            client: client.clone(),
            to: Addressee::JobsApi,
            method,
            url,
            headers,
            body,
            patience,
            repeat,
        }
    }

    pub fn to(server: &Arc<Server>, token: Token, method: Method, path: &str) -> Self {
        let call = Self::new(&server.client, method, format!("{}{path}", server.url));
        Self { to: Addressee::Job(server.clone(), token), ..call }
    }

    pub fn routed(router: &Arc<Router>, access: Access, method: Method, path: String) -> Self {
        let entry = router.entry();
        let call = Self::new(&entry.server.client, method, path);
        Self {
            to: Addressee::Sandbox {
                router: router.clone(),
                access,
                used: entry.into(),
                has_repaired: false.into(),
            },
            ..call
        }
    }

    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.retain(|(known, _)| *known != name);
        self.headers.push((name, value.to_string()));
        self
    }

    pub fn json(self, value: &impl Serialize) -> Self {
        Self { body: json::to_vec(value).into(), ..self.header("content-type", "application/json") }
    }

    pub fn bytes(self, body: Bytes) -> Self {
        Self { body, ..self.header("content-type", "application/octet-stream") }
    }

    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    pub fn repeated(self, repeat: Repeat) -> Self {
        Self { repeat, ..self }
    }

    /// Only for a server that has the `keys` feature. Without the caller's key, a fresh one.
    pub fn keyed(self, callers_key: Option<&str>) -> Self {
        let fresh: [u8; 16] = self.client.seams.random.bytes();
        self.header(headers::KEY, hex_digest(&[callers_key.map_or(&fresh, str::as_bytes)]))
            .repeated(Repeat::Keyed)
    }

    /// For this run of the server only: the next one would know neither the key nor the command.
    pub fn until_restart(self, boot: Option<BootId>) -> Self {
        boot.into_iter().fold(self, |call, boot| call.header(headers::BOOT, boot))
    }

    pub fn boot(&self) -> Option<BootId> {
        self.headers.iter().find(|(name, _)| *name == headers::BOOT)?.1.parse().ok()
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Of the last attempt.
    pub fn server(&self) -> Option<Arc<Server>> {
        match &self.to {
            Addressee::Job(server, _) => Some(server.clone()),
            _ => self.route_used().map(|used| used.server.clone()),
        }
    }

    pub fn route_used(&self) -> Option<Arc<Entry>> {
        if let Addressee::Sandbox { used, .. } = &self.to { Some(lock(used).clone()) } else { None }
    }

    /// A stream outlasts any number of executions. Returns whether this call can.
    pub fn allow_another_repair(&self) -> bool {
        let Addressee::Sandbox { router, has_repaired, .. } = &self.to else { return false };
        has_repaired.store(false, Ordering::Relaxed);
        !router.is_pinned
    }

    /// For a host that has ended, and so cannot say that the sandbox had left it. Returns whether it had.
    pub async fn follow_the_sandbox(&self) -> Result<bool, Error> {
        let (Addressee::Sandbox { router, .. }, Some(used)) = (&self.to, self.route_used()) else {
            return Ok(false);
        };
        if router.is_pinned || router.id.member.is_none() || used.proof.identity().is_none() {
            return Ok(false);
        }
        match router.repair(&used).await {
            Err(Error::SandboxGone(_)) => Ok(false),
            repaired => repaired.map(|()| true),
        }
    }

    pub fn repeat(&self) -> Repeat {
        self.repeat
    }

    /// By the service that this call goes to.
    pub fn was_ever_answered(&self) -> &AtomicBool {
        &self.client.was_answered[usize::from(!matches!(self.to, Addressee::JobsApi))]
    }

    /// Sends it once, unless a refusal that had no effect says how to do better. Anything but a
    /// success is an error.
    pub async fn attempt(&self) -> Result<Response<Body>, Error> {
        // Of the clock and of the key, either of which may change again meanwhile.
        let mut corrections_left = 4;
        loop {
            let bearer = self.client.token();
            let response = self.exchange(&bearer).await?;
            let verdict = response
                .headers()
                .get(headers::VERDICT)
                .and_then(|value| Verdict::from_header(value.to_str().ok()?));
            match (&self.to, self.route_used(), verdict) {
                _ if response.status().is_success() => return Ok(response),
                // The token was rotated while the request was on its way.
                _ if response.status() == StatusCode::UNAUTHORIZED
                    && !self.client.token().matches(bearer.expose().as_bytes()) => {}
                (
                    Addressee::Sandbox { router, has_repaired, .. },
                    Some(used),
                    Some(Verdict::RefreshRoute),
                ) if !router.is_pinned && !has_repaired.load(Ordering::Relaxed) => {
                    router.repair(&used).await?;
                    has_repaired.store(true, Ordering::Relaxed);
                }
                (_, Some(used), Some(Verdict::Deny))
                    if corrections_left > 0
                        && used.proof.correct(&used.server, response.headers()) =>
                {
                    corrections_left -= 1;
                }
                _ => return Err(refusal(response, verdict, self.client.timing.patience).await),
            }
        }
    }

    async fn exchange(&self, bearer: &Token) -> Result<Response<Body>, Error> {
        let (url, token) = match &self.to {
            Addressee::JobsApi => (self.url.clone(), None),
            Addressee::Job(_, token) => (self.url.clone(), Some(token.clone())),
            Addressee::Sandbox { router, access, used, .. } => {
                let entry = router.unexpired().await?;
                *lock(used) = entry.clone();
                (
                    entry.server.url.clone() + &self.url,
                    Some(entry.proof.show(*access, router.holder)),
                )
            }
        };
        let request = Request::builder().method(&self.method).uri(&url);
        let request = self
            .server()
            .into_iter()
            .fold(request, |request, server| request.header(headers::JOB, server.job.as_str()));
        let request = self
            .headers
            .iter()
            .fold(request, |request, (name, value)| request.header(*name, value));
        let mut request = request
            .body(self.body.clone())
            .map_err(|error| Error::Invalid(format!("bad request: {error}")))?;
        request.headers_mut().extend(credentials(bearer, token.as_ref())?);
        let host =
            url.split('/').nth(2).and_then(|authority| authority.rsplit('@').next()).unwrap_or("");
        let response =
            tokio::time::timeout(self.patience, self.client.seams.transport.send(request))
                .await
                .map_err(|_| Error::Timeout(self.patience))?
                .map_err(|error| Error::Transport {
                    cause: format!("{host}: {}", error.cause),
                    unsent: error.unsent,
                })?;
        self.was_ever_answered().store(true, Ordering::Relaxed);
        Ok(response)
    }

    /// Sends it until a whole answer, of at most `limit` bytes, has arrived.
    pub async fn collect(&self, limit: usize) -> Result<Response<Bytes>, Error> {
        let mut retry = Retry::new(&self.client);
        loop {
            match self.collect_once(limit).await {
                Ok(response) => return Ok(response),
                Err(error) => retry.after(self, error).await?,
            }
        }
    }

    async fn collect_once(&self, limit: usize) -> Result<Response<Bytes>, Error> {
        let (head, body) = self.attempt().await?.into_parts();
        let stall = self.patience.min(self.client.timing.patience);
        Ok(Response::from_parts(head, body::collect(body, limit, stall).await?))
    }

    pub async fn parse_once<T: DeserializeOwned>(&self) -> Result<T, Error> {
        from_json(self.collect_once(JSON_BYTES).await?.body())
    }

    pub async fn parse_by_ref<T: DeserializeOwned>(&self) -> Result<T, Error> {
        from_json(self.collect(JSON_BYTES).await?.body())
    }

    pub async fn parse<T: DeserializeOwned>(self) -> Result<T, Error> {
        self.parse_by_ref().await
    }

    pub async fn parse_with_head<T: DeserializeOwned>(self) -> Result<Response<T>, Error> {
        let (head, body) = self.collect(JSON_BYTES).await?.into_parts();
        Ok(Response::from_parts(head, from_json(&body)?))
    }

    pub async fn send(self) -> Result<(), Error> {
        self.collect(JSON_BYTES).await.map(drop)
    }
}

pub fn from_json<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(json).map_err(|error| Error::Protocol(error.to_string()))
}

/// The bearer is for the Jobs API and its proxy; `token` is for the server behind it.
pub fn credentials(bearer: &Token, token: Option<&Token>) -> Result<HeaderMap, Error> {
    let secret = |text: &str| {
        let unfit = |_| Error::Invalid("a token holds characters that no header can".into());
        let mut value = HeaderValue::from_str(text).map_err(unfit)?;
        value.set_sensitive(true);
        Ok::<_, Error>(value)
    };
    let mut headers = HeaderMap::new();
    headers.insert(header::AUTHORIZATION, secret(&format!("Bearer {}", bearer.expose()))?);
    if let Some(token) = token {
        headers.insert(TOKEN_HEADER, secret(token.expose())?);
    }
    Ok(headers)
}

async fn refusal(response: Response<Body>, verdict: Option<Verdict>, patience: Duration) -> Error {
    let (head, body) = response.into_parts();
    let body = body::collect(body, REFUSAL_BYTES, patience).await.unwrap_or_default();
    let text = |name| head.headers.get(name)?.to_str().ok();
    let message = match (serde_json::from_slice::<ErrorBody>(&body), text("location")) {
        (_, Some(target)) if head.status.is_redirection() => {
            format!("redirected to {target}, where no credential is sent")
        }
        (Ok(body), _) => body.error,
        _ => text("x-error-message").or(head.status.canonical_reason()).unwrap_or("refused").into(),
    };
    let failure = head.headers.get(START_FAILURE_HEADER);
    if let Some(failure) = failure.and_then(|value| StartFailure::from_header(value.as_bytes())) {
        return Error::CannotRun { failure, message };
    }
    match head.status.as_u16() {
        _ if verdict == Some(Verdict::RefreshRoute) => Error::StaleRoute,
        _ if verdict == Some(Verdict::Deny) => Error::Denied(message),
        _ if verdict == Some(Verdict::Paused) => Error::Paused,
        _ if verdict == Some(Verdict::Moving) => Error::Moving(message),
        400 | 409 | 413 | 422 => Error::Invalid(message),
        410 => Error::OutputLost(message),
        429 => Error::RateLimited { message, retry_after: retry_after(&head.headers) },
        _ => Error::Http { status: head.status, message },
    }
}

/// From the Hub's `RateLimit: "api";r=0;t=SECONDS`, else from `Retry-After`.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok();
    let reset = text("ratelimit")
        .and_then(|limit| limit.split([';', ',']).find_map(|part| part.trim().strip_prefix("t=")));
    reset.or(text("retry-after"))?.trim().parse().ok().map(Duration::from_secs)
}
