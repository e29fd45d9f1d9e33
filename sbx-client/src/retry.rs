//! When a request that failed may be sent again, and what to report when it may not.

use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use http::StatusCode;
use sbx_io::planted;
use sbx_protocol::limits;
use tokio::time::{Instant, sleep};

use crate::call::Call;
use crate::{Client, Error};

const FIRST_BACKOFF: Duration = Duration::from_millis(100);

/// What a second copy of a request would do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Repeat {
    /// Nothing new.
    Harmless,
    /// Nothing, for as long as the server remembers its key.
    Keyed,
    /// Nothing, as it says where its bytes belong.
    Placed,
    /// The work again. It is repeated only if the first surely did not arrive.
    Harmful,
    /// Its caller polls, so one attempt is enough.
    Pointless,
}

pub struct Retry {
    began: Instant,
    began_at: SystemTime,
    backoff: Duration,
    /// An attempt may have taken effect.
    uncertain: bool,
    /// Cuts that are followed by no pause.
    free_attempts: u8,
    is_for_a_stream: bool,
}

impl Retry {
    pub fn new(client: &Client) -> Self {
        Self {
            began: Instant::now(),
            began_at: client.seams.clock.now(),
            backoff: FIRST_BACKOFF,
            uncertain: false,
            free_attempts: 0,
            is_for_a_stream: false,
        }
    }

    /// For a stream, which may meet thousands of cuts and makes headway between them.
    pub fn eager(client: &Client) -> Self {
        Self { free_attempts: 6, is_for_a_stream: true, ..Self::new(client) }
    }

    /// The service has answered, though not yet with anything of use.
    pub fn restart_clock(&mut self, client: &Client) {
        *self = Self { free_attempts: self.free_attempts, ..Self::eager(client) };
    }

    /// Waits until `call` may be sent again, or returns what its caller is to be told.
    pub async fn after(&mut self, call: &Call, error: Error) -> Result<(), Error> {
        let status = error.status().map(|status| status.as_u16());
        let is_uncertain = match error {
            Error::Transport { unsent, .. } => !unsent,
            Error::Timeout(_) => true,
            // Our server's 500 is its considered answer. The Jobs API's is not.
            _ => {
                matches!(status, Some(408 | 502..=504))
                    || (status == Some(500) && call.server().is_none())
            }
        };
        let mut had_no_effect = matches!(
            error,
            Error::Transport { unsent: true, .. } | Error::RateLimited { .. } | Error::Moving(_)
        ) || (self.is_for_a_stream
            && matches!(error, Error::StaleRoute)
            && call.allow_another_repair())
            || error.status() == Some(StatusCode::MISDIRECTED_REQUEST);
        if call.repeat() == Repeat::Pointless {
            return Err(error);
        }
        // A 503 is the proxy finding no job to deliver to. A 502 or a 504 may follow the work.
        if let Some(server) = call.server().filter(|_| matches!(status, Some(502..=504)))
            && server.has_ended().await
        {
            had_no_effect = status == Some(503);
            self.uncertain |= !had_no_effect;
            if !call.follow_the_sandbox().await.map_err(|error| self.give_up(call, error))? {
                return Err(self.give_up(call, Error::JobEnded(server.job.clone())));
            }
        }
        self.uncertain |= is_uncertain && !had_no_effect;
        let may_repeat = call.repeat() != Repeat::Harmful;
        if !(had_no_effect || (is_uncertain && may_repeat)) {
            // These say nothing of an earlier attempt. Any other refusal is that attempt's own.
            let is_silent = is_uncertain
                || matches!(error, Error::SandboxGone(_) | Error::StaleRoute | Error::Denied(_))
                || matches!(status, Some(401 | 403 | 404 | 412));
            return Err(if is_silent { self.give_up(call, error) } else { error });
        }

        let Client { timing, seams, .. } = call.client();
        let jitter = 0.5 + f64::from(seams.random.bytes::<1>()[0]) / 512.0;
        let mut wait = self.backoff.min(timing.longest_backoff).mul_f64(jitter);
        if self.free_attempts > 0 && matches!(error, Error::Transport { unsent: false, .. }) {
            (wait, self.free_attempts) = (Duration::ZERO, self.free_attempts - 1);
        } else {
            self.backoff = self.backoff.saturating_mul(2);
        }
        if let Error::RateLimited { retry_after: Some(asked), .. } = error
            && !planted("429-ignored")
        {
            wait = wait.saturating_add(asked);
        }
        let is_unreached = matches!(error, Error::Transport { unsent: true, .. })
            && !call.was_ever_answered().load(Ordering::Relaxed);
        let allowed = if is_unreached { timing.retry_unreached_for } else { timing.retry_for };
        // The wall clock also counts the time that this machine was asleep.
        let slept = seams.clock.now().duration_since(self.began_at).unwrap_or_default();
        let may_be_forgotten = call.repeat() == Repeat::Keyed
            && self.uncertain
            && self.began.elapsed().max(slept).saturating_add(wait) > limits::KEY_WINDOW / 2;
        if may_be_forgotten || self.began.elapsed().saturating_add(wait) > allowed {
            return Err(self.give_up(call, error));
        }
        if !error.retry_after().is_zero() {
            call.client().announce_wait(format_args!("rate limited; waiting {} s", wait.as_secs()));
        }
        if !wait.is_zero() {
            sleep(wait).await;
        }
        Ok(())
    }

    fn give_up(&self, call: &Call, error: Error) -> Error {
        let server_restarted = error.status() == Some(StatusCode::PRECONDITION_FAILED);
        match (self.uncertain || server_restarted) && call.repeat() != Repeat::Harmless {
            true => Error::OutcomeUnknown(Box::new(error)),
            false => error,
        }
    }
}
