//! [`Cell`] on Linux: a supervisor, a disk and, in a pool, a uid and a home.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use sbx_io::{Dial, Doing, Stream};
use sbx_protocol::exec::FileTool;
use sbx_protocol::ids::ProcessId;
use sbx_protocol::network::Rules;
use sbx_protocol::quota::Stats;
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::broker::Gate;
use super::disk::LinuxDisk;
use super::invocation::Allowance;
use super::link::{DELETED, Link};
use super::messages::{Confinement, Request, Role};
use super::meter::{self, Account};
use super::plots::Plots;
use super::terminal::Master;
use super::zygote::Zygote;
use crate::blocking::on_thread;
use crate::seams::{Cell, Child, Disk, PROXY_DIR, Spawn, SpawnError};

pub const NO_POLICY: &str = "a network policy needs Landlock ABI 4 (Linux 6.7)";

/// How long a connect that is under way, or a socket that is being closed, gets to go away.
const CUT_WAIT: Duration = Duration::from_millis(250);

pub struct LinuxCell {
    this: Weak<Self>,
    zygote: Arc<Zygote>,
    role: Role,
    supervision: Mutex<Supervision>,
    activation: AtomicU64,
    disk: Arc<LinuxDisk>,
    /// Unless its network cannot be restricted.
    gate: Option<Arc<Gate>>,
    pooled: Option<Pooled>,
}

pub struct Pooled {
    pub plots: Arc<Plots>,
    pub confinement: Confinement,
    pub account: Arc<Account>,
}

enum Supervision {
    By(Arc<Link>),
    /// Nothing runs. The next command gets a new supervisor.
    Vacant,
    Destroyed,
}

impl LinuxCell {
    pub fn new(
        zygote: Arc<Zygote>,
        role: Role,
        link: Arc<Link>,
        gate: Option<Arc<Gate>>,
        pooled: Option<Pooled>,
    ) -> Arc<Self> {
        let home = |pooled: &Pooled| {
            LinuxDisk::home(pooled.confinement.home.clone(), pooled.account.clone())
        };
        let cell = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            zygote,
            role,
            supervision: Mutex::new(Supervision::By(link.clone())),
            activation: AtomicU64::new(1),
            disk: Arc::new(pooled.as_ref().map_or_else(LinuxDisk::whole, home)),
            gate,
            pooled,
        });
        cell.follow(link);
        cell
    }

    /// Replaces a supervisor that was killed: for a quota, by a dedicated command, or for lack of memory.
    async fn live_link(&self) -> io::Result<Arc<Link>> {
        let mut supervision = self.supervision.lock().await;
        match &*supervision {
            Supervision::By(link) if !link.is_over() => return Ok(link.clone()),
            Supervision::Destroyed => return Err(io::Error::other(DELETED)),
            _ => self.vacate(&mut supervision).await?,
        }
        let link = Link::new(self.zygote.fork(&self.role).await?);
        *supervision = Supervision::By(link.clone());
        self.follow(link.clone());
        Ok(link)
    }

    fn follow(&self, link: Arc<Link>) {
        self.gate.iter().for_each(|gate| gate.follow(link.supervisor));
        let cell = self.this.clone();
        sbx_io::spawn(async move {
            link.until_over().await;
            let Some(cell) = cell.upgrade() else { return };
            let mut supervision = cell.supervision.lock().await;
            if matches!(&*supervision, Supervision::By(link) if link.is_over()) {
                // If this fails, the next command tries again and says why.
                let _ = cell.vacate(&mut supervision).await;
            }
        });
    }

    /// Ends every process, and keeps the files.
    async fn vacate(&self, supervision: &mut Supervision) -> io::Result<()> {
        let Supervision::By(link) = &*supervision else { return Ok(()) };
        self.end_processes(link).await?;
        self.pooled.iter().for_each(|pooled| pooled.account.note_stop(link.verdict.get().copied()));
        *supervision = Supervision::Vacant;
        self.activation.fetch_add(1, Relaxed);
        Ok(())
    }

    async fn end_processes(&self, link: &Link) -> io::Result<()> {
        match &self.pooled {
            Some(pooled) => pooled.plots.end_processes(pooled.confinement.uids, link).await,
            None if link.end().await => Ok(()),
            None => Err(io::Error::other("commands may still run")),
        }
    }

    async fn link(&self) -> Option<Arc<Link>> {
        match &*self.supervision.lock().await {
            Supervision::By(link) => Some(link.clone()),
            _ => None,
        }
    }

    async fn send(&self, request: Request) {
        if let Some(link) = self.link().await {
            link.send(request).await;
        }
    }

    /// Returns whether everything outside `rules` is sure to be cut.
    async fn cut(&self, gate: &Arc<Gate>, rules: &Rules) -> io::Result<bool> {
        let began = Instant::now();
        loop {
            let (gate, rules) = (gate.clone(), rules.clone());
            let is_sure = on_thread(move || gate.restrict(&rules)).await?;
            if is_sure || began.elapsed() > CUT_WAIT {
                return Ok(is_sure);
            }
            sleep(Duration::from_millis(2)).await;
        }
    }

    /// The socket is pinned first and its peer checked after, so that neither a swapped link nor
    /// a borrowed socket can lead the server to someone else's service.
    async fn dial_socket(&self, confinement: &Confinement, port: u16) -> io::Result<Stream> {
        let path = confinement.home.join(format!("{PROXY_DIR}/{port}.sock"));
        let socket = self.disk.pin_socket(&path).doing(path.display())?;
        let stream = loop {
            match UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd())).await {
                // Its backlog is full. A TCP client would wait too.
                Err(e) if e.kind() == io::ErrorKind::WouldBlock => {
                    sleep(Duration::from_millis(2)).await
                }
                connected => break connected.doing(path.display())?,
            }
        };
        if stream.peer_cred()?.uid() != confinement.uids.sandbox() {
            return Err(io::Error::other("the socket is served by another user"));
        }
        Ok(Box::new(stream))
    }
}

