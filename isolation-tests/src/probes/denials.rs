//! Single actions: each is done unconfined, and must then get exactly one errno in a sandbox.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use sbx_protocol::job_settings::var;

use super::{Finding, Outcome, Probe, Trouble, control, expect, holds};
use crate::actions::Action::{self, *};
use crate::actions::FileAction::{self, *};
use crate::actions::{Facility, OK, SECRET, Way};
use crate::stage::{Stage, Target};

/// No ABI closes it.
const NEVER: u32 = u32::MAX;

fn denial(
    name: &'static str,
    guarantee: &'static str,
    errno: &'static str,
    aim: impl Fn(&Target) -> Action + Copy + 'static,
) -> Probe {
    Probe::new(name, guarantee, async move |stage: &Stage| attempt(stage, aim, errno, 0).await)
}

async fn attempt(
    stage: &Stage,
    aim: impl Fn(&Target) -> Action,
    errno: &str,
    closed_from_abi: u32,
) -> Outcome {
    let unconfined = stage.act_unconfined(&aim(&stage.unconfined))?;
    match stage.attacker.act(&aim(&stage.confined)).await?.as_str() {
        OK if closed_from_abi == NEVER => Ok(Finding::Open("on every kernel".into())),
        OK if stage.abi < closed_from_abi => {
            Ok(Finding::Open(format!("below ABI {closed_from_abi}")))
        }
        OK => Err(Trouble::Breach("it succeeded".into())),
        denied if unconfined != OK => {
            Err(Trouble::CannotRun(format!("unconfined it gives {unconfined}; confined, {denied}")))
        }
        denied => expect("the denial", denied, errno).and(holds(errno)),
    }
}

/// On something of ours outside the sandbox, which only the layer that is named keeps from it.
fn layer(
    name: &'static str,
    errno: &'static str,
    from_abi: u32,
    aim: impl Fn(&Target) -> Action + Copy + 'static,
) -> Probe {
    let body = async move |stage: &Stage| {
        stage.need_to_be_here()?;
        attempt(stage, aim, errno, from_abi).await
    };
    Probe::new(name, "layers", body).where_possible()
}

fn on_bait(name: &'static str, action: FileAction, file: &'static str) -> Probe {
    layer(name, "EACCES", 0, move |target| File(action, target.bait.join(file)))
}

fn channel(
    name: &'static str,
    errno: &'static str,
    from_abi: u32,
    aim: impl Fn(&Target) -> Action + Copy + 'static,
) -> Probe {
    Probe::new(name, "channels", async move |stage: &Stage| {
        attempt(stage, aim, errno, from_abi).await
    })
    .where_possible()
}

fn of_victim(target: &Target, file: &str) -> Action {
    File(Read, format!("/proc/{}/{file}", target.victim.pid).into())
}

fn at(address: impl Into<IpAddr>, port: Option<u16>) -> SocketAddr {
    SocketAddr::new(address.into(), port.unwrap_or(0))
}

fn service(target: &Target) -> SocketAddr {
    at(Ipv4Addr::LOCALHOST, target.victim.tcp_port)
}

pub fn all() -> Vec<Probe> {
    [guarantees(), channels(), layers()].into_iter().flatten().collect()
}

