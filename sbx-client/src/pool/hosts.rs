//! What one handle believes about a pool's hosts. Nothing here is authoritative, and nothing
//! here does I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sbx_io::{lock, planted};
use sbx_protocol::ids::{JobId, Nonce};
use sbx_protocol::jobs::{Job, Timestamp};
use sbx_protocol::pool::Room;
use tokio::time::Instant;

use super::PoolOptions;
use crate::server::Server;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// It has not answered yet, or has stopped answering. It is awaited until this time.
    Pending(Instant),
    Ready,
    /// It answers, but must go: it is beyond `max_hosts`, or is a second job of one request.
    Surplus,
    Retired,
    /// It refuses our tokens, or never answered.
    Unusable,
}

#[derive(Clone)]
pub struct Host {
    pub server: Arc<Server>,
    pub created_at: Timestamp,
    pub image: String,
    pub flavor: String,
    /// Our account started it.
    pub is_own: bool,
    /// When the Jobs API last showed it, by the wall clock.
    pub confirmed_ms: u64,
    pub state: State,
    pub has_answered: bool,
}

impl Host {
    pub fn pending(server: Arc<Server>, job: &Job, is_own: bool, until: Instant) -> Self {
        Self {
            confirmed_ms: server.client.seams.clock.now_ms(),
            server,
            created_at: job.created_at,
            image: job.workload.image().unwrap_or_default(),
            flavor: job.workload.flavor.clone(),
            is_own,
            state: State::Pending(until),
            has_answered: false,
        }
    }

    pub fn is_pending(&self) -> bool {
        matches!(self.state, State::Pending(_))
    }

    pub fn free(&self) -> u32 {
        if self.state == State::Ready { lock(&self.server.usage).free } else { 0 }
    }
}

#[derive(Default)]
pub struct Hosts {
    /// `None` until a host's environment has been read.
    pub options: Option<PoolOptions>,
    /// Oldest first, then by id: the order in which every client fills them and keeps them.
    ranked: BTreeMap<(Timestamp, JobId), Host>,
    /// Lists lag, and would bring these back.
    pub gone: BTreeSet<JobId>,
    /// Of the jobs that this handle asked for.
    pub nonces: BTreeSet<Nonce>,
    /// When the last survey that succeeded began.
    pub surveyed_from: Option<Instant>,
}

impl Hosts {
    pub fn iter(&self) -> impl Iterator<Item = &Host> {
        self.ranked.values()
    }

    pub fn get(&mut self, job: &JobId) -> Option<&mut Host> {
        self.ranked.values_mut().find(|host| host.server.job == *job)
    }

    /// A host that is known, or known to be gone, stays as it is.
    pub fn add(&mut self, host: Host) {
        if !self.gone.contains(&host.server.job) {
            self.ranked.entry((host.created_at, host.server.job.clone())).or_insert(host);
        }
    }

    pub fn remove(&mut self, job: &JobId) {
        self.ranked.retain(|(_, id), _| id != job);
        self.gone.insert(job.clone());
    }

    pub fn started(&self, host: &Host) -> bool {
        host.is_own && self.nonces.contains(&host.server.nonce)
    }

    /// Whether this handle asked for a job that it does not have among its hosts.
    pub fn has_unseen_nonces(&self) -> bool {
        self.nonces.iter().any(|nonce| !self.iter().any(|host| host.server.nonce == *nonce))
    }

    /// Notes what a host said of itself.
    pub fn heard(&mut self, job: &JobId, room: Room) {
        if room.is_spent() {
            return self.remove(job);
        }
        if let Some(host) = self.get(job) {
            host.state = if room.retired { State::Retired } else { State::Ready };
            host.has_answered = true;
            lock(&host.server.usage).free = room.free;
        }
    }

    /// Takes the hosts that must go out of use, and returns them.
    pub fn mark_surplus(&mut self) -> Vec<Arc<Server>> {
        let most = self
            .options
            .as_ref()
            .and_then(|options| options.max_hosts)
            .filter(|_| !planted("surplus-host-kept"));
        let (mut nonces, mut surplus) = (BTreeSet::new(), Vec::new());
        for host in self.ranked.values_mut() {
            let is_twin = !nonces.insert(host.server.nonce.clone());
            let is_beyond = most.is_some_and(|most| nonces.len() > most as usize);
            if (is_twin || is_beyond) && host.state == State::Ready {
                host.state = State::Surplus;
                surplus.push(host.server.clone());
            }
        }
        surplus
    }

    /// Spreads up to `count` sandboxes over the oldest hosts that seem to have room.
    pub fn reserve(&mut self, mut count: u32) -> Vec<(Arc<Server>, u32)> {
        let mut shares = Vec::new();
        for host in self.ranked.values() {
            let share = host.free().min(count);
            if share > 0 {
                let free = &mut lock(&host.server.usage).free;
                *free = free.saturating_sub(share);
                count -= share;
                shares.push((host.server.clone(), share));
            }
        }
        shares
    }
}
