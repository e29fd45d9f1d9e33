//! The server's end of the socket to one supervisor.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::fs::OFlags;

use sbx_io::fd_passing::{Channel, Inbox};
use sbx_io::lock;
use sbx_protocol::ids::ProcessId;
use sbx_protocol::quota::Exceeded;

use tokio::net::unix::pipe;
use tokio::sync::{SetOnce, oneshot};
use tokio::time::timeout;

use super::invocation::{Allowance, Failure, Invocation};
use super::messages::{Report, Request};
use super::peer::Peer;
use super::terminal::Master;
use crate::seams::{Child, ExitStatus, InputPipe, OutputPipe, SIGKILL, Spawn, SpawnError};

pub const DELETED: &str = "the sandbox has been deleted";

/// A supervisor has to share the CPU with its sandbox, however busy that is.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long a supervisor gets to end its sandbox, before a sweeper takes over.
const END_WAIT: Duration = Duration::from_secs(1);

pub struct Link {
    pub supervisor: Peer,
    /// Set if its sandbox is to be stopped for a quota.
    pub verdict: Arc<SetOnce<Exceeded>>,
    channel: Channel,
    waiting: Mutex<Waiting>,
    closed: SetOnce<()>,
}

#[derive(Default)]
struct Waiting {
    starts: HashMap<ProcessId, Start>,
    exits: HashMap<ProcessId, oneshot::Sender<ExitStatus>>,
    /// In the order in which they were asked for.
    freezes: VecDeque<oneshot::Sender<bool>>,
    is_sealed: bool,
}

struct Start {
    pipe_input: bool,
    terminal: Option<Master>,
    outcome: oneshot::Sender<Result<io::Result<Child>, Failure>>,
}

impl Link {
    pub fn new((channel, supervisor): (Channel, Peer)) -> Arc<Self> {
        let link = Arc::new(Self {
            supervisor,
            verdict: Arc::default(),
            channel,
            waiting: Mutex::default(),
            closed: SetOnce::new(),
        });
        let reader = link.clone();
        sbx_io::spawn(async move {
            let _ = read_reports(&reader.channel, &reader.waiting).await;
            reader.channel.hang_up();
            let _ = reader.closed.set(());
            *lock(&reader.waiting) = Waiting::default();
        });
        link
    }

    pub fn is_over(&self) -> bool {
        self.closed.initialized() || self.verdict.initialized()
    }

    /// Returns once the supervisor is gone, or should be.
    pub async fn until_over(&self) {
        tokio::select! {
            _ = self.closed.wait() => {}
            _ = self.verdict.wait() => {}
        }
    }

    pub async fn spawn(
        &self,
        spawn: Spawn,
        terminal: Option<Master>,
        allowance: Allowance,
    ) -> Result<Child, SpawnError> {
        let Spawn { id, pipe_input, .. } = spawn;
        let request = Request::Spawn(
            Invocation::of(&spawn, terminal.as_ref().map(|master| &*master.path), allowance).into(),
        );
        let (outcome, answer) = oneshot::channel();
        match &mut *lock(&self.waiting) {
            Waiting { is_sealed: true, .. } => return Err(SpawnError::Machine(DELETED.into())),
            waiting => waiting.starts.insert(id, Start { pipe_input, terminal, outcome }),
        };
        let asked = async {
            self.channel.send(&request).await.ok()?;
            answer.await.ok()
        };
        let error = match timeout(PATIENCE, asked).await {
            Ok(Some(Ok(Ok(child)))) => {
                let (status, verdict) = (child.status, self.verdict.clone());
                let status = async move {
                    match (status.await, verdict.get()) {
                        (ExitStatus::Signal(SIGKILL), Some(cause)) => {
                            ExitStatus::OverQuota(SIGKILL, *cause)
                        }
                        (ExitStatus::Signal(libc::SIGXFSZ), _) if allowance.is_overdrawn => {
                            ExitStatus::OverQuota(libc::SIGXFSZ, Exceeded::Disk)
                        }
                        (status, _) => status,
                    }
                };
                return Ok(Child { status: Box::pin(status), ..child });
            }
            Ok(Some(Ok(Err(error)))) => SpawnError::Machine(error.to_string()),
            Ok(Some(Err(failure))) => return Err(failure.explain(&spawn)),
            Ok(None) => SpawnError::Lost(
                self.verdict
                    .get()
                    .map_or("was killed".into(), |cause| format!("has ended, as {cause}")),
            ),
            Err(_) => SpawnError::Lost("does not answer".into()),
        };
        // Should it have started after all, nobody would know of it.
        self.send(Request::Kill(id)).await;
        Err(error)
    }

