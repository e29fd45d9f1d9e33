//! Many seeds, on every core.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Mutex;
use std::time::Instant;

use sbx_io::{Doing, lock};
use sbx_sim::checkers::Violation;
use sbx_sim::{Plan, faults, marks};

use crate::child::{self, Report};
use crate::shrink::shrink;

#[derive(Default)]
pub struct Tally {
    pub seeds: u32,
    operations: usize,
    faults: BTreeMap<String, usize>,
    /// In how many seeds each was reached.
    marks: BTreeMap<String, usize>,
    pub failures: BTreeMap<u64, Violation>,
}

impl Tally {
    fn add(&mut self, seed: u64, report: Report) {
        self.seeds += 1;
        self.operations += report.operations;
        report.faults.into_iter().for_each(|kind| *self.faults.entry(kind).or_default() += 1);
        report.marks.into_iter().for_each(|mark| *self.marks.entry(mark).or_default() += 1);
        self.failures.extend(report.violation.map(|violation| (seed, violation)));
    }
}

/// Runs `seeds` in order, until `is_enough` says so.
pub fn tally(
    seeds: impl Iterator<Item = u64> + Send,
    bug: Option<&str>,
    is_enough: impl Fn(&Tally) -> bool + Sync,
) -> io::Result<Tally> {
    let (seeds, tally) = (Mutex::new(seeds), Mutex::<Tally>::default());
    let work = || loop {
        let next = lock(&seeds).next().filter(|_| !is_enough(&lock(&tally)));
        let Some(seed) = next else { return io::Result::Ok(()) };
        let report = child::run(&Plan::generate(seed), bug)?;
        lock(&tally).add(seed, report);
    };
    let cores = std::thread::available_parallelism()?.get();
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| {
            worker.join().map_err(|_| io::Error::other("a worker panicked"))?
        })
    })?;
    Ok(std::mem::take(&mut *lock(&tally)))
}

/// Returns whether the batch passed.
pub fn run(seeds: Range<u64>, save: &Path, require_coverage: bool) -> io::Result<bool> {
    let began = Instant::now();
    let tally = tally(seeds, None, |tally| tally.failures.len() >= 10)?;
    let per_second = f64::from(tally.seeds) / began.elapsed().as_secs_f64();
    let all_faults = print_counts(
        "Faults injected",
        faults::KINDS.iter().map(ToString::to_string),
        &tally.faults,
    );
    let all_marks = print_counts(
        "Rare states (seeds that reached each)",
        marks::ALL.iter().map(|mark| format!("{mark:?}")),
        &tally.marks,
    );
    let (seeds, failed) = (tally.seeds, tally.failures.len());
    println!(
        "{seeds} seeds, {failed} failed, {} operations a seed, {per_second:.0} seeds a second",
        tally.operations / seeds.max(1) as usize
    );
    for (seed, Violation { checker, message, .. }) in &tally.failures {
        println!("seed {seed}: {checker}: {message}");
    }
    if let Some((seed, violation)) = tally.failures.first_key_value() {
        let plan = shrink(Plan::generate(*seed), &violation.checker)?;
        let file = save.join(format!("{}-{seed}.json", violation.checker));
        std::fs::create_dir_all(save)
            .and_then(|()| std::fs::write(&file, serde_json::to_string(&plan)? + "\n"))
            .doing(file.display())?;
        println!(
            "seed {seed} shrinks to {} steps and {} faults: sbx-sim replay {}",
            plan.steps.len(),
            plan.faults.len(),
            file.display()
        );
    }
    Ok(failed == 0 && (!require_coverage || (all_faults && all_marks)))
}

/// Returns whether each was seen.
fn print_counts(
    title: &str,
    names: impl Iterator<Item = String>,
    counts: &BTreeMap<String, usize>,
) -> bool {
    println!("{title}");
    let show = |name: String| {
        println!(
            "  {name:<28}{:>8}",
            counts.get(&name).map_or("NEVER".into(), ToString::to_string)
        );
        counts.contains_key(&name)
    };
    names.map(show).filter(|seen| !seen).count() == 0
}
