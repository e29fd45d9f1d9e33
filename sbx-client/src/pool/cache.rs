//! The pool cache: which hosts to try first, so that a new process creates with one request.
//!
//! It is only a hint. Anything wrong with a file makes it a miss, and the next save replaces it.

use std::sync::Arc;
use std::time::Duration;

use sbx_io::{lock, planted};
use sbx_protocol::ids::{BootId, JobId, Nonce};
use sbx_protocol::jobs::Timestamp;
use sbx_protocol::json;
use sbx_protocol::token::{Token, hex_digest};
use serde::{Deserialize, Serialize};

use super::Pool;
use super::hosts::{Host, State};
use crate::adoption::has_shape;
use crate::server::{Greeting, Server};
use crate::{Adoption, CacheStore};

/// After this long, the Jobs API must show a host again before it is sent anything.
const FRESH: Duration = Duration::from_secs(15 * 60);
/// No context of the stock client, which is plain hex, begins with this.
pub const CONTEXT_PREFIX: &str = "sbx-";

#[derive(Serialize, Deserialize)]
struct File {
    hosts: Vec<Entry>,
    mac: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    job: JobId,
    url: String,
    nonce: Nonce,
    /// Tells which of the caller's tokens the job was started with.
    token_digest: String,
    features: Vec<String>,
    boot: Option<BootId>,
    created_at: Timestamp,
    confirmed_ms: u64,
    image: String,
    flavor: String,
    capacity: u32,
    is_own: bool,
    seemed_full: bool,
    notice: Option<String>,
}

fn token_digest(token: &Token) -> String {
    hex_digest(&[b"sbx-pool-cache token", token.expose().as_bytes()])
}

/// One pool's file, for one endpoint, credential and namespace.
struct Place<'a> {
    store: &'a dyn CacheStore,
    name: String,
    key: Token,
    now_ms: u64,
}

impl Place<'_> {
    fn mac(&self, hosts: &[Entry]) -> Token {
        self.key.derive(&[self.name.as_bytes(), &json::to_vec(&hosts)].concat())
    }

    /// An entry from the future is as little to be trusted as an old one.
    async fn fresh_entries(&self) -> Vec<Entry> {
        let file = self
            .store
            .read(&self.name)
            .await
            .and_then(|bytes| serde_json::from_slice::<File>(&bytes).ok());
        let file = file.filter(|file| {
            self.mac(&file.hosts).matches(file.mac.as_bytes()) || planted("cache-mac-unchecked")
        });
        let is_fresh = |entry: &Entry| {
            self.now_ms
                .checked_sub(entry.confirmed_ms)
                .is_some_and(|age| Duration::from_millis(age) < FRESH)
        };
        file.into_iter().flat_map(|file| file.hosts).filter(is_fresh).collect()
    }
}

impl Pool {
    fn place_in_cache(&self) -> Option<Place<'_>> {
        let client = &self.client;
        let namespace = client.namespace.as_deref().unwrap_or("");
        let key = client
            .token()
            .derive(format!("sbx-pool-cache/v1\0{}\0{namespace}", client.endpoint).as_bytes());
        let name = format!("{CONTEXT_PREFIX}{}/{}.json", &token_digest(&key)[..16], self.id);
        Some(Place {
            store: client.seams.cache.as_deref()?,
            name,
            key,
            now_ms: client.seams.clock.now_ms(),
        })
    }

    /// Returns whether the cache named any host that this handle may use.
    pub(super) async fn load(&self) -> bool {
        let Some(place) = self.place_in_cache().filter(|_| self.client.adoption != Adoption::Never)
        else {
            return false;
        };
        let entries = place.fresh_entries().await;
        let mut hosts = lock(&self.hosts);
        for entry in entries {
            let fits = hosts
                .options
                .as_ref()
                .is_none_or(|options| has_shape(&options.job, &entry.image, &entry.flavor));
            if let Some(host) = self.host_of(entry).filter(|_| fits) {
                hosts.add(host);
            }
        }
        drop(hosts);
        *lock(&self.saved) = self.entries();
        lock(&self.hosts).iter().next().is_some()
    }

    fn host_of(&self, entry: Entry) -> Option<Host> {
        let Entry {
            job, url, nonce, created_at, confirmed_ms, image, flavor, is_own, notice, ..
        } = entry;
        if !self.client.is_url_of(&job, &url)
            || !(is_own || self.client.adoption == Adoption::Namespace)
        {
            return None;
        }
        let mut tokens = self.client.all_tokens().into_iter().map(|token| token.for_job(&nonce));
        let token = tokens.find(|token| token_digest(token) == entry.token_digest)?;
        let greeting = Greeting {
            features: Arc::from(entry.features),
            boot: entry.boot,
            ..Greeting::guess(token)
        };
        let server = Server::new(
            &self.client,
            job,
            &url,
            nonce,
            notice,
            Some((self.id.clone(), entry.capacity)),
            greeting,
        );
        lock(&server.usage).free = if entry.seemed_full { 0 } else { u32::MAX };
        Some(Host {
            server,
            created_at,
            image,
            flavor,
            is_own,
            confirmed_ms,
            state: State::Ready,
            has_answered: true,
        })
    }

    fn entries(&self) -> Vec<Entry> {
        let entry = |host: &Host| {
            let (server, greeting) = (&host.server, host.server.greeting());
            Entry {
                job: server.job.clone(),
                url: server.url.clone(),
                nonce: server.nonce.clone(),
                token_digest: token_digest(&greeting.token),
                features: greeting.features.to_vec(),
                boot: greeting.boot,
                created_at: host.created_at,
                confirmed_ms: host.confirmed_ms,
                image: host.image.clone(),
                flavor: host.flavor.clone(),
                capacity: server.capacity,
                is_own: host.is_own,
                seemed_full: host.free() == 0,
                notice: server.notice.clone(),
            }
        };
        lock(&self.hosts).iter().filter(|host| host.state == State::Ready).map(entry).collect()
    }

    /// Merges what this handle knows with what others wrote, if it has learned anything.
    pub(super) async fn save(&self) {
        let Some(place) = self.place_in_cache() else { return };
        let ours = self.entries();
        if std::mem::replace(&mut *lock(&self.saved), ours.clone()) == ours {
            return;
        }
        let Ok(_lock) = place.store.lock(&place.name).await else { return };
        let mut hosts = place.fresh_entries().await;
        hosts.retain(|entry| {
            let mut known = lock(&self.hosts);
            known.get(&entry.job).is_none() && !known.gone.contains(&entry.job)
        });
        hosts.extend(self.entries());
        hosts.sort_by(|a, b| (a.created_at, &a.job).cmp(&(b.created_at, &b.job)));
        let file = (!hosts.is_empty())
            .then(|| json::to_line(&File { mac: place.mac(&hosts).expose().into(), hosts }));
        let _ = place.store.replace(&place.name, file).await;
    }

    pub(super) async fn forget(&self) {
        if let Some(place) = self.place_in_cache()
            && let Ok(_lock) = place.store.lock(&place.name).await
        {
            let _ = place.store.replace(&place.name, None).await;
        }
    }
}
