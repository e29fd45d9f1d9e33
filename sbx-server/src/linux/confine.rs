//! How a pooled sandbox's supervisor confines itself. Its commands inherit all of it, and if any
//! step fails there is no sandbox.

use std::io;

use rustix::process::{Gid, Resource, Rlimit, Uid};
use rustix::thread::CapabilitySet;
use sbx_io::{Doing, planted};

use super::filters::Pass;
use super::messages::Confinement;
use super::uids::UidPair;
use super::{ruleset, sys};

const MIB: u64 = 1024 * 1024;

/// Proof that this process's uids reach one sandbox and nothing else.
pub struct Confined {
    pub uid: Uid,
}

impl Confined {
    /// One atomic step, so a fork bomb cannot outrun it.
    pub fn kill_sandbox(&self) {
        sys::signal_all(libc::SIGKILL);
    }

    pub fn stop_sandbox(&self) {
        sys::signal_all(libc::SIGSTOP);
    }
}

/// Soft and hard alike, and never above what the job itself has.
fn limit(resource: Resource, most: u64) -> (Resource, Rlimit) {
    let most = rustix::process::getrlimit(resource).maximum.map_or(most, |job| job.min(most));
    (resource, Rlimit { current: Some(most), maximum: Some(most) })
}

/// Leaves room for one more within the job's own limit.
pub fn process_limit(Confinement { quota, .. }: &Confinement) -> u64 {
    let (_, most) = limit(Resource::Nproc, u64::from(quota.max_procs) + 1);
    most.maximum.unwrap_or(0).max(2) - 1
}

/// For a dedicated sandbox with a network policy.
pub fn hold_to_the_broker(landlock_abi: u32) -> io::Result<()> {
    // A job has none of these. A server that was started by hand may.
    let ways_out = CapabilitySet::NET_ADMIN
        | CapabilitySet::NET_RAW
        | CapabilitySet::SYS_ADMIN
        | CapabilitySet::SYS_MODULE
        | CapabilitySet::SYS_PTRACE
        | CapabilitySet::SYS_RAWIO
        | CapabilitySet::BPF;
    let mut sets = rustix::thread::capabilities(None)?;
    for set in [&mut sets.effective, &mut sets.permitted, &mut sets.inheritable] {
        set.remove(ways_out);
    }
    rustix::thread::set_capabilities(None, sets).doing("dropping capabilities")?;
    ruleset::deny_connects(landlock_abi).doing("enforcing Landlock")
}

pub fn enter(confinement: &Confinement, pass: Pass) -> io::Result<Confined> {
    // When memory runs out, the kernel is to kill a sandbox's process before the server.
    std::fs::write("/proc/self/oom_score_adj", "1000").doing("setting the OOM score")?;

    for (resource, most) in [
        limit(Resource::Core, 0),
        limit(Resource::Nofile, 4096),
        limit(Resource::Fsize, u64::from(confinement.quota.max_disk_mb).max(8192) * MIB),
        limit(Resource::Cpu, 86_400),
    ] {
        rustix::process::setrlimit(resource, most).doing(format_args!("limiting {resource:?}"))?;
    }
    rustix::process::chdir(&confinement.home).doing("entering the home")?;
    // A setuid program must not undo any of this.
    rustix::thread::set_no_new_privs(true).doing("setting no-new-privs")?;
    if confinement.landlock_abi > 0 {
        ruleset::enforce(&confinement.home, confinement.landlock_abi)
            .doing("enforcing Landlock")?;
    }
    if planted("no-uid") {
        return Ok(Confined { uid: Uid::ROOT });
    }
    take_uids(confinement.uids, pass)
}

/// With the sandbox's uid as its effective one only, this process can signal the sandbox and
/// make files for it, while the sandbox can neither signal nor trace it.
pub fn take_uids(uids: UidPair, pass: Pass) -> io::Result<Confined> {
    let (uid, service) = (Uid::from_raw(uids.sandbox()), Uid::from_raw(uids.service()));
    let gid = Gid::from_raw(uids.sandbox());
    rustix::thread::set_thread_groups(&[]).doing("dropping groups")?;
    rustix::thread::set_thread_res_gid(gid, gid, gid).doing("changing the gid")?;
    rustix::thread::set_thread_res_uid(service, uid, service).doing("changing the uid")?;
    // Leaving root clears these, unless the job set securebits or the server was not root.
    let none = CapabilitySet::empty();
    let none =
        rustix::thread::CapabilitySets { effective: none, permitted: none, inheritable: none };
    rustix::thread::set_capabilities(None, none).doing("dropping capabilities")?;
    sys::forbid_dumping(pass)?;
    Ok(Confined { uid })
}
