//! One pooled sandbox's quota, its last readings, and the verdict on them.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use rustix::process::Pid;
use sbx_io::lock;
use sbx_protocol::quota::{Exceeded, Quota, Stats};
use tokio::sync::SetOnce;

use super::Gauge;
use super::readings::{self, Nameless, Processes};
use crate::linux::peer::Peer;
use crate::linux::sys;

const MIB: u64 = 1024 * 1024;
/// What a command that cleans up an overfull home may add to it.
const CLEANING_SLACK: u64 = MIB;

pub struct Account {
    pub uid: u32,
    quota: Quota,
    home: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The supervisor, and where to say that its sandbox is to be stopped.
    run: Option<(Peer, Arc<SetOnce<Exceeded>>)>,
    processes: Processes,
    nameless: Nameless,
    home_bytes: u64,
    /// The disk in use once every reservation has been taken up. Readings only ever raise it, as one
    /// may have passed a file just before that grew.
    promised_bytes: u64,
    /// Something has run since the home was last walked.
    may_have_changed: bool,
    /// Above the quota, while the sandbox is to clean up.
    tolerated_disk_bytes: u64,
    last_exceeded: Option<Exceeded>,
    /// Starts of commands that have begun, and that have ended.
    starts: (u64, u64),
}

/// A command that is being started. If it is one too many, it exists until it has found that out.
pub struct Start<'a>(&'a Account);

impl Drop for Start<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).starts.1 += 1;
    }
}

impl State {
    fn memory(&self) -> u64 {
        readings::memory(self.processes, self.nameless)
    }

    fn disk(&self) -> u64 {
        self.home_bytes.saturating_add(self.nameless.disk_bytes)
    }
}

impl Account {
    pub fn new(uid: u32, quota: Quota, home: PathBuf) -> Arc<Self> {
        Arc::new(Self { uid, quota, home, state: Mutex::default() })
    }

    fn most_memory(&self) -> u64 {
        u64::from(self.quota.max_mem_mb) * MIB
    }

    fn most_disk(&self) -> u64 {
        u64::from(self.quota.max_disk_mb) * MIB
    }

