//! The promises, each checked against a finished trace. None of them knows the workload's code.

mod at_most_once;
mod backoff;
mod bystanders;
mod capacity;
mod credentials;
mod identity;
mod input;
mod leaks;
mod leases;
mod liveness;
mod logs;
mod max_hosts;
mod misdelivery;
mod one_copy;
mod output;
mod resumption;
mod routes;

use serde::{Deserialize, Serialize};

use crate::{Plan, Trace};

/// The index of the entry that breaks the promise, and how.
type Verdict = Result<(), (usize, String)>;
type Checker = fn(&Plan, &Trace) -> Verdict;

pub const ALL: &[(&str, Checker)] = &[
    ("credentials", credentials::check),
    ("misdelivery", misdelivery::check),
    ("identity", identity::check),
    ("leases", leases::check),
    ("routes", routes::check),
    ("one-copy", one_copy::check),
    ("capacity", capacity::check),
    ("at-most-once", at_most_once::check),
    ("input", input::check),
    ("output", output::check),
    ("resumption", resumption::check),
    ("logs", logs::check),
    ("bystanders", bystanders::check),
    ("leaks", leaks::check),
    ("max-hosts", max_hosts::check),
    ("backoff", backoff::check),
    ("liveness", liveness::check),
];

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Violation {
    pub checker: String,
    pub index: usize,
    pub message: String,
}

/// `cut_short` is why the run did not finish, if it did not.
pub fn check(plan: &Plan, trace: &Trace, cut_short: Option<String>) -> Option<Violation> {
    let violation =
        |checker: &str, (index, message)| Violation { checker: checker.into(), index, message };
    let unfinished =
        cut_short.map(|why| violation("liveness", (trace.entries.len().saturating_sub(1), why)));
    let broken = ALL.iter().find_map(|(name, checker)| {
        checker(plan, trace).err().map(|failure| violation(name, failure))
    });
    broken.filter(|broken| broken.checker != "liveness" || unfinished.is_none()).or(unfinished)
}

fn require(holds: bool, index: usize, message: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err((index, message())) }
}
