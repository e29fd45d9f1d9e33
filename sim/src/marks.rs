//! Rare states. A batch of seeds that never reaches one has not tested it.

use std::collections::{BTreeMap, BTreeSet};

use sbx_client::LogEvent;

use crate::trace::{Event, Failure, Intent, Outcome, Trace};

macro_rules! marks {
    ($($mark:ident),+ $(,)?) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Mark { $($mark),+ }

        pub const ALL: &[Mark] = &[$(Mark::$mark),+];
    };
}

marks!(
    CacheWritersContended,
    CachedHostDead,
    CachedHostFull,
    CachedHostReplaced,
    ClockCorrected,
    CloseCancelledHost,
    CloseCouldNotEndHost,
    CloseRetiredHostInUse,
    CommandReplayed,
    ConnectedWithEarlierToken,
    CreateDuringClose,
    CreateDuringDelete,
    CreateDuringEviction,
    CreateDuringHostExit,
    CreateFromCacheAlone,
    CreateOnRetiredHost,
    CreateReplayed,
    DeleteDuringCommand,
    DuplicateJob,
    GapReported,
    HostTurnedCreateAway,
    InputSentAgain,
    KeyCorrected,
    KeyFoundItsSandbox,
    MoveDiscarded,
    MoveLeftUndecided,
    MoveSettledByAnother,
    Moved,
    OutcomeUnknown,
    OutputLost,
    OutputResumedMidStream,
    PoolFull,
    RefusedWhileMoving,
    RestartRefusedRequest,
    RouteRefused,
    SurplusHostRetiredInUse,
    UpstreamConnectionShared,
);

/// Those that were recorded as they happened, and those that show in the order of events.
pub fn reached(trace: &Trace) -> BTreeSet<Mark> {
    let mut marks: BTreeSet<Mark> = trace
        .events()
        .filter_map(|(_, event)| if let Event::Mark(mark) = event { Some(*mark) } else { None })
        .collect();
    let (ops, mut open) = (trace.ops(), BTreeMap::new());
    let (mut jobs_by_token, mut handed) = (BTreeMap::new(), BTreeSet::new());
    for (index, event) in trace.events() {
        let any_open =
            |wanted: &dyn Fn(&Intent) -> bool| open.values().any(|intent: &&Intent| wanted(intent));
        let creating = any_open(&|intent| matches!(intent, Intent::Create { .. }));
        let mut mark_if = |mark, condition: bool| marks.extend(condition.then_some(mark));
        match event {
            Event::Began(op, intent) => {
                mark_if(Mark::CreateDuringClose, creating && matches!(intent, Intent::Close));
                open.insert(*op, intent);
            }
            Event::Ended(op, outcome) => {
                open.remove(op);
                let failed =
                    |wanted| matches!(outcome, Outcome::Failed(failure, _) if *failure == wanted);
                mark_if(Mark::OutcomeUnknown, failed(Failure::Unknown));
                mark_if(Mark::OutputLost, failed(Failure::OutputLost));
                mark_if(Mark::PoolFull, failed(Failure::Full));
                let is_gap = |event| matches!(event, &LogEvent::Gap(_));
                mark_if(
                    Mark::GapReported,
                    matches!(outcome, Outcome::Followed(events) if events.iter().any(is_gap)),
                );
                if let Outcome::Made(sandboxes) = outcome {
                    mark_if(
                        Mark::KeyFoundItsSandbox,
                        sandboxes.iter().any(|sandbox| !handed.insert(sandbox)),
                    );
                }
            }
            Event::CellGone(gone) => {
                let is_killed = any_open(&|intent| {
                    matches!(intent, Intent::Kill(all) if all.contains(gone))
                        || matches!(intent, Intent::Close)
                });
                mark_if(
                    if is_killed { Mark::CreateDuringDelete } else { Mark::CreateDuringEviction },
                    creating && gone.member.is_some(),
                );
                let is_running = any_open(
                    &|intent| matches!(intent, Intent::Run { sandbox, .. } if sandbox == gone),
                );
                mark_if(Mark::DeleteDuringCommand, is_killed && is_running);
            }
            Event::JobDown(_) => mark_if(Mark::CreateDuringHostExit, creating),
            Event::JobUp { job, token, .. } => mark_if(
                Mark::DuplicateJob,
                token != crate::faults::IMPOSTOR_SECRET
                    && *jobs_by_token.entry(token).or_insert(job) != job,
            ),
            Event::Answered { status, .. } => {
                mark_if(Mark::RestartRefusedRequest, *status == Some(412))
            }
            Event::Retired(job) if !any_open(&|intent| matches!(intent, Intent::Close)) => {
                let in_use = handed
                    .iter()
                    .any(|sandbox| sandbox.job == *job && trace.is_alive(sandbox, index));
                mark_if(Mark::SurplusHostRetiredInUse, in_use);
            }
            _ => {}
        }
    }
    marks.extend(
        ops.values()
            .filter(|op| matches!(op.intent, Intent::Other(FROM_CACHE)))
            .flat_map(|op| of_cached_start(trace, op)),
    );
    marks
}

/// The operation in which a fresh client connects to the pool and makes one sandbox.
pub const FROM_CACHE: &str = "connect and create";

fn of_cached_start(trace: &Trace, op: &crate::trace::Op<'_>) -> Vec<Mark> {
    let Some((ended, outcome)) = op.ended else { return Vec::new() };
    let own = trace.entries[op.began..ended].iter().filter(|entry| entry.lane == op.client);
    let sent: Vec<_> = own
        .filter_map(|entry| if let Event::Sent(sent) = &entry.event { Some(sent) } else { None })
        .collect();
    // Without the cache, the first request would go to the Jobs API.
    let Some(cached) = sent.first().and_then(|first| first.job.as_ref()) else { return Vec::new() };
    let was_down = trace.entries[..op.began]
        .iter()
        .any(|entry| matches!(&entry.event, Event::JobDown(job) if job == cached));
    let elsewhere = matches!(outcome, Outcome::Made(made) if made[0].job != *cached);
    let conditions = [
        (Mark::CreateFromCacheAlone, sent.len() == 1 && matches!(outcome, Outcome::Made(_))),
        (Mark::CachedHostDead, was_down),
        (Mark::CachedHostReplaced, was_down && elsewhere),
        (Mark::CachedHostFull, !was_down && elsewhere),
    ];
    conditions.into_iter().filter_map(|(mark, holds)| holds.then_some(mark)).collect()
}
