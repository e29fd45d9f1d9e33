//! A retired host admits nothing, even after a restart, and once faults stop at most `max_hosts` hosts admit.

use std::collections::BTreeMap;

use super::{Verdict, require};
use crate::faults::IMPOSTOR_SECRET;
use crate::trace::{Event, Intent, Outcome};
use crate::{Plan, Trace};

pub fn check(plan: &Plan, trace: &Trace) -> Verdict {
    let ops = trace.ops();
    // For each live host: the index at which it came up, and when it was retired.
    let mut hosts = BTreeMap::<_, (usize, Option<u64>)>::new();
    for (index, event) in trace.events() {
        match event {
            Event::JobUp { job, capacity: Some(_), token, .. } if token != IMPOSTOR_SECRET => {
                hosts.entry(job).or_insert((index, None)).0 = index;
            }
            Event::JobDown(job) => {
                hosts.remove(job);
            }
            Event::Retired(job) => hosts
                .get_mut(job)
                .into_iter()
                .for_each(|(_, retired)| *retired = retired.or(Some(trace.ms(index)))),
            Event::CellMade { sandbox, .. } => {
                // Those that it had admitted before are still built.
                let is_late = hosts
                    .get(&sandbox.job)
                    .and_then(|(_, retired)| *retired)
                    .is_some_and(|at| trace.ms(index) > at + 100);
                require(!is_late, index, || {
                    format!("the retired host {} admitted a sandbox", sandbox.job)
                })?;
            }
            Event::Ended(op, Outcome::Done) if matches!(ops[op].intent, Intent::Audit) => {
                let admitting = hosts
                    .values()
                    .filter(|(up, retired)| *up < ops[op].began && retired.is_none())
                    .count();
                require(
                    plan.max_hosts.is_none_or(|most| admitting <= most as usize),
                    index,
                    || format!("{admitting} hosts admit sandboxes"),
                )?;
            }
            _ => {}
        }
    }
    Ok(())
}
