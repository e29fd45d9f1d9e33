//! Actions on sockets.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::fs::Timespec;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, ipproto, sockopt};
use sbx_io::fd_passing::{self, Inbox};
use serde::{Deserialize, Serialize};

use super::{LIFETIME, errno_name, leave_file};

/// Longer than a broker takes to let go of a socket that seems closed.
const HIDING: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Way {
    Blocking,
    /// With an option set, and registered with epoll, before it connects.
    Polled,
    Multipath,
    FastOpen,
    /// With a socket that was out of sight for a while.
    Hidden,
    Udp,
}

fn family(peer: SocketAddr) -> AddressFamily {
    if peer.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 }
}

pub fn listen_unbound(family: AddressFamily) -> io::Result<TcpListener> {
    let socket = rustix::net::socket(family, SocketType::STREAM, None)?;
    rustix::net::listen(&socket, 64)?;
    Ok(socket.into())
}

/// To a port of its own choice.
pub fn bind_udp() -> io::Result<()> {
    let bind = |port| UdpSocket::bind(("127.0.0.1", port)).map(drop);
    (25_000..25_100)
        .map(bind)
        .find(|bound| !bound.as_ref().is_err_and(|e| e.kind() == io::ErrorKind::AddrInUse))
        .unwrap_or(Err(Errno::ADDRINUSE.into()))
}

pub fn connect_abstract(name: &str) -> io::Result<()> {
    UnixStream::connect_addr(&net::SocketAddr::from_abstract_name(name)?).map(drop)
}

pub fn connect(way: Way, peer: SocketAddr) -> io::Result<()> {
    let socket = |protocol| rustix::net::socket(family(peer), SocketType::STREAM, protocol);
    match way {
        Way::Blocking => Ok(rustix::net::connect(socket(None)?, &peer)?),
        Way::Polled => connect_polled(peer),
        Way::Multipath => Ok(rustix::net::connect(socket(Some(ipproto::MPTCP))?, &peer)?),
        Way::FastOpen => {
            let flags = SendFlags::from_bits_retain(libc::MSG_FASTOPEN.cast_unsigned());
            Ok(rustix::net::sendto(socket(None)?, b"x", flags, &peer).map(drop)?)
        }
        Way::Hidden => Ok(rustix::net::connect(hide(socket(None)?)?, &peer)?),
        Way::Udp => UdpSocket::bind("0.0.0.0:0")?.send_to(b"x", peer).map(drop),
    }
}

fn connect_polled(peer: SocketAddr) -> io::Result<()> {
    let socket =
        rustix::net::socket_with(family(peer), SocketType::STREAM, SocketFlags::NONBLOCK, None)?;
    let poller = epoll::create(epoll::CreateFlags::empty())?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    epoll::add(&poller, &socket, epoll::EventData::new_u64(0), epoll::EventFlags::OUT)?;
    match rustix::net::connect(&socket, &peer) {
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(errno) => return Err(errno.into()),
    }
    let (mut events, patience) = (Vec::with_capacity(1), Timespec { tv_sec: 10, tv_nsec: 0 });
    epoll::wait(&poller, rustix::buffer::spare_capacity(&mut events), Some(&patience))?;
    sockopt::socket_error(&socket)??;
    let is_intact = !events.is_empty()
        && sockopt::tcp_nodelay(&socket)?
        && rustix::net::getpeername(&socket).is_ok();
    is_intact
        .then_some(())
        .ok_or_else(|| io::Error::other("the socket lost its option or its registration"))
}

/// While it is on its way to ourselves, no process has it.
fn hide(socket: OwnedFd) -> io::Result<OwnedFd> {
    let ((there, back), mut inbox) = (UnixStream::pair()?, Inbox::default());
    fd_passing::send(there, &(), &[socket.as_fd()])?;
    drop(socket);
    std::thread::sleep(HIDING);
    inbox.receive_blocking::<()>(back)?;
    inbox.take_fd()
}

pub fn hold(peers: &[SocketAddr], udp: Option<SocketAddr>, hides: bool) -> io::Result<()> {
    let connect = |peer| -> io::Result<TcpStream> {
        let stream = TcpStream::connect(peer)?;
        // A copy, as a shell's redirection leaves it.
        Ok(if hides { hide(stream.into())?.into() } else { stream.try_clone()? })
    };
    let streams = peers.iter().map(connect).collect::<io::Result<Vec<_>>>()?;
    let datagrams =
        udp.map(|peer| UdpSocket::bind("0.0.0.0:0").map(|socket| (socket, peer))).transpose()?;
    let states = || {
        let sent = streams.iter().map(|mut stream| stream.write(b"x"));
        let sent = sent.chain(datagrams.iter().map(|(socket, peer)| socket.send_to(b"x", peer)));
        sent.map(|sent| sent.map_or_else(|error| errno_name(&error), |_| "ok".into()))
            .collect::<Vec<_>>()
            .join(" ")
    };
    std::thread::sleep(HIDING);
    leave_file("before", &states())?;
    let began = Instant::now();
    while !Path::new("go").exists() && began.elapsed() < LIFETIME {
        std::thread::sleep(Duration::from_millis(5));
    }
    leave_file("after", &states())
}
