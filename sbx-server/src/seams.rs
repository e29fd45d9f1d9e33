//! Processes, disk and confinement, as the server's logic sees them.

use std::ffi::{OsStr, OsString};
use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use sbx_io::{Clock, Dial, Random};
use sbx_protocol::env::Env;
use sbx_protocol::exec::{FileTool, StartFailure, TerminalSize};
use sbx_protocol::files::{Kind, Mode};
use sbx_protocol::health::Landlock;
use sbx_protocol::ids::{MemberId, ProcessId};
use sbx_protocol::network::Rules;
use sbx_protocol::pool::MemberInfo;
use sbx_protocol::quota::{Exceeded, Quota, Stats};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::blocking;

pub const SIGHUP: i32 = 1;
pub const SIGKILL: i32 = 9;

/// Where a pooled sandbox keeps the sockets of the port proxy, relative to its home.
pub const PROXY_DIR: &str = ".sbx/proxy";
/// A pooled sandbox's `TMPDIR`, relative to its home.
pub const TMP_DIR: &str = ".tmp";

#[derive(Clone)]
pub struct Seams {
    pub machine: Arc<dyn Machine>,
    pub clock: Arc<dyn Clock>,
    pub random: Arc<dyn Random>,
}

#[async_trait]
pub trait Machine: Send + Sync {
    fn landlock(&self) -> Landlock;

    /// The library that programs of pooled sandboxes are to load.
    fn preload(&self) -> Option<&str>;

    /// Notes, for a server that restarts in this job, that the host is retired. Whoever retired it
    /// may be about to cancel it.
    fn keep_retired(&self) -> io::Result<()>;

    fn was_retired(&self) -> bool;

    /// The addresses of a host name. Commands get the same ones from then on, without DNS.
    async fn pin_name(&self, name: &str) -> io::Result<Vec<IpAddr>>;

    /// The whole job, for a dedicated sandbox. Fails if it cannot be held to `rules`.
    async fn whole(&self, rules: Option<Rules>) -> io::Result<Arc<dyn Cell>>;

    /// A confined part of the job, for a pooled sandbox. On failure nothing is left of it.
    async fn confine(
        &self,
        id: &MemberId,
        quota: Quota,
        rules: Option<Rules>,
    ) -> io::Result<(Arc<dyn Cell>, MemberInfo)>;

    /// Returns once what it has made ahead, or has yet to clear away, is gone.
    async fn close(&self) {}
}

/// Where one sandbox's processes and files live. Dialling it reaches a port that it serves.
#[async_trait]
pub trait Cell: Dial {
    async fn spawn(&self, spawn: Spawn) -> Result<Child, SpawnError>;

    /// Signals the command's process group.
    async fn signal(&self, command: ProcessId, signal: i32);

    /// Kills the command and its descendants. Its exit is reported once they are all dead.
    async fn kill(&self, command: ProcessId);

    /// Stops every process, or lets those go on that it had stopped.
    async fn freeze(&self, is_frozen: bool) -> io::Result<()>;

    /// Ends every process, and keeps the files.
    async fn clear(&self) -> io::Result<()>;

    /// From 1, and one more each time that its supervisor has been lost.
    fn activation(&self) -> u64;

    fn disk(&self) -> Arc<dyn Disk>;

    /// `Ok` means that nothing outside `rules` is connected, or can be.
    async fn restrict(&self, rules: Rules) -> io::Result<()>;

    async fn stats(&self) -> io::Result<Stats>;

    /// Ends every process, and takes a pooled sandbox's home away. `Ok` means that the processes are
    /// gone and the home is out of reach.
    async fn destroy(&self) -> io::Result<()>;
}

