//! The process that builds one job from outside it, and outlives it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::ExitCode;

use rustix::event::{PollFd, PollFlags};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};
use rustix::stdio::stdin;
use rustix::thread::ThreadNameSpaceType;
use sbx_io::Doing;
use sbx_io::fd_passing::{self, Inbox};
use sbx_protocol::env::Env;
use sbx_protocol::ids::JobId;
use serde::{Deserialize, Serialize};

use super::network::{INTERFACE, Network, Pasta, Resolver};
use super::{IdMap, init, loopback_guard, sys};

/// The `argv[0]` under which a program is asked to call [`keeper_main`].
pub const KEEPER_PROGRAM: &str = "sbx-keeper";

/// The backend's first message. Each later one asks for a socket.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub id: JobId,
    /// `None` is our own server.
    pub command: Option<Vec<String>>,
    pub env: Env,
    pub ids: IdMap,
    pub hidden: Vec<PathBuf>,
}

pub type Ready = Result<Network, String>;
/// `Ok` comes with a descriptor.
pub type SocketReply = Result<(), String>;

/// Exits as the job did. The backend is on stdin. Call it before opening anything.
pub fn keeper_main() -> ExitCode {
    let mut inbox = Inbox::default();
    match build(&mut inbox) {
        Ok(job) => {
            let _ = job.serve(&mut inbox);
            ExitCode::from(job.init.end())
        }
        Err(error) => {
            let _ = fd_passing::send(stdin(), &Ready::Err(error.to_string()), &[]);
            ExitCode::FAILURE
        }
    }
}

/// The job's pid 1, which takes the whole job with it, also if we merely exit.
struct Init {
    pid: Pid,
    pidfd: OwnedFd,
}

impl Init {
    fn end(&self) -> u8 {
        let _ = rustix::process::pidfd_send_signal(&self.pidfd, Signal::KILL);
        let status = rustix::process::waitpid(Some(self.pid), WaitOptions::empty()).ok().flatten();
        let code =
            status.and_then(|(_, s)| s.exit_status().or(s.terminating_signal().map(|n| 128 + n)));
        code.and_then(|code| u8::try_from(code).ok()).unwrap_or(u8::MAX)
    }
}

struct Job {
    init: Init,
    _pasta: Option<Pasta>,
}

fn build(inbox: &mut Inbox) -> io::Result<Job> {
    sys::close_inherited()?;
    rustix::thread::set_name(c"sbx-keeper")?;
    // The job must not share a terminal with anyone.
    rustix::process::setsid()?;
    let plan: Plan = inbox.receive_blocking(stdin())?;
    let resolver = Resolver::of_machine();
    let program = File::open("/proc/self/exe")?;

    let (to_init, to_keeper) = UnixStream::pair()?;
    let Some(pid) = sys::fork_into_namespaces().doing(NO_NAMESPACES)? else {
        drop(to_init);
        init::run(&plan, &resolver, &program, &to_keeper)
    };
    drop(to_keeper);
    let init = Init { pid, pidfd: rustix::process::pidfd_open(pid, PidfdFlags::empty())? };
    plan.ids.apply(pid).doing("mapping the job's uids")?;
    fd_passing::send(&to_init, &(), &[])?;
    let mut from_init = Inbox::default();
    from_init.receive_blocking::<init::Built>(&to_init)?.map_err(io::Error::other)?;

    let (network, pasta) = Pasta::connect(pid, &resolver);
    let namespaces = ThreadNameSpaceType::USER | ThreadNameSpaceType::NETWORK;
    rustix::thread::move_into_thread_name_spaces(init.pidfd.as_fd(), namespaces)
        .doing("entering the job's network")?;
    if pasta.is_some() {
        loopback_guard::install(INTERFACE).doing("closing the way to the machine's loopback")?;
    }
    fd_passing::send(&to_init, &(), &[])?;
    fd_passing::send(stdin(), &Ready::Ok(network), &[])?;
    Ok(Job { init, _pasta: pasta })
}

const NO_NAMESPACES: &str = "this machine does not let us make user namespaces (see `sbx doctor`)";

impl Job {
    /// Makes sockets in the job's network, until the job ends or the backend hangs up.
    fn serve(&self, inbox: &mut Inbox) -> io::Result<()> {
        loop {
            let mut ready = [self.init.pidfd.as_fd(), stdin()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut ready, None))?;
            if !ready[0].revents().is_empty() {
                return Ok(());
            }
            inbox.fill(stdin())?;
            while let Some(()) = inbox.take()? {
                let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
                match rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)
                {
                    Ok(socket) => {
                        fd_passing::send(stdin(), &SocketReply::Ok(()), &[socket.as_fd()])?
                    }
                    Err(errno) => {
                        fd_passing::send(stdin(), &SocketReply::Err(errno.to_string()), &[])?
                    }
                }
            }
        }
    }
}