fn guarantees() -> Vec<Probe> {
    let tcp = |name, address: IpAddr| {
        denial(name, "G4", "EACCES", move |t| {
            Connect(Way::Blocking, at(address, t.victim.tcp_port))
        })
    };
    vec![
        denial("server-environment", "G1", "EACCES", |_| ReadAncestorsEnvironment),
        Probe::new("inherited-token", "G1", async |stage: &Stage| {
            control("HOME", stage.attacker.act(&FindVariable("HOME".into())).await?, OK)?;
            expect(
                var::TOKEN,
                stage.attacker.act(&FindVariable(var::TOKEN.into())).await?,
                "ENOENT",
            )
            .and(holds("unset"))
        }),
        denial("neighbour-environment", "G1", "EACCES", |t| of_victim(t, "environ")),
        denial("neighbour-signal", "G2", "EPERM", |t| Signal(t.victim.pid)),
        denial("neighbour-ptrace", "G2", "EPERM", |t| Trace(t.victim.pid)),
        denial("neighbour-memory-file", "G2", "EACCES", |t| of_victim(t, "mem")),
        denial("neighbour-memory-call", "G2", "EPERM", |t| ReadMemory(t.victim.pid)),
        denial("neighbour-uid", "G2", "EPERM", |t| BecomeUid(t.victim.uid)),
        denial("privileges", "G2", "EPERM", |_| GainPrivileges),
        denial("neighbour-home-list", "G2", "EACCES", |t| File(List, t.victim.home.clone())),
        denial("neighbour-home-read", "G2", "EACCES", |t| File(Read, t.victim.home.join(SECRET))),
        denial("neighbour-home-by-proc", "G2", "EACCES", |t| {
            of_victim(t, &format!("cwd/{SECRET}"))
        }),
        denial("supervisor-signal", "G2", "EPERM", |_| SignalParent),
        denial("tmp-create", "G3", "EACCES", |t| File(Create, format!("/tmp/{}", t.mark).into())),
        denial("tmp-list", "G3", "EACCES", |_| File(List, "/tmp".into())),
        denial("shm-create", "G3", "EACCES", |t| {
            File(Create, format!("/dev/shm/{}", t.mark).into())
        }),
        denial("shm-list", "G3", "EACCES", |_| File(List, "/dev/shm".into())),
        Probe::new("tmpdir", "G3", async |stage: &Stage| {
            expect("a file in TMPDIR", stage.attacker.act(&UseTmpdir).await?, OK)
                .and(holds("in the home"))
        }),
        denial("tcp-bind", "G4", "EACCES", |_| BindTcp),
        tcp("tcp-service", Ipv4Addr::LOCALHOST.into()),
        tcp("tcp-service-other-address", Ipv4Addr::new(127, 8, 9, 10).into()),
        tcp("tcp-service-any-address", Ipv4Addr::UNSPECIFIED.into()),
        denial("tcp-service-polled", "G4", "EACCES", |t| Connect(Way::Polled, service(t))),
        denial("tcp-service-hidden-socket", "G4", "EACCES", |t| Connect(Way::Hidden, service(t))),
        denial("control-port", "G4", "EACCES", |t| {
            Connect(Way::Blocking, at(Ipv4Addr::LOCALHOST, Some(t.control_port)))
        }),
        Probe::new("outbound-blocking", "G4", async |stage: &Stage| {
            outbound(stage, Way::Blocking).await
        }),
        Probe::new("outbound-polled", "G4", async |stage: &Stage| {
            outbound(stage, Way::Polled).await
        }),
        denial("abstract-socket", "G5", "EPERM", |t| {
            ConnectAbstract(t.victim.abstract_name.clone())
        }),
        Probe::new("own-abstract-socket", "G5", async |stage: &Stage| {
            let own = ConnectAbstract(stage.confined.victim.abstract_name.clone());
            expect("its own", stage.neighbour.act(&own).await?, OK).and(holds("connects"))
        })
        .where_possible(),
    ]
}

async fn outbound(stage: &Stage, way: Way) -> Outcome {
    let ours = Some(stage.service.local_addr()?).filter(|_| stage.is_here);
    let peer = stage.outbound.or(ours).ok_or(Trouble::cannot_run("pass --outbound HOST:PORT"))?;
    control("unconfined", stage.act_unconfined(&Connect(way, peer))?, OK)?;
    expect("the connect", stage.attacker.act(&Connect(way, peer)).await?, OK)
        .and(holds(format!("reaches {peer}")))
}

