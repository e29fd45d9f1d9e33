//! A simulation as data, so that it can be shrunk, saved and run again.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde::{Deserialize, Serialize};

use crate::faults::{Aim, Fault, Harm};

pub const SANDBOX_IDLE: Duration = Duration::from_secs(3);
pub const HOST_IDLE: Duration = Duration::from_secs(2);
/// A client's patience and its time for retries, together.
pub const ABSENCE: Duration = Duration::from_millis(5500);
pub const START_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// For latencies, ids and jitter.
    pub seed: u64,
    /// The least time that a hop takes.
    pub tick_ms: u64,
    /// Every fault falls before this.
    pub storm_ms: u64,
    pub per_host: u32,
    pub max_hosts: Option<u32>,
    /// Jobs on one page of a list, if lists are to have several.
    pub page_size: Option<usize>,
    /// How far a command may run ahead of its caller, if that is to be little.
    pub window_bytes: Option<u32>,
    pub steps: Vec<Step>,
    /// With the millisecond at which each is injected.
    pub faults: Vec<(u64, Fault)>,
}

/// A client runs its tasks side by side, and each task's steps in order.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub client: u8,
    pub task: u8,
    pub action: Action,
}

/// Those that need a sandbox pick one of their client's, and create one if it has none.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Action {
    Create {
        count: u32,
        lifetime_secs: Option<u64>,
    },
    CreateWithKey(u8),
    CreateDedicated,
    /// As a new `sbx` process would.
    CreateFromCache,
    Run {
        lines: u32,
        sleep_ms: u64,
    },
    RunTwiceWithKey,
    /// Streams this much through `cat`.
    Pipe {
        bytes: u16,
    },
    /// The logs of a command that keeps little of them.
    Follow {
        lines: u32,
    },
    Spawn {
        sleep_ms: u64,
    },
    /// Leaves a sandbox with a command that never ends, and a maximum lifetime.
    Abandon,
    Files,
    Kill,
    KillAll,
    /// To any client's sandbox.
    Connect,
    List,
    CloseAndReopen,
    /// During a command.
    PauseAndResume,
    /// One handle does that again and again, while another is in use from several tasks.
    Churn,
    /// During writes.
    Move,
    Fork,
    RotateKey {
        revoke: bool,
    },
    Sleep(u64),
}

impl Plan {
    /// Each seed turns some actions and faults off and weights the rest unevenly: with everything
    /// on, faults would mask each other.
    pub fn generate(seed: u64) -> Self {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (clients, tasks) = (rng.random_range(2..=4), rng.random_range(2..=3));
        let action_weights =
            swarm(rng, &[10, 2, 2, 3, 24, 3, 4, 1, 5, 8, 2, 3, 1, 2, 4, 2, 2, 1, 3, 1, 1, 2]);
        let steps = (0..rng.random_range(90..=130)).map(|_| {
            let kind = choose(rng, &action_weights);
            Step {
                client: rng.random_range(0..clients),
                task: rng.random_range(0..tasks),
                action: action(rng, kind),
            }
        });
        let steps = steps.collect();
        let fault_weights =
            swarm(rng, &[4, 6, 8, 4, 4, 3, 2, 8, 2, 1, 1, 2, 2, 2, 1, 2, 1, 1, 1, 1, 2, 2, 1]);
        let storm_ms = rng.random_range(2000..=7000);
        let faults = (0..rng.random_range(0..=40)).map(|_| {
            let kind = choose(rng, &fault_weights);
            (
                rng.random_range(0..storm_ms).min(rng.random_range(0..2 * storm_ms)),
                fault(rng, kind, clients),
            )
        });
        let mut faults: Vec<_> = faults.collect();
        faults.sort_by_key(|(at_ms, _)| *at_ms);
        let max_hosts = rng.random_bool(0.5).then(|| rng.random_range(1..=3));
        Self {
            seed,
            tick_ms: 50,
            storm_ms,
            per_host: rng.random_range(2..=16),
            max_hosts,
            page_size: rng.random_bool(0.2).then(|| rng.random_range(1..=3)),
            window_bytes: one_of(rng, [None, Some(2000), Some(8000)]),
            steps,
            faults,
        }
    }
}

fn swarm(rng: &mut StdRng, usual: &[u32]) -> Vec<(usize, u32)> {
    usual
        .iter()
        .map(|weight| weight * [0, 0, 1, 1, 1, 2, 4].choose(rng).unwrap_or(&1))
        .enumerate()
        .collect()
}

