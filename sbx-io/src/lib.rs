//! The seams that the client, the server and the Jobs API share, and the HTTP plumbing on top.
//!
//! The simulator swaps [`Clock`], [`Random`], [`Listener`] and [`Dial`]. Waiting and measuring go
//! through `tokio::time`, which it drives as well.
#![forbid(unsafe_code)]

pub mod body;
mod client;
mod clock;
pub mod fd_passing;
mod forward;
mod net;
mod planted;
mod random;
mod serve;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use body::Body;
pub use client::{HttpClient, SendError, send_once};
pub use clock::{Clock, SystemClock};
pub use forward::forward;
pub use net::{Dial, Listener, Stream, listen, raise_open_files};
pub use planted::{planted, planted_variable};
pub use random::{Random, SystemRandom};
pub use serve::{ServeLimits, serve, serve_one, take_over};

/// Locks `mutex`, so that one panicking request does not take every later one with it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// All such tasks have one type, as tokio's code is repeated for each type and the server must stay small.
pub fn spawn(task: impl Future<Output = ()> + Send + 'static) {
    tokio::spawn(Box::pin(task) as futures_util::future::BoxFuture<'static, ()>);
}

/// Runs `work` to its end, even if whoever waits for it stops waiting.
pub fn run_apart<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> impl Future<Output = std::io::Result<T>> {
    let (done, outcome) = tokio::sync::oneshot::channel();
    spawn(async { drop(done.send(work.await)) });
    async { outcome.await.map_err(|_| std::io::Error::other("the server is shutting down")) }
}

/// The innermost cause of `error`, which is the one that says what went wrong.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    chain.last().unwrap_or(error).to_string()
}

/// Names the step that failed, which an errno alone does not.
pub trait Doing<T> {
    fn doing(self, step: impl std::fmt::Display) -> std::io::Result<T>;
}

impl<T, E: Into<std::io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, step: impl std::fmt::Display) -> std::io::Result<T> {
        self.map_err(Into::into).map_err(|e| std::io::Error::new(e.kind(), format!("{step}: {e}")))
    }
}
