//! What the hosts of one simulation share behind the backs of the code under test.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sbx_client::{Client, JobId, Seams, Timing, Token};
use sbx_io::{Random, lock};
use tokio::sync::mpsc;

use crate::fakes::{Boot, Mishap, SimClock, SimRandom, SimStore, SimTransport};
use crate::faults::{Armed, Fault};
use crate::marks::Mark;
use crate::trace::{Entry, Event, Trace};

pub const HUB: &str = "hub";
pub const ORGANISATION: &str = "lab";

pub struct Scene {
    pub(crate) random: Arc<dyn Random>,
    pub(crate) timing: Timing,
    pub(crate) armed: Mutex<Armed>,
    /// Every client is a process on one machine, so they share this.
    pub store: SimStore,
    /// Every job that has been scheduled.
    pub(crate) boots: Mutex<Vec<Arc<Boot>>>,
    /// The account's tokens, oldest first.
    pub(crate) tokens: Mutex<Vec<Token>>,
    pub(crate) clients: Mutex<BTreeMap<String, (Client, Arc<SimClock>)>>,
    /// `None` is the calm.
    pub(crate) faults: mpsc::UnboundedSender<Option<Fault>>,
    entries: Mutex<Vec<Entry>>,
    wire: Mutex<DefaultHasher>,
    serials: AtomicUsize,
}

impl Scene {
    pub(crate) fn new(
        seed: u64,
        timing: Timing,
        faults: mpsc::UnboundedSender<Option<Fault>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            random: Arc::new(SimRandom::new(seed)),
            timing,
            armed: Mutex::default(),
            store: SimStore::default(),
            boots: Mutex::default(),
            tokens: Mutex::new(vec![Token::new("hf_0")]),
            clients: Mutex::default(),
            faults,
            entries: Mutex::default(),
            wire: Mutex::default(),
            serials: AtomicUsize::new(0),
        })
    }

    /// It strikes, or is armed, before any request sent from now on arrives.
    pub fn inject(&self, fault: Fault) {
        let _ = self.faults.send(Some(fault));
    }

    /// Before the next tick. With `restarts`, only its server ends.
    pub fn end_job(&self, job: &JobId, restarts: bool) {
        let mishap = if restarts { Mishap::Restart } else { Mishap::End };
        lock(&self.boots)
            .iter()
            .filter(|boot| boot.job == *job)
            .for_each(|boot| boot.befall(mishap));
    }

    pub fn calm(&self) {
        let _ = self.faults.send(None);
    }

    /// A new process of the account, which knows all its tokens. Its requests show in `lane`.
    pub fn client(self: &Arc<Self>, lane: &str) -> Client {
        let clock = Arc::new(SimClock::on_machine(self.store.machine_secs.clone()));
        let seams = Seams {
            transport: Arc::new(SimTransport::new(self.clone(), lane)),
            clock: clock.clone(),
            random: self.random.clone(),
            cache: Some(Arc::new(self.store.clone())),
        };
        let tokens = lock(&self.tokens).clone();
        let client = Client::with_seams("http://hub.test", tokens[0].clone(), seams)
            .with_timing(self.timing);
        let client = client.clone().with_namespace(ORGANISATION).unwrap_or(client);
        tokens.into_iter().skip(1).for_each(|token| client.rotate_token(token));
        lock(&self.clients).insert(lane.into(), (client.clone(), clock));
        client
    }

    pub fn now(&self) -> Duration {
        turmoil::sim_elapsed().unwrap_or_default()
    }

    pub fn record(&self, lane: &str, event: Event) {
        self.record_at(self.now(), lane, event);
    }

    pub(crate) fn record_at(&self, at: Duration, lane: &str, event: Event) {
        let at_ms = u64::try_from(at.as_millis()).unwrap_or(u64::MAX);
        lock(&self.entries).push(Entry { at_ms, lane: lane.into(), event });
    }

    pub(crate) fn entry_count(&self) -> usize {
        lock(&self.entries).len()
    }

    pub(crate) fn mark(&self, lane: &str, mark: Mark) {
        self.record(lane, Event::Mark(mark));
    }

    pub(crate) fn saw_bytes(&self, bytes: &[u8]) {
        lock(&self.wire).write(bytes);
    }

    pub(crate) fn next_serial(&self) -> usize {
        self.serials.fetch_add(1, Ordering::Relaxed)
    }

    /// One of `choices`, unless there are none.
    pub(crate) fn pick<T: Clone>(&self, choices: &[T]) -> Option<T> {
        choices.get(usize::from(self.random.bytes::<1>()[0]).checked_rem(choices.len())?).cloned()
    }

    pub fn trace(&self) -> Trace {
        let mut entries = lock(&self.entries).clone();
        if self.store.was_contended() {
            entries.extend(entries.last().cloned().map(|last| Entry {
                lane: HUB.into(),
                event: Event::Mark(Mark::CacheWritersContended),
                ..last
            }));
        }
        Trace { entries, wire_digest: lock(&self.wire).finish() }
    }
}
