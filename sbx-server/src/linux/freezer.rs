//! Stopping and continuing all of a sandbox's processes, from inside its supervisor.
//!
//! A shell that saw its job stop would put it in the background. So parents are stopped before
//! their children, and continued after them.

use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, getpid, kill_process};

use super::confine::Confined;
use super::procfs;

/// A process that waits in the kernel stops when it comes out, which for the parent of a `vfork`
/// is only after its child has gone on.
const KERNEL_WAIT: Duration = Duration::from_millis(200);
const PATIENCE: Duration = Duration::from_secs(5);

fn is_in(pid: Pid, states: &str) -> bool {
    procfs::threads(pid).all(|thread| {
        let status = procfs::read(thread, "status");
        status
            .split_once("\nState:\t")
            .is_none_or(|(_, rest)| rest.starts_with(|state| states.contains(state)))
    })
}

/// Returns those that were stopped already, and are to stay so. After a failure, all go on.
pub fn freeze(confined: Option<&Confined>) -> Option<Vec<Pid>> {
    let began = Instant::now();
    let mut was_stopped = procfs::descendants(getpid());
    was_stopped.retain(|pid| is_in(*pid, "T"));
    let is_still =
        |pid: &Pid| is_in(*pid, if began.elapsed() < KERNEL_WAIT { "TtZX" } else { "TtZXD" });
    while began.elapsed() < PATIENCE {
        let mut level = procfs::children(getpid());
        while !level.is_empty() && began.elapsed() < PATIENCE {
            level.iter().for_each(|pid| kill_process(*pid, Signal::STOP).unwrap_or(()));
            let asked = Instant::now();
            while !level.iter().all(is_still) && asked.elapsed() < KERNEL_WAIT {
                std::thread::sleep(Duration::from_micros(50));
            }
            level = level.into_iter().flat_map(procfs::children).collect();
        }
        // One that keeps changing its pid outruns any search.
        confined.inspect(|confined| confined.stop_sandbox());
        if procfs::descendants(getpid()).iter().all(is_still) {
            return Some(was_stopped);
        }
    }
    thaw(&was_stopped);
    None
}

pub fn thaw(was_stopped: &[Pid]) {
    let frozen =
        procfs::descendants(getpid()).into_iter().rev().filter(|pid| !was_stopped.contains(pid));
    frozen.for_each(|pid| kill_process(pid, Signal::CONT).unwrap_or(()));
}
