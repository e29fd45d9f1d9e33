//! The zygote: a copy of this program, started without secrets or threads, that forks supervisors.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use sbx_io::fd_passing::{self, Channel, Inbox};
use sbx_io::{Doing, lock};

use super::messages::{Ready, Role};
use super::supervisor::Supervisor;
use super::{confine, sys};

pub const PROGRAM: &str = "sbx-supervisor";
const READY_WAIT: Duration = Duration::from_secs(30);

/// The server's handle on the zygote.
#[derive(Default)]
pub struct Zygote(Mutex<Option<UnixStream>>);

impl Zygote {
    /// Returns once the child has taken up `role`.
    pub async fn fork(&self, role: &Role) -> io::Result<Channel> {
        let (ours, theirs) = Channel::pair()?;
        self.request(role, &theirs)?;
        drop(theirs);
        // The child says nothing more until it is asked, so this inbox can go.
        let mut inbox = Inbox::default();
        let ready = tokio::time::timeout(READY_WAIT, ours.receive::<Ready>(&mut inbox)).await;
        ready
            .doing("starting a supervisor")?
            .doing("starting a supervisor")?
            .map_err(io::Error::other)?;
        Ok(ours)
    }

    fn request(&self, role: &Role, socket: &OwnedFd) -> io::Result<()> {
        let send = |zygote: &UnixStream| fd_passing::send(zygote, role, &[socket.as_fd()]);
        let mut zygote = lock(&self.0);
        // A dedicated sandbox's commands can kill it.
        if zygote.as_ref().is_some_and(|zygote| send(zygote).is_ok()) {
            return Ok(());
        }
        send(zygote.insert(start().doing("starting the zygote")?))
    }
}

fn start() -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut zygote = Command::new("/proc/self/exe");
    zygote.arg0(PROGRAM).env_clear().stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn()?;
    Ok(ours)
}

pub fn main() -> io::Result<()> {
    let process = sys::SingleThreaded::check()?;
    rustix::thread::set_name(c"sbx-supervisor")?;
    sys::close_inherited_on_exec()?;
    // Out of reach of the server's terminal: only the server decides when sandboxes end.
    rustix::process::setsid()?;
    // What a dead supervisor leaves behind comes to us.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    sys::reap_children_automatically();
    let mut inbox = Inbox::default();
    while let Ok(role) = inbox.receive_blocking::<Role>(rustix::stdio::stdin()) {
        let socket = inbox.take_fd()?;
        match process.fork() {
            Ok(true) => {
                drop(inbox);
                return take_up(role, socket);
            }
            Ok(false) => {}
            Err(error) => drop(report(&socket, Err(format!("fork: {error}")))),
        }
    }
    Ok(())
}

fn report(socket: &OwnedFd, ready: Ready) -> io::Result<()> {
    fd_passing::send(socket, &ready, &[])
}

fn take_up(role: Role, socket: OwnedFd) -> io::Result<()> {
    // Our stdin is the zygote's socket, which no confined process may hold; stdout is /dev/null.
    rustix::stdio::dup2_stdin(rustix::stdio::stdout())?;
    let supervisor = match role {
        Role::Dedicated { open_files } => Supervisor::dedicated(open_files).map(Some),
        Role::Pooled(confinement) => Supervisor::pooled(&confinement).map(Some),
        Role::Sweeper(uids) => confine::take_uids(uids).map(|confined| {
            confined.kill_sandbox();
            None
        }),
    };
    match supervisor {
        Ok(supervisor) => {
            report(&socket, Ok(()))?;
            supervisor.into_iter().for_each(|supervisor| supervisor.serve(&socket));
            Ok(rustix::net::shutdown(&socket, rustix::net::Shutdown::Both)?)
        }
        Err(error) => report(&socket, Err(error.to_string())),
    }
}
