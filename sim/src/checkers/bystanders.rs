//! No operation touches another sandbox: commands and files reach the one that was named, and a
//! sandbox ends only because it was killed, its handle was closed, or its own time ran out.

use sbx_client::SandboxId;

use super::{Verdict, require};
use crate::plan::SANDBOX_IDLE;
use crate::trace::{Event, Intent, Op, Outcome, is_cell_of};
use crate::{Plan, Trace};

pub fn check(_: &Plan, trace: &Trace) -> Verdict {
    let ops = trace.ops();
    for (index, event) in trace.events() {
        match event {
            Event::Ran { sandbox, op } => {
                let named = matches!(ops.get(op).map(|op| op.intent), Some(Intent::Run { sandbox: named, .. } | Intent::Spawn(named)) if is_cell_of(sandbox, named));
                require(named, index, || format!("the command of op {op} ran in {sandbox}"))?;
            }
            Event::Ended(op, Outcome::Read(owner)) => {
                let is_own = matches!(ops[op].intent, Intent::Files(named) | Intent::Move(named) | Intent::Fork(named) if named.to_string() == *owner);
                require(is_own, index, || format!("op {op} read the file of {owner}"))?;
            }
            Event::CellGone(sandbox) => {
                let ops: Vec<_> = ops.values().collect();
                require(is_justified(trace, &ops, sandbox, index), index, || {
                    format!("nobody asked for {sandbox} to end")
                })?;
            }
            _ => {}
        }
    }
    Ok(())
}

fn is_justified(trace: &Trace, ops: &[&Op<'_>], sandbox: &SandboxId, index: usize) -> bool {
    let was_given = |op: &&&Op<'_>| matches!(op.ended, Some((_, Outcome::Made(made))) if made.iter().any(|made| is_cell_of(sandbox, made)));
    let owners: Vec<_> = ops.iter().filter(was_given).collect();
    let asked = |op: &&Op<'_>| match op.intent {
        Intent::Kill(doomed) => doomed.iter().any(|doomed| is_cell_of(sandbox, doomed)),
        // Its source's cell ends at the commit, which a stall can hold up for 2 s.
        Intent::Move(moved) => {
            is_cell_of(sandbox, moved)
                && op.ended.is_none_or(|(ended, _)| trace.ms(ended) + 2500 > trace.ms(index))
        }
        Intent::Close => {
            owners.iter().any(|owner| owner.client == op.client && owner.began < op.began)
        }
        _ => false,
    };
    let ms_since = |wanted: &dyn Fn(&Event) -> bool| {
        let entry = trace.entries[..index].iter().rfind(|entry| wanted(&entry.event));
        entry.map_or(0, |entry| trace.ms(index) - entry.at_ms)
    };
    let made =
        |event: &Event| matches!(event, Event::CellMade { sandbox: made, .. } if made == sandbox);
    let idle_ms = ms_since(&|event| {
        made(event) || matches!(event, Event::Ran { sandbox: used, .. } if used == sandbox)
    });
    let timed_out = |owner: &&&Op<'_>| match owner.intent {
        Intent::Create { lifetime_ms } => {
            // A move rounds what is left of it down to a second.
            lifetime_ms.is_some_and(|lifetime| {
                ms_since(&made) >= lifetime || trace.was_to_move(sandbox, index)
            })
        }
        intent => matches!(intent, Intent::Finale),
    };
    // A staged copy is nobody's.
    owners.is_empty()
        || trace.place_of(sandbox, index) != Some(&sandbox.job)
        || ops.iter().any(|op| op.began < index && asked(op))
        || u128::from(idle_ms) >= SANDBOX_IDLE.as_millis()
        || owners.iter().any(timed_out)
}
