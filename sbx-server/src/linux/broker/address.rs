//! Where a connect is to go, and the places on a host where it never may.

use std::fs::File;
use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV6, UdpSocket};
use std::ops::RangeInclusive;
use std::os::unix::fs::FileExt;

use rustix::fs::FileType;
use sbx_io::Doing;

use crate::linux::notify::Call;
use crate::linux::procfs;

const PORT_RANGE: &str = "/proc/sys/net/ipv4/ip_local_port_range";

/// The inode of the socket, and a copy of the address, if that is an IP address.
pub fn of_connect(call: &Call) -> Option<(u64, SocketAddr)> {
    let mut bytes = [0; size_of::<libc::sockaddr_in6>()];
    let len = usize::try_from(call.int(2)).ok()?.min(bytes.len());
    let memory = File::open(format!("/proc/{}/mem", call.thread.as_raw_pid())).ok()?;
    memory.read_exact_at(&mut bytes[..len], call.arguments[1]).ok()?;
    let peer = parse(&bytes[..len])?;
    let socket = procfs::open_file(call.thread, call.int(0))?;
    let is_socket = FileType::from_raw_mode(socket.st_mode) == FileType::Socket;
    (is_socket && call.is_waiting()).then_some((socket.st_ino, peer))
}

fn parse(bytes: &[u8]) -> Option<SocketAddr> {
    let (family, rest) = bytes.split_first_chunk()?;
    let (port, rest) = rest.split_first_chunk()?;
    let port = u16::from_be_bytes(*port);
    match u16::from_ne_bytes(*family).into() {
        libc::AF_INET => Some((*rest.first_chunk::<4>()?, port).into()),
        libc::AF_INET6 => {
            let (address, scope) = rest.get(4..)?.split_first_chunk::<16>()?;
            let scope = scope.first_chunk().map_or(0, |scope| u32::from_ne_bytes(*scope));
            Some(SocketAddrV6::new((*address).into(), port, 0, scope).into())
        }
        _ => None,
    }
}

/// The ports of this machine that no sandbox may connect to: the server's, and those that the
/// kernel hands to a socket which listens without having been bound, the only kind that a sandbox has.
pub struct GuardedPorts {
    control: u16,
    unbound: RangeInclusive<u16>,
}

impl GuardedPorts {
    pub fn new(control: u16) -> io::Result<Self> {
        let range = std::fs::read_to_string(PORT_RANGE).doing(PORT_RANGE)?;
        let mut ends = range.split_ascii_whitespace().filter_map(|end| end.parse().ok());
        let (low, high) = ends.next().zip(ends.next()).ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self { control, unbound: low..=high })
    }

    pub fn include(&self, peer: SocketAddr) -> bool {
        (peer.port() == self.control || self.unbound.contains(&peer.port())) && may_be_local(peer)
    }
}

/// Only an address of this machine can be bound. Any doubt counts as local.
fn may_be_local(mut peer: SocketAddr) -> bool {
    if let address @ IpAddr::V4(_) = peer.ip().to_canonical() {
        peer.set_ip(address);
    }
    peer.set_port(0);
    UdpSocket::bind(peer).err().is_none_or(|error| error.kind() != io::ErrorKind::AddrNotAvailable)
}
