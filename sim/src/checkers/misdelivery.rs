//! A request that reaches the wrong job has no effect there.

use super::{Verdict, require};
use crate::trace::Event;
use crate::{Plan, Trace};

pub fn check(_: &Plan, trace: &Trace) -> Verdict {
    trace.events().try_for_each(|(index, event)| match event {
        // The others are the proxy's own: the job ended, or the bearer was rotated.
        Event::Misdelivered { status } => {
            require(matches!(status, 421 | 401 | 502 | 503), index, || {
                format!("the wrong job answered {status}")
            })
        }
        _ => Ok(()),
    })
}