/// Strings are [`sbx_protocol::os_text`].
#[derive(Debug)]
pub struct Spawn {
    pub id: ProcessId,
    pub argv: Vec<String>,
    pub env: Arc<Env>,
    /// Relative to the home in a pool.
    pub cwd: Option<String>,
    /// Without a pipe or a terminal, stdin is `/dev/null`.
    pub pipe_input: bool,
    pub terminal: Option<TerminalSize>,
    /// Only in a dedicated sandbox.
    pub user: Option<User>,
    /// In place of a program. `argv` is then its path alone.
    pub tool: Option<FileTool>,
    /// No other may start it.
    pub activation: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

pub trait Terminal: Send + Sync {
    fn resize(&self, size: TerminalSize) -> io::Result<()>;
}

pub type InputPipe = Box<dyn AsyncWrite + Send + Unpin>;
pub type OutputPipe = Box<dyn AsyncRead + Send + Unpin>;

pub struct Child {
    pub pid: u32,
    pub stdin: Option<InputPipe>,
    /// stdout and stderr. On a terminal they are one.
    pub output: [Option<OutputPipe>; 2],
    pub terminal: Option<Box<dyn Terminal>>,
    pub status: BoxFuture<'static, ExitStatus>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExitStatus {
    Code(i32),
    Signal(i32),
    /// Killed by this signal for a quota.
    OverQuota(i32, Exceeded),
}

#[derive(Debug, thiserror::Error)]
pub enum SpawnError {
    #[error("cannot run {program:?}: {cause}")]
    Program { program: String, cause: String, failure: Option<StartFailure> },
    #[error("cwd: cannot enter {cwd:?}: {cause}")]
    Cwd { cwd: String, cause: String },
    #[error("the supervisor has been replaced")]
    Replaced,
    #[error("cannot start the command: {0}")]
    Machine(String),
    #[error("the sandbox's supervisor {0}; the command may have begun, and does not run on")]
    Lost(String),
}

/// One sandbox's files. Calls may block, so they go through [`on_disk`].
pub trait Disk: Send + Sync {
    /// Whether calls must be kept off the async threads.
    fn blocks(&self) -> bool;

    fn open(&self, path: &Path) -> io::Result<OpenFile>;

    fn write(&self, path: &Path, options: WriteOptions) -> io::Result<Arc<dyn FileWriter>>;

    /// The first `limit` entries by name that come after `after`.
    fn list(&self, path: &Path, after: Option<&OsStr>, limit: usize) -> io::Result<Listing>;

    fn lstat(&self, path: &Path) -> io::Result<Metadata>;

    /// Fails unless `path` is a directory that could be listed.
    fn check_dir(&self, path: &Path) -> io::Result<()>;

    fn remove(&self, path: &Path, recursive: bool) -> io::Result<()>;

    fn make_dirs(&self, path: &Path) -> io::Result<()>;
}

pub async fn on_disk<T: Send + 'static>(
    disk: &Arc<dyn Disk>,
    work: impl FnOnce(&dyn Disk) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    if !disk.blocks() {
        return work(&**disk);
    }
    let disk = disk.clone();
    blocking::in_place(move || work(&*disk)).await
}

pub struct OpenFile {
    pub reader: Arc<dyn FileReader>,
    /// 0 also for a file that is made as it is read, as in `/proc`.
    pub size: u64,
    /// Differs between a file and one that replaces it.
    pub identity: u64,
}

pub trait FileReader: Send + Sync {
    /// Fewer than `len` bytes only at the end of the file.
    fn read_at(&self, offset: u64, len: usize) -> io::Result<Vec<u8>>;
}

#[derive(Debug, Clone, Copy)]
pub struct WriteOptions {
    /// Change the file as bytes arrive. Otherwise a new one replaces it on `finish`, and nothing
    /// changes if the writer is dropped first.
    pub in_place: bool,
    pub make_parents: bool,
    /// By default the old file's, else 644.
    pub mode: Option<Mode>,
}

pub trait FileWriter: Send + Sync {
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;

    fn finish(&self, truncate_to: Option<u64>) -> io::Result<()>;
}

pub struct Listing {
    pub entries: Vec<(OsString, Metadata)>,
    /// Where the next page starts, if there is one.
    pub next: Option<OsString>,
}

#[derive(Debug, Clone, Copy)]
pub struct Metadata {
    pub kind: Kind,
    pub size: u64,
    pub mtime_ms: i64,
    pub mode: Mode,
}
