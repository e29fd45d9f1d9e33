//! A sandbox's commands: their registry, and the task that sees each one to its end.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::StatusCode;
use sbx_io::{Clock, lock};
use sbx_protocol::event::Exit;
use sbx_protocol::exec::{Cmd, ExecRequest, ProcessInfo};
use sbx_protocol::ids::ProcessId;
use sbx_protocol::limits;
use tokio::io::AsyncWriteExt;
use tokio::sync::{SetOnce, oneshot};
use tokio::time::{Instant, timeout};

use crate::error::ApiError;
use crate::keys::{Keys, Ticket};
use crate::output::{self, EventSink};
use crate::replay::Replay;
use crate::sandbox::Sandbox;
use crate::seams::{Child, ExitStatus, InputPipe, SIGKILL, Spawn};

/// How long a killed command may take to die before the caller is told that it has not.
const KILL_WAIT: Duration = Duration::from_secs(10);

/// What is remembered of a command under its idempotency key.
#[derive(Clone)]
pub struct Begun {
    pub id: ProcessId,
    pub pid: u32,
    pub replay: Weak<Replay>,
}

pub struct Command {
    pub id: ProcessId,
    pub pid: u32,
    cmd: Cmd,
    tag: Option<String>,
    started_at_ms: u64,
    /// A caller is reading its events, and will learn how it ended from them.
    attached: AtomicBool,
    stdin: tokio::sync::Mutex<Option<InputPipe>>,
    exit: SetOnce<Exit>,
}

impl Command {
    pub async fn exited(&self) -> Exit {
        *self.exit.wait().await
    }

    pub fn is_running(&self) -> bool {
        !self.exit.initialized()
    }

    /// Waits until the command has taken `bytes`. Returns whether it will take more.
    pub async fn write_stdin(&self, bytes: &[u8], close: bool) -> bool {
        let mut stdin = self.stdin.lock().await;
        let Some(pipe) = stdin.as_mut() else { return false };
        let taken = tokio::select! {
            biased;
            written = pipe.write_all(bytes) => written.is_ok(),
            _ = self.exited() => false,
        };
        if close || !taken {
            *stdin = None;
        }
        stdin.is_some()
    }

    /// The caller is gone. The command runs on, and stays listed once it has ended.
    pub fn detach(&self) {
        self.attached.store(false, Ordering::Relaxed);
    }

    fn info(&self) -> ProcessInfo {
        let exit = self.exit.get();
        ProcessInfo {
            id: self.id,
            pid: self.pid,
            cmd: self.cmd.clone(),
            tag: self.tag.clone(),
            started_at_ms: self.started_at_ms,
            running: exit.is_none(),
            exit_code: exit.and_then(|exit| exit.exit_code),
            exceeded: exit.and_then(|exit| exit.exceeded),
        }
    }
}

pub struct Commands {
    clock: Arc<dyn Clock>,
    table: Mutex<Table>,
    pub keys: Keys<Begun>,
}

#[derive(Default)]
struct Table {
    last_id: u64,
    unfinished: usize,
    listed: BTreeMap<ProcessId, Arc<Command>>,
    /// Oldest first.
    finished: VecDeque<ProcessId>,
    /// Of the last commands that had one, oldest first.
    replays: VecDeque<Arc<Replay>>,
}

impl Commands {
    pub fn new(clock: Arc<dyn Clock>) -> Self {
        Self { clock, table: Mutex::default(), keys: Keys::new() }
    }

    pub fn get(&self, id: ProcessId) -> Option<Arc<Command>> {
        lock(&self.table).listed.get(&id).cloned()
    }

    pub fn list(&self) -> Vec<ProcessInfo> {
        lock(&self.table).listed.values().map(|command| command.info()).collect()
    }

    fn admit(&self) -> Result<ProcessId, ApiError> {
        let mut table = lock(&self.table);
        if table.unfinished >= limits::RUNNING_COMMANDS {
            let message = format!("{} commands are running already", limits::RUNNING_COMMANDS);
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message));
        }
        table.unfinished += 1;
        table.last_id += 1;
        Ok(ProcessId(table.last_id))
    }

    fn finish(&self, id: ProcessId, keep_listed: bool) {
        let mut table = lock(&self.table);
        table.unfinished -= 1;
        if !keep_listed {
            table.listed.remove(&id);
            return;
        }
        table.finished.push_back(id);
        if table.finished.len() > limits::FINISHED_COMMANDS
            && let Some(oldest) = table.finished.pop_front()
        {
            table.listed.remove(&oldest);
        }
    }

    fn keep(&self, replay: Arc<Replay>) {
        let replays = &mut lock(&self.table).replays;
        replays.push_back(replay);
        if replays.len() > limits::REPLAYS {
            replays.pop_front();
        }
    }

    fn forget(&self, id: ProcessId) {
        let mut table = lock(&self.table);
        table.listed.remove(&id);
        table.finished.retain(|finished| *finished != id);
    }
}