    pub fn begin_start(&self) -> Start<'_> {
        lock(&self.state).starts.0 += 1;
        Start(self)
    }

    /// Once a command has started, so that no reading takes the sandbox for idle. `verdict` is set
    /// once the sandbox is to be stopped.
    pub fn follow(&self, supervisor: Peer, verdict: &Arc<SetOnce<Exceeded>>) {
        let mut state = lock(&self.state);
        state.may_have_changed = true;
        if !verdict.initialized() {
            state.run = Some((supervisor, verdict.clone()));
        }
    }

    /// Once all its processes are gone.
    pub fn note_stop(&self, cause: Option<Exceeded>) {
        let mut state = lock(&self.state);
        (state.run, state.processes, state.nameless) = Default::default();
        state.last_exceeded = cause.or(state.last_exceeded);
    }

    pub fn seems_over_disk(&self) -> bool {
        let state = lock(&self.state);
        state.disk() > self.most_disk() || state.tolerated_disk_bytes > 0
    }

    /// Looks again. If it is still over, it may stay so while a command cleans up.
    pub fn is_over_disk(&self) -> bool {
        self.read_home();
        let mut state = lock(&self.state);
        let is_over = state.disk() > self.most_disk();
        state.tolerated_disk_bytes = if is_over { state.disk() + CLEANING_SLACK } else { 0 };
        is_over
    }

    pub fn free_disk(&self) -> u64 {
        self.most_disk().saturating_sub(lock(&self.state).disk())
    }

    /// For growth that no process of the sandbox made. The next reservation looks again.
    pub fn note_writes(&self) {
        let mut state = lock(&self.state);
        (state.may_have_changed, state.promised_bytes) = (true, self.most_disk());
    }

    /// For growth that is announced. Returns whether it fits.
    pub fn reserve_disk(&self, bytes: u64) -> bool {
        let reserve = || {
            let mut state = lock(&self.state);
            let promised = state.promised_bytes.max(state.disk()).saturating_add(bytes);
            (promised <= self.most_disk()).then(|| state.promised_bytes = promised).is_some()
        };
        if bytes > self.most_disk() || reserve() {
            return bytes <= self.most_disk();
        }
        // Reservations only add up, so before refusing, see what has been freed.
        lock(&self.state).promised_bytes = 0;
        self.read_all_files(&self.pids());
        reserve()
    }

    pub fn stats(&self) -> Stats {
        let pids = self.pids();
        self.read_processes(&pids, 0);
        self.read_all_files(&pids);
        let state = lock(&self.state);
        Stats {
            processes: state.processes.threads,
            memory_bytes: state.memory(),
            disk_bytes: Some(state.disk()),
            quota: Some(self.quota),
            last_exceeded: state.last_exceeded,
        }
    }

    /// Takes one reading and judges it. Returns how many bytes the sandbox has left, or `None` if
    /// it is to stay due.
    pub(super) fn read(&self, gauge: Gauge) -> Option<u64> {
        let (_, verdict) = lock(&self.state).run.clone()?;
        let (_, starts_ended) = lock(&self.state).starts;
        let pids = match gauge {
            Gauge::Home => Vec::new(),
            _ => self.pids(),
        };
        match gauge {
            Gauge::Processes => self.read_processes(&pids, self.most_memory() / 2),
            Gauge::OpenFiles => self.read_nameless(&pids),
            Gauge::Home if lock(&self.state).may_have_changed => self.read_home(),
            Gauge::Home => return None,
        }
        if let Some(suspected) = self.exceeded(gauge) {
            // Readings are of different moments, and a child that has yet to execute shows its
            // parent's memory. So look again, at everything and at the same processes.
            match suspected {
                Exceeded::Disk => self.read_all_files(&self.pids()),
                _ => {
                    self.read_processes(&pids, self.most_memory() / 2);
                    if self.exceeded(gauge) == Some(Exceeded::Memory)
                        && lock(&self.state).nameless.memory_bytes > 0
                    {
                        self.read_nameless(&pids);
                    }
                }
            }
            let has_met_a_start = lock(&self.state).starts.0 != starts_ended;
            match self.exceeded(gauge) {
                Some(Exceeded::Processes) if has_met_a_start => {
                    let is_too_large = lock(&self.state).memory() > self.most_memory();
                    is_too_large.then(|| verdict.set(Exceeded::Memory));
                    return None;
                }
                cause => drop(cause.map(|cause| verdict.set(cause))),
            }
        }
        let state = lock(&self.state);
        let memory = self.most_memory().saturating_sub(state.memory());
        let disk = self.most_disk().saturating_sub(state.disk());
        Some(match gauge {
            Gauge::Processes => memory,
            Gauge::OpenFiles => memory.min(disk),
            Gauge::Home => disk,
        })
    }

    /// Only by the readings that `gauge` takes part in.
    fn exceeded(&self, gauge: Gauge) -> Option<Exceeded> {
        let state = lock(&self.state);
        let too_many = state.processes.threads > self.quota.max_procs.into();
        let too_large = state.memory() > self.most_memory();
        let too_full = state.disk() > self.most_disk().max(state.tolerated_disk_bytes);
        match gauge {
            Gauge::Processes if too_many => Some(Exceeded::Processes),
            Gauge::Processes | Gauge::OpenFiles if too_large => Some(Exceeded::Memory),
            Gauge::OpenFiles | Gauge::Home if too_full => Some(Exceeded::Disk),
            _ => None,
        }
    }

    fn pids(&self) -> Vec<Pid> {
        let supervisor = lock(&self.state).run.as_ref().map(|(supervisor, _)| *supervisor);
        supervisor.map(Peer::descendants).unwrap_or_default()
    }

    fn read_processes(&self, pids: &[Pid], rough_up_to: u64) {
        let found = sys::as_owner(self.uid, self.uid, || {
            readings::processes(pids, Some(self.uid), rough_up_to)
        });
        lock(&self.state).processes = found;
    }

    fn read_nameless(&self, pids: &[Pid]) {
        let found = sys::as_owner(self.uid, self.uid, || readings::nameless(pids));
        lock(&self.state).nameless = found;
    }

    fn read_home(&self) {
        // Cleared first, so that a command that starts meanwhile sets it again.
        lock(&self.state).may_have_changed = false;
        let is_running = !crate::linux::uids::has_no_process(self.uid);
        let bytes = readings::home(&self.home);
        let mut state = lock(&self.state);
        state.home_bytes = bytes;
        state.may_have_changed |= is_running;
    }

    fn read_all_files(&self, pids: &[Pid]) {
        self.read_home();
        self.read_nameless(pids);
    }
}
