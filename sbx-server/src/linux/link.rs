//! The server's end of the socket to one supervisor.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::fs::OFlags;
use sbx_io::fd_passing::{self, Inbox};
use sbx_io::lock;
use sbx_protocol::ids::ProcessId;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::messages::{Report, Request};
use crate::seams::{Child, ExitStatus, InputPipe, OutputPipe, SIGKILL, Spawn, SpawnError};

/// A sandbox can stop a child that has yet to execute, and its supervisor waits with it.
const PATIENCE: Duration = Duration::from_secs(30);
const QUEUED_REQUESTS: usize = 64;

pub struct Link {
    /// `None` hangs up.
    requests: mpsc::Sender<Option<Request>>,
    waiting: Arc<Mutex<Waiting>>,
}

#[derive(Default)]
struct Waiting {
    starts: BTreeMap<ProcessId, Start>,
    exits: BTreeMap<ProcessId, oneshot::Sender<ExitStatus>>,
}

struct Start {
    pipe_input: bool,
    pipe_output: bool,
    outcome: oneshot::Sender<Result<Child, SpawnError>>,
}

impl Link {
    pub fn new(mut socket: UnixStream) -> Self {
        let (requests, mut queue) = mpsc::channel(QUEUED_REQUESTS);
        let waiting = Arc::<Mutex<Waiting>>::default();
        let link = Self { requests, waiting: waiting.clone() };
        tokio::spawn(async move {
            let (reader, mut writer) = socket.split();
            let write = async {
                while let Some(Some(request)) = queue.recv().await {
                    writer.write_all(&fd_passing::encode(&request)?).await?;
                }
                writer.shutdown().await?;
                std::future::pending::<io::Result<()>>().await
            };
            let _ = tokio::try_join!(biased; read_reports(reader.as_ref(), &waiting), write);
            drop(queue);
            *lock(&waiting) = Waiting::default();
        });
        link
    }

    pub fn is_closed(&self) -> bool {
        self.requests.is_closed()
    }

    pub async fn spawn(&self, spawn: Spawn) -> Result<Child, SpawnError> {
        let Spawn { id, pipe_input, pipe_output, .. } = spawn;
        let (outcome, answer) = oneshot::channel();
        lock(&self.waiting).starts.insert(id, Start { pipe_input, pipe_output, outcome });
        let asked = async {
            self.requests.send(Some(Request::Spawn(spawn))).await.ok()?;
            answer.await.ok()
        };
        let error = match timeout(PATIENCE, asked).await {
            Ok(Some(Ok(child))) => return Ok(child),
            Ok(Some(Err(error))) => error,
            Ok(None) => SpawnError::Lost("was killed".into()),
            Err(_) => SpawnError::Lost("does not answer".into()),
        };
        // Should it have started after all, nobody would know of it.
        let _ = self.requests.try_send(Some(Request::Kill(id)));
        Err(error)
    }

    pub async fn send(&self, request: Request) {
        let _ = timeout(PATIENCE, self.requests.send(Some(request))).await;
    }

    /// Returns once the supervisor has ended every process that it knows of.
    pub async fn hang_up(&self) {
        let _ = self.requests.send(None).await;
        self.requests.closed().await;
    }
}

async fn read_reports(socket: &UnixStream, waiting: &Mutex<Waiting>) -> io::Result<()> {
    let mut inbox = Inbox::default();
    loop {
        let report = inbox.receive(socket).await?;
        let mut waiting = lock(waiting);
        match report {
            Report::Started(id, pid) => {
                let start = waiting.starts.remove(&id).ok_or(io::ErrorKind::InvalidData)?;
                let (exit, status) = oneshot::channel();
                waiting.exits.insert(id, exit);
                let child = child(pid, &start, &mut inbox, status);
                let _ = start.outcome.send(child.map_err(|e| SpawnError::Machine(e.to_string())));
            }
            Report::NotStarted(id, error) => {
                waiting.starts.remove(&id).map(|start| start.outcome.send(Err(error)));
            }
            Report::Exited(id, status) => {
                waiting.exits.remove(&id).map(|exit| exit.send(status));
            }
        }
    }
}

fn child(
    pid: u32,
    start: &Start,
    inbox: &mut Inbox,
    status: oneshot::Receiver<ExitStatus>,
) -> io::Result<Child> {
    // All are taken before any can fail, so none is left to pass for the next command's.
    let [stdin, stdout, stderr] = [start.pipe_input, start.pipe_output, start.pipe_output]
        .map(|piped| piped.then(|| inbox.take_fd().and_then(nonblocking)).transpose());
    let input = |fd| pipe::Sender::from_owned_fd_unchecked(fd).map(|p| Box::new(p) as InputPipe);
    let output =
        |fd| pipe::Receiver::from_owned_fd_unchecked(fd).map(|p| Box::new(p) as OutputPipe);
    Ok(Child {
        pid,
        stdin: stdin?.map(input).transpose()?,
        output: match stdout?.zip(stderr?) {
            Some((stdout, stderr)) => Some([output(stdout)?, output(stderr)?]),
            None => None,
        },
        // The kernel kills a command whose supervisor dies.
        status: Box::pin(async { status.await.unwrap_or(ExitStatus::Signal(SIGKILL)) }),
    })
}

fn nonblocking(pipe: OwnedFd) -> io::Result<OwnedFd> {
    rustix::fs::fcntl_setfl(&pipe, OFlags::NONBLOCK)?;
    Ok(pipe)
}
