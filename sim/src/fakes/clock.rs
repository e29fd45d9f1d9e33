use std::time::{SystemTime, UNIX_EPOCH};

use sbx_io::Clock;

pub struct SimClock;

impl Clock for SimClock {
    fn now(&self) -> SystemTime {
        UNIX_EPOCH + turmoil::since_epoch().unwrap_or_default()
    }
}
