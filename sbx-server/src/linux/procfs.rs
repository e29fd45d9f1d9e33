//! Looking at a sandbox's processes through `/proc`. Any of them may end in the middle of a look.

use std::collections::HashSet;
use std::fs;
use std::io::Read;
use std::os::fd::RawFd;

use rustix::fs::{AtFlags, Dir, Mode, OFlags, Stat};
use rustix::process::Pid;

fn numbered(dir: &str) -> impl Iterator<Item = i32> + use<> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let entries =
        rustix::fs::open(dir, flags, Mode::empty()).and_then(Dir::new).into_iter().flatten();
    entries.map_while(Result::ok).filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok())
}

pub fn threads(pid: Pid) -> impl Iterator<Item = Pid> {
    numbered(&format!("/proc/{}/task", pid.as_raw_pid())).filter_map(Pid::from_raw)
}

/// A name in it may hold any byte.
pub fn read(pid: Pid, file: &str) -> String {
    read_file(&format!("/proc/{}/{file}", pid.as_raw_pid()))
}

/// These files claim to be empty, so `fs::read` would take them in many small pieces.
pub fn read_file(path: &str) -> String {
    let mut bytes = Vec::with_capacity(4096);
    let _ = fs::File::open(path).and_then(|file| file.take(u64::MAX).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into()
}

/// The first number of the line `NAME: ...`.
pub fn field(text: &str, name: &str) -> Option<u64> {
    let rest = text.split('\n').find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    rest.split_ascii_whitespace().next()?.parse().ok()
}

pub fn children(pid: Pid) -> Vec<Pid> {
    let mut found = Vec::new();
    for thread in threads(pid) {
        let list = read(pid, &format!("task/{}/children", thread.as_raw_pid()));
        found.extend(
            list.split_ascii_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)),
        );
    }
    found
}

/// Each once, although one that changes its parent meanwhile is listed by both.
pub fn descendants(root: Pid) -> Vec<Pid> {
    let (mut found, mut seen, mut visited) = (vec![root], HashSet::new(), 0);
    while let Some(parent) = found.get(visited) {
        let is_new = |child: &Pid| seen.insert(child.as_raw_pid().cast_unsigned());
        found.extend(children(*parent).into_iter().filter(is_new));
        visited += 1;
    }
    found.split_off(1)
}

/// A thread that shows the process's memory and files, as its first no longer does once it has
/// ended; with that thread's status.
pub fn living_thread(pid: Pid) -> (Pid, String) {
    let with_status = |thread| (thread, read(thread, "status"));
    let is_living = |(_, status): &(Pid, String)| field(status, "RssAnon").is_some();
    let first = with_status(pid);
    if is_living(&first) {
        first
    } else {
        threads(pid).map(with_status).find(is_living).unwrap_or(first)
    }
}

pub fn open_file(pid: Pid, fd: RawFd) -> Option<Stat> {
    rustix::fs::statat(
        rustix::fs::CWD,
        format!("/proc/{}/fd/{fd}", pid.as_raw_pid()),
        AtFlags::empty(),
    )
    .ok()
}

pub fn open_files(pid: Pid) -> impl Iterator<Item = (RawFd, Stat)> {
    numbered(&format!("/proc/{}/fd", pid.as_raw_pid()))
        .filter_map(move |fd| Some((fd, open_file(pid, fd)?)))
}
