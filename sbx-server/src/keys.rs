//! Idempotency keys: the first request with a key does the work, and repeats get its outcome.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use http::{HeaderMap, StatusCode};
use sbx_io::{lock, planted};
use sbx_protocol::json::Invalid;
use sbx_protocol::token::digest;
use sbx_protocol::{headers, limits};
use tokio::sync::SetOnce;
use tokio::time::Instant;

use crate::error::ApiError;

type Digest = [u8; 16];
/// `None` if the first request gave up before it had done anything.
type Outcome<T> = Arc<SetOnce<Option<Result<T, ApiError>>>>;

pub struct Keys<T>(Arc<Mutex<Table<T>>>);

struct Table<T> {
    /// By the key's digest: the request's digest, and what came of it.
    known: BTreeMap<Digest, (Digest, Outcome<T>)>,
    /// Keys whose work has ended, oldest first.
    ended: VecDeque<(Instant, Digest)>,
}

pub enum Claim<T> {
    /// Do the work. A request without a key has no ticket.
    First(Option<Ticket<T>>),
    Repeat(T),
}

impl<T: Clone> Keys<T> {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Table { known: BTreeMap::new(), ended: VecDeque::new() })))
    }

    /// A repeat waits for the outcome of the first, and shares its error too.
    pub async fn claim(
        &self,
        headers: &HeaderMap,
        request: &[&[u8]],
    ) -> Result<Claim<T>, ApiError> {
        let Some(key) = headers.get(headers::KEY) else { return Ok(Claim::First(None)) };
        if key.is_empty() || key.len() > limits::KEY_BYTES {
            return Err(Invalid::field(
                headers::KEY,
                format!("expected 1 to {} bytes", limits::KEY_BYTES),
            )
            .into());
        }
        let (key, request) = (digest(&[key.as_bytes()]), digest(request));
        loop {
            let outcome = {
                let mut table = lock(&self.0);
                match table.known.get(&key) {
                    Some((first, outcome)) if *first == request => outcome.clone(),
                    Some(_) => {
                        let message = "the idempotency key was used for a different request";
                        return Err(ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, message));
                    }
                    None if headers.contains_key(headers::REPEAT_ONLY) => {
                        return Err(ApiError::new(
                            StatusCode::GONE,
                            "the idempotency key has been forgotten",
                        ));
                    }
                    None if table.known.len() >= limits::KEYS => {
                        let message =
                            format!("{} idempotency keys are remembered already", limits::KEYS);
                        return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message));
                    }
                    None => {
                        let outcome = Outcome::default();
                        table.known.insert(key, (request, outcome.clone()));
                        return Ok(Claim::First(Some(Ticket {
                            table: self.0.clone(),
                            key,
                            outcome,
                        })));
                    }
                }
            };
            if let Some(outcome) = outcome.wait().await {
                return outcome.clone().map(Claim::Repeat);
            }
        }
    }

    /// Each key whose work succeeded, with its request's digest.
    pub fn export(&self, take: &mut dyn FnMut(&Digest, &Digest, &T)) {
        for (key, (request, outcome)) in &lock(&self.0).known {
            if let Some(Some(Ok(done))) = outcome.get() {
                take(key, request, done);
            }
        }
    }

    pub fn import(&self, key: Digest, request: Digest, done: T) {
        let mut table = lock(&self.0);
        table.known.insert(key, (request, Arc::new(SetOnce::new_with(Some(Some(Ok(done)))))));
        table.ended.push_back((Instant::now(), key));
    }

    pub fn forget_expired(&self) {
        let mut table = lock(&self.0);
        let is_expired = |(ended, _): &mut (Instant, Digest)| {
            ended.elapsed() >= limits::KEY_WINDOW || planted("keys-expire-early")
        };
        while let Some((_, key)) = table.ended.pop_front_if(is_expired) {
            table.known.remove(&key);
        }
    }
}

/// The key is remembered while this lives, and for the window after.
pub struct Ticket<T> {
    table: Arc<Mutex<Table<T>>>,
    key: Digest,
    outcome: Outcome<T>,
}

impl<T> Ticket<T> {
    /// A refusal that had no effect is not remembered.
    pub fn settle(&self, outcome: Result<T, ApiError>) {
        if !outcome.as_ref().is_err_and(ApiError::is_verdict) {
            let _ = self.outcome.set(Some(outcome));
        }
    }
}

impl<T> Drop for Ticket<T> {
    fn drop(&mut self) {
        let mut table = lock(&self.table);
        if self.outcome.set(None).is_ok() {
            table.known.remove(&self.key);
        } else {
            table.ended.push_back((Instant::now(), self.key));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    async fn claim(keys: &Keys<u8>, request: &[u8]) -> Result<Claim<u8>, ApiError> {
        keys.forget_expired();
        keys.claim(
            &HeaderMap::from_iter([(headers::KEY.parse().unwrap(), "k".parse().unwrap())]),
            &[request],
        )
        .await
    }

    #[tokio::test(start_paused = true)]
    async fn a_key_lasts_for_its_work_and_the_window_after() {
        let keys = Keys::new();
        drop(claim(&keys, b"gave up").await);
        let Ok(Claim::First(Some(ticket))) = claim(&keys, b"a").await else { panic!() };
        ticket.settle(Ok(7));
        tokio::time::advance(limits::KEY_WINDOW * 2).await;
        drop(ticket);
        tokio::time::advance(limits::KEY_WINDOW - Duration::from_secs(1)).await;
        assert!(matches!(claim(&keys, b"a").await, Ok(Claim::Repeat(7))));
        assert!(claim(&keys, b"b").await.is_err());
        tokio::time::advance(Duration::from_secs(1)).await;
        assert!(matches!(claim(&keys, b"b").await, Ok(Claim::First(Some(_)))));
    }
}