#[async_trait]
impl Dial for LinuxCell {
    async fn dial(&self, _host: &str, port: u16) -> io::Result<Stream> {
        if let Some(Pooled { confinement, .. }) = &self.pooled {
            return self.dial_socket(confinement, port).await;
        }
        // A server that binds "localhost" may get either address.
        let stream = match TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
            Ok(stream) => stream,
            Err(error) => {
                TcpStream::connect((Ipv6Addr::LOCALHOST, port)).await.map_err(|_| error)?
            }
        };
        stream.set_nodelay(true)?;
        Ok(Box::new(stream))
    }
}

#[async_trait]
impl Cell for LinuxCell {
    async fn spawn(&self, spawn: Spawn) -> Result<Child, SpawnError> {
        let failed = |error: io::Error| SpawnError::Machine(error.to_string());
        let link = self.live_link().await.map_err(failed)?;
        if spawn.activation.is_some_and(|named| named != self.activation()) {
            return Err(SpawnError::Replaced);
        }
        let account = self.pooled.as_ref().map(|pooled| &pooled.account);
        let owner = account.map(|account| (account.uid, account.uid));
        let owner = owner.or(spawn.user.as_ref().map(|user| (user.uid, user.gid)));
        let terminal =
            spawn.terminal.map(|size| Master::open(size, owner).doing("opening a terminal"));
        let terminal = terminal.transpose().map_err(failed)?;
        let Some(account) = account else {
            return link.spawn(spawn, terminal, Allowance::default()).await;
        };
        let (looked_at, writes) = (account.clone(), spawn.tool == Some(FileTool::Unpack));
        let look = move || {
            Ok(Allowance {
                is_overdrawn: looked_at.is_over_disk(),
                bytes: Some(looked_at.free_disk()),
            })
        };
        let allowance = match writes || account.seems_over_disk() {
            true => on_thread(look).await.map_err(failed)?,
            false => Allowance::default(),
        };
        let _start = account.begin_start();
        let child = link.spawn(spawn, terminal, allowance).await;
        account.follow(link.supervisor, &link.verdict);
        let (mut child, account) = (child?, account.clone());
        if writes {
            // The meter does not see a tool run.
            child.status = Box::pin(child.status.inspect(move |_| account.note_writes()));
        }
        Ok(child)
    }

    async fn signal(&self, command: ProcessId, signal: i32) {
        self.send(Request::Signal(command, signal)).await;
    }

    async fn kill(&self, command: ProcessId) {
        self.send(Request::Kill(command)).await;
    }

    async fn freeze(&self, is_frozen: bool) -> io::Result<()> {
        let Some(link) = self.link().await else { return Ok(()) };
        link.freeze(is_frozen).await
    }

    async fn clear(&self) -> io::Result<()> {
        self.vacate(&mut *self.supervision.lock().await).await
    }

    fn activation(&self) -> u64 {
        self.activation.load(Relaxed)
    }

    fn disk(&self) -> Arc<dyn Disk> {
        self.disk.clone()
    }

    async fn restrict(&self, rules: Rules) -> io::Result<()> {
        let gate = self.gate.as_ref().ok_or_else(|| io::Error::other(NO_POLICY))?;
        if self.cut(gate, &rules).await? {
            return Ok(());
        }
        // A socket that is out of our reach goes only with the processes that hide it.
        self.clear().await?;
        let is_sure = self.cut(gate, &rules).await?;
        is_sure.then_some(()).ok_or_else(|| io::Error::other("a socket is still open"))
    }

    async fn stats(&self) -> io::Result<Stats> {
        let supervisor = self.link().await.map(|link| link.supervisor);
        let account = self.pooled.as_ref().map(|pooled| pooled.account.clone());
        let read = move || {
            Ok(account.map_or_else(|| meter::of_dedicated(supervisor), |account| account.stats()))
        };
        on_thread(read).await
    }

    async fn destroy(&self) -> io::Result<()> {
        let last = std::mem::replace(&mut *self.supervision.lock().await, Supervision::Destroyed);
        let link = if let Supervision::By(link) = last { Some(link) } else { None };
        match (&self.pooled, link) {
            (Some(pooled), link) => pooled.plots.give_back(&pooled.confinement, link).await,
            (None, Some(link)) => self.end_processes(&link).await,
            (None, None) => Ok(()),
        }
    }
}
