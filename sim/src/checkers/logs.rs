//! A follower gets each byte in its place, or a gap of just the size that it missed.

use sbx_client::LogEvent;

use super::{Verdict, require};
use crate::trace::{Intent, Outcome};
use crate::{Plan, Trace};

pub fn check(_: &Plan, trace: &Trace) -> Verdict {
    for op in trace.ops().values() {
        if let (Intent::Follow(written), Some((ended, Outcome::Followed(events)))) =
            (op.intent, op.ended)
        {
            let rest = events.iter().try_fold(&written[..], |rest, event| match event {
                LogEvent::Stdout(bytes) => rest.strip_prefix(&bytes[..]),
                LogEvent::Gap(bytes) => rest.get(usize::try_from(*bytes).ok()?..),
                LogEvent::Exit(exit) => (rest.is_empty() || !exit.success()).then_some(rest),
                LogEvent::Stderr(_) => None,
            });
            let is_right = rest.is_some() && matches!(events.last(), Some(LogEvent::Exit(_)));
            require(is_right, ended, || format!("op {} was not shown what was written", op.id))?;
        }
    }
    Ok(())
}
