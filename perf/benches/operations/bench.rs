//! Criterion, with the time of each single run kept for the report.

use std::path::PathBuf;
use std::time::Duration;

use criterion::{Criterion, SamplingMode};
use sbx_perf::report::Report;
use sbx_perf::{Mode, Times, time};

/// Dedicated, then pooled.
pub type Both<T> = [T; 2];
pub const MODES: Both<Mode> = [Mode::Dedicated, Mode::Pooled];

pub struct Bench {
    criterion: Criterion,
    report: Report,
    pub section: &'static str,
}

impl Bench {
    pub fn from_args() -> Self {
        let criterion = Criterion::default()
            .sample_size(10)
            .warm_up_time(Duration::from_millis(300))
            .measurement_time(Duration::from_secs(1))
            .configure_from_args();
        Self { criterion, report: Report::default(), section: "" }
    }

    /// For work that says how long the part took that counts.
    pub fn part(&mut self, name: &str, mode: Mode, mut work: impl FnMut() -> Duration) {
        let (mut times, mut group) =
            (Times::default(), self.criterion.benchmark_group(self.section));
        group.sampling_mode(SamplingMode::Flat).bench_function(
            format!("{name}/{}", mode.name()),
            |b| {
                let mut run = |_| {
                    let took = work();
                    times.0.push(took);
                    took
                };
                b.iter_custom(|runs| (0..runs).map(&mut run).sum());
            },
        );
        if !times.0.is_empty() {
            self.report.add(self.section, name, mode, times);
        }
    }

    pub fn pooled<T>(&mut self, name: &str, mut work: impl FnMut() -> T) {
        self.part(name, Mode::Pooled, || time(&mut work));
    }

    pub fn both<S, T>(&mut self, name: &str, sandboxes: &Both<S>, mut work: impl FnMut(&S) -> T) {
        for (mode, sandbox) in MODES.into_iter().zip(sandboxes) {
            self.part(name, mode, || time(|| work(sandbox)));
        }
    }

    pub fn finish(self) {
        let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
        let cores = std::thread::available_parallelism().unwrap();
        let machine = format!("{cores} cores, Linux {}", kernel.trim());
        let target = PathBuf::from(concat!(env!("CARGO_MANIFEST_DIR"), "/../target"));
        let page = target.canonicalize().unwrap().join("bench.html");
        std::fs::write(&page, self.report.html(&machine)).unwrap();
        println!("{}\n{machine}. With a chart: {}", self.report.markdown(), page.display());
    }
}
