//! A host never has more sandboxes than its capacity.

use std::collections::BTreeMap;

use super::{Verdict, require};
use crate::trace::Event;
use crate::{Plan, Trace};

pub fn check(plan: &Plan, trace: &Trace) -> Verdict {
    let mut live = BTreeMap::<_, i64>::new();
    for (index, event) in trace.events() {
        match event {
            Event::JobUp { job, .. } => drop(live.insert(job, 0)),
            Event::CellGone(sandbox) => *live.entry(&sandbox.job).or_default() -= 1,
            Event::CellMade { sandbox, .. } => {
                let count = live.entry(&sandbox.job).or_default();
                *count += 1;
                require(*count <= plan.per_host.into(), index, || {
                    format!("host {} has {count} sandboxes", sandbox.job)
                })?;
            }
            _ => {}
        }
    }
    Ok(())
}