/// Starts a command, whose events go to `sink`; without one its output is discarded.
pub async fn start(
    sandbox: &Arc<Sandbox>,
    request: ExecRequest,
    sink: Option<EventSink>,
    ticket: Option<Ticket<Begun>>,
) -> Result<Begun, ApiError> {
    let id = sandbox.commands.admit()?;
    let (started, outcome) = oneshot::channel();
    // In a task of its own, so that a caller who disconnects cannot orphan it half started.
    // Its first step is taken here, so that the command is on its way before that task is.
    let mut task = Box::pin(run(sandbox.clone(), id, request, sink, ticket, started));
    if task.as_mut().now_or_never().is_none() {
        tokio::spawn(task);
    }
    outcome.await.map_err(|_| ApiError::internal("the server is shutting down"))?
}

/// Returns whether there was a running command to kill.
pub async fn kill(sandbox: &Sandbox, id: ProcessId) -> Result<bool, ApiError> {
    let Some(command) = sandbox.commands.get(id).filter(|command| command.is_running()) else {
        return Ok(false);
    };
    sandbox.cell.kill(id).await;
    let survived = |_| ApiError::internal(format!("{id} was killed but has not ended"));
    timeout(KILL_WAIT, command.exited()).await.map_err(survived)?;
    sandbox.commands.forget(id);
    Ok(true)
}

async fn run(
    sandbox: Arc<Sandbox>,
    id: ProcessId,
    mut request: ExecRequest,
    sink: Option<EventSink>,
    ticket: Option<Ticket<Begun>>,
    started: oneshot::Sender<Result<Begun, ApiError>>,
) {
    let report = |outcome: Result<Begun, ApiError>| {
        ticket.as_ref().inspect(|ticket| ticket.settle(outcome.clone()));
        let _ = started.send(outcome);
    };
    let busy = sandbox.activity.busy();
    let began = Instant::now();
    let time_limit = request.time_limit();
    let mut env = sandbox.env.clone();
    if !request.env.is_empty() {
        Arc::make_mut(&mut env).append(&mut request.env);
    }
    let spawn = Spawn {
        id,
        argv: request.cmd.argv(),
        env,
        cwd: request.cwd,
        pipe_input: request.stdin.is_some() || request.open_stdin == Some(true),
        pipe_output: sink.is_some(),
    };
    let Child { pid, stdin, output, status } = match sandbox.cell.spawn(spawn).await {
        Ok(child) => child,
        Err(error) => {
            sandbox.commands.finish(id, false);
            return report(Err(error.into()));
        }
    };
    let command = Arc::new(Command {
        id,
        pid,
        cmd: request.cmd,
        tag: request.tag,
        started_at_ms: sandbox.commands.clock.now_ms(),
        attached: AtomicBool::new(sink.is_some()),
        stdin: stdin.into(),
        exit: SetOnce::new(),
    });
    lock(&sandbox.commands.table).listed.insert(id, command.clone());
    let replay = sink.as_ref().and_then(EventSink::replay);
    report(Ok(Begun { id, pid, replay: replay.as_ref().map(Arc::downgrade).unwrap_or_default() }));

    let feed = async {
        if let Some(text) = request.stdin {
            command.write_stdin(text.as_bytes(), true).await;
        }
    };
    let watch = async {
        let exit = wait(&sandbox, id, status, began, time_limit).await;
        sandbox.commands.finish(id, !command.attached.load(Ordering::Relaxed));
        replay.into_iter().for_each(|replay| sandbox.commands.keep(replay));
        let _ = command.exit.set(exit);
        drop(busy);
        command.write_stdin(&[], true).await;
    };
    let relay = async {
        if let Some((sink, pipes)) = sink.zip(output) {
            output::relay(&command, pipes, sink).await;
        }
    };
    // `feed` goes first, to hold stdin before the others can close it.
    tokio::join!(biased; feed, watch, relay);
}

async fn wait(
    sandbox: &Sandbox,
    id: ProcessId,
    mut status: BoxFuture<'static, ExitStatus>,
    began: Instant,
    time_limit: Option<Duration>,
) -> Exit {
    let in_time = match time_limit {
        Some(limit) => timeout(limit, &mut status).await.ok(),
        None => Some((&mut status).await),
    };
    let status = match in_time {
        Some(status) => status,
        None => tokio::join!(sandbox.cell.kill(id), status).1,
    };
    let (exit_code, signal, exceeded) = match status {
        ExitStatus::Code(code) => (Some(code), None, None),
        ExitStatus::Signal(signal) => (None, Some(signal), None),
        ExitStatus::OverQuota(signal, quota) => (None, Some(signal), Some(quota)),
    };
    Exit {
        exit_code,
        signal,
        exceeded,
        // It may have ended by itself just as its time ran out.
        timed_out: in_time.is_none() && signal == Some(SIGKILL),
        duration_ms: u64::try_from(began.elapsed().as_millis()).unwrap_or(u64::MAX),
    }
}
