//! A stream ends with the execution that it was opened under.

use std::collections::BTreeMap;

use super::{Verdict, require};
use crate::trace::Event;
use crate::{Plan, Trace};

/// What had left the server by then is still passed on.
const SLACK_MS: u64 = 200;

pub fn check(_: &Plan, trace: &Trace) -> Verdict {
    let mut installed = BTreeMap::<_, Vec<_>>::new();
    for (index, event) in trace.events() {
        match event {
            Event::Installed(new) => installed
                .entry((&new.sandbox, &new.boot))
                .or_default()
                .push((new.generation, trace.ms(index))),
            Event::Streamed(from) => {
                let mut later = installed.get(&(&from.sandbox, &from.boot)).into_iter().flatten();
                let is_over = later.any(|(generation, at)| {
                    *generation > from.generation && at + SLACK_MS < trace.ms(index)
                });
                require(!is_over, index, || {
                    format!("a stream of generation {} outlived it", from.generation)
                })?;
            }
            _ => {}
        }
    }
    Ok(())
}
