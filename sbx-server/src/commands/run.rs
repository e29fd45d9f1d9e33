//! The task that sees one command from its start to the delivery of its end.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use sbx_io::lock;
use sbx_protocol::event::Exit;
use sbx_protocol::exec::{Cmd, ExecRequest, ProcessInfo, TerminalSize};
use sbx_protocol::ids::ProcessId;
use sbx_protocol::json::Invalid;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout};

use super::capture::Capture;
use super::input::Input;
use super::log::{Log, State};
use super::{Begun, launch};
use crate::authority::Pass;
use crate::error::ApiError;
use crate::keys::Ticket;
use crate::sandbox::Sandbox;
use crate::seams::{Child, ExitStatus, SIGHUP, SIGKILL, Terminal};

/// How long a killed command may take to die before the caller is told that it has not.
const KILL_WAIT: Duration = Duration::from_secs(10);

pub struct Command {
    pub id: ProcessId,
    pub pid: u32,
    pub log: Log,
    pub input: Input,
    cmd: Cmd,
    tag: Option<String>,
    started_at_ms: u64,
    terminal: Mutex<Option<Box<dyn Terminal>>>,
    /// A builtin, or one that was killed.
    is_hidden: AtomicBool,
    /// Ends one that is no process.
    stop: Arc<Notify>,
}

impl Command {
    pub fn is_running(&self) -> bool {
        self.log.state().exit.is_none()
    }

    pub fn resize(&self, size: TerminalSize) -> Result<(), ApiError> {
        match &*lock(&self.terminal) {
            Some(terminal) => terminal.resize(size).map_err(ApiError::internal),
            None if self.is_running() => {
                Err(Invalid::field("terminal", "the command has none").into())
            }
            None => Ok(()),
        }
    }

    /// Not once its caller has learned how it ended, or is about to.
    pub(super) fn is_listed(&self) -> bool {
        let state = self.log.state();
        !self.is_hidden.load(Relaxed)
            && (state.exit.is_none() || (state.callers == 0 && !state.has_sent_exit))
    }

    pub(super) fn info(&self) -> ProcessInfo {
        let exit = self.log.state().exit;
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

    async fn kill(&self, sandbox: &Sandbox) {
        self.stop.notify_one();
        sandbox.cell.kill(self.id).await;
    }
}

/// Starts a command. It is in the foreground if a caller is attached to `log` already.
pub async fn start(
    sandbox: &Arc<Sandbox>,
    request: ExecRequest,
    log: Log,
    pass: Pass,
    ticket: Option<Ticket<Begun>>,
) -> Result<Begun, ApiError> {
    let id = sandbox.commands.admit()?;
    let (started, outcome) = oneshot::channel();
    // In a task of its own, so that a caller who disconnects cannot orphan it half started.
    // Its first step is taken here, so that the command is on its way before that task is.
    let mut task: BoxFuture<'static, ()> =
        Box::pin(run(sandbox.clone(), id, request, log, pass, ticket, started));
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
    command.kill(sandbox).await;
    let survived = |_| ApiError::internal(format!("{id} was killed but has not ended"));
    timeout(KILL_WAIT, command.log.ended()).await.map_err(survived)?;
    command.is_hidden.store(true, Relaxed);
    sandbox.commands.settle_again(&command);
    Ok(true)
}

async fn run(
    sandbox: Arc<Sandbox>,
    id: ProcessId,
    mut request: ExecRequest,
    log: Log,
    pass: Pass,
    ticket: Option<Ticket<Begun>>,
    started: oneshot::Sender<Result<Begun, ApiError>>,
) {
    let report = |outcome: Result<Begun, ApiError>| {
        ticket.as_ref().inspect(|ticket| ticket.settle(outcome.clone()));
        let _ = started.send(outcome);
    };
    let (busy, began, stop) = (sandbox.activity.busy(), Instant::now(), Arc::new(Notify::new()));
    let (has_caller, time_limit) = (log.state().callers > 0, request.time_limit());
    let Child { pid, stdin, output, terminal, status } =
        match launch::launch(&sandbox, id, &mut request, &pass, &stop).await {
            Ok(child) => child,
            Err(error) => {
                sandbox.commands.note_end();
                return report(Err(error));
            }
        };
    let (is_builtin, is_fed) = (request.builtin == Some(true), request.open_stdin == Some(true));
    let command = Arc::new(Command {
        id,
        pid,
        input: Input::new(stdin, log.clone()),
        log,
        cmd: request.cmd,
        tag: request.tag,
        started_at_ms: sandbox.commands.clock.now_ms(),
        terminal: terminal.into(),
        is_hidden: is_builtin.into(),
        stop,
    });
    sandbox.commands.add(command.clone());
    report(Ok(Begun { id, pid }));

    let feed = async {
        if let Some(text) = request.stdin {
            let _ = command.input.write(None, text.as_bytes(), true).await;
        }
    };
    let watch = async {
        let mut capture = Capture::new(output);
        let exit = capture
            .until(Box::pin(wait(&sandbox, &command, status, began, time_limit)), &command.log)
            .await;
        sandbox.commands.note_end();
        command.log.change(|state| state.exit = Some(exit));
        drop(busy);
        command.input.close().await;
        // A terminal closes with its command, as a window does.
        if lock(&command.terminal).take().is_none() {
            capture.drain().await;
        }
    };
    let attend = async {
        if has_caller {
            attend(&sandbox, &command, is_fed, is_builtin).await;
        }
        command.log.ended().await;
        sandbox
            .commands
            .settle(&command, !has_caller || ticket.is_some() || request.resume.is_some());
    };
    // `feed` goes first, to hold stdin before the others can close it.
    tokio::join!(biased; feed, watch, attend);
}

/// Returns once the caller has the command's end, or the command has ended without one.
async fn attend(sandbox: &Sandbox, command: &Command, is_fed: bool, is_builtin: bool) {
    let log = &command.log;
    loop {
        log.until(&|state| state.callers == 0 || state.is_delivered()).await;
        let patience = log.state().patience;
        let is_decided =
            |state: &State| state.callers > 0 || state.is_delivered() || state.patience.is_zero();
        let _ = timeout(patience, log.until(&is_decided)).await;
        if log.state().is_delivered() {
            return;
        }
        if log.state().callers > 0 {
            continue;
        }
        let has_terminal = lock(&command.terminal).is_some();
        let is_cut_off = command.is_running()
            && (is_builtin || has_terminal || (is_fed && command.input.is_open()));
        log.change(|state| {
            state.stop_waiting();
            state.is_forfeited = is_cut_off;
        });
        if is_cut_off {
            match (is_builtin, has_terminal) {
                (true, _) => command.kill(sandbox).await,
                (_, true) => sandbox.cell.signal(command.id, SIGHUP).await,
                _ => {}
            }
            command.input.close().await;
        }
        log.until(&|state| state.callers > 0 || state.exit.is_some()).await;
        if log.state().callers == 0 {
            return;
        }
    }
}

async fn wait(
    sandbox: &Sandbox,
    command: &Command,
    mut status: BoxFuture<'static, ExitStatus>,
    began: Instant,
    time_limit: Option<Duration>,
) -> Exit {
    let in_time = match time_limit {
        Some(limit) => tokio::select! {
            biased;
            status = &mut status => Some(status),
            () = sandbox.life.sleep_awake(limit) => None,
        },
        None => Some((&mut status).await),
    };
    let status = match in_time {
        Some(status) => status,
        None => tokio::join!(command.kill(sandbox), status).1,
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
