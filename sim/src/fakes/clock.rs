use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sbx_io::Clock;

/// A wall clock that can jump, alone or with the rest of its machine's.
#[derive(Default)]
pub struct SimClock {
    own_secs: AtomicI64,
    machine_secs: Arc<AtomicI64>,
}

impl SimClock {
    pub fn on_machine(machine_secs: Arc<AtomicI64>) -> Self {
        Self { own_secs: AtomicI64::new(0), machine_secs }
    }

    pub fn jump(&self, secs: i64) {
        self.own_secs.fetch_add(secs, Ordering::Relaxed);
    }
}

impl Clock for SimClock {
    fn now(&self) -> SystemTime {
        let secs =
            self.own_secs.load(Ordering::Relaxed) + self.machine_secs.load(Ordering::Relaxed);
        let (now, offset) = (
            UNIX_EPOCH + turmoil::since_epoch().unwrap_or_default(),
            Duration::from_secs(secs.unsigned_abs()),
        );
        if secs < 0 { now - offset } else { now + offset }
    }
}
