//! Dropping steps and faults from a failing plan, for as long as the same checker fails.

use std::io;

use sbx_sim::Plan;

use crate::child;

/// Each removal shifts all later latencies, so a smaller plan gets a few seeds to fail with.
const SEEDS: u64 = 3;

pub fn shrink(mut plan: Plan, checker: &str) -> io::Result<Plan> {
    loop {
        let size = plan.steps.len() + plan.faults.len();
        plan = drop_from(plan, checker, |plan| &mut plan.faults)?;
        plan = drop_from(plan, checker, |plan| &mut plan.steps)?;
        if plan.steps.len() + plan.faults.len() == size {
            return Ok(plan);
        }
    }
}

/// Tries to drop halves, then quarters, and so on down to single entries.
fn drop_from<T>(
    mut plan: Plan,
    checker: &str,
    list: fn(&mut Plan) -> &mut Vec<T>,
) -> io::Result<Plan> {
    let mut run = list(&mut plan).len();
    while run > 0 {
        let mut start = 0;
        while start < list(&mut plan).len() {
            let mut smaller = plan.clone();
            let entries = list(&mut smaller);
            entries.drain(start..entries.len().min(start + run));
            match failing_variant(smaller, checker)? {
                Some(smaller) => plan = smaller,
                None => start += run,
            }
        }
        run /= 2;
    }
    Ok(plan)
}

fn failing_variant(mut plan: Plan, checker: &str) -> io::Result<Option<Plan>> {
    for _ in 0..SEEDS {
        if child::run(&plan, None)?.violation.is_some_and(|violation| violation.checker == checker)
        {
            return Ok(Some(plan));
        }
        plan.seed = plan.seed.wrapping_add(1);
    }
    Ok(None)
}
