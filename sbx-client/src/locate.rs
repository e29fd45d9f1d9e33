//! Finding where a sandbox is now: by following its moves, or else by asking its whole pool.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::future::join_all;
use http::{Method, StatusCode};
use sbx_protocol::health::feature;
use sbx_protocol::ids::{JobId, MemberId, PoolId, SandboxId};
use sbx_protocol::job_settings::label;
use sbx_protocol::jobs::{Job, Stage};
use sbx_protocol::moves::{Decision, MoveNote, Phase, Whereabouts};
use sbx_protocol::pool::{MemberToken, NewMember};

use crate::moves::Steps;
use crate::proof::Proof;
use crate::retry::Repeat;
use crate::sandbox::is_host;
use crate::server::Server;
use crate::{Client, Error};

/// Hosts that it has left, and that still run.
const HOPS: usize = 256;

pub type Found = (Arc<Server>, Arc<Proof>);

/// `server` is where it was last known to be.
pub async fn from(server: &Arc<Server>, id: &SandboxId) -> Result<Found, Error> {
    let gone = || Error::SandboxGone(id.clone());
    let Some(member) = &id.member else {
        return match server.greet(Repeat::Harmless).await {
            Ok(_) => Ok((server.clone(), server.own_proof())),
            Err(Error::JobEnded(_)) => Err(gone()),
            Err(error) => Err(error),
        };
    };
    if !server.has(feature::MOVE) {
        return match server
            .call(Method::GET, &format!("/v1/sandboxes/{member}/token"))
            .parse()
            .await
        {
            Ok(MemberToken { token, .. }) => Ok((server.clone(), Proof::new(server, token, None))),
            Err(Error::JobEnded(_) | Error::Http { status: StatusCode::NOT_FOUND, .. }) => {
                Err(gone())
            }
            Err(error) => Err(error),
        };
    }
    if let Some(found) = follow(server.clone(), id, member).await? {
        return Ok(found);
    }
    let pool = server.pool.as_ref().ok_or_else(gone)?;
    // Nothing leaves a host that has ended. So one look at the pool serves all that it had.
    if server.is_known_to_have_ended() {
        let look = async || {
            Ok::<_, Error>(
                notes(&server.client, pool)
                    .await?
                    .into_iter()
                    .map(|(_, note)| note.member)
                    .collect::<BTreeSet<_>>(),
            )
        };
        server.moved_in_its_pool.get_or_try_init(look).await?.get(member).ok_or_else(gone)?;
    }
    in_pool(&server.client, pool, id).await
}

pub async fn in_pool(client: &Client, pool: &PoolId, id: &SandboxId) -> Result<Found, Error> {
    let (mut failure, mut asked) = (Error::SandboxGone(id.clone()), BTreeSet::new());
    for (host, MoveNote { member, .. }) in notes(client, pool).await? {
        if id.member.as_ref() == Some(&member) && asked.insert(host.job.clone()) {
            match follow(host, id, &member).await {
                Ok(Some(found)) => return Ok(found),
                Ok(None) => {}
                Err(error) => failure = error,
            }
        }
    }
    Err(failure)
}

/// Every move that a running host of the pool knows of.
pub async fn notes(client: &Client, pool: &PoolId) -> Result<Vec<(Arc<Server>, MoveNote)>, Error> {
    let ask = async |job: &Job| {
        let Some(host) = greeted(client, job).await?.filter(|host| host.has(feature::MOVE)) else {
            return Ok(Vec::new());
        };
        let notes: Option<Vec<MoveNote>> =
            unless_ended(host.call(Method::GET, "/v1/host/moves").parse().await)?;
        Ok::<Vec<_>, Error>(notes.into_iter().flatten().map(|note| (host.clone(), note)).collect())
    };
    let jobs = client.live_jobs(label::POOL, pool.as_str()).await?;
    let answers = join_all(jobs.iter().map(&ask).collect::<Vec<_>>()).await;
    Ok(answers.into_iter().collect::<Result<Vec<_>, _>>()?.concat())
}

/// `None` if it has ended, or is no host that we may use.
pub async fn host(client: &Client, job: &JobId) -> Result<Option<Arc<Server>>, Error> {
    let Some(job) = client.live_job(job).await? else { return Ok(None) };
    greeted(client, &job).await
}

pub async fn greeted(client: &Client, job: &Job) -> Result<Option<Arc<Server>>, Error> {
    let is_usable = job.status.stage == Stage::Running
        && is_host(job)
        && client.objection(job).await?.is_none();
    let Some(host) = is_usable.then(|| Server::of_job(client, job).ok()).flatten() else {
        return Ok(None);
    };
    match host.greet(Repeat::Harmless).await {
        Err(Error::NotTrusted { .. }) => Ok(None),
        greeted => Ok(unless_ended(greeted)?.map(|_| host)),
    }
}

pub fn unless_ended<T>(outcome: Result<T, Error>) -> Result<Option<T>, Error> {
    match outcome {
        Err(Error::JobEnded(_)) => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub async fn whereabouts(
    host: &Arc<Server>,
    member: &MemberId,
) -> Result<Option<Whereabouts>, Error> {
    unless_ended(host.call(Method::GET, &format!("/v1/host/sandboxes/{member}")).parse().await)
}

/// Finishes a move that it finds committed, as nothing can use the sandbox until then.
async fn follow(
    mut at: Arc<Server>,
    id: &SandboxId,
    member: &MemberId,
) -> Result<Option<Found>, Error> {
    let mut committed = None;
    for _ in 0..HOPS {
        let Some(Whereabouts { phase, member: found, transfer }) = whereabouts(&at, member).await?
        else {
            return Ok(None);
        };
        let next = match (phase, found, transfer) {
            (Phase::Here | Phase::Leaving, Some(NewMember { info, token, route }), _) => {
                let is_it = *info.origin.as_ref().unwrap_or(&at.job) == id.job;
                return Ok(is_it.then(|| (at.clone(), Proof::new(&at, token, route))));
            }
            (Phase::Left, _, Some(transfer)) => {
                host(&at.client, &committed.insert(transfer).to).await?
            }
            (Phase::Staged, _, Some(transfer)) => {
                let steps = Steps {
                    member,
                    source: host(&at.client, &transfer.from).await?,
                    target: Some(at.clone()),
                    transfer,
                };
                let is_committed = committed.as_ref() == Some(&steps.transfer);
                match if is_committed {
                    Decision::Committed
                } else {
                    steps.ask_source("inquire").await?
                } {
                    Decision::Unknown => {
                        return Err(Error::Moving(format!(
                            "the source of {id}'s move ended before it had told anyone its decision"
                        )));
                    }
                    Decision::Pending => steps.source,
                    decision => {
                        steps.carry_out(decision).await?;
                        Some(at.clone())
                    }
                }
            }
            _ => None,
        };
        let Some(next) = next else { return Ok(None) };
        at = next;
    }
    Err(Error::Moving(format!("{id} keeps moving")))
}