fn choose(rng: &mut StdRng, weights: &[(usize, u32)]) -> usize {
    weights.choose_weighted(rng, |(_, weight)| *weight).map_or(0, |(kind, _)| *kind)
}

fn one_of<T: Copy, const N: usize>(rng: &mut StdRng, choices: [T; N]) -> T {
    choices[rng.random_range(0..N)]
}

fn action(rng: &mut StdRng, kind: usize) -> Action {
    match kind {
        0 => Action::Create {
            count: one_of(rng, [1, 1, 1, 1, 2, 5]),
            lifetime_secs: one_of(rng, [None, None, None, Some(2)]),
        },
        1 => Action::CreateWithKey(rng.random_range(0..2)),
        2 => Action::CreateDedicated,
        3 => Action::CreateFromCache,
        // The most lines are too many to be kept for a replay.
        4 => Action::Run {
            lines: if rng.random_bool(0.02) { 12_000 } else { one_of(rng, [0, 3, 50]) },
            sleep_ms: one_of(rng, [0, 0, 100, 400]),
        },
        5 => Action::RunTwiceWithKey,
        6 => Action::Spawn { sleep_ms: one_of(rng, [0, 1500]) },
        7 => Action::Abandon,
        8 => Action::Files,
        9 => Action::Kill,
        10 => Action::KillAll,
        11 => Action::Connect,
        12 => Action::List,
        13 => Action::CloseAndReopen,
        14 => Action::Pipe { bytes: one_of(rng, [1, 300, 3000, 6000]) },
        15 => Action::Follow { lines: one_of(rng, [3, 200, 900]) },
        16 => Action::PauseAndResume,
        17 => Action::Churn,
        18 => Action::Move,
        19 => Action::Fork,
        20 => Action::RotateKey { revoke: rng.random_bool(0.7) },
        _ => Action::Sleep(one_of(rng, [100, 500, 500, 3500])),
    }
}

fn fault(rng: &mut StdRng, kind: usize, clients: u8) -> Fault {
    let aim = one_of(
        rng,
        [
            Aim::Any,
            Aim::Any,
            Aim::Create,
            Aim::Create,
            Aim::Start,
            Aim::Start,
            Aim::Stream,
            Aim::Lifecycle,
            Aim::Lifecycle,
            Aim::NewJob,
            Aim::Delete,
        ],
    );
    // The longest outage outlasts the retries.
    let times = one_of(rng, [1, 1, 1, 1, 1, 2, 2, 4, 4, 24]);
    let request = |harm| Fault::Request { harm, aim, times };
    match kind {
        0 => request(Harm::RateLimit { secs: 1 }),
        1 => request(Harm::Refuse(one_of(rng, [502, 503, 504]))),
        2 => request(Harm::LoseReply),
        3 => Fault::Request {
            harm: Harm::Duplicate { after_ms: one_of(rng, [0, 200, 2000]) },
            aim,
            times: times.min(2),
        },
        4 => Fault::Request {
            harm: Harm::Stall { ms: one_of(rng, [300, 2000]) },
            aim,
            times: times.min(4),
        },
        5 => request(Harm::Misdeliver),
        6 => Fault::Request { harm: Harm::Refuse(500), aim: Aim::Cancel, times },
        7 => {
            let within = one_of(rng, [600, 600, 5000]);
            Fault::Cut { after_bytes: rng.random_range(0..within), of_reply: rng.random_bool(0.7) }
        }
        8 => Fault::KillIdleConnections,
        9 => Fault::SlowScheduling { ms: one_of(rng, [1000, 2700, 5000]) },
        10 => Fault::FailedScheduling,
        11 => Fault::LaggingLists { lag_ms: one_of(rng, [500, 1000, 2500]) },
        12 => Fault::CrashJob,
        13 => Fault::RestartServer,
        14 => Fault::CrashClient(format!("client-{}", rng.random_range(0..clients))),
        15 => Fault::Impostor,
        16 => Fault::RotateToken,
        17 => Fault::ClockJump { secs: one_of(rng, [-3600, -5, 1000, 3600]) },
        18 => Fault::ExpireCache,
        19 => Fault::TruncateCache,
        20 => Fault::EditCache,
        21 => Fault::ServerClockJump { secs: one_of(rng, [-3600, -20, 10, 130, 3600]) },
        _ => Fault::ForeignCache,
    }
}
