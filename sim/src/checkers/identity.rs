//! No operation is served by an execution other than the one that it named, nor with a capability
//! that has expired or whose key was revoked.

use std::collections::{BTreeMap, BTreeSet};

use super::{Verdict, require};
use crate::trace::{Event, Served};
use crate::{Plan, Trace};

/// With 200 ms for the way from the hub.
const AGES_MS: std::ops::RangeInclusive<i128> = -15_200..=135_200;

pub fn check(_: &Plan, trace: &Trace) -> Verdict {
    // With the index from which each has been known.
    let (mut generations, mut revocations) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    let (mut boots, mut restarts) = (BTreeMap::new(), BTreeSet::new());
    for (index, event) in trace.events() {
        let newest = match event {
            Event::Installed(identity) => identity,
            Event::Served(served) => &served.claims.identity,
            Event::OldestKey(job, epoch) => {
                revocations.push((job, *epoch, index));
                continue;
            }
            Event::JobUp { job, .. } => {
                restarts.insert((job, index));
                continue;
            }
            _ => continue,
        };
        // A dedicated sandbox counts anew after a restart.
        let known = generations
            .entry((&newest.sandbox, newest.sandbox.member.is_none().then_some(&newest.boot)))
            .or_default();
        if let Event::Served(served) = event {
            let Served { claims, by, delivered, server_ms } = &**served;
            let wrong = |what: &str| format!("{by} served a capability {what}");
            let restarted_since = |since: usize| {
                restarts.range((by, since)..(by, since.max(*delivered))).next().is_some()
            };
            require(newest.job == *by, index, || wrong("for another job"))?;
            require(!restarted_since(*boots.entry(&newest.boot).or_insert(index)), index, || {
                wrong("for its earlier run")
            })?;
            let is_outdated = known
                .iter()
                .any(|(generation, since)| *generation > newest.generation && since < delivered);
            require(!is_outdated, index, || {
                wrong(&format!("for generation {}, after a later one", newest.generation))
            })?;
            let is_current =
                |now: &u64| AGES_MS.contains(&(i128::from(*now) - i128::from(claims.issued_ms)));
            require(server_ms.iter().any(is_current), index, || wrong("outside its time"))?;
            // A restart brings back the keys that the job was started with.
            let is_revoked = |(job, oldest, since): &(_, u32, usize)| {
                *job == by
                    && *oldest > claims.epoch
                    && since < delivered
                    && restarts.range((by, 0)..(by, index)).count() == 1
            };
            require(!revocations.iter().any(is_revoked), index, || wrong("of a revoked key"))?;
        }
        if known.iter().all(|(generation, _)| *generation < newest.generation) {
            known.push((newest.generation, index));
        }
    }
    Ok(())
}
