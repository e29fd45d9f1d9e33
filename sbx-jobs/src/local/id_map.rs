//! Which of the machine's uids a job gets. Never root's.

use std::fs;
use std::io;
use std::process::Command;

use rustix::process::Pid;
use serde::{Deserialize, Serialize};

const JOB_IDS: u32 = 65_536;
/// Above the ranges that `useradd` and systemd hand out, and below 2^31.
const SPARE_IDS: u32 = 0x7000_0000;
const SPARE_RANGES: u32 = 4000;
const NOBODY: u32 = 65_534;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum IdMap {
    /// We are root, and take a range that nobody uses.
    Spare,
    /// We are root in a container that has no range to spare.
    Nobody,
    /// The user's ranges in `/etc/subuid` and `/etc/subgid`.
    Subordinate { uid: u32, gid: u32 },
    /// The user's own uid, as the job's root.
    Own,
}

impl IdMap {
    pub fn detect() -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let uid = rustix::process::geteuid();
        if uid.is_root() {
            let whole = read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"]);
            return if whole { Self::Spare } else { Self::Nobody };
        }
        let (uid, passwd) = (uid.as_raw().to_string(), read("/etc/passwd"));
        let entry = passwd.lines().find(|entry| entry.split(':').nth(2) == Some(&uid));
        let names = [entry.and_then(|entry| entry.split(':').next()).unwrap_or(&uid), &uid];
        let search = std::env::var_os("PATH").unwrap_or_default();
        let has_helper = std::env::split_paths(&search).any(|dir| dir.join("newuidmap").exists());
        match (first_range(&read("/etc/subuid"), names), first_range(&read("/etc/subgid"), names)) {
            (Some(uid), Some(gid)) if has_helper => Self::Subordinate { uid, gid },
            _ => Self::Own,
        }
    }

    /// Why pools cannot run, and what to do about it.
    pub fn lacks_for_pools(self) -> Option<&'static str> {
        match self {
            Self::Spare | Self::Subordinate { .. } => None,
            Self::Nobody => Some(
                "a pool needs 65536 spare uids, and this container has none; run sbx outside it",
            ),
            Self::Own => Some(
                "a pool needs root, or `newuidmap` (Debian: uidmap) and 65536 ids of yours \
                 in /etc/subuid and /etc/subgid; then run `sbx local stop`",
            ),
        }
    }

    pub(super) fn apply(self, job: Pid) -> io::Result<()> {
        let write =
            |file, text: String| fs::write(format!("/proc/{}/{file}", job.as_raw_pid()), text);
        let write_maps = |uid: u32, gid: u32, count: u32| {
            write("uid_map", format!("0 {uid} {count}"))?;
            write("gid_map", format!("0 {gid} {count}"))
        };
        match self {
            Self::Spare => {
                // Namespaces keep jobs apart. Ranges of their own also spare each other's quotas.
                let first = SPARE_IDS + job.as_raw_pid().cast_unsigned() % SPARE_RANGES * JOB_IDS;
                write_maps(first, first, JOB_IDS)
            }
            Self::Nobody => write_maps(NOBODY, NOBODY, 1),
            Self::Subordinate { uid, gid } => {
                ask_helper("newuidmap", job, uid).and_then(|()| ask_helper("newgidmap", job, gid))
            }
            Self::Own => {
                write("setgroups", "deny".into())?;
                write_maps(
                    rustix::process::geteuid().as_raw(),
                    rustix::process::getegid().as_raw(),
                    1,
                )
            }
        }
    }
}

fn first_range(table: &str, names: [&str; 2]) -> Option<u32> {
    table.lines().find_map(|line| {
        let [owner, first, count] = line.trim().split(':').collect::<Vec<_>>()[..] else {
            return None;
        };
        let is_enough = count.parse::<u32>().is_ok_and(|count| count >= JOB_IDS);
        first.parse().ok().filter(|first| names.contains(&owner) && is_enough && *first > 0)
    })
}

fn ask_helper(helper: &str, job: Pid, first: u32) -> io::Result<()> {
    let args = [job.as_raw_pid().cast_unsigned(), 0, first, JOB_IDS].map(|n| n.to_string());
    let output = Command::new(helper).args(args).output()?;
    let failed = || io::Error::other(String::from_utf8_lossy(&output.stderr).trim().to_owned());
    output.status.success().then_some(()).ok_or_else(failed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_range_of_the_user_counts() {
        let table = "# note\nother:100000:65536\nme:200000:1000\nme:0:65536\n1000:300000:65536\r\n";
        assert_eq!(first_range(table, ["me", "1000"]), Some(300_000));
        assert_eq!(first_range(table, ["me", "1001"]), None);
    }
}
