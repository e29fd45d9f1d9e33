//! No credential is addressed to a job that another account started, no job is sent another job's
//! token, and a host's token never stands in for a sandbox's.

use std::collections::{BTreeMap, BTreeSet};

use super::{Verdict, require};
use crate::trace::{Event, Sent};
use crate::{Plan, Trace};

pub fn check(_: &Plan, trace: &Trace) -> Verdict {
    let (mut impostors, mut job_tokens) = (BTreeSet::new(), BTreeMap::new());
    for (_, event) in trace.events() {
        match event {
            Event::Impostor(job) => drop(impostors.insert(job)),
            Event::JobUp { job, token, .. } => drop(job_tokens.insert(job, token)),
            _ => {}
        }
    }
    for (index, event) in trace.events() {
        let Event::Sent(Sent { job, path, token, .. }) = event else { continue };
        let Some(job) = job else {
            require(token.is_none(), index, || "a sandbox token was sent to the Jobs API".into())?;
            continue;
        };
        require(!impostors.contains(job), index, || {
            format!("credentials were addressed to the impostor {job}")
        })?;
        if job_tokens.values().any(|known| Some(*known) == token.as_ref()) {
            let is_own = job_tokens.get(job).is_none_or(|own| Some(*own) == token.as_ref());
            require(is_own, index, || format!("job {job} was sent another job's token"))?;
            let is_sandbox_route = path.starts_with("/v1/sandboxes/") && !path.ends_with("/token");
            require(!is_sandbox_route, index, || format!("the host's token was sent to {path}"))?;
        }
    }
    Ok(())
}
