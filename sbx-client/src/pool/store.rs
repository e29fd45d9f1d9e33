//! The disk under the pool cache.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;

use super::cache::CONTEXT_PREFIX;

const FILE_BYTES: u64 = 4 * 1024 * 1024;
const LOCK_WAIT: Duration = Duration::from_secs(5);
/// Far beyond the time for which an entry is used.
const ABANDONED: Duration = Duration::from_secs(86_400);

/// Files are named `<context>/<pool>.json`.
#[async_trait]
pub trait CacheStore: Send + Sync {
    async fn read(&self, name: &str) -> Option<Vec<u8>>;

    /// Keeps other writers of `name` out until the result is dropped.
    async fn lock(&self, name: &str) -> io::Result<Box<dyn Send>>;

    /// In one step, so that readers need no lock. `None` removes the file. Call it under the lock.
    async fn replace(&self, name: &str, content: Option<Vec<u8>>) -> io::Result<()>;
}

/// Directories are 0700 and files 0600. The files are small, so calls block.
pub struct DirectoryStore(pub PathBuf);

impl DirectoryStore {
    /// `$HF_HOME/sandbox/pools`, beside the stock client's cache.
    pub fn from_env() -> Option<Self> {
        Some(Self(crate::environment::hf_home()?.join("sandbox/pools")))
    }

    /// Each token has a context, and the local backend has a new token each time that it starts.
    fn remove_abandoned_contexts(&self) {
        for context in fs::read_dir(&self.0).into_iter().flatten().flatten() {
            let age = context
                .metadata()
                .and_then(|found| found.modified())
                .ok()
                .and_then(|at| at.elapsed().ok());
            if context.file_name().to_string_lossy().starts_with(CONTEXT_PREFIX)
                && age > Some(ABANDONED)
            {
                let _ = fs::remove_dir_all(context.path());
            }
        }
    }
}

#[async_trait]
impl CacheStore for DirectoryStore {
    async fn read(&self, name: &str) -> Option<Vec<u8>> {
        let (path, mut content) =
            (Some(self.0.join(name)).filter(|path| path.is_file())?, Vec::new());
        File::open(path).ok()?.take(FILE_BYTES).read_to_end(&mut content).ok()?;
        Some(content)
    }

    async fn lock(&self, name: &str) -> io::Result<Box<dyn Send>> {
        let path = self.0.join(format!("{name}.lock"));
        if let Some(context) = path.parent().filter(|context| !context.exists()) {
            self.remove_abandoned_contexts();
            DirBuilder::new().recursive(true).mode(0o700).create(context)?;
        }
        let file = File::options().read(true).append(true).create(true).mode(0o600).open(path)?;
        let locked = async {
            loop {
                match file.try_lock() {
                    Err(TryLockError::WouldBlock) => {
                        tokio::time::sleep(Duration::from_millis(2)).await
                    }
                    locked => return locked,
                }
            }
        };
        tokio::time::timeout(LOCK_WAIT, locked).await??;
        Ok(Box::new(file))
    }

    async fn replace(&self, name: &str, content: Option<Vec<u8>>) -> io::Result<()> {
        let path = self.0.join(name);
        let Some(content) = content else { return fs::remove_file(path) };
        let mut staged = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&self.0))?;
        staged.write_all(&content)?;
        staged.persist(path)?;
        Ok(())
    }
}
