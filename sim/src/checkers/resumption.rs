//! A caller who keeps trying loses no output while its sandbox lives, and stays where it is.

use super::{Verdict, require};
use crate::plan::ABSENCE;
use crate::trace::{Event, Failure, Intent, Outcome};
use crate::{Plan, Trace};

pub fn check(_: &Plan, trace: &Trace) -> Verdict {
    let ops = trace.ops();
    for (index, event) in trace.events() {
        let Event::Ended(op, outcome) = event else { continue };
        let Intent::Run { sandbox, .. } = ops[op].intent else { continue };
        let was_refused = matches!(outcome, Outcome::Failed(Failure::OutputLost, text) if text.contains("no longer kept") || text.contains("away for too long"));
        // Less time than the server was told to wait, wherever in it the caller was away.
        let was_prompt =
            u128::from(trace.ms(index) - trace.ms(ops[op].began)) < ABSENCE.as_millis();
        require(
            !(was_refused
                && was_prompt
                && trace.is_alive(sandbox, index)
                && !trace.was_to_move(sandbox, index)),
            index,
            || format!("op {op} came back in time, and its output was gone"),
        )?;
    }
    Ok(())
}
