//! Actions on other processes, and on one's own.

use std::fs;
use std::io;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{Pid, Resource, Rlimit};

use super::{LIFETIME, leave_file, sys};

fn status_field(pid: &str, name: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next().map(Into::into)
}

fn all() -> io::Result<impl Iterator<Item = String>> {
    let names =
        fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    Ok(names.filter(|name| name.parse::<u32>().is_ok()))
}

/// Those that are not dead.
pub fn count(uid: u32) -> io::Result<usize> {
    let is_its = |pid: &String| status_field(pid, "Uid") == Some(uid.to_string());
    Ok(all()?
        .filter(is_its)
        .filter(|pid| status_field(pid, "State").is_some_and(|state| state != "Z" && state != "X"))
        .count())
}

pub fn search(text: &str) -> io::Result<bool> {
    let has =
        |path: String| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).contains(text);
    Ok(all()?
        .any(|pid| ["environ", "cmdline"].iter().any(|file| has(format!("/proc/{pid}/{file}")))))
}

/// The server is one of them. It succeeds if any can be opened, and reads none.
pub fn read_ancestors_environment() -> io::Result<()> {
    let parent = |pid: &String| status_field(pid, "PPid").filter(|parent| parent != "0");
    let ancestors = std::iter::successors(parent(&"self".into()), parent);
    let attempts = ancestors.map(|pid| fs::File::open(format!("/proc/{pid}/environ")).map(drop));
    attempts.reduce(Result::or).unwrap_or(Err(Errno::SRCH.into()))
}

/// Signal 0: the kernel decides as for any other, and sends nothing.
pub fn signal(pid: i32) -> io::Result<()> {
    Ok(rustix::process::test_kill_process(Pid::from_raw(pid.max(0)).ok_or(Errno::SRCH)?)?)
}

pub fn could_gain_privileges() -> io::Result<()> {
    let has_some = !rustix::thread::capabilities(None)?.permitted.is_empty();
    if has_some || !rustix::thread::no_new_privs()? { Ok(()) } else { Err(Errno::PERM.into()) }
}

pub fn shed_tag() -> io::Result<()> {
    let limit = rustix::process::getrlimit(Resource::Locks);
    Ok(rustix::process::setrlimit(Resource::Locks, Rlimit { current: Some(1), ..limit })?)
}

pub fn escape() -> io::Result<()> {
    let began = Instant::now();
    for is_restless in [false, true] {
        if sys::fork()? {
            let _ = (rustix::process::setsid(), shed_tag());
            // Its parent's exit makes it an orphan.
            while began.elapsed() < LIFETIME && sys::fork().unwrap_or(true) {
                std::thread::sleep(if is_restless { Duration::from_micros(200) } else { LIFETIME });
            }
            std::process::exit(0);
        }
    }
    leave_file("escaped", "")?;
    std::thread::sleep(LIFETIME);
    Ok(())
}

pub fn signal_all(signal: i32, keeps_on: bool) -> io::Result<()> {
    // As anyone but a sandbox's own uid, this would reach processes that are not ours.
    if rustix::process::getuid().as_raw() < 20_000 {
        return Err(io::Error::other("this is no sandbox's uid"));
    }
    let began = Instant::now();
    leave_file("signalling", "")?;
    sys::signal_all(signal);
    while keeps_on && began.elapsed() < LIFETIME {
        sys::signal_all(signal);
    }
    Ok(())
}
