//! The Landlock rulesets: of a pooled sandbox, and of a dedicated one with a network policy.

use std::io;
use std::path::Path;

use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, NetPort, PathBeneath,
    PathFd, Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr, RulesetError, RulesetStatus,
    Scope,
};

use sbx_io::planted;

/// The newest ABI whose rights this ruleset was written for.
const NEWEST: u32 = 10;
/// From this ABI on, TCP connects can be denied, and so left to the broker.
pub const BROKER_ABI: u32 = 4;

const READ_ONLY: &[&str] =
    &["/bin", "/etc", "/lib", "/lib32", "/lib64", "/opt", "/proc", "/sbin", "/sys", "/usr"];
/// Often a link into `/run`, which stays closed.
const RESOLVER: &str = "/etc/resolv.conf";
/// One by one: a rule on `/dev` would also open `/dev/shm`.
const DEVICES: &[&str] = &["/dev/full", "/dev/null", "/dev/random", "/dev/urandom", "/dev/zero"];

/// A terminal has no name until it is made, so another sandbox's is kept closed by its owner and mode.
const TERMINALS: &[&str] = &["/dev/ptmx", "/dev/pts", "/dev/tty"];

/// DNS, NTP, QUIC, and the port with which programs ask for their own address. No sandbox can have one.
const UDP_PORTS: [u16; 4] = [53, 80, 123, 443];

/// What the ruleset restricts at `abi`, for `/health`.
pub fn features(abi: u32) -> Vec<String> {
    let since = [
        (1, "files"),
        (2, "refer"),
        (3, "truncate"),
        (4, "tcp-bind"),
        (4, "tcp-connect"),
        (5, "device-ioctl"),
        (6, "abstract-sockets"),
        (6, "signals"),
        (9, "pathname-sockets"),
        (10, "udp"),
    ];
    since.iter().filter(|(first, _)| abi >= *first).map(|(_, name)| name.to_string()).collect()
}

pub fn enforce(home: &Path, abi: u32) -> io::Result<()> {
    let abi = ABI::from(abi.min(NEWEST).cast_signed());
    let (files, net) = (kept(AccessFs::from_all(abi)), kept(AccessNet::from_all(abi)));
    let mut paths = vec![PathBeneath::new(PathFd::new(home).map_err(io::Error::other)?, files)];
    // What the image lacks needs no rule.
    let mut allow = |names: &[&str], access: BitFlags<AccessFs>| {
        let found = names.iter().filter_map(|name| PathFd::new(name).ok());
        paths.extend(
            found
                .filter(|_| access.intersects(files))
                .map(|fd| PathBeneath::new(fd, access & files)),
        );
    };
    allow(READ_ONLY, AccessFs::from_read(abi));
    allow(&[RESOLVER, super::preload::DIR], AccessFs::ReadFile.into());
    allow(TERMINALS, AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::IoctlDev);
    allow(DEVICES, AccessFs::ReadFile | AccessFs::WriteFile);
    // TCP is granted for no port. UDP may be sent from a port that the kernel picks.
    let ports = UDP_PORTS
        .map(|port| (port, AccessNet::ConnectSendUdp))
        .into_iter()
        .chain([(0, AccessNet::BindUdp)]);
    let ports = ports
        .filter(|(_, access)| net.contains(*access))
        .map(|(port, access)| NetPort::new(port, access));
    restrict(|| {
        let ruleset = handling(net, kept(Scope::from_all(abi)))?.handle_access(files)?.create()?;
        ruleset.add_rules(paths.into_iter().map(Ok::<_, RulesetError>))?.add_rules(ports.map(Ok))
    })
}

/// A domain also keeps its processes from tracing, and from ABI 6 from killing, any outside it.
pub fn deny_connects(abi: u32) -> io::Result<()> {
    let scopes = Scope::from_all(ABI::from(abi.min(NEWEST).cast_signed())) & Scope::Signal;
    restrict(|| handling(AccessNet::ConnectTcp.into(), scopes)?.create())
}

fn handling(net: BitFlags<AccessNet>, scopes: BitFlags<Scope>) -> Result<Ruleset, RulesetError> {
    let ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    let ruleset = if net.is_empty() { ruleset } else { ruleset.handle_access(net)? };
    if scopes.is_empty() { Ok(ruleset) } else { ruleset.scope(scopes) }
}

fn restrict(ruleset: impl FnOnce() -> Result<RulesetCreated, RulesetError>) -> io::Result<()> {
    match ruleset().and_then(RulesetCreated::restrict_self).map_err(io::Error::other)?.ruleset {
        RulesetStatus::FullyEnforced => Ok(()),
        status => Err(io::Error::other(format!("the ruleset is {status:?}"))),
    }
}

/// All of them, except in a build that takes layers away.
fn kept<A: Access + std::fmt::Debug>(rights: BitFlags<A>) -> BitFlags<A> {
    let is_taken = |right: &A| cfg!(sbx_planted_bugs) && planted(&format!("no-{right:?}"));
    rights.iter().filter(|right| !is_taken(right)).collect()
}
