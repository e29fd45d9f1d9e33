//! Finding another host for a sandbox, and emptying a host.

use std::sync::Arc;

use http::Method;
use sbx_io::lock;
use sbx_protocol::health::feature;
use sbx_protocol::ids::{JobId, SandboxId};
use sbx_protocol::pool::ListedMember;

use super::survey::Answers;
use super::{Host, SandboxPool};
use crate::retry::Repeat;
use crate::server::Server;
use crate::{Client, Error, MoveOptions, Sandbox, locate, moves};

/// What became of a host's sandboxes.
#[derive(Debug, Default)]
#[must_use = "sandboxes in `failed` are still on the host"]
pub struct Drained {
    /// With the host that each is on now.
    pub moved: Vec<(SandboxId, JobId)>,
    pub failed: Vec<(SandboxId, Error)>,
}

impl SandboxPool {
    pub(crate) async fn host_besides(&self, other: &JobId) -> Result<Arc<Server>, Error> {
        let (pool, _turn) = (&self.0, self.0.turn.lock().await);
        let with_room = || {
            lock(&pool.hosts)
                .iter()
                .find(|host| host.free() > 0 && host.server.job != *other)
                .map(|host| host.server.clone())
        };
        pool.survey(Answers::new()).await?;
        if let Some(host) = with_room() {
            return Ok(host);
        }
        pool.boot(1).await?;
        if !lock(&pool.hosts).iter().any(Host::is_pending) {
            return Err(Error::PoolFull {
                pool: pool.id.clone(),
                max_hosts: pool.options()?.max_hosts.unwrap_or(0),
            });
        }
        let (answers, failure) = pool.await_pending(Some(pool.client.timing.boot_grace)).await;
        pool.survey(answers).await?;
        with_room().ok_or(failure.unwrap_or(Error::PoolBusy(pool.id.clone())))
    }

    /// Does for every interrupted move in the pool what [`Sandbox::settle_move`] does. Returns how many.
    pub async fn settle_moves(&self) -> Result<usize, Error> {
        moves::settle_all(&self.0.client, &self.0.id, |_, _| true).await
    }

    /// Retires `host`, and moves its sandboxes to others. It exits once it is empty.
    pub async fn drain(
        client: &Client,
        host: &JobId,
        kill_processes: bool,
    ) -> Result<Drained, Error> {
        let no_host = || Error::Invalid(format!("{host} is no running host of a pool"));
        let server = locate::host(client, host).await?.ok_or_else(no_host)?;
        server.require(feature::MOVE)?;
        let pool = server.pool.as_ref().ok_or_else(no_host)?;
        server.call(Method::POST, "/v1/host/retire").repeated(Repeat::Harmless).send().await?;
        moves::settle_all(client, pool, |_, transfer| {
            [&transfer.from, &transfer.to].contains(&host)
        })
        .await?;

        let members: Option<Vec<ListedMember>> =
            locate::unless_ended(server.call(Method::GET, "/v1/sandboxes").parse().await)?;
        let (mut drained, mut last) = (Drained::default(), None);
        for ListedMember { info, .. } in members.into_iter().flatten() {
            let id = SandboxId { job: info.origin.unwrap_or(host.clone()), member: Some(info.id) };
            let moved = async {
                let sandbox = Sandbox::find(&server, &id).await?;
                // Looking at the whole pool for each one would use up the Jobs API's rate limit.
                match sandbox.move_to(MoveOptions { to: last.clone(), kill_processes }).await {
                    Err(Error::Moving(_)) if last.is_some() => {
                        sandbox.move_to(MoveOptions { to: None, kill_processes }).await
                    }
                    moved => moved,
                }
            };
            match moved.await {
                Ok(to) => drained.moved.push((id, last.insert(to).clone())),
                Err(Error::SandboxGone(_)) => {}
                Err(error) => drained.failed.push((id, error)),
            }
        }
        Ok(drained)
    }
}
