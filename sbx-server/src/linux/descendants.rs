//! Finding and killing one command's descendants, from inside its supervisor.
//!
//! A process group misses children that called `setsid`, and parentage misses orphans. So each
//! command is tagged with its own soft `RLIMIT_LOCKS`, which Linux inherits and otherwise ignores.

use std::collections::HashSet;
use std::fs;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, Signal};
use sbx_protocol::ids::ProcessId;

/// A process stuck in the kernel dies later, and must not hold up the supervisor.
const PATIENCE: Duration = Duration::from_secs(5);

fn tag_value(command: ProcessId) -> u64 {
    1_000_000 + command.0
}

pub fn tag_self(command: ProcessId) -> rustix::io::Result<()> {
    let inherited = rustix::process::getrlimit(Resource::Locks);
    rustix::process::setrlimit(
        Resource::Locks,
        Rlimit { current: Some(tag_value(command)), ..inherited },
    )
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
    let mut killed = HashSet::new();
    loop {
        let found = find(|pid| killed.contains(&pid) || is_root(pid));
        let mut settled = true;
        for pid in found {
            let _ = rustix::process::kill_process(pid, Signal::KILL);
            // A new one may have forked since the search, so search again.
            settled &= !killed.insert(pid) && is_dead(pid);
        }
        if settled || began.elapsed() > PATIENCE {
            return;
        }
        std::thread::sleep(Duration::from_micros(100));
    }
}

fn find(is_root: impl Fn(Pid) -> bool) -> Vec<Pid> {
    let mut found = Vec::new();
    let mut unvisited = vec![(rustix::process::getpid(), false)];
    while let Some((parent, parent_found)) = unvisited.pop() {
        for child in children(parent) {
            let belongs = parent_found || is_root(child);
            found.extend(belongs.then_some(child));
            unvisited.push((child, belongs));
        }
    }
    found
}

fn children(pid: Pid) -> Vec<Pid> {
    let threads =
        fs::read_dir(format!("/proc/{}/task", pid.as_raw_pid())).into_iter().flatten().flatten();
    let lists =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
    let lists: String = lists.collect();
    lists.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
}

fn has_tag(pid: Pid, tag: &str) -> bool {
    let limits =
        fs::read_to_string(format!("/proc/{}/limits", pid.as_raw_pid())).unwrap_or_default();
    let locks = limits.lines().find_map(|line| line.strip_prefix("Max file locks"));
    locks.and_then(|limits| limits.split_whitespace().next()) == Some(tag)
}

fn is_dead(pid: Pid) -> bool {
    let stat = fs::read(format!("/proc/{}/stat", pid.as_raw_pid())).unwrap_or_default();
    // The state follows the name, which may hold any byte.
    let state = stat.iter().rposition(|byte| *byte == b')').and_then(|end| stat.get(end + 2));
    matches!(state, None | Some(b'Z' | b'X'))
}
