//! The seccomp filters. The zygote installs them once, so they cost a new sandbox nothing.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;

use libc::{c_int, c_long};
use sbx_io::{Random, SystemRandom, planted};
use seccompiler::SeccompCmpOp::{self, Eq, MaskedEq, Ne};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter,
    SeccompRule,
};
use serde::{Deserialize, Serialize};

use super::notify;

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Filtering {
    /// Close what sandboxes of one host would otherwise share.
    pub is_pooled: bool,
    /// Send IP sockets and connects to the broker, and close the ways around it.
    pub is_brokered: bool,
}

/// In an unused argument, it lets a call of our own through. No command can learn it.
#[derive(Clone, Copy)]
pub struct Pass(pub u64);

/// The arguments with which a call matches: all of these.
type When = Vec<(u8, SeccompCmpOp, u64)>;
type Calls = Vec<(c_long, When)>;

/// What neither a uid nor Landlock keeps apart, and what outlives a sandbox.
const SHARED: &[c_long] = &[
    libc::SYS_shmget,
    libc::SYS_shmat,
    libc::SYS_shmctl,
    libc::SYS_semget,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_semctl,
    libc::SYS_msgget,
    libc::SYS_msgsnd,
    libc::SYS_msgrcv,
    libc::SYS_msgctl,
    libc::SYS_mq_open,
    libc::SYS_mq_unlink,
    libc::SYS_add_key,
    libc::SYS_keyctl,
    libc::SYS_request_key,
    // Memory that no quota would see.
    libc::SYS_memfd_secret,
];
/// `FS_IOC_RESVSP`, `FS_IOC_RESVSP64` and `FS_IOC_ZERO_RANGE`: `fallocate` under other names.
const PREALLOCATIONS: [u64; 3] = [0x4030_5828, 0x4030_582a, 0x4030_5839];
/// On x86-64, a call's number with this bit set is the same call again.
const X32: c_long = 0x4000_0000;
/// Where x32 has numbers of its own: `ioctl`, `sendmsg`, `sendmmsg` and `setsockopt`.
const X32_ONLY: [c_long; 4] = [514, 518, 538, 541];
const PASS_ARGUMENT: u8 = 5;

fn is(argument: u8, value: c_int) -> (u8, SeccompCmpOp, u64) {
    (argument, Eq, value.cast_unsigned().into())
}

fn is_not(argument: u8, value: c_int) -> (u8, SeccompCmpOp, u64) {
    (argument, Ne, value.cast_unsigned().into())
}

fn flag(argument: u8, flag: c_int, is_set: bool) -> (u8, SeccompCmpOp, u64) {
    let flag = flag.cast_unsigned().into();
    (argument, MaskedEq(flag), if is_set { flag } else { 0 })
}

/// Ways to send packets that involve no `connect`, or that go elsewhere than it says.
fn around_the_broker() -> Calls {
    let families = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];
    let option = |level, name| (libc::SYS_setsockopt, vec![is(1, level), is(2, name)]);
    vec![
        (libc::SYS_socket, families.map(|family| is_not(0, family)).into()),
        // Other netlink protocols carry messages between users.
        (libc::SYS_socket, vec![is(0, libc::AF_NETLINK), is_not(2, libc::NETLINK_ROUTE)]),
        (libc::SYS_socketpair, vec![is_not(0, libc::AF_UNIX)]),
        (libc::SYS_sendto, vec![flag(3, libc::MSG_FASTOPEN, true)]),
        (libc::SYS_sendmsg, vec![flag(2, libc::MSG_FASTOPEN, true)]),
        (libc::SYS_sendmmsg, vec![flag(3, libc::MSG_FASTOPEN, true)]),
        option(libc::IPPROTO_TCP, libc::TCP_FASTOPEN_CONNECT),
        // Source routing.
        option(libc::IPPROTO_IPV6, libc::IPV6_RTHDR),
        option(libc::IPPROTO_IPV6, libc::IPV6_2292PKTOPTIONS),
    ]
}