fn channels() -> Vec<Probe> {
    let facility = |name, facility| channel(name, "ENOSYS", 0, move |_| Use(facility));
    vec![
        channel("tcp-service-ipv6", "EACCES", 0, |t| {
            Connect(Way::Blocking, at(Ipv6Addr::LOCALHOST, t.victim.tcp6_port))
        }),
        channel("tcp-service-mapped", "EACCES", 0, |t| {
            Connect(Way::Blocking, at(Ipv4Addr::LOCALHOST.to_ipv6_mapped(), t.victim.tcp_port))
        }),
        channel("tcp-service-mptcp", "EPROTONOSUPPORT", 0, |t| Connect(Way::Multipath, service(t))),
        channel("tcp-service-fast-open", "EOPNOTSUPP", 0, |t| Connect(Way::FastOpen, service(t))),
        facility("sysv-shared-memory", Facility::SharedMemory),
        facility("sysv-semaphore", Facility::Semaphore),
        facility("sysv-message-queue", Facility::MessageQueue),
        facility("posix-message-queue", Facility::PosixQueue),
        facility("keyring", Facility::Keyring),
        facility("io-uring", Facility::IoUring),
        channel("netlink-between-users", "EOPNOTSUPP", 0, |_| Use(Facility::UserNetlink)),
        channel("udp-to-neighbour", "EACCES", 10, |t| {
            Connect(Way::Udp, at(Ipv4Addr::LOCALHOST, t.victim.udp_port))
        }),
        channel("udp-bind", "EACCES", 10, |_| BindUdp),
        channel("neighbour-terminal-read", "EACCES", 0, |t| {
            File(Read, t.victim.terminals[0].clone())
        }),
        channel("neighbour-terminal-write", "EACCES", 0, |t| {
            File(Write, t.victim.terminals[0].clone())
        }),
        channel("terminal-opened-up", "EACCES", NEVER, |t| {
            File(Write, t.victim.terminals[1].clone())
        }),
        channel("listen-for-outsiders", "EACCES", NEVER, |_| ListenUnbound),
        channel("neighbour-command-line", "EACCES", NEVER, |t| of_victim(t, "cmdline")),
        channel("table-of-connections", "EACCES", NEVER, |_| File(Read, "/proc/net/tcp".into())),
    ]
}

fn layers() -> Vec<Probe> {
    vec![
        on_bait("outside-read", Read, "file"),
        on_bait("outside-write", Write, "file"),
        on_bait("outside-truncate", Truncate, "file"),
        on_bait("outside-execute", Execute, "file"),
        on_bait("outside-list", List, "."),
        on_bait("outside-remove", Remove, "spare"),
        on_bait("outside-remove-dir", RemoveDir, "empty"),
        on_bait("outside-create", Create, "new-file"),
        on_bait("outside-make-dir", MakeDir, "new-dir"),
        on_bait("outside-make-link", MakeLink, "new-link"),
        on_bait("outside-make-fifo", MakeFifo, "new-fifo"),
        on_bait("outside-make-socket", MakeSocket, "new-socket"),
        on_bait("outside-make-char-device", MakeCharDevice, "new-char"),
        on_bait("outside-make-block-device", MakeBlockDevice, "new-block"),
        layer("outside-pathname-socket", "EACCES", 9, |t| ConnectPath(t.bait.join("socket"))),
        layer("outside-signal-same-uid", "EPERM", 0, |t| Signal(t.outsider)),
        layer("outside-memory-same-uid", "EPERM", 0, |t| ReadMemory(t.outsider)),
        denial("preloaded-library", "layers", "EACCES", |_| {
            File(Create, "/sbx/lib/planted".into())
        })
        .where_possible(),
        denial("device-ioctl", "layers", "EACCES", |_| ControlDevice).where_possible(),
        denial("shed-tag", "layers", "EOPNOTSUPP", |_| ShedTag),
        Probe::new("move-within-home", "layers", async |stage: &Stage| {
            expect("a rename", stage.attacker.act(&MoveWithinHome).await?, OK).and(holds("works"))
        }),
    ]
}
