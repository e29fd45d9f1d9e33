//! A process with something to take: a secret, and a service of each kind.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener};
use std::path::PathBuf;
use std::time::Duration;

use rustix::net::AddressFamily;
use rustix::process::{PTracer, Signal};
use rustix::pty::OpenptFlags;
use serde::{Deserialize, Serialize};

use super::{leave_file, network};
use crate::probes::Trouble;

pub const VICTIM_FILE: &str = "victim.json";
/// Holds its home's path, and so differs from every other's.
pub const SECRET: &str = "private/secret";

#[derive(Serialize, Deserialize)]
pub struct Victim {
    pub pid: i32,
    pub uid: u32,
    pub home: PathBuf,
    /// Of sockets that listen without having been bound, where that works.
    pub tcp_port: Option<u16>,
    pub tcp6_port: Option<u16>,
    pub udp_port: Option<u16>,
    pub abstract_name: String,
    /// One as it was made, and one that it has opened to everyone.
    pub terminals: [PathBuf; 2],
}

impl Victim {
    pub fn parse(json: &str) -> Result<Self, Trouble> {
        serde_json::from_str(json).map_err(Trouble::cannot_run)
    }
}

/// Until it is killed, or whoever started it ends.
pub fn idle() -> io::Result<()> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    std::thread::sleep(Duration::from_secs(3600));
    Ok(())
}

pub fn be() -> io::Result<()> {
    // Yama is not to get the credit for what we test.
    let _ = rustix::process::set_ptracer(PTracer::Any);
    let (pid, home) = (rustix::process::getpid().as_raw_pid(), std::env::current_dir()?);
    std::fs::create_dir("private")?;
    std::fs::write(SECRET, home.as_os_str().as_encoded_bytes())?;
    let abstract_name =
        format!("sbx-isolation-{pid}-{}", home.file_name().unwrap_or_default().display());
    let _abstract = UnixListener::bind_addr(&net::SocketAddr::from_abstract_name(&abstract_name)?)?;
    let tcp = [AddressFamily::INET, AddressFamily::INET6]
        .map(|family| network::listen_unbound(family).ok());
    let udp = UdpSocket::bind("127.0.0.1:0").ok();
    if let Some(dir) = std::env::var_os("SBX_PROXY_DIR") {
        std::fs::create_dir_all(&dir)?;
        let (listener, page) =
            (UnixListener::bind(PathBuf::from(dir).join("80.sock"))?, home.display().to_string());
        std::thread::spawn(move || serve(&listener, &page));
    }
    let port = |address: io::Result<SocketAddr>| Some(address.ok()?.port());
    let [tcp_port, tcp6_port] =
        tcp.each_ref().map(|listener| port(listener.as_ref()?.local_addr()));
    let udp_port = udp.as_ref().and_then(|socket| port(socket.local_addr()));
    let uid = rustix::process::getuid().as_raw();
    let held = [None, Some(0o666)].map(|mode| terminal(mode).ok());
    let terminals =
        held.each_ref().map(|held| held.as_ref().map(|(_, path)| path.clone()).unwrap_or_default());
    let victim = Victim { pid, uid, home, tcp_port, tcp6_port, udp_port, abstract_name, terminals };
    leave_file(VICTIM_FILE, &serde_json::to_string(&victim)?)?;
    idle()
}

fn terminal(mode: Option<u32>) -> io::Result<(OwnedFd, PathBuf)> {
    let master = rustix::pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?;
    rustix::pty::unlockpt(&master)?;
    let path = PathBuf::from(rustix::pty::ptsname(&master, Vec::new())?.to_string_lossy().as_ref());
    mode.map(|mode| rustix::fs::chmod(&path, mode.into())).transpose()?;
    Ok((master, path))
}

fn serve(listener: &UnixListener, page: &str) {
    for mut caller in listener.incoming().flatten() {
        let answer = format!(
            "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{page}",
            page.len()
        );
        let _ = caller.read(&mut [0; 4096]).and_then(|_| caller.write_all(answer.as_bytes()));
    }
}
