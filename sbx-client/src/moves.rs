//! Moving a pooled sandbox: freeze, stage, commit at the source, activate.

use std::sync::Arc;

use http::Method;
use sbx_protocol::capability::Access;
use sbx_protocol::health::feature;
use sbx_protocol::ids::{JobId, MemberId, MoveId, SandboxId};
use sbx_protocol::job_settings::label;
use sbx_protocol::moves::{Decided, Decision, Manifest, Move, Phase, Whereabouts};

use crate::call::Call;
use crate::locate::{self, unless_ended};
use crate::proof::Proof;
use crate::retry::Repeat;
use crate::server::Server;
use crate::{Client, Error, Sandbox, SandboxPool};

#[derive(Debug, Clone, Default)]
pub struct MoveOptions {
    /// By default the oldest other host with room, or else a new one.
    pub to: Option<JobId>,
    /// Processes cannot move. Without this, a sandbox that has any is not moved.
    pub kill_processes: bool,
}

/// The requests of one move. Each may be repeated, by anyone. A host that has ended is `None`.
pub(crate) struct Steps<'a> {
    pub member: &'a MemberId,
    pub transfer: Move,
    pub source: Option<Arc<Server>>,
    pub target: Option<Arc<Server>>,
}

impl<'a> Steps<'a> {
    async fn of(client: &Client, member: &'a MemberId, transfer: Move) -> Result<Self, Error> {
        let (source, target) = tokio::try_join!(biased; locate::host(client, &transfer.from),
            locate::host(client, &transfer.to)
        )?;
        Ok(Self { member, transfer, source, target })
    }

    fn call(&self, host: &Arc<Server>, step: &str) -> Call {
        host.call(
            Method::POST,
            &format!("/v1/host/sandboxes/{}/{step}?move={}", self.member, self.transfer),
        )
        .repeated(Repeat::Harmless)
    }

    async fn tell(&self, host: Option<&Arc<Server>>, step: &str) -> Result<(), Error> {
        let Some(host) = host else { return Ok(()) };
        unless_ended(self.call(host, step).send().await).map(drop)
    }

    pub async fn ask_source(&self, step: &str) -> Result<Decision, Error> {
        let Some(source) = &self.source else { return Ok(Decision::Unknown) };
        Ok(unless_ended(self.call(source, step).parse().await)?
            .map_or(Decision::Unknown, |Decided { decision }| decision))
    }

    pub async fn carry_out(&self, decision: Decision) -> Result<(), Error> {
        if decision != Decision::Committed {
            return self.tell(self.target.as_ref(), "discard").await;
        }
        self.tell(self.target.as_ref(), "activate").await?;
        self.tell(self.source.as_ref(), "release").await
    }

    /// Finishes it if it has been committed, and aborts it if not.
    async fn settle(&self) -> Result<(), Error> {
        self.carry_out(self.ask_source("abort").await?).await
    }

    /// A handle on the execution that is in this move at `host`, and on no other.
    fn pinned(&self, id: &SandboxId, host: &Arc<Server>, found: Whereabouts) -> Option<Sandbox> {
        let new = found.member.filter(|_| found.transfer.as_ref() == Some(&self.transfer))?;
        Some(Sandbox::at(id.clone(), host.clone(), Proof::new(host, new.token, new.route), true))
    }
}