/// Returns the descriptor on which the broker is to listen, if there is one.
pub fn install(
    Filtering { is_pooled, is_brokered }: Filtering,
) -> io::Result<(Pass, Option<OwnedFd>)> {
    let pass = Pass(u64::from_ne_bytes(<dyn Random>::bytes(&SystemRandom)));
    if !is_pooled && !is_brokered {
        return Ok((pass, None));
    }
    let not_ours = || (PASS_ARGUMENT, Ne, pass.0);
    let always = |call: &c_long| (*call, Vec::new());
    // It makes sockets and connections without the calls that we watch.
    let mut absent: Calls = vec![always(&libc::SYS_io_uring_setup)];
    let mut unsupported = around_the_broker();
    let mut brokered = vec![
        (libc::SYS_socket, vec![is(0, libc::AF_INET)]),
        (libc::SYS_socket, vec![is(0, libc::AF_INET6)]),
        always(&libc::SYS_connect),
    ];
    // The broker and the meter could no longer look into the process. Programs that ask for this
    // tend to give up if it fails, and within one sandbox it protects nothing.
    let ignored = vec![(libc::SYS_prctl, vec![is(0, libc::PR_SET_DUMPABLE), is(1, 0), not_ours()])];
    if is_pooled {
        absent.extend(SHARED.iter().map(always));
        unsupported.extend(PREALLOCATIONS.map(|request| (libc::SYS_ioctl, vec![(1, Eq, request)])));
        // A command's tag may be read, but not set.
        let locks = |argument| (argument, Eq, libc::RLIMIT_LOCKS as u64);
        unsupported.push((libc::SYS_setrlimit, vec![locks(0)]));
        unsupported
            .push((libc::SYS_prlimit64, vec![locks(1), (2, SeccompCmpOp::Gt, 0), not_ours()]));
        brokered.push((libc::SYS_fallocate, vec![flag(1, libc::FALLOC_FL_PUNCH_HOLE, false)]));
    }
    if cfg!(target_arch = "x86_64") {
        let watched = [&absent, &unsupported, &brokered, &ignored].into_iter().flatten();
        let twins: Calls = watched
            .map(|(call, _)| *call)
            .chain(X32_ONLY)
            .map(|call| always(&(call | X32)))
            .collect();
        absent.extend(twins);
    }

    rustix::thread::set_no_new_privs(true)?;
    if !planted("no-seccomp") {
        for (calls, errno) in
            [(absent, libc::ENOSYS), (unsupported, libc::EOPNOTSUPP), (ignored, 0)]
        {
            let program = compile(calls, SeccompAction::Errno(errno.cast_unsigned()));
            seccompiler::apply_filter(&program.map_err(io::Error::other)?)
                .map_err(io::Error::other)?;
        }
    }
    if !is_brokered || planted("no-broker") {
        return Ok((pass, None));
    }
    // seccompiler has no action for a notification, so another stands in for it.
    let mut program = compile(brokered, SeccompAction::Trace(0)).map_err(io::Error::other)?;
    let returns = program.iter_mut().filter(|step| u32::from(step.code) == libc::BPF_RET);
    returns
        .filter(|step| step.k == libc::SECCOMP_RET_TRACE)
        .for_each(|step| step.k = libc::SECCOMP_RET_USER_NOTIF);
    Ok((pass, Some(notify::install(&program)?)))
}

fn compile(calls: Calls, action: SeccompAction) -> Result<BpfProgram, BackendError> {
    let mut rules = BTreeMap::<_, Vec<_>>::new();
    for (call, when) in calls {
        let conditions = when.into_iter().map(|(argument, test, value)| {
            // The kernel ignores the upper half of an `int`, so we must too.
            let is_wide = argument == PASS_ARGUMENT || test == SeccompCmpOp::Gt;
            let width = if is_wide { SeccompCmpArgLen::Qword } else { SeccompCmpArgLen::Dword };
            SeccompCondition::new(argument, width, test, value)
        });
        let conditions: Vec<_> = conditions.collect::<Result<_, _>>()?;
        let rule = (!conditions.is_empty()).then(|| SeccompRule::new(conditions)).transpose()?;
        rules.entry(call).or_default().extend(rule);
    }
    SeccompFilter::new(rules, SeccompAction::Allow, action, std::env::consts::ARCH.try_into()?)?
        .try_into()
}
