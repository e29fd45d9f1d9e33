//! The process that starts one sandbox's commands, reaps their orphans and ends them all.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Resource, Rlimit, Signal, Uid, WaitOptions};
use sbx_io::fd_passing::{self, Inbox};
use sbx_protocol::ids::ProcessId;

use super::confine::{self, Confined};
use super::filters::Pass;
use super::invocation::{Invocation, Step};
use super::messages::{Confinement, Report, Request};
use super::spawn::{self, Attempt, Setting, Stack};
use super::sys::SingleThreaded;
use super::{descendants, freezer, sys, tools};
use crate::seams::{ExitStatus, SIGKILL};

struct Pipe {
    child: OwnedFd,
    server: OwnedFd,
}

pub struct Supervisor {
    process: SingleThreaded,
    pid: Pid,
    confined: Option<Confined>,
    /// In a pool, what each command takes on by itself.
    member: Option<(Uid, u64)>,
    pass: Pass,
    null: OwnedFd,
    child_ended: OwnedFd,
    running: HashMap<ProcessId, Pid>,
    /// Not even an orphan is left.
    childless: bool,
    /// How many commands it has been given.
    attempts: u64,
    /// While it is frozen: the processes that were stopped before.
    frozen: Option<Vec<Pid>>,
    stack: Stack,
    /// For the next command's stdin, stdout and stderr. We make them, so that they belong to the
    /// sandbox and it can reopen them as `/dev/stdout`.
    pipes: [Option<Pipe>; 3],
}

