//! A request that got a 429 is not repeated before the time that the 429 named.

use std::collections::BTreeMap;

use super::{Verdict, require};
use crate::trace::{Event, Sent};
use crate::{Plan, Trace};

pub fn check(_: &Plan, trace: &Trace) -> Verdict {
    // Only its key shows that one request repeats another.
    let (mut keys, mut not_before) = (BTreeMap::new(), BTreeMap::new());
    for (index, event) in trace.events() {
        match event {
            Event::Sent(Sent { request, key: Some(key), .. }) => {
                keys.insert(request, key);
                let early_ms =
                    not_before.get(key).map_or(0, |at: &u64| at.saturating_sub(trace.ms(index)));
                require(early_ms == 0, index, || {
                    format!("request #{request} came {early_ms} ms too early")
                })?;
            }
            Event::Answered { request, retry_after_ms: Some(wait), .. } => {
                not_before.extend(keys.get(request).map(|key| (*key, trace.ms(index) + wait)))
            }
            _ => {}
        }
    }
    Ok(())
}
