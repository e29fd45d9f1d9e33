//! Where a handle believes its sandbox to be, and how that belief is repaired.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::BoxFuture;
use sbx_io::{lock, planted};
use sbx_protocol::ids::SandboxId;
use tokio::time::Instant;

use crate::proof::Proof;
use crate::server::Server;
use crate::{Error, locate};

/// After this long, a route is looked up again before it is used.
const ROUTE_LIFE: Duration = Duration::from_secs(600);

pub struct Entry {
    pub server: Arc<Server>,
    pub proof: Arc<Proof>,
    expires: Instant,
}

/// Shared by the clones of one handle.
pub struct Router {
    pub id: SandboxId,
    pub holder: u32,
    /// It is for one execution, and never finds another.
    pub is_pinned: bool,
    entry: Mutex<Arc<Entry>>,
}

impl Router {
    pub fn new(
        id: SandboxId,
        server: Arc<Server>,
        proof: Arc<Proof>,
        is_pinned: bool,
    ) -> Arc<Self> {
        let holder = u32::from_be_bytes(server.client.seams.random.bytes());
        let entry =
            Mutex::new(Arc::new(Entry { server, proof, expires: Instant::now() + ROUTE_LIFE }));
        Arc::new(Self { id, holder, is_pinned, entry })
    }

    pub fn entry(&self) -> Arc<Entry> {
        lock(&self.entry).clone()
    }

    pub async fn unexpired(&self) -> Result<Arc<Entry>, Error> {
        let entry = self.entry();
        if entry.expires > Instant::now() || entry.proof.identity().is_none() || self.is_pinned {
            return Ok(entry);
        }
        self.look_up(&entry, Instant::now() + ROUTE_LIFE).await.map(|()| self.entry())
    }

    /// Someone else may have done so already. A repair does not make a route last longer.
    pub async fn repair(&self, rejected: &Arc<Entry>) -> Result<(), Error> {
        if Arc::ptr_eq(&self.entry(), rejected) {
            self.look_up(rejected, rejected.expires).await
        } else {
            Ok(())
        }
    }

    // Boxed, as it makes calls and a call leads here.
    fn look_up<'a>(
        &'a self,
        old: &'a Arc<Entry>,
        expires: Instant,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move {
            let (server, proof) = locate::from(&old.server, &self.id).await?;
            self.swap(old, Entry { server, proof, expires });
            Ok(())
        })
    }

    /// For a route that came with an answer to a request made under `old`.
    pub fn advance(&self, old: &Arc<Entry>, server: Arc<Server>, proof: Arc<Proof>) {
        self.swap(old, Entry { server, proof, expires: old.expires });
    }

    /// An answer that was slow must not undo a later one.
    fn swap(&self, old: &Arc<Entry>, new: Entry) {
        let mut entry = lock(&self.entry);
        if Arc::ptr_eq(&entry, old) || planted("route-replaced-unconditionally") {
            *entry = Arc::new(new);
        }
    }
}