impl Supervisor {
    pub fn dedicated(
        process: SingleThreaded,
        open_files: Option<u64>,
        policed_at_abi: Option<u32>,
        pass: Pass,
    ) -> io::Result<Self> {
        let raised = rustix::process::getrlimit(Resource::Nofile);
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: open_files, ..raised })?;
        policed_at_abi.map(confine::hold_to_the_broker).transpose()?;
        Self::new(process, None, None, pass)
    }

    pub fn pooled(
        process: SingleThreaded,
        confinement: &Confinement,
        pass: Pass,
    ) -> io::Result<Self> {
        let confined = confine::enter(confinement, pass)?;
        let member = (confined.uid, confine::process_limit(confinement));
        Self::new(
            process,
            Some(confined),
            Some(member).filter(|_| !sbx_io::planted("no-uid")),
            pass,
        )
    }

    fn new(
        process: SingleThreaded,
        confined: Option<Confined>,
        member: Option<(Uid, u64)>,
        pass: Pass,
    ) -> io::Result<Self> {
        // SIGCONT and process groups reach across uids within one session.
        rustix::process::setsid()?;
        let pid = rustix::process::getpid();
        rustix::process::set_child_subreaper(Some(pid))?;
        Ok(Self {
            process,
            pid,
            confined,
            member,
            pass,
            null: File::options().read(true).write(true).open("/dev/null")?.into(),
            child_ended: sys::block_signals_and_watch_children()?,
            running: HashMap::new(),
            childless: true,
            attempts: 0,
            frozen: None,
            stack: Stack::new(),
            pipes: Default::default(),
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
        while self.reap_one(server, WaitOptions::empty()) {}
    }

    fn step(&mut self, server: &OwnedFd, inbox: &mut Inbox) -> io::Result<()> {
        // With nothing to reap or to kill, the next command's own process can wait for it.
        let mut next_command = || loop {
            match inbox.receive_blocking(server).ok()? {
                Request::Spawn(invocation) => return Some(*invocation),
                Request::Freeze(_) => fd_passing::send(server, &Report::Settled(true), &[]).ok()?,
                Request::Signal(..) | Request::Kill(_) => {}
            }
        };
        // After the first, a delete is as likely as a second.
        if self.childless
            && self.attempts != 1
            && let Ok(attempt) = self.spawn(&mut next_command)
        {
            return self.report(server, attempt);
        }
        if let Some(request) = inbox.take()? {
            return self.obey(server, request);
        }
        let mut ready = [server, &self.child_ended].map(|fd| PollFd::new(fd, PollFlags::IN));
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut ready, None))?;
        let [requested, child_ended] = ready.map(|fd| !fd.revents().is_empty());
        if child_ended {
            // The first exit is reported before anything else is done: a caller is waiting.
            self.reap_one(server, WaitOptions::NOHANG);

            let _ = rustix::io::read(&self.child_ended, &mut [0; 128]);
            while self.reap_one(server, WaitOptions::NOHANG) {}
        }
        if requested { inbox.fill(server).map(drop) } else { Ok(()) }
    }

    fn obey(&mut self, server: &OwnedFd, request: Request) -> io::Result<()> {
        match request {
            Request::Spawn(invocation) => {
                let mut invocation = Some(*invocation);
                let attempt = self.spawn(&mut || invocation.take());
                let failed = |errno| Some((invocation?, Err(Step::Setup.failed(errno))));
                self.report(server, attempt.unwrap_or_else(failed))?;
            }
            Request::Signal(id, signal) => {
                // An unreaped leader keeps its pid, so the group cannot be a stranger's.
                if let Some((pid, signal)) =
                    self.running.get(&id).zip(Signal::from_named_raw(signal))
                {
                    let _ = rustix::process::kill_process_group(*pid, signal);
                }
            }
            Request::Freeze(true) => {
                self.frozen = freezer::freeze(self.confined.as_ref());
                fd_passing::send(server, &Report::Settled(self.frozen.is_some()), &[])?;
            }
            Request::Freeze(false) => {
                self.frozen.take().inspect(|was_stopped| freezer::thaw(was_stopped));
                fd_passing::send(server, &Report::Settled(true), &[])?;
            }
            Request::Kill(id) => {
                if let Some(leader) = self.running.get(&id) {
                    descendants::kill_command(id, *leader);
                }
            }
        }
        Ok(())
    }

    /// Returns whether there was a child to reap.
    fn reap_one(&mut self, server: &OwnedFd, options: WaitOptions) -> bool {
        let waited = rustix::process::wait(options);
        self.childless = matches!(waited, Err(Errno::CHILD));
        let Ok(Some((pid, status))) = waited else { return false };
        if let Some((id, _)) = self.running.extract_if(|_, leader| *leader == pid).next() {
            let signal = ExitStatus::Signal(status.terminating_signal().unwrap_or(SIGKILL));
            let status = status.exit_status().map_or(signal, ExitStatus::Code);
            // If the server is gone, the next read says so.
            let _ = fd_passing::send(server, &Report::Exited(id, status), &[]);
        }
        true
    }

    fn spawn(
        &mut self,
        command: &mut dyn FnMut() -> Option<Invocation>,
    ) -> Result<Option<Attempt>, Errno> {
        let [stdin, stdout, stderr] = &mut self.pipes;
        let setting = Setting {
            null: self.null.as_fd(),
            pipes: [child_end(stdin, true)?, child_end(stdout, false)?, child_end(stderr, false)?],
            member: self.member,
            is_alone: self.childless,
            supervisor: self.pid,
            pass: self.pass,
        };
        spawn::spawn(&mut self.stack, &setting, command)
    }

    /// A tool is a copy of this process. So it is confined as we are, and out of its sandbox's reach.
    fn fork_tool(&mut self, invocation: &Invocation) -> Result<Pid, Errno> {
        if let Some(pid) = self.process.fork()? {
            return Ok(pid);
        }
        // With the server's ends left open here, its input would never end.
        let ends = std::mem::take(&mut self.pipes).map(|pipe| pipe.map(|pipe| pipe.child));
        // Fewer turns for a large copy. The kernel may refuse.
        ends.iter()
            .take(2)
            .flatten()
            .for_each(|pipe| rustix::pipe::fcntl_setpipe_size(pipe, 1 << 20).map_or((), drop));
        let stream = |index: usize| {
            ends[index].as_ref().filter(|_| invocation.pipes()[index]).unwrap_or(&self.null).as_fd()
        };
        let ready = spawn::prepare(self.member.is_some(), self.pid)
            .and_then(|()| spawn::take_streams([0, 1, 2].map(stream)));
        std::process::exit(ready.map_or(1, |()| tools::run(invocation)))
    }

    fn report(&mut self, server: &OwnedFd, attempt: Option<Attempt>) -> io::Result<()> {
        let (invocation, mut started) = attempt.ok_or(io::ErrorKind::UnexpectedEof)?;
        if invocation.tool.is_some() {
            started = started.and_then(|_| {
                self.fork_tool(&invocation).map_err(|errno| Step::Setup.failed(errno))
            });
        }
        (self.childless, self.attempts) = (false, self.attempts + 1);
        let pipes = self.pipes.iter_mut().zip(invocation.pipes());
        let used: Vec<Pipe> = pipes.filter_map(|(pipe, used)| pipe.take_if(|_| used)).collect();
        match started {
            Ok(pid) => {
                self.running.insert(invocation.id, pid);
                let ends: Vec<_> = used.iter().map(|pipe| pipe.server.as_fd()).collect();
                fd_passing::send(
                    server,
                    &Report::Started(invocation.id, pid.as_raw_pid().cast_unsigned()),
                    &ends,
                )
            }
            Err(failure) => {
                fd_passing::send(server, &Report::NotStarted(invocation.id, failure), &[])
            }
        }
    }
}

/// Makes the pipe, unless the last command left it unused.
fn child_end(slot: &mut Option<Pipe>, is_input: bool) -> Result<BorrowedFd<'_>, Errno> {
    let new = |(read, write)| {
        if is_input {
            Pipe { child: read, server: write }
        } else {
            Pipe { child: write, server: read }
        }
    };
    let pipe = slot.take().map_or_else(|| pipe_with(PipeFlags::CLOEXEC).map(new), Ok)?;
    let pipe: &Pipe = slot.insert(pipe);
    Ok(pipe.child.as_fd())
}
