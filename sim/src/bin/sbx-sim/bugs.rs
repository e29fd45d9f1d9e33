//! The planted bugs, each with the checker that must catch it.

use std::io;

use sbx_sim::faults::Fault;
use sbx_sim::plan::Action;
use sbx_sim::{Plan, checkers};

use crate::batch::{self, Tally};

pub const BUGS: &[(&str, &str)] = &[
    ("429-ignored", "backoff"),
    ("addressee-unchecked", "misdelivery"),
    ("batch-delete-takes-all", "bystanders"),
    ("cache-mac-unchecked", "credentials"),
    ("capability-never-expires", "identity"),
    ("capacity-counts-only-built", "capacity"),
    ("command-without-key", "at-most-once"),
    ("create-ignores-key", "leaks"),
    ("cut-taken-as-exit", "output"),
    ("first-page-only", "max-hosts"),
    ("gap-unreported", "logs"),
    ("host-in-use-cancelled", "bystanders"),
    ("host-never-idles-out", "liveness"),
    ("host-token-as-sandbox-token", "credentials"),
    ("initiator-unchecked", "credentials"),
    ("keys-expire-early", "at-most-once"),
    ("lease-outlives-its-execution", "leases"),
    ("leaving-sandbox-writable", "one-copy"),
    ("lifetime-ignored", "liveness"),
    ("move-forgets-keys", "at-most-once"),
    ("only-the-sandbox-id-compared", "identity"),
    ("restart-forgets-retirement", "max-hosts"),
    ("restart-unnoticed", "at-most-once"),
    ("resumed-from-the-acknowledged", "output"),
    ("retired-host-admits", "max-hosts"),
    ("retired-host-exits-at-once", "bystanders"),
    ("revoked-key-remembered", "identity"),
    ("route-replaced-unconditionally", "routes"),
    ("stdin-repeated", "input"),
    ("surplus-host-kept", "max-hosts"),
    ("unacknowledged-output-dropped", "resumption"),
    ("unknown-create-placed-again", "leaks"),
];

/// Few plans can show some bugs, and the others are not worth running.
fn can_show(bug: &str, plan: &Plan) -> bool {
    match bug {
        "first-page-only" => {
            plan.page_size.zip(plan.max_hosts).is_some_and(|(page, most)| page <= most as usize)
        }
        // A pooled sandbox does not outlast its server.
        "restart-unnoticed" => {
            plan.faults.iter().any(|(_, fault)| matches!(fault, Fault::RestartServer))
                && plan.steps.iter().any(|step| matches!(step.action, Action::CreateDedicated))
        }
        _ => true,
    }
}

/// Returns whether every bug was caught, and every checker has caught one.
pub fn hunt(budget: usize, only: &[String]) -> io::Result<bool> {
    if !cfg!(sbx_planted_bugs) {
        return Err(io::Error::other("this build has no planted bugs; run `just sim-bugs`"));
    }
    let mut passed = true;
    for (bug, checker) in
        BUGS.iter().filter(|(bug, _)| only.is_empty() || only.iter().any(|name| name == bug))
    {
        let catch = |tally: &Tally| {
            tally
                .failures
                .iter()
                .find(|(_, violation)| violation.checker == *checker)
                .map(|(seed, _)| *seed)
        };
        let seeds = (0..).filter(|seed| can_show(bug, &Plan::generate(*seed))).take(budget);
        let seed = catch(&batch::tally(seeds, Some(bug), |tally| catch(tally).is_some())?);
        // The seed must be innocent without the bug.
        let is_caught = match seed {
            Some(seed) => batch::tally(seed..seed + 1, Some(""), |_| false)?.failures.is_empty(),
            None => false,
        };
        match seed.filter(|_| is_caught) {
            Some(seed) => println!("{bug:<30} caught by {checker} at seed {seed}"),
            None => println!("{bug:<30} NOT CAUGHT by {checker} in {budget} seeds"),
        }
        passed &= is_caught;
    }
    for (checker, _) in
        checkers::ALL.iter().filter(|(name, _)| !BUGS.iter().any(|(_, checker)| checker == name))
    {
        println!("NO BUG is planted for {checker}");
        passed = false;
    }
    Ok(passed)
}
