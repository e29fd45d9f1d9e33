//! Timing single operations, and summing them up.

use std::time::{Duration, Instant};

pub fn time<T>(work: impl FnOnce() -> T) -> Duration {
    let began = Instant::now();
    let _outcome = work();
    began.elapsed()
}

#[derive(Default, Clone)]
pub struct Times(pub Vec<Duration>);

impl Times {
    /// The least time that `percent` of them do not exceed.
    pub fn percentile(&self, percent: usize) -> Duration {
        let mut times = self.0.clone();
        *times.select_nth_unstable((self.0.len() * percent).div_ceil(100) - 1).1
    }

    pub fn median(&self) -> Duration {
        self.percentile(50)
    }

    /// How many times as long as `other` these take.
    pub fn against(&self, other: &Self) -> f64 {
        self.median().div_duration_f64(other.median())
    }
}

/// Runs each contender `each` times in each round. They take turns, and another one begins each
/// round, so that the machine's noise falls on all.
pub fn in_turns(
    rounds: usize,
    each: usize,
    contenders: &mut [Box<dyn FnMut() -> Duration + '_>],
) -> Vec<Times> {
    let mut times = vec![Times::default(); contenders.len()];
    for round in 0..rounds {
        for turn in 0..contenders.len() {
            let index = (round + turn) % contenders.len();
            // What one has put off must not slow the next one down.
            std::thread::sleep(Duration::from_millis(30));
            times[index].0.extend((0..each).map(|_| contenders[index]()));
        }
    }
    times
}

/// With three significant digits.
pub fn show(time: Duration) -> String {
    let (value, unit) = match time.as_secs_f64() {
        seconds if seconds >= 0.9995 => (seconds, "s"),
        seconds if seconds >= 0.000_999_5 => (seconds * 1e3, "ms"),
        seconds => (seconds * 1e6, "µs"),
    };
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$} {unit}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_times_that_were_seen() {
        let times = Times((1..=200).rev().map(Duration::from_micros).collect());
        assert_eq!([50, 99].map(|percent| times.percentile(percent).as_micros()), [100, 198]);
        assert_eq!(Times(vec![Duration::MAX]).percentile(99), Duration::MAX);
    }

    #[test]
    fn times_show_three_digits() {
        let shown = [41, 999, 12_345, 999_900].map(|micros| show(Duration::from_micros(micros)));
        assert_eq!(shown, ["41.0 µs", "999 µs", "12.3 ms", "1.00 s"]);
    }
}
