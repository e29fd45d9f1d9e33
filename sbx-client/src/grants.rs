//! Capabilities for others, and the keys that all capabilities are signed with.

use std::sync::Arc;

use futures_util::future::try_join_all;
use http::Method;
use sbx_protocol::capability::Access;
use sbx_protocol::health::feature;
use sbx_protocol::job_settings::label;
use sbx_protocol::limits::{CAPABILITY_LIFE, CLOCK_SKEW};
use sbx_protocol::query::Query;
use sbx_protocol::signing::Signer;
use sbx_protocol::token::Token;

use crate::client::Backend;
use crate::retry::Repeat;
use crate::server::Server;
use crate::{Error, Sandbox, locate};

/// One kind of access to the sandbox as it runs now, for 120 seconds.
#[derive(Debug, Clone)]
pub struct Grant {
    /// The sandbox's routes are below this.
    pub url: String,
    /// For `X-Sandbox-Token`.
    pub capability: Token,
    /// On the local backend: a bearer that gets as far as this job's proxy, and no further. On
    /// Hugging Face, the holder needs a token of their own that the proxy accepts.
    pub bearer: Option<Token>,
}

impl Sandbox {
    pub async fn grant(&self, access: Access) -> Result<Grant, Error> {
        let (entry, client) = (self.refreshed().await?, &self.server.client);
        let holder = u32::from_be_bytes(client.seams.random.bytes());
        let (capability, issued_ms) =
            entry.proof.mint(access, holder).ok_or(Error::MissingFeature(feature::CAPABILITIES))?;
        let until_ms = issued_ms.saturating_add((CAPABILITY_LIFE + CLOCK_SKEW).as_secs() * 1000);
        let bearer =
            sbx_protocol::local::proxy_bearer(&client.token(), &entry.server.job, until_ms);
        Ok(Grant {
            url: entry.server.url.clone() + &self.prefix(),
            capability,
            bearer: Some(bearer).filter(|_| client.backend == Backend::Local),
        })
    }

    /// Gives its job, or every host of its pool, the key of a new epoch, and returns that epoch. With
    /// `revoke`, what was signed before is refused from then on. Handles find the new key themselves.
    pub async fn rotate_key(&self, revoke: bool) -> Result<u32, Error> {
        self.server.require(feature::CAPABILITIES)?;
        let (own, client) = (self.refreshed().await?.server.clone(), &self.server.client);
        own.greet(Repeat::Harmless).await.map_err(|error| self.explain(error))?;
        let mut servers = vec![own.clone()];
        if let Some(pool) = &own.pool {
            for job in client
                .live_jobs(label::POOL, pool.as_str())
                .await?
                .iter()
                .filter(|job| job.id != own.job)
            {
                servers.extend(
                    locate::greeted(client, job)
                        .await?
                        .filter(|host| host.has(feature::CAPABILITIES)),
                );
            }
        }
        let epoch = servers
            .iter()
            .filter_map(|server| server.newest_epoch())
            .max()
            .map_or(0, |newest| newest.saturating_add(1));
        let key = Signer::derive(&client.token(), own.scope(), epoch).public();
        let query = Query::default().with("add", key).with_some("from", revoke.then_some(epoch));
        let give = async |server: &Arc<Server>| {
            locate::unless_ended(
                server
                    .call(Method::PUT, &format!("/v1/keys{query}"))
                    .repeated(Repeat::Harmless)
                    .send()
                    .await,
            )
        };
        try_join_all(servers.iter().map(&give).collect::<Vec<_>>()).await.map(|_| epoch)
    }
}
