//! The process that starts one sandbox's commands, reaps their orphans and ends them all.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Resource, Rlimit, Signal, WaitOptions};
use sbx_io::fd_passing::{self, Inbox};
use sbx_protocol::exec::StartFailure;
use sbx_protocol::ids::ProcessId;
use sbx_protocol::os_text;

use super::confine::{self, Confined};
use super::messages::{Confinement, Report, Request};
use super::spawn::{self, Failure, Plan};
use super::{descendants, sys};
use crate::seams::{ExitStatus, SIGKILL, Spawn, SpawnError};

/// For a command whose environment has no `PATH`.
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

pub struct Supervisor {
    confined: Option<Confined>,
    limits: Vec<(Resource, Rlimit)>,
    null: OwnedFd,
    child_ended: OwnedFd,
    running: BTreeMap<ProcessId, Pid>,
}

impl Supervisor {
    pub fn dedicated(open_files: Option<u64>) -> io::Result<Self> {
        let raised = rustix::process::getrlimit(Resource::Nofile);
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: open_files, ..raised })?;
        Self::new(None, Vec::new())
    }

    pub fn pooled(confinement: &Confinement) -> io::Result<Self> {
        Self::new(Some(confine::enter(confinement)?), confine::command_limits(confinement))
    }

    fn new(confined: Option<Confined>, limits: Vec<(Resource, Rlimit)>) -> io::Result<Self> {
        // SIGCONT and process groups reach across uids within one session.
        rustix::process::setsid()?;
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        Ok(Self {
            confined,
            limits,
            null: File::options().read(true).write(true).open("/dev/null")?.into(),
            child_ended: sys::block_signals_and_watch_children()?,
            running: BTreeMap::new(),
        })
    }

    /// Returns once the server has hung up and no process of the sandbox is left.
    pub fn serve(mut self, server: &OwnedFd) {
        let mut inbox = Inbox::default();
        while self.step(server, &mut inbox).is_ok() {}
        match &self.confined {
            Some(confined) => confined.kill_sandbox(),
            None => descendants::kill_all(),
        }
        self.reap(server, WaitOptions::empty());
    }

    fn step(&mut self, server: &OwnedFd, inbox: &mut Inbox) -> io::Result<()> {
        let mut ready = [server, &self.child_ended].map(|fd| PollFd::new(fd, PollFlags::IN));
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut ready, None))?;
        let [requested, child_ended] = ready.map(|fd| !fd.revents().is_empty());
        if child_ended {
            let _ = rustix::io::read(&self.child_ended, &mut [0; 128]);
            self.reap(server, WaitOptions::NOHANG);
        }
        if requested {
            inbox.fill(server)?;
            while let Some(request) = inbox.take()? {
                self.obey(server, request)?;
            }
        }
        Ok(())
    }

    fn obey(&mut self, server: &OwnedFd, request: Request) -> io::Result<()> {
        match request {
            Request::Spawn(command) => match self.start(&command) {
                Ok((pid, pipes)) => {
                    self.running.insert(command.id, pid);
                    let pipes: Vec<BorrowedFd<'_>> = pipes.iter().map(AsFd::as_fd).collect();
                    let started = Report::Started(command.id, pid.as_raw_pid().cast_unsigned());
                    fd_passing::send(server, &started, &pipes)?;
                }
                Err(error) => {
                    fd_passing::send(server, &Report::NotStarted(command.id, error), &[])?
                }
            },
            Request::Signal(id, signal) => {
                // An unreaped leader keeps its pid, so the group cannot be a stranger's.
                if let Some((pid, signal)) =
                    self.running.get(&id).zip(Signal::from_named_raw(signal))
                {
                    let _ = rustix::process::kill_process_group(*pid, signal);
                }
            }
            Request::Kill(id) => {
                if let Some(leader) = self.running.get(&id) {
                    descendants::kill_command(id, *leader);
                }
            }
        }
        Ok(())
    }

    fn reap(&mut self, server: &OwnedFd, options: WaitOptions) {
        while let Ok(Some((pid, status))) = rustix::process::wait(options) {
            if let Some((id, _)) = self.running.extract_if(.., |_, leader| *leader == pid).next() {
                let signal = ExitStatus::Signal(status.terminating_signal().unwrap_or(SIGKILL));
                let status = status.exit_status().map_or(signal, ExitStatus::Code);
                // If the server is gone, the next read says so.
                let _ = fd_passing::send(server, &Report::Exited(id, status), &[]);
            }
        }
    }

    /// Returns the server's ends of the pipes. We make them, so that they belong to the sandbox
    /// and it can reopen them as `/dev/stdout`.
    fn start(&self, command: &Spawn) -> Result<(Pid, Vec<OwnedFd>), SpawnError> {
        let pipe = |wanted: bool| wanted.then(|| pipe_with(PipeFlags::CLOEXEC)).transpose();
        let machine = |errno: Errno| SpawnError::Machine(errno.to_string());
        let (stdin, to_stdin) = pipe(command.pipe_input).map_err(machine)?.unzip();
        let (from_stdout, stdout) = pipe(command.pipe_output).map_err(machine)?.unzip();
        let (from_stderr, stderr) = pipe(command.pipe_output).map_err(machine)?.unzip();

        let program = command.argv.first().map_or("", String::as_str);
        let search = command.env.get("PATH").map_or(DEFAULT_PATH, String::as_str);
        let env = command.env.iter().map(|(name, value)| format!("{name}={value}"));
        let limits = [&self.limits[..], &[descendants::tag(command.id)]].concat();
        let plan = Plan {
            candidates: &c_strings(candidates(program, search))?,
            argv: &c_strings(&command.argv)?,
            env: &c_strings(env)?,
            cwd: &c_strings(&command.cwd)?.pop(),
            stdio: [&stdin, &stdout, &stderr].map(|end| end.as_ref().unwrap_or(&self.null).as_fd()),
            limits: &limits,
            uid: self.confined.as_ref().map(|confined| confined.uid),
        };
        match spawn::spawn(&plan) {
            Ok(pid) => {
                Ok((pid, [to_stdin, from_stdout, from_stderr].into_iter().flatten().collect()))
            }
            Err(Failure::Setup(errno)) => Err(machine(errno)),
            Err(Failure::Cwd(errno)) => Err(SpawnError::Cwd {
                cwd: command.cwd.clone().unwrap_or_default(),
                cause: errno.to_string(),
            }),
            Err(Failure::Exec(errno)) => Err(cannot_run(program, errno)),
        }
    }
}

fn candidates(program: &str, search: &str) -> Vec<String> {
    if program.is_empty() || program.contains('/') {
        return vec![program.to_owned()];
    }
    let in_dir = |dir: &str| format!("{}/{program}", if dir.is_empty() { "." } else { dir });
    search.split(':').map(in_dir).collect()
}

fn c_strings(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Vec<CString>, SpawnError> {
    let strings = texts.into_iter().map(|text| CString::new(os_text::decode(text.as_ref())));
    strings.collect::<Result<_, _>>().map_err(|error| SpawnError::Machine(error.to_string()))
}

fn cannot_run(program: &str, errno: Errno) -> SpawnError {
    let (cause, failure) = match errno {
        Errno::NOENT => ("no such program".into(), Some(StartFailure::NotFound)),
        Errno::ACCESS | Errno::NOEXEC => (errno.to_string(), Some(StartFailure::NotExecutable)),
        Errno::AGAIN => ("the sandbox has reached max_procs".into(), None),
        _ => (errno.to_string(), None),
    };
    SpawnError::Program { program: program.to_owned(), cause, failure }
}
