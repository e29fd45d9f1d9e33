//! How a pooled sandbox's supervisor confines itself. Its commands inherit all of it, and if any
//! step fails there is no sandbox.

use std::io;

use rustix::process::{DumpableBehavior, Gid, Resource, Rlimit, Uid};
use sbx_io::Doing;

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
        sys::kill_all();
    }
}

/// Soft and hard alike, and never above what the job itself has.
pub fn limit(resource: Resource, most: u64) -> (Resource, Rlimit) {
    let most = rustix::process::getrlimit(resource).maximum.map_or(most, |job| job.min(most));
    (resource, Rlimit { current: Some(most), maximum: Some(most) })
}

/// The limits that each command takes on by itself, as they would starve the supervisor.
pub fn command_limits(Confinement { quota, .. }: &Confinement) -> Vec<(Resource, Rlimit)> {
    let data = quota.data_mb_per_process.map(|mb| limit(Resource::Data, u64::from(mb) * MIB));
    [limit(Resource::Nproc, quota.processes.into())].into_iter().chain(data).collect()
}

pub fn enter(confinement: &Confinement) -> io::Result<Confined> {
    // When memory runs out, the kernel is to kill a sandbox's process before the server.
    std::fs::write("/proc/self/oom_score_adj", "1000").doing("setting the OOM score")?;
    for (resource, most) in [
        limit(Resource::Core, 0),
        limit(Resource::Nofile, 4096),
        limit(Resource::Fsize, 8192 * MIB),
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
    take_uids(confinement.uids)
}

/// With the sandbox's uid as its effective one only, this process can signal the sandbox and
/// make files for it, while the sandbox can neither signal nor trace it.
pub fn take_uids(uids: UidPair) -> io::Result<Confined> {
    let (uid, service) = (Uid::from_raw(uids.sandbox()), Uid::from_raw(uids.service()));
    let gid = Gid::from_raw(uids.sandbox());
    rustix::thread::set_thread_groups(&[]).doing("dropping groups")?;
    rustix::thread::set_thread_res_gid(gid, gid, gid).doing("changing the gid")?;
    rustix::thread::set_thread_res_uid(service, uid, service).doing("changing the uid")?;
    // Leaving root clears these, unless the job set securebits or the server was not root.
    let none = rustix::thread::CapabilitySet::empty();
    let none =
        rustix::thread::CapabilitySets { effective: none, permitted: none, inheritable: none };
    rustix::thread::set_capabilities(None, none).doing("dropping capabilities")?;
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Ok(Confined { uid })
}
