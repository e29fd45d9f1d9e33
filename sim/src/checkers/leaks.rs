//! No sandbox lives on unknown to its caller: a create that succeeds returns all that it made, and
//! one that is reported killed or gone is so.

use super::{Verdict, require};
use crate::trace::{Event, Failure, Intent, Op, Outcome, is_cell_of};
use crate::{Plan, Trace};

pub fn check(_: &Plan, trace: &Trace) -> Verdict {
    let ops = trace.ops();
    for (index, event) in trace.events() {
        if let Event::CellMade { sandbox, order: Some(order) } = event
            && let Some((ended, Outcome::Made(returned))) = ops.get(order).and_then(|op| op.ended)
        {
            // A fork inherits what tells whose order a sandbox is.
            let is_forked = |op: &Op<'_>| {
                op.began < index
                    && matches!(op.intent, Intent::Fork(parent) if returned.contains(parent))
            };
            let is_accounted_for = returned.iter().any(|made| is_cell_of(sandbox, made))
                || ops.values().any(is_forked)
                || (index < ended && !trace.is_alive(sandbox, ended));
            require(is_accounted_for, index.max(ended), || {
                format!("op {order} made {sandbox} and did not return it")
            })?;
        }
    }
    for op in ops.values() {
        let (ended, said_gone) = match (op.intent, op.ended) {
            (Intent::Kill(doomed), Some((ended, Outcome::Done))) => (ended, doomed.as_slice()),
            (
                Intent::Run { sandbox, .. }
                | Intent::Spawn(sandbox)
                | Intent::Files(sandbox)
                | Intent::Move(sandbox)
                | Intent::Connect(sandbox),
                Some((ended, Outcome::Failed(Failure::Gone, _))),
            ) => (ended, std::slice::from_ref(sandbox)),
            _ => continue,
        };
        for sandbox in said_gone {
            // Once the host that it had left is gone, only a list can show the one that it is on.
            let may_be_unlisted = trace.was_to_move(sandbox, ended)
                && trace.events().any(|(_, event)| matches!(event, Event::Fault("list-lagged", _)));
            require(!trace.is_alive(sandbox, ended) || may_be_unlisted, ended, || {
                format!("op {} was told that {sandbox} is gone", op.id)
            })?;
        }
    }
    Ok(())
}
