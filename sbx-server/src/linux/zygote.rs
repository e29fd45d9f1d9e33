//! The zygote: a copy of this program, started without secrets or threads, that forks supervisors.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sbx_io::fd_passing::{self, Channel, Inbox};
use sbx_io::{Doing, lock, planted, planted_variable};

use super::broker::Broker;
use super::filters::{self, Filtering, Pass};
use super::messages::{Confinement, Ready, Role};
use super::peer::Peer;
use super::supervisor::Supervisor;
use super::{confine, disk, sys};

pub const PROGRAM: &str = "sbx-supervisor";
const READY_WAIT: Duration = Duration::from_secs(30);

/// The server's handle on the zygote.
pub struct Zygote {
    is_pooled: bool,
    broker: Option<Arc<Broker>>,
    socket: Mutex<Option<(UnixStream, u32)>>,
}

impl Zygote {
    pub fn new(is_pooled: bool, broker: Option<Arc<Broker>>) -> Arc<Self> {
        Arc::new(Self { is_pooled, broker, socket: Mutex::default() })
    }

    /// Returns once the child has been verified and has taken up `role`. The socket to it has no
    /// address, so nobody else can ever be at its other end.
    pub async fn fork(&self, role: &Role) -> io::Result<(Channel, Peer)> {
        let (first, theirs) = Channel::pair()?;
        let zygote = self.request(role, &theirs)?;
        drop(theirs);
        let attach = async {
            // The child says nothing more until it is asked, so this inbox can go.
            let mut inbox = Inbox::default();
            first.receive::<Ready>(&mut inbox).await?.map_err(io::Error::other)?;
            let socket = inbox.take_fd()?;
            let (peer, bridge) = (Peer::verify(&socket, zygote)?, Channel::new(socket.into())?);
            bridge.send(&Ready::Ok(())).await?;
            bridge.receive::<Ready>(&mut inbox).await?.map_err(io::Error::other)?;
            io::Result::Ok((bridge, peer))
        };
        tokio::time::timeout(READY_WAIT, attach)
            .await
            .map_err(Into::into)
            .flatten()
            .doing("starting a supervisor")
    }

    /// Returns the zygote's pid.
    fn request(&self, role: &Role, socket: &OwnedFd) -> io::Result<u32> {
        let send = |(zygote, pid): &(UnixStream, u32)| {
            fd_passing::send(zygote, role, &[socket.as_fd()]).map(|()| *pid)
        };
        let mut zygote = lock(&self.socket);
        match zygote.as_ref().map(send) {
            Some(Ok(pid)) => Ok(pid),
            // Its commands may have changed the loader, and a new zygote starts out unfiltered.
            Some(lost) if self.broker.is_some() && !self.is_pooled => {
                lost.doing("the zygote is gone")
            }
            // A dedicated sandbox's commands can kill it.
            _ => send(zygote.insert(self.start().doing("starting the zygote")?)),
        }
    }

    fn start(&self) -> io::Result<(UnixStream, u32)> {
        let (ours, theirs) = UnixStream::pair()?;
        let zygote = Command::new("/proc/self/exe")
            .arg0(PROGRAM)
            .env_clear()
            .envs(planted_variable())
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()?;
        fd_passing::send(
            &ours,
            &Filtering { is_pooled: self.is_pooled, is_brokered: self.broker.is_some() },
            &[],
        )?;
        let mut inbox = Inbox::default();
        ours.set_read_timeout(Some(READY_WAIT))?;
        inbox.receive_blocking::<Ready>(&ours)?.map_err(io::Error::other)?;
        if let Some(broker) = self.broker.clone().filter(|_| !planted("no-broker")) {
            broker.listen(inbox.take_fd()?)?;
        }
        Ok((ours, zygote.id()))
    }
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
    let (server, mut inbox) = (rustix::stdio::stdin(), Inbox::default());
    let pass = match filters::install(inbox.receive_blocking(server)?) {
        // No supervisor may inherit the listener, so it is closed here.
        Ok((pass, listener)) => {
            fd_passing::send(
                server,
                &Ready::Ok(()),
                listener.as_ref().map(AsFd::as_fd).as_slice(),
            )?;
            pass
        }
        Err(error) => return report(server, Err(format!("installing seccomp filters: {error}"))),
    };
    while let Ok(role) = inbox.receive_blocking::<Role>(server) {
        let socket = inbox.take_fd()?;
        match process.fork() {
            Ok(None) => {
                drop(inbox);
                return take_up(process, role, socket, pass);
            }
            Ok(Some(_)) => {}
            Err(error) => drop(report(&socket, Err(format!("fork: {error}")))),
        }
    }
    Ok(())
}

fn report(socket: impl AsFd, ready: Ready) -> io::Result<()> {
    fd_passing::send(socket, &ready, &[])
}

fn take_up(process: sys::SingleThreaded, role: Role, first: OwnedFd, pass: Pass) -> io::Result<()> {
    // Our stdin is the zygote's socket, which no confined process may hold; stdout is /dev/null.
    rustix::stdio::dup2_stdin(rustix::stdio::stdout())?;
    // The kernel tells the server who made this one. Once confined, we could not be looked at.
    let (socket, servers): (OwnedFd, OwnedFd) =
        UnixStream::pair().map(|(ours, theirs)| (ours.into(), theirs.into()))?;
    fd_passing::send(&first, &Ready::Ok(()), &[servers.as_fd()])?;
    drop((first, servers));
    Inbox::default().receive_blocking::<Ready>(&socket)?.map_err(io::Error::other)?;
    let supervisor = match role {
        Role::Dedicated { open_files, policed_at_abi } => {
            Supervisor::dedicated(process, open_files, policed_at_abi, pass).map(Some)
        }
        Role::Pooled { confinement, is_new } => {
            let Confinement { home, uids, .. } = &confinement;
            let made = if is_new { disk::make_home(home, uids.sandbox()) } else { Ok(()) };
            made.doing("making the home")
                .and_then(|()| Supervisor::pooled(process, &confinement, pass).map(Some))
        }
        Role::Sweeper(uids) => confine::take_uids(uids, pass).map(|confined| {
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
