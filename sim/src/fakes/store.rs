//! The pool cache's disk. Calls take time, so that writers overlap.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use sbx_client::CacheStore;
use sbx_io::lock;
use tokio::time::{sleep, timeout};

const LATENCY: Duration = Duration::from_millis(4);
const LOCK_WAIT: Duration = Duration::from_millis(200);

#[derive(Clone, Default)]
pub struct SimStore {
    files: Arc<Mutex<BTreeMap<String, String>>>,
    writer: Arc<tokio::sync::Mutex<()>>,
    contended: Arc<AtomicBool>,
    /// How far the wall clock of this disk's machine has jumped.
    pub(crate) machine_secs: Arc<AtomicI64>,
}

impl SimStore {
    pub fn files(&self) -> Vec<(String, String)> {
        lock(&self.files).clone().into_iter().collect()
    }

    pub fn put(&self, name: &str, text: String) {
        lock(&self.files).insert(name.into(), text);
    }

    pub(crate) fn let_time_pass(&self, secs: i64) {
        self.machine_secs.fetch_add(secs, Ordering::Relaxed);
    }

    pub(crate) fn was_contended(&self) -> bool {
        self.contended.load(Ordering::Relaxed)
    }
}

#[async_trait]
impl CacheStore for SimStore {
    async fn read(&self, name: &str) -> Option<Vec<u8>> {
        let content = lock(&self.files).get(name).cloned();
        sleep(LATENCY).await;
        content.map(String::into_bytes)
    }

    async fn lock(&self, _name: &str) -> io::Result<Box<dyn Send>> {
        // Polled, as the real one is: a client that has stopped must not hold a place in a queue.
        let locked = async {
            loop {
                if let Ok(guard) = self.writer.clone().try_lock_owned() {
                    return guard;
                }
                self.contended.store(true, Ordering::Relaxed);
                sleep(LATENCY).await;
            }
        };
        Ok(Box::new(timeout(LOCK_WAIT, locked).await?))
    }

    async fn replace(&self, name: &str, content: Option<Vec<u8>>) -> io::Result<()> {
        sleep(LATENCY).await;
        match content {
            Some(content) => self.put(name, String::from_utf8(content).map_err(io::Error::other)?),
            None => drop(lock(&self.files).remove(name)),
        }
        Ok(())
    }
}
