//! Who may do what: checking a capability against this server's own record.

use std::sync::{Arc, Mutex};

use sbx_io::{Clock, lock, planted};
use sbx_protocol::capability::{Access, Claims, PREFIX};
use sbx_protocol::headers;
use sbx_protocol::identity::{Identity, Route, Verdict};
use sbx_protocol::ids::{BootId, JobId};
use sbx_protocol::signing::KeySet;
use sbx_protocol::token::Token;

use crate::error::ApiError;
use crate::sandbox::Sandbox;

/// For each sandbox, so that only a capability's first use pays for its signature.
const REMEMBERED: usize = 8;

pub struct Authority {
    pub job: JobId,
    pub boot: BootId,
    pub keys: Mutex<KeySet>,
    clock: Arc<dyn Clock>,
}

/// What a request may do: what its capability says, or with a stock token, anything.
#[derive(Clone)]
pub struct Pass(pub Option<Arc<Claims>>);

/// The capabilities whose signatures have been checked, latest last.
#[derive(Default)]
pub struct Verified(Mutex<Vec<(Token, Arc<Claims>)>>);

pub fn is_capability(token: &[u8]) -> bool {
    token.starts_with(PREFIX.as_bytes())
}

pub fn deny(message: impl ToString) -> ApiError {
    ApiError::verdict(Verdict::Deny, message)
}

impl Authority {
    pub fn new(job: JobId, boot: BootId, keys: KeySet, clock: Arc<dyn Clock>) -> Arc<Self> {
        Arc::new(Self { job, boot, keys: keys.into(), clock })
    }

    pub fn identity(&self, sandbox: &Sandbox) -> Identity {
        Identity {
            sandbox: sandbox.id.clone(),
            generation: sandbox.life.generation(),
            job: self.job.clone(),
            boot: self.boot.clone(),
            activation: sandbox.cell.activation(),
        }
    }

    pub fn route(&self, sandbox: &Sandbox) -> Option<Route> {
        let keys = Some(lock(&self.keys).clone()).filter(|keys| !keys.is_empty())?;
        Some(Route { identity: self.identity(sandbox), keys, now_ms: self.clock.now_ms() })
    }

    /// Checks the signature and the time, and nothing of what it names.
    pub fn read(&self, token: &[u8], verified: Option<&Verified>) -> Result<Arc<Claims>, ApiError> {
        let find = |verified: &Verified| {
            lock(&verified.0)
                .iter()
                .rfind(|known| known.0.matches(token))
                .map(|known| known.1.clone())
        };
        let (known, text) = (verified.and_then(find), str::from_utf8(token).unwrap_or_default());
        let claims = known.clone().or_else(|| Claims::unverified(text).map(Arc::new));
        let (claims, keys) =
            (claims.ok_or_else(|| deny("the capability is malformed"))?, lock(&self.keys));
        let has_key = keys.epochs().any(|epoch| epoch == claims.epoch)
            || (known.is_some() && planted("revoked-key-remembered"));
        if !has_key {
            return Err(deny(format!("there is no key of epoch {}", claims.epoch))
                .with_header(headers::KEYS, &*keys));
        }
        if known.is_none() {
            if !claims.are_signed(text, &keys) {
                return Err(deny("the capability's signature is wrong"));
            }
            if let Some(mut verified) = verified.map(|verified| lock(&verified.0)) {
                let excess = verified.len().saturating_sub(REMEMBERED - 1);
                verified.drain(..excess);
                verified.push((Token::new(text), claims.clone()));
            }
        }
        self.check_time(&claims).map(|()| claims)
    }

    fn check_time(&self, claims: &Claims) -> Result<(), ApiError> {
        let now_ms = self.clock.now_ms();
        if claims.are_current(now_ms) || planted("capability-never-expires") {
            return Ok(());
        }
        let (secs, when) = (
            now_ms.abs_diff(claims.issued_ms) / 1000,
            if now_ms < claims.issued_ms { "from now" } else { "ago" },
        );
        Err(deny(format!("by the server's clock, the capability was issued {secs} s {when}"))
            .with_header(headers::TIME, now_ms))
    }

    pub fn admit(&self, token: &[u8], sandbox: &Sandbox) -> Result<Pass, ApiError> {
        let claims = self.read(token, Some(&sandbox.verified))?;
        self.compare(&claims, sandbox).map(|()| Pass(Some(claims)))
    }

    fn compare(&self, claims: &Claims, sandbox: &Sandbox) -> Result<(), ApiError> {
        if claims.identity.sandbox != sandbox.id {
            return Err(deny("the capability is for another sandbox"));
        }
        let is_ours =
            claims.identity == self.identity(sandbox) || planted("only-the-sandbox-id-compared");
        is_ours.then_some(()).ok_or_else(ApiError::replaced)
    }

    /// For a request that has had to wait since it was admitted.
    pub fn check_again(&self, pass: &Pass, sandbox: &Sandbox) -> Result<(), ApiError> {
        pass.0
            .iter()
            .try_for_each(|claims| self.check_time(claims).and(self.compare(claims, sandbox)))
    }
}

impl Pass {
    pub fn require(&self, access: Access) -> Result<(), ApiError> {
        match &self.0 {
            Some(claims) if claims.access != access => Err(deny(format!(
                "this needs a capability for {access}, not for {}",
                claims.access
            ))),
            _ => Ok(()),
        }
    }

    pub fn generation(&self) -> Option<u64> {
        self.0.as_ref().map(|claims| claims.identity.generation)
    }

    pub fn activation(&self) -> Option<u64> {
        self.0.as_ref().map(|claims| claims.identity.activation)
    }
}
