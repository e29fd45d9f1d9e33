//! The signals with which a user or a shell ends a program.

use std::future::poll_fn;
use std::io;
use std::task::Poll;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::error::Error;

/// While this exists, they no longer end us, and we can clean up first.
pub struct Signals(Vec<(i32, Signal)>);

impl Signals {
    pub fn catch() -> io::Result<Self> {
        let kinds = [
            SignalKind::interrupt(),
            SignalKind::terminate(),
            SignalKind::hangup(),
            SignalKind::quit(),
        ];
        // Under `nohup`, a hangup stays ignored.
        let status = std::fs::read_to_string("/proc/self/status")?;
        let ignored = status
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
        let is_heeded =
            |kind: &SignalKind| *kind != SignalKind::hangup() || ignored.unwrap_or(0) & 1 == 0;
        let caught = kinds
            .into_iter()
            .filter(is_heeded)
            .map(|kind| Ok((kind.as_raw_value(), signal(kind)?)));
        caught.collect::<io::Result<_>>().map(Self)
    }

    /// The others that would end us without a word.
    pub fn and_the_rest(mut self) -> io::Result<Self> {
        for kind in [SignalKind::alarm(), SignalKind::user_defined1(), SignalKind::user_defined2()]
        {
            self.0.push((kind.as_raw_value(), signal(kind)?));
        }
        Ok(self)
    }

    pub async fn next(&mut self) -> i32 {
        poll_fn(|context| {
            let mut arrived = self.0.iter_mut().filter_map(|(number, signal)| {
                signal.poll_recv(context).is_ready().then_some(*number)
            });
            arrived.next().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// For tidying up on the way out, which must not hold the user up.
    pub async fn briefly(&mut self, work: impl Future) {
        tokio::select! {
            _ = self.next() => {}
            _ = tokio::time::timeout(Duration::from_secs(2), work) => {}
        }
    }

    /// Drops `work` if a signal comes first.
    pub async fn interrupt<T>(
        &mut self,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        tokio::select! {
            biased;
            signal = self.next() => Err(Error::Interrupted(signal)),
            outcome = work => outcome,
        }
    }
}
