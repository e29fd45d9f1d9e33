//! A command reads what was sent, each byte once and in order, and all of it if it is said to have
//! succeeded.

use std::collections::BTreeMap;

use super::{Verdict, require};
use crate::trace::{Event, Intent, Outcome};
use crate::{Plan, Trace};

pub fn check(_: &Plan, trace: &Trace) -> Verdict {
    let ops = trace.ops();
    let sent = |op| match ops.get(op).map(|op| op.intent) {
        Some(Intent::Run { stdin, .. }) => &stdin[..],
        _ => &[],
    };
    let mut unread = BTreeMap::new();
    for (index, event) in trace.events() {
        match event {
            Event::Fed { op, bytes } => {
                let rest = unread.entry(op).or_insert_with(|| sent(op));
                let wrong = || (index, format!("the command of op {op} read what was not next"));
                *rest = rest.strip_prefix(&bytes[..]).ok_or_else(wrong)?;
            }
            Event::Ended(op, Outcome::Exited { success: true, .. }) => {
                let missed = unread.get(op).unwrap_or(&sent(op)).len();
                require(missed == 0, index, || {
                    format!("the command of op {op} missed {missed} bytes")
                })?;
            }
            _ => {}
        }
    }
    Ok(())
}
