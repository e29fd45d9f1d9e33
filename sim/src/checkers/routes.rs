//! A handle sends only capabilities to its sandbox, and never goes back to an older route.

use std::collections::BTreeMap;

use sbx_protocol::capability::Claims;

use super::{Verdict, require};
use crate::trace::{Event, Sent};
use crate::{Plan, Trace};

pub fn check(_: &Plan, trace: &Trace) -> Verdict {
    let mut newest = BTreeMap::new();
    for (index, event) in trace.events() {
        let Event::Sent(Sent { path, token: Some(token), .. }) = event else { continue };
        let Some(Claims { identity, holder, .. }) = Claims::unverified(token) else {
            let is_the_jobs = ["/health", "/v1/keys", "/v1/sandboxes"].contains(&&**path)
                || path.starts_with("/v1/host/");
            require(is_the_jobs, index, || format!("a reusable token was sent to {path}"))?;
            continue;
        };
        let known = newest.entry((identity.sandbox, identity.boot, holder)).or_insert(0);
        require(*known <= identity.generation, index, || {
            format!("a handle went back from generation {known} to {}", identity.generation)
        })?;
        *known = identity.generation;
    }
    Ok(())
}
