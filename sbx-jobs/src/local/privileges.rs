//! Dropping from the owner of new namespaces to what an HF Job's root has.

use std::collections::BTreeMap;
use std::io;

use rustix::io::Errno;
use rustix::thread::{CapabilitySet, CapabilitySets};
use sbx_io::Doing;
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

/// A container's usual set, without `CAP_NET_RAW`.
const KEPT: CapabilitySet = CapabilitySet::AUDIT_WRITE
    .union(CapabilitySet::CHOWN)
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::MKNOD)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SYS_CHROOT);

/// What no namespace keeps apart from the machine.
const DENIED_CALLS: &[libc::c_long] = &[
    // The session keyring is inherited from the user.
    libc::SYS_add_key,
    libc::SYS_keyctl,
    libc::SYS_request_key,
    // It makes sockets without `socket`.
    libc::SYS_io_uring_setup,
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_syslog,
    libc::SYS_userfaultfd,
];
/// The families that a network namespace confines. vsock, for one, leads out of it.
const FAMILIES: &[libc::c_int] = &[libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];
/// On x86-64, a call's number with this bit set is the same call again.
const X32: libc::c_long = 0x4000_0000;

pub fn drop_to_those_of_a_job() -> io::Result<()> {
    let all = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    for capability in all.filter(|capability| !KEPT.contains(*capability)) {
        match rustix::thread::remove_capability_from_bounding_set(capability) {
            // Past the last one that this kernel knows.
            Err(Errno::INVAL) => break,
            dropped => dropped.doing("dropping a capability")?,
        }
    }
    let sets =
        CapabilitySets { effective: KEPT, permitted: KEPT, inheritable: CapabilitySet::empty() };
    rustix::thread::set_capabilities(None, sets).doing("dropping capabilities")?;
    let filter = filter().map_err(io::Error::other)?;
    seccompiler::apply_filter(&filter)
        .map_err(io::Error::other)
        .doing("installing the seccomp filter")
}

fn filter() -> Result<BpfProgram, BackendError> {
    let is_not = |family: &libc::c_int| {
        SeccompCondition::new(
            0,
            SeccompCmpArgLen::Dword,
            SeccompCmpOp::Ne,
            family.cast_unsigned().into(),
        )
    };
    let other_family = SeccompRule::new(FAMILIES.iter().map(is_not).collect::<Result<_, _>>()?)?;
    let denied = DENIED_CALLS.iter().map(|call| (*call, Vec::new()));
    let rules: BTreeMap<_, _> = denied
        .chain([(libc::SYS_socket, vec![other_family])])
        .flat_map(|(call, rules)| [(call, rules.clone()), (call | X32, rules)])
        .collect();
    let deny = SeccompAction::Errno(libc::EPERM.cast_unsigned());
    SeccompFilter::new(rules, SeccompAction::Allow, deny, std::env::consts::ARCH.try_into()?)?
        .try_into()
}
