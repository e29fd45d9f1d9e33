//! Finding and killing one command's descendants, from inside its supervisor.
//!
//! A process group misses children that called `setsid`, and parentage misses orphans. So each
//! command is tagged with its own soft `RLIMIT_LOCKS`, which Linux inherits and otherwise ignores.
//! In a pool, a seccomp filter keeps commands from changing it.

use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Signal};
use sbx_protocol::ids::ProcessId;

use super::filters::Pass;
use super::{procfs, sys};

/// A process stuck in the kernel dies later, and must not hold up the supervisor.
const PATIENCE: Duration = Duration::from_secs(5);

fn tag_value(command: ProcessId) -> u64 {
    1_000_000 + command.0
}

pub fn tag_self(command: ProcessId, pass: Pass) -> rustix::io::Result<()> {
    let most = rustix::process::getrlimit(Resource::Locks).maximum;
    sys::limit_locks(tag_value(command), most, pass)
}

pub fn kill_command(command: ProcessId, leader: Pid) {
    let tag = tag_value(command).to_string();
    let in_group = |pid| rustix::process::getpgid(Some(pid)) == Ok(leader);
    // Stopped, not killed: they must keep their children until the search has seen them.
    let _ = rustix::process::kill_process_group(leader, Signal::STOP);
    kill_subtrees(|pid| pid == leader || in_group(pid) || has_tag(pid, &tag));
    let _ = rustix::process::kill_process_group(leader, Signal::KILL);
}

pub fn kill_all() {
    kill_subtrees(|_| true);
}

/// Kills each descendant that `is_root` picks, with all below it, and waits until they are dead.
fn kill_subtrees(is_root: impl Fn(Pid) -> bool) {
    let began = Instant::now();
    let (mut killed, mut was_quiet) = (Vec::new(), false);
    loop {
        let mut is_quiet = true;
        for pid in find(|pid| killed.contains(&pid) || is_root(pid)) {
            let _ = rustix::process::kill_process(pid, Signal::KILL);
            // A new one may have forked since the search, so search again.
            let is_new = !killed.contains(&pid);
            killed.extend(is_new.then_some(pid));
            is_quiet &= !is_new && is_dead(pid);
        }
        // Twice, as a search misses a child whose parent dies in the middle of it.
        if (is_quiet && was_quiet) || began.elapsed() > PATIENCE {
            return;
        }
        was_quiet = is_quiet;
        if !is_quiet {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

fn find(is_root: impl Fn(Pid) -> bool) -> Vec<Pid> {
    let mut found = Vec::new();
    let mut unvisited = vec![(rustix::process::getpid(), false)];
    while let Some((parent, parent_found)) = unvisited.pop() {
        for child in procfs::children(parent) {
            let belongs = parent_found || is_root(child);
            found.extend(belongs.then_some(child));
            unvisited.push((child, belongs));
        }
    }
    found
}

fn has_tag(pid: Pid, tag: &str) -> bool {
    let limits = procfs::read(pid, "limits");
    let locks = limits.lines().find_map(|line| line.strip_prefix("Max file locks"));
    locks.and_then(|limits| limits.split_whitespace().next()) == Some(tag)
}

fn is_dead(pid: Pid) -> bool {
    let status = procfs::read(pid, "status");
    let is_zombie = status.contains("\nState:\tZ") || status.contains("\nState:\tX");
    // The first thread is a zombie already while the others still run.
    procfs::field(&status, "Threads").is_none_or(|threads| threads <= 1 && is_zombie)
}
