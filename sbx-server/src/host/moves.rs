//! A host's part in moves. The source alone decides one, and the target only does as it is told.

use std::sync::Arc;

use http::StatusCode;
use sbx_io::lock;
use sbx_protocol::ids::MemberId;
use sbx_protocol::json::Invalid;
use sbx_protocol::moves::{Decision, Manifest, Move, MoveNote, Phase, Whereabouts};
use sbx_protocol::pool::CreateRequest;
use tokio::time::Instant;

use super::{Host, Member, Registry, tear_down};
use crate::activity::Busy;
use crate::error::ApiError;
use crate::life::moving;
use crate::sandbox::Sandbox;

/// A move that is over here, so that a late copy of one of its steps does nothing.
pub struct Ended {
    member: MemberId,
    transfer: Move,
    is_committed: bool,
    /// After a commit, the source stays up until the target has heard of it.
    slot: Option<Busy>,
}

fn refusal(message: impl ToString) -> ApiError {
    ApiError::new(StatusCode::CONFLICT, message)
}

impl Registry {
    /// The move with which it last left, unless it has come back since.
    pub(super) fn departure(&self, id: &MemberId) -> Option<&Move> {
        let last =
            self.ended_moves.iter().rfind(|ended| ended.member == *id && ended.is_committed)?;
        Some(&last.transfer).filter(|transfer| transfer.to != self.job)
    }

    fn ended(&self, transfer: &Move) -> Option<&Ended> {
        self.ended_moves.iter().rfind(|ended| ended.transfer == *transfer)
    }

    fn end(&mut self, id: &MemberId, transfer: Move, is_committed: bool, slot: Option<Busy>) {
        self.ended_moves.push(Ended { member: id.clone(), transfer, is_committed, slot });
    }

    fn in_phase(&self, id: &MemberId, phase: Phase, transfer: &Move) -> Option<Arc<Sandbox>> {
        let sandbox = &self.members.get(id)?.sandbox;
        (sandbox.life.phase() == (phase, Some(transfer.clone()))).then(|| sandbox.clone())
    }
}

impl Member {
    fn manifest(&self) -> Manifest {
        let left = |end: Instant| end.saturating_duration_since(Instant::now()).as_secs().max(1);
        let (sandbox, (last_process, keys)) = (&self.sandbox, self.sandbox.commands.export());
        Manifest {
            sandbox: sandbox.id.clone(),
            generation: sandbox.life.generation(),
            options: CreateRequest {
                network: sandbox.policy(),
                max_lifetime_secs: self.expires.map(left),
                ..self.options.clone()
            },
            created_at_ms: self.listed.created_at_ms,
            paused: sandbox.life.is_paused(),
            last_process,
            keys,
        }
    }
}

impl Host {
    pub fn manifest(&self, id: &MemberId) -> Result<Manifest, ApiError> {
        lock(&self.registry).members.get(id).map(Member::manifest).ok_or_else(ApiError::forbidden)
    }

    pub fn whereabouts(&self, id: &MemberId) -> Whereabouts {
        let registry = lock(&self.registry);
        let (member, departure) = (registry.members.get(id), registry.departure(id).cloned());
        let absent = (if departure.is_some() { Phase::Left } else { Phase::Unknown }, departure);
        let (phase, transfer) = member.map_or(absent, |member| member.sandbox.life.phase());
        Whereabouts { phase, member: member.map(|member| self.describe(member)), transfer }
    }

    pub fn moves(&self) -> Vec<MoveNote> {
        let registry = lock(&self.registry);
        let note = |member: &MemberId, transfer, pending| MoveNote {
            member: member.clone(),
            transfer,
            pending,
        };
        let open = registry
            .members
            .iter()
            .filter_map(|(id, member)| Some(note(id, member.sandbox.life.phase().1?, true)));
        let committed = registry.ended_moves.iter().filter(|ended| ended.is_committed);
        open.chain(
            committed
                .map(|ended| note(&ended.member, ended.transfer.clone(), ended.slot.is_some())),
        )
        .collect()
    }

    /// Once this has answered, the home stays as it is until the move is decided.
    pub async fn begin_move(
        self: &Arc<Self>,
        id: &MemberId,
        transfer: Move,
        may_kill: bool,
    ) -> Result<Manifest, ApiError> {
        let sandbox = self.get(id).ok_or_else(ApiError::forbidden)?;
        if (&transfer.from, &transfer.boot) != (&self.authority.job, &self.authority.boot)
            || transfer.to == transfer.from
        {
            return Err(
                Invalid::field("move", "expected one from this server to another job").into()
            );
        }
        match sandbox.life.phase() {
            _ if lock(&self.registry).ended(&transfer).is_some() => {
                return Err(refusal("that move was refused, or has been aborted"));
            }
            (Phase::Here, _) => sandbox.life.set_phase(Phase::Leaving, Some(&transfer)),
            (Phase::Leaving, Some(pending)) if pending == transfer => {}
            _ => return Err(moving()),
        }
        let (host, id) = (self.clone(), id.clone());
        let task = sbx_io::run_apart(async move {
            let stilled = host.still(&id, &sandbox, &transfer, may_kill).await;
            let registry = &mut *lock(&host.registry);
            if registry.in_phase(&id, Phase::Leaving, &transfer).is_none() {
                return Err(refusal("the move has been aborted"));
            }
            if stilled.is_err() {
                sandbox.life.set_phase(Phase::Here, None);
                registry.end(&id, transfer, false, None);
            }
            stilled.and(
                registry.members.get(&id).map(Member::manifest).ok_or_else(ApiError::forbidden),
            )
        });
        task.await.map_err(ApiError::internal)?
    }