    /// A supervisor that is gone has no processes left.
    pub async fn freeze(&self, is_frozen: bool) -> io::Result<()> {
        let (settled, answer) = oneshot::channel();
        lock(&self.waiting).freezes.push_back(settled);
        self.send(Request::Freeze(is_frozen)).await;
        tokio::select! {
            biased;
            _ = self.closed.wait() => Ok(()),
            answer = timeout(PATIENCE, answer) => match answer? {
                Ok(false) => Err(io::Error::other("its processes do not stay stopped")),
                _ => Ok(()),
            },
        }
    }

    pub async fn send(&self, request: Request) {
        let _ = timeout(PATIENCE, self.channel.send(&request)).await;
    }

    /// Starts nothing from now on. Returns whether no command is running or being started.
    pub fn seal(&self) -> bool {
        let mut waiting = lock(&self.waiting);
        waiting.is_sealed = true;
        waiting.starts.is_empty() && waiting.exits.is_empty()
    }

    /// Returns whether the supervisor has, in time, ended every process that it knows of.
    pub async fn end(&self) -> bool {
        self.channel.hang_up();
        timeout(END_WAIT, self.closed.wait()).await.is_ok()
    }
}

async fn read_reports(channel: &Channel, waiting: &Mutex<Waiting>) -> io::Result<()> {
    let mut inbox = Inbox::default();
    loop {
        let report = channel.receive(&mut inbox).await?;
        let mut waiting = lock(waiting);
        match report {
            Report::Started(id, pid) => {
                let start = waiting.starts.remove(&id).ok_or(io::ErrorKind::InvalidData)?;
                let (exit, status) = oneshot::channel();
                waiting.exits.insert(id, exit);
                let child = child(pid, start.pipe_input, start.terminal, &mut inbox, status);
                let _ = start.outcome.send(Ok(child));
            }
            Report::NotStarted(id, error) => {
                waiting.starts.remove(&id).map(|start| start.outcome.send(Err(error)));
            }
            Report::Settled(is_done) => {
                waiting.freezes.pop_front().map(|settled| settled.send(is_done));
            }
            Report::Exited(id, status) => {
                waiting.exits.remove(&id).map(|exit| exit.send(status));
            }
        }
    }
}

fn child(
    pid: u32,
    pipe_input: bool,
    terminal: Option<Master>,
    inbox: &mut Inbox,
    status: oneshot::Receiver<ExitStatus>,
) -> io::Result<Child> {
    let [stdin, stdout, stderr] = match &terminal {
        Some(master) => {
            [pipe_input, true, false].map(|is_used| is_used.then(|| master.fd.try_clone()))
        }
        // All are taken before any can fail, so none is left to pass for the next command's.
        None => [pipe_input, true, true]
            .map(|is_used| is_used.then(|| inbox.take_fd().and_then(nonblocking))),
    }
    .map(Option::transpose);
    let input = |fd| pipe::Sender::from_owned_fd_unchecked(fd).map(|p| Box::new(p) as InputPipe);
    let output =
        |fd| pipe::Receiver::from_owned_fd_unchecked(fd).map(|p| Box::new(p) as OutputPipe);
    Ok(Child {
        pid,
        stdin: stdin?.map(input).transpose()?,
        output: [stdout?.map(output).transpose()?, stderr?.map(output).transpose()?],
        terminal: terminal.map(|master| Box::new(master) as _),
        // The kernel kills a command whose supervisor dies.
        status: Box::pin(async { status.await.unwrap_or(ExitStatus::Signal(SIGKILL)) }),
    })
}

fn nonblocking(pipe: OwnedFd) -> io::Result<OwnedFd> {
    rustix::fs::fcntl_setfl(&pipe, OFlags::NONBLOCK)?;
    Ok(pipe)
}
