//! The idle clock: it runs only while nothing holds a [`Busy`].

use std::sync::{Arc, Mutex};
use std::time::Duration;

use sbx_io::lock;
use tokio::time::Instant;

pub struct Activity(Arc<Mutex<State>>);

struct State {
    holders: usize,
    idle_since: Instant,
}

pub struct Busy(Arc<Mutex<State>>);

impl Activity {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(State { holders: 0, idle_since: Instant::now() })))
    }

    pub fn busy(&self) -> Busy {
        lock(&self.0).holders += 1;
        Busy(self.0.clone())
    }

    pub fn holders(&self) -> usize {
        lock(&self.0).holders
    }

    /// No timeout never expires.
    pub fn expired(&self, timeout: Option<Duration>) -> bool {
        let state = lock(&self.0);
        state.holders == 0 && timeout.is_some_and(|timeout| state.idle_since.elapsed() >= timeout)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut state = lock(&self.0);
        state.holders -= 1;
        state.idle_since = Instant::now();
    }
}
