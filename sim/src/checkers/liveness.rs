//! Once faults stop, work succeeds; and no sandbox or job outlives its timeouts.

use std::collections::{BTreeMap, BTreeSet};

use super::{Verdict, require};
use crate::plan::{HOST_IDLE, START_TIMEOUT};
use crate::trace::{Event, Failure, Intent, Outcome};
use crate::{Plan, Trace};

/// A server checks its timeouts once a second.
const SLACK_MS: u64 = 1200;

pub fn check(_: &Plan, trace: &Trace) -> Verdict {
    work_succeeds(trace)?;
    timeouts_hold(trace)
}

fn work_succeeds(trace: &Trace) -> Verdict {
    let calm = trace
        .events()
        .find(|(_, event)| matches!(event, Event::Calm))
        .map_or(0, |(index, _)| trace.ms(index));
    for op in trace.ops().values() {
        let Some((ended, Outcome::Failed(failure, text))) = op.ended else { continue };
        // By then, the last job that was scheduled badly has been given up.
        let is_late = trace.ms(op.began) > calm + START_TIMEOUT.as_secs() * 1000;
        let must_succeed = matches!(op.intent, Intent::Audit | Intent::Finale)
            || (is_late && *failure == Failure::Service);
        require(!must_succeed, ended, || {
            format!("op {} failed after the faults had stopped: {text}", op.id)
        })?;
    }
    Ok(())
}

fn timeouts_hold(trace: &Trace) -> Verdict {
    let ops = trace.ops();
    // For each live job: its sandboxes, with when each must be gone; and since when it has had none.
    let mut jobs = BTreeMap::new();
    // These stay until someone has finished the move, which the audit does.
    let mut sources = BTreeSet::new();
    for (index, event) in trace.events() {
        let now = trace.ms(index);
        for (job, (sandboxes, empty_since)) in &jobs {
            let sandboxes: &BTreeMap<_, Option<u64>> = sandboxes;
            let overdue =
                sandboxes.iter().find(|(_, end)| end.is_some_and(|end| now > end + SLACK_MS));
            overdue.map_or(Ok(()), |(sandbox, _)| {
                Err((index, format!("{sandbox} outlived its lifetime")))
            })?;
            let is_overdue = sandboxes.is_empty()
                && !sources.contains(job)
                && now > empty_since + HOST_IDLE.as_secs() * 1000 + SLACK_MS;
            require(!is_overdue, index, || format!("job {job} outlived its idle timeout"))?;
        }
        match event {
            Event::JobUp { job, .. } => drop(jobs.insert(job, (BTreeMap::new(), now))),
            Event::JobDown(job) => drop(jobs.remove(job)),
            Event::CellMade { sandbox, order } => {
                let lifetime = order.and_then(|order| {
                    if let Intent::Create { lifetime_ms } = ops.get(&order)?.intent {
                        *lifetime_ms
                    } else {
                        None
                    }
                });
                jobs.get_mut(&sandbox.job)
                    .map(|(sandboxes, _)| sandboxes.insert(sandbox, lifetime.map(|ms| now + ms)));
            }
            Event::CellGone(sandbox) => {
                sources.extend(trace.was_to_move(sandbox, index).then_some(&sandbox.job));
                if let Some((sandboxes, empty_since)) = jobs.get_mut(&sandbox.job) {
                    sandboxes.remove(sandbox);
                    *empty_since = now;
                }
            }
            _ => {}
        }
    }
    jobs.keys()
        .next()
        .map_or(Ok(()), |job| Err((trace.entries.len() - 1, format!("job {job} never ended"))))
}