impl Sandbox {
    /// Carries the sandbox to another host of its pool, and returns that. Its id and its home's path
    /// stay. An earlier move that was interrupted is settled first.
    ///
    /// If this is dropped, the sandbox may stay frozen until [`Self::settle_move`] or the next move.
    pub async fn move_to(&self, options: MoveOptions) -> Result<JobId, Error> {
        let (member, pool) = self.in_pool(feature::MOVE)?;
        let client = &self.server.client;
        let mut source = self.refreshed().await?;
        if let Some(Whereabouts { phase: Phase::Leaving, transfer: Some(transfer), .. }) =
            locate::whereabouts(&source.server, member).await?
        {
            Steps::of(client, member, transfer).await?.settle().await?;
            source = self.refreshed().await?;
        }
        let from = source.proof.identity().ok_or(Error::MissingFeature(feature::CAPABILITIES))?;
        let target = match options.to {
            Some(job) if job == from.job => return Ok(job),
            Some(job) => {
                let host = locate::host(client, &job)
                    .await?
                    .filter(|host| host.pool.as_ref() == Some(pool));
                host.ok_or_else(|| {
                    Error::Invalid(format!("{job} is no running host of pool {pool}"))
                })?
            }
            None => SandboxPool::connect(client, pool).await?.host_besides(&from.job).await?,
        };
        target.require(feature::MOVE)?;
        let id = MoveId::from_random(client.seams.random.bytes());
        let transfer =
            Move { id, from: from.job.clone(), boot: from.boot.clone(), to: target.job.clone() };
        let steps = Steps {
            member,
            transfer,
            source: Some(source.server.clone()),
            target: Some(target.clone()),
        };
        let undecided = |error| Error::OutcomeUnknown(Box::new(error));

        if let Err(error) =
            self.stage(&steps, &source.server, &target, options.kill_processes).await
        {
            return Err(if steps.settle().await.is_ok() { error } else { undecided(error) });
        }
        let decision = steps.ask_source("commit").await.map_err(undecided)?;
        if decision == Decision::Unknown {
            return Err(undecided(Error::JobEnded(steps.transfer.from)));
        }
        steps.carry_out(decision).await.map_err(undecided)?;
        if decision != Decision::Committed {
            return Err(Error::Moving(
                "someone else aborted the move, or ended the sandbox".into(),
            ));
        }
        let (server, proof) = locate::from(&target, self.id()).await?;
        self.router.advance(&self.router.entry(), server, proof);
        Ok(target.job.clone())
    }

    async fn stage(
        &self,
        steps: &Steps<'_>,
        source: &Arc<Server>,
        target: &Arc<Server>,
        kills: bool,
    ) -> Result<(), Error> {
        let begin = self.call(
            Access::Manage,
            Method::POST,
            &format!("/move?move={}&kill={kills}", steps.transfer),
        );
        let manifest: Manifest = self.parse(begin.repeated(Repeat::Harmless)).await?;
        let stage =
            steps.call(target, "stage").json(&manifest).until_restart(target.greeting().boot);
        let stage = async { unless_ended(stage.parse().await) };
        let (staged, leaving) =
            tokio::try_join!(biased; stage, locate::whereabouts(source, steps.member))?;
        let full =
            || Error::Moving(format!("host {} has no room, is retired or has ended", target.job));
        let to =
            staged.and_then(|found| steps.pinned(self.id(), target, found)).ok_or_else(full)?;
        let from = leaving.and_then(|found| steps.pinned(self.id(), source, found));
        let from = from
            .ok_or_else(|| Error::Moving("the move was aborted, or its source has ended".into()))?;
        // Their errors are not the sandbox's: that the copy is gone does not mean that it is.
        let copied = to.fill_home(async |sink| from.files().pack(".", sink).await.map(drop)).await;
        copied.map_err(|error| match error.cause() {
            Error::SandboxGone(_) | Error::StaleRoute => {
                Error::Moving("the move was aborted, or one of its hosts has ended".into())
            }
            _ => Error::Moving(format!("its home could not be copied: {error}")),
        })
    }

    /// Finishes an interrupted move of the sandbox if its source has committed it, and else aborts it.
    /// If the source is gone and nobody knows, the copy is discarded. Returns whether there was one.
    pub async fn settle_move(client: &Client, id: &SandboxId) -> Result<bool, Error> {
        let job = client.inspect_job(&id.job, Repeat::Harmless).await?;
        let pool = job
            .as_ref()
            .and_then(|job| job.label(label::POOL)?.parse().ok())
            .filter(|_| id.member.is_some());
        let pool = pool.ok_or_else(|| Error::SandboxGone(id.clone()))?;
        Ok(settle_all(client, &pool, |member, _| Some(member) == id.member.as_ref()).await? > 0)
    }
}

pub(crate) async fn settle_all(
    client: &Client,
    pool: &sbx_protocol::ids::PoolId,
    is_wanted: impl Fn(&MemberId, &Move) -> bool,
) -> Result<usize, Error> {
    let mut settled = Vec::new();
    for (_, note) in locate::notes(client, pool).await? {
        if note.pending
            && is_wanted(&note.member, &note.transfer)
            && !settled.contains(&note.transfer)
        {
            Steps::of(client, &note.member, note.transfer.clone()).await?.settle().await?;
            settled.push(note.transfer);
        }
    }
    Ok(settled.len())
}