    async fn still(
        &self,
        id: &MemberId,
        sandbox: &Sandbox,
        transfer: &Move,
        may_kill: bool,
    ) -> Result<(), ApiError> {
        sandbox.life.until_quiet().await;
        // Frozen, as a process that keeps forking could slip through the count.
        let _hold = sandbox.life.hold().await?;
        let running = sandbox.cell.stats().await.map_err(ApiError::internal)?.processes
            + u64::from(sandbox.commands.is_unpacking());
        let is_pending = lock(&self.registry).in_phase(id, Phase::Leaving, transfer).is_some();
        match running {
            1.. if !may_kill => Err(refusal(format!(
                "processes cannot move, and {running} are running; end them, or let the move do so"
            ))),
            1.. if is_pending => sandbox.cell.clear().await.map_err(ApiError::internal),
            _ => Ok(()),
        }
    }

    pub fn decision(&self, id: &MemberId, transfer: &Move) -> Decision {
        let registry = lock(&self.registry);
        match registry.ended(transfer) {
            _ if transfer.boot != self.authority.boot => Decision::Unknown,
            Some(ended) if ended.is_committed => Decision::Committed,
            None if registry.in_phase(id, Phase::Leaving, transfer).is_some() => Decision::Pending,
            _ => Decision::Aborted,
        }
    }

    /// The first decision stands. Either one starts a new generation.
    pub async fn decide(&self, id: &MemberId, transfer: Move, commits: bool) -> Decision {
        let departed = {
            let registry = &mut *lock(&self.registry);
            let leaving = registry.in_phase(id, Phase::Leaving, &transfer);
            let commits = commits && leaving.is_some();
            if let Some(sandbox) = leaving {
                sandbox.life.set_phase(if commits { Phase::Left } else { Phase::Here }, None);
                sandbox.life.next_generation();
            }
            let mut departed = if commits { registry.members.remove(id) } else { None };
            if registry.ended(&transfer).is_none() {
                registry.end(
                    id,
                    transfer.clone(),
                    commits,
                    departed.as_mut().and_then(|member| member.slot.take()),
                );
            }
            departed
        };
        tear_down(departed.into_iter().collect()).await;
        self.decision(id, &transfer)
    }

    pub fn release(&self, transfer: &Move) {
        lock(&self.registry)
            .ended_moves
            .iter_mut()
            .filter(|ended| ended.transfer == *transfer)
            .for_each(|ended| ended.slot = None);
    }

    /// Builds the copy, with an empty home. Without room, there is none afterwards.
    pub async fn stage(
        self: &Arc<Self>,
        id: &MemberId,
        transfer: Move,
        manifest: Manifest,
    ) -> Result<(), ApiError> {
        manifest.options.check()?;
        if manifest.sandbox.member.as_ref() != Some(id)
            || transfer.to != self.authority.job
            || manifest.options.count.is_some()
        {
            return Err(Invalid::field("move", "expected one of this sandbox to this job").into());
        }
        let (host, id) = (self.clone(), id.clone());
        let task = sbx_io::run_apart(async move {
            let _turn = host.keyed_create.lock().await;
            let outdated = {
                let registry = &mut *lock(&host.registry);
                let is_outdated = |member: &Member| {
                    member.is_staged() && member.sandbox.life.generation() < manifest.generation
                };
                if registry.ended(&transfer).is_some()
                    || registry.members.get(&id).is_some_and(|member| !is_outdated(member))
                {
                    return Ok(());
                }
                // The source has gone on to a later generation, so it never committed that one.
                registry.members.remove(&id)
            };
            tear_down(outdated.into_iter().collect()).await;
            let mut built = host.build_all(&manifest.options, Some(&manifest.sandbox)).await?;
            let Some(member) = built.first_mut() else { return Ok(()) };
            member.sandbox.life.take_over(manifest.generation, manifest.paused, &transfer);
            member.listed.created_at_ms = manifest.created_at_ms;
            let imported = member.sandbox.commands.import(manifest.last_process, &manifest.keys);
            match imported.is_some() && lock(&host.registry).ended(&transfer).is_none() {
                true => drop(host.register(built)),
                false => drop(tear_down(built).await),
            }
            imported.ok_or_else(|| Invalid::field("keys", "are damaged").into())
        });
        task.await.map_err(ApiError::internal)?
    }

    /// Its caller has heard the source's decision.
    pub async fn resolve_staged(&self, id: &MemberId, transfer: Move, activates: bool) {
        let discarded = {
            let registry = &mut *lock(&self.registry);
            let staged = registry.in_phase(id, Phase::Staged, &transfer);
            if registry.ended(&transfer).is_none() {
                registry.end(id, transfer, activates && staged.is_some(), None);
            }
            match staged {
                Some(sandbox) if activates => {
                    sandbox.life.set_phase(Phase::Here, None);
                    sandbox.life.next_generation();
                    drop(sandbox.activity.busy());
                    None
                }
                staged => staged.and_then(|_| registry.members.remove(id)),
            }
        };
        tear_down(discarded.into_iter().collect()).await;
    }
}
