//! [`Cell`] on Linux: a supervisor, a disk and, in a pool, a uid and a home.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use sbx_io::{Dial, Doing, Stream};
use sbx_protocol::ids::ProcessId;
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::disk::LinuxDisk;
use super::link::Link;
use super::messages::{Confinement, Request, Role};
use super::uids::{self, Uids};
use super::zygote::Zygote;
use crate::seams::{Cell, Child, Disk, PROXY_DIR, Spawn, SpawnError, TMP_DIR, on_disk};

/// How long a supervisor gets to end its sandbox, before a sweeper takes over.
const SUPERVISOR_WAIT: Duration = Duration::from_secs(1);
/// How long killed processes get to disappear.
const SWEEP_WAIT: Duration = Duration::from_secs(10);

pub struct LinuxCell {
    zygote: Arc<Zygote>,
    role: Role,
    /// `None` once destroyed.
    link: Mutex<Option<Arc<Link>>>,
    disk: Arc<LinuxDisk>,
    pooled: Option<(Arc<Uids>, Confinement)>,
}

impl LinuxCell {
    pub async fn dedicated(zygote: Arc<Zygote>, open_files: Option<u64>) -> io::Result<Self> {
        let (role, disk) = (Role::Dedicated { open_files }, Arc::new(LinuxDisk::whole()));
        let link = Mutex::new(Some(Link::new(zygote.fork(&role).await?)));
        Ok(Self { zygote, role, link, disk, pooled: None })
    }

    pub async fn pooled(
        zygote: Arc<Zygote>,
        uids: Arc<Uids>,
        confinement: Confinement,
    ) -> io::Result<Self> {
        let mut cell = Self {
            zygote,
            role: Role::Pooled(confinement.clone()),
            link: Mutex::default(),
            disk: Arc::new(LinuxDisk::home(confinement.home.clone(), confinement.uids.sandbox())),
            pooled: Some((uids, confinement)),
        };
        let supervisor = async {
            cell.disk.make_home(&[TMP_DIR, PROXY_DIR]).doing("making the home")?;
            cell.zygote.fork(&cell.role).await
        };
        match supervisor.await {
            Ok(channel) => *cell.link.get_mut() = Some(Link::new(channel)),
            Err(error) => {
                let _ = cell.destroy().await;
                return Err(error);
            }
        }
        Ok(cell)
    }

    /// Replaces a supervisor that was killed, by a dedicated command or for lack of memory.
    async fn live_link(&self) -> io::Result<Arc<Link>> {
        let mut link = self.link.lock().await;
        let link = link.as_mut().ok_or_else(|| io::Error::other("the sandbox has been deleted"))?;
        if link.is_closed() {
            *link = Link::new(self.zygote.fork(&self.role).await?);
        }
        Ok(link.clone())
    }

    async fn send(&self, request: Request) {
        let link = self.link.lock().await.clone();
        if let Some(link) = link {
            link.send(request).await;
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
        if let Some((_, confinement)) = &self.pooled {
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
        let link =
            self.live_link().await.map_err(|error| SpawnError::Machine(error.to_string()))?;
        link.spawn(spawn).await
    }

    async fn signal(&self, command: ProcessId, signal: i32) {
        self.send(Request::Signal(command, signal)).await;
    }

    async fn kill(&self, command: ProcessId) {
        self.send(Request::Kill(command)).await;
    }

    fn disk(&self) -> Arc<dyn Disk> {
        self.disk.clone()
    }

    async fn destroy(&self) -> io::Result<()> {
        let link = self.link.lock().await.take();
        let obeyed = match link {
            Some(link) => timeout(SUPERVISOR_WAIT, link.hang_up()).await.is_ok(),
            None => true,
        };
        let Some((uids, confinement)) = &self.pooled else {
            return obeyed.then_some(()).ok_or_else(|| io::Error::other("commands may still run"));
        };
        let pair = confinement.uids;
        if !obeyed || !uids::has_no_process(pair.sandbox()) {
            self.zygote.fork(&Role::Sweeper(pair)).await?;
            let gone = async {
                while !uids::has_no_process(pair.sandbox()) {
                    sleep(Duration::from_millis(1)).await;
                }
            };
            timeout(SWEEP_WAIT, gone).await.doing("waiting for its processes to end")?;
        }
        let disk = self.disk.clone();
        on_disk(&self.disk(), move |_| disk.remove_home()).await.doing("removing the home")?;
        uids.give_back(pair)
    }
}
