//! Pausing, resuming and forking.

use std::num::NonZeroU32;

use http::Method;
use sbx_protocol::capability::Access;
use sbx_protocol::exec::Builtin;
use sbx_protocol::health::feature;
use sbx_protocol::identity::Wakefulness;
use sbx_protocol::job_settings::label;
use sbx_protocol::moves::Manifest;
use sbx_protocol::pool::CreateResponse;
use tokio::io::{AsyncWrite, DuplexStream};

use crate::proof::Proof;
use crate::retry::Repeat;
use crate::tool::Tool;
use crate::trees::pour;
use crate::{Command, Error, Sandbox, SandboxPool};

impl Sandbox {
    /// Freezes every process. Its files can still be used, and it does not idle out.
    pub async fn pause(&self) -> Result<(), Error> {
        self.wake("/pause").await
    }

    /// Continues the processes, in a new generation. One that is not paused stays as it is.
    pub async fn resume(&self) -> Result<(), Error> {
        self.wake("/resume").await
    }

    async fn wake(&self, route: &str) -> Result<(), Error> {
        self.server.require(feature::PAUSE)?;
        let call = self.call(Access::Manage, Method::POST, route).repeated(Repeat::Harmless);
        let Wakefulness { route, .. } =
            call.parse_by_ref().await.map_err(|error| self.explain(error))?;
        if let Some(used) = call
            .route_used()
            .filter(|used| route.as_ref().map(|route| &route.identity) != used.proof.identity())
        {
            self.router.advance(
                &used,
                used.server.clone(),
                Proof::new(&used.server, used.proof.token.clone(), route),
            );
        }
        Ok(())
    }

    /// `count` new sandboxes of its pool, each with its files as they were at one moment, its
    /// environment, its limits and its policy. On an error, those that were made are killed.
    pub async fn fork(&self, count: u32) -> Result<Vec<Self>, Error> {
        self.in_pool(feature::FORK)?;
        let mut made: Vec<Self> = Vec::new();
        while let Some(missing) =
            NonZeroU32::new(count.saturating_sub(u32::try_from(made.len()).unwrap_or(count)))
        {
            // A fork has not changed since that moment, and its parent may have.
            match made.last().unwrap_or(self).fork_once(missing).await {
                Ok(forks) => made.extend(forks),
                Err(error) => return (Self::kill_all(&made).await, Err(error)).1,
            }
        }
        Ok(made)
    }

    /// As many as fit on its host, or else one elsewhere.
    async fn fork_once(&self, count: NonZeroU32) -> Result<Vec<Self>, Error> {
        let call = self.call(
            Access::Manage,
            Method::POST,
            &format!("/fork?count={}", count.get().min(sbx_protocol::limits::CAPACITY)),
        );
        let call = call.keyed(None);
        let CreateResponse { sandboxes, .. } =
            call.parse_by_ref().await.map_err(|error| self.explain(error))?;
        if let Some(host) = call.server().filter(|_| !sandboxes.is_empty()) {
            return Ok(sandboxes.into_iter().map(|new| Self::made_on(&host, new)).collect());
        }
        let (mut options, (_, pool)) =
            (self.manifest().await?.options, self.in_pool(feature::FORK)?);
        options.labels.remove(label::KEY);
        let forks =
            SandboxPool::connect(&self.server.client, pool).await?.make(&options, 1).await?;
        for fork in &forks {
            if let Err(error) = fork.fill_home(async |sink| self.pack_frozen(sink).await).await {
                return (fork.kill().await, Err(error)).1;
            }
        }
        Ok(forks)
    }

    pub(crate) async fn manifest(&self) -> Result<Manifest, Error> {
        self.parse(self.call(Access::Manage, Method::GET, "/manifest")).await
    }

    pub(crate) async fn pack_frozen(&self, sink: impl AsyncWrite + Unpin) -> Result<(), Error> {
        pour(Tool::of(self.start(Command::builtin(Builtin::Snapshot)).await?), sink).await.map(drop)
    }

    /// With the archive that `pack` writes.
    pub(crate) async fn fill_home(
        &self,
        pack: impl AsyncFnOnce(DuplexStream) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (sink, source) = tokio::io::duplex(1 << 20);
        match tokio::join!(biased; pack(sink), self.files().unpack(".", source)) {
            (Err(Error::Io(_)) | Ok(()), unpacked @ Err(_)) => unpacked,
            (packed, _) => packed,
        }
    }
}
