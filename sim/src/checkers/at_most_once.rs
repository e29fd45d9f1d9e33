//! A command runs at most once, and exactly once if its caller was told that it started.

use std::collections::BTreeMap;

use super::{Verdict, require};
use crate::trace::{Event, Failure, Intent, Outcome};
use crate::{Plan, Trace};

pub fn check(_: &Plan, trace: &Trace) -> Verdict {
    let mut ran = BTreeMap::new();
    for (index, event) in trace.events() {
        if let Event::Ran { op, .. } = event {
            require(ran.insert(*op, index).is_none(), index, || {
                format!("the command of op {op} ran twice")
            })?;
        }
    }
    for op in trace.ops().values() {
        if let (Intent::Run { .. } | Intent::Spawn(_), Some((ended, outcome))) =
            (op.intent, op.ended)
            && matches!(
                outcome,
                Outcome::Done | Outcome::Exited { .. } | Outcome::Failed(Failure::OutputLost, _)
            )
        {
            require(ran.get(&op.id).is_some_and(|ran| *ran < ended), ended, || {
                format!("the command of op {} never ran", op.id)
            })?;
        }
    }
    Ok(())
}
