//! Keeps packets for loopback addresses inside the job.
//!
//! Any process can name the interface that a packet leaves by (`IP_PKTINFO`, `SO_BINDTODEVICE`).
//! The kernel then ignores the routes of `lo`, and `pasta` as Debian 12 ships it delivers the
//! packet to the machine's own loopback. A local route on that interface turns it back.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType, netdevice};

/// Must be called from inside the job's network.
pub fn install(interface: &str) -> io::Result<()> {
    let netlink = rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
    let index = netdevice::name_to_index(&netlink, interface)?;
    add_local_route(&netlink, libc::AF_INET, &Ipv4Addr::new(127, 0, 0, 0).octets(), 8, index)?;
    match add_local_route(&netlink, libc::AF_INET6, &Ipv6Addr::LOCALHOST.octets(), 128, index) {
        // The job has no IPv6.
        Err(Errno::OPNOTSUPP | Errno::ACCESS) => Ok(()),
        added => Ok(added?),
    }
}

/// `ip route add local ADDRESS/PREFIX dev INTERFACE metric 1024`, as rtnetlink(7) encodes it.
fn add_local_route(
    netlink: &OwnedFd,
    family: i32,
    address: &[u8],
    prefix: u8,
    interface: u32,
) -> Result<(), Errno> {
    const HEADER_BYTES: usize = 16;
    const BEHIND_LO: u32 = 1024;
    let family = u8::try_from(family).map_err(|_| Errno::INVAL)?;
    let mut route = vec![family, prefix, 0, 0, libc::RT_TABLE_LOCAL, libc::RTPROT_STATIC];
    route.extend([libc::RT_SCOPE_HOST, libc::RTN_LOCAL, 0, 0, 0, 0]);
    let attributes = [
        (libc::RTA_DST, address),
        (libc::RTA_OIF, &interface.to_ne_bytes()),
        (libc::RTA_PRIORITY, &BEHIND_LO.to_ne_bytes()),
    ];
    for (kind, value) in attributes {
        route.extend(u16::try_from(4 + value.len()).map_err(|_| Errno::INVAL)?.to_ne_bytes());
        route.extend(kind.to_ne_bytes().iter().chain(value));
    }
    let length = u32::try_from(HEADER_BYTES + route.len()).map_err(|_| Errno::INVAL)?;
    let flags = u16::try_from(libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE)
        .map_err(|_| Errno::INVAL)?;
    let request = [
        &length.to_ne_bytes()[..],
        &libc::RTM_NEWROUTE.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &[0; 8],
        &route,
    ];
    rustix::io::write(netlink, &request.concat())?;

    let mut answer = [0; HEADER_BYTES + 4];
    rustix::io::read(netlink, &mut answer)?;
    let [.., a, b, c, d] = answer;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        negated => Err(Errno::from_raw_os_error(-negated)),
    }
}
