//! Holding pooled sandboxes to their quotas. A job has no cgroups, so their use is sampled.
//!
//! Looking at every sandbox all the time would cost too much. So each gauge watches the whole
//! machine's use, and looks at a sandbox once that has grown by half of what the sandbox has left.

mod account;
mod readings;

use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use sbx_io::lock;

pub use self::account::Account;
pub use self::readings::of_dedicated;

const TICK: Duration = Duration::from_millis(20);
/// Growth can hide behind another's shrinking, so each sandbox is also looked at now and then.
const ROUND: std::ops::RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(30);
/// Such rounds are to take one part in this many of a core.
const ROUND_SHARE: u32 = 50;

/// Each has a thread, so that a slow look at files never delays one at memory.
#[derive(Clone, Copy)]
pub enum Gauge {
    Processes,
    OpenFiles,
    Home,
}

const GAUGES: [Gauge; 3] = [Gauge::Processes, Gauge::OpenFiles, Gauge::Home];

/// Hands accounts to the gauges.
pub struct Meter([Arc<Mutex<Vec<Weak<Account>>>>; 3]);

struct Watched {
    account: Weak<Account>,
    at_growth: u64,
    not_before: Instant,
    at_the_latest: Instant,
}

impl Meter {
    pub fn start(homes: &'static str) -> io::Result<Self> {
        let meter = Self(Default::default());
        for (gauge, arrivals) in GAUGES.into_iter().zip(&meter.0) {
            let arrivals = Arc::downgrade(arrivals);
            crate::blocking::in_background(Box::new(move || gauge.run(&arrivals, homes)))?;
        }
        Ok(meter)
    }

    /// Until the account is dropped.
    pub fn watch(&self, account: &Arc<Account>) {
        self.0.iter().for_each(|arrivals| lock(arrivals).push(Arc::downgrade(account)));
    }
}

impl Gauge {
    fn run(self, arrivals: &Weak<Mutex<Vec<Weak<Account>>>>, homes: &str) {
        let (mut watched, mut level, mut growth) = (Vec::new(), [0; 2], 0);
        while let Some(new) = arrivals.upgrade().map(|list| std::mem::take(&mut *lock(&list))) {
            let now = Instant::now();
            let due =
                |account| Watched { account, at_growth: 0, not_before: now, at_the_latest: now };
            watched.extend(new.into_iter().map(due));
            watched.retain(|entry| entry.account.strong_count() > 0);
            if !watched.is_empty() {
                let before = std::mem::replace(&mut level, self.machine_level(homes));
                growth += level[0].saturating_sub(before[0]) + level[1].saturating_sub(before[1]);
            }
            let parts =
                ROUND_SHARE.saturating_mul(u32::try_from(watched.len()).unwrap_or(u32::MAX));
            for entry in &mut watched {
                let is_due = now >= entry.at_the_latest
                    || (growth >= entry.at_growth && now >= entry.not_before);
                let Some(account) = is_due.then(|| entry.account.upgrade()).flatten() else {
                    continue;
                };
                let began = Instant::now();
                // Then it stays due.
                let Some(left) = account.read(self) else { continue };
                let (cost, ended) = (began.elapsed(), Instant::now());
                entry.at_growth = growth + left / 2 + 1;
                entry.not_before = ended + cost;
                entry.at_the_latest =
                    ended + cost.saturating_mul(parts).clamp(*ROUND.start(), *ROUND.end());
            }
            std::thread::sleep(TICK);
        }
    }

    /// The memory and the disk in use, as far as this gauge could find them.
    fn machine_level(self, homes: &str) -> [u64; 2] {
        match self {
            Self::Processes => [readings::machine_memory(), 0],
            Self::OpenFiles => [readings::machine_memory(), readings::machine_disk(homes)],
            Self::Home => [0, readings::machine_disk(homes)],
        }
    }
}
