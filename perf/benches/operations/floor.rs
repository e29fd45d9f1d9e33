//! A pooled `/bin/true` against the kernel's floor.

use std::process::Command;
use std::time::{Duration, Instant};

use criterion::Criterion;

use crate::wire::Target;

pub const TRUE: &str = r#"{"cmd":["/bin/true"]}"#;

/// `Command` is `posix_spawn` here. Cargo's `LD_LIBRARY_PATH` would slow the floor down.
fn bare_spawn() {
    assert!(Command::new("/bin/true").env_clear().status().unwrap().success());
}

pub fn time(work: impl FnOnce()) -> Duration {
    let began = Instant::now();
    work();
    began.elapsed()
}

pub fn median(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64()
}

/// The two take turns, so that the machine's noise falls on both.
pub fn bench(criterion: &mut Criterion, pooled: &Target) {
    let (mut floor, mut ours) = (Vec::new(), Vec::new());
    let mut exec = pooled.repeated_exec(TRUE);
    let mut round = || {
        // The server tidies up after it has answered. That must not slow the floor down.
        bare_spawn();
        let times = [time(bare_spawn), time(&mut exec)];
        floor.push(times[0]);
        ours.push(times[1]);
        times
    };
    let mut group = criterion.benchmark_group("floor");
    for (index, name) in ["posix_spawn", "pooled"].into_iter().enumerate() {
        group.bench_function(name, |b| {
            b.iter_custom(|rounds| (0..rounds).map(|_| round()[index]).sum())
        });
    }
    group.finish();
    if !floor.is_empty() {
        let (rounds, floor, ours) = (floor.len(), median(floor), median(ours));
        println!(
            "pooled /bin/true is {:.2}x posix_spawn ({:.0} against {:.0} µs, medians of {rounds} alternating rounds)\n",
            ours / floor,
            ours * 1e6,
            floor * 1e6
        );
    }
}
