//! What a sandbox, and the whole machine, uses now.

use std::collections::HashSet;
use std::path::Path;
use std::sync::LazyLock;

use rustix::fs::{FileType, MemfdFlags, Stat};
use rustix::process::Pid;
use sbx_protocol::quota::Stats;

use crate::linux::disk::walk_home;
use crate::linux::peer::Peer;
use crate::linux::procfs::{self, field};

const KIB: u64 = 1024;
/// What an empty file counts as, so that inodes cannot be used up either.
const LEAST_FILE_BYTES: u64 = 4096;

pub fn machine_memory() -> u64 {
    let info = procfs::read_file("/proc/meminfo");
    ["AnonPages", "Shmem"].iter().filter_map(|name| field(&info, name)).sum::<u64>() * KIB
}

pub fn machine_disk(homes: &str) -> u64 {
    rustix::fs::statvfs(homes).map_or(0, |disk| {
        disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize
            + disk.f_files.saturating_sub(disk.f_ffree) * LEAST_FILE_BYTES
    })
}

#[derive(Clone, Copy, Default)]
pub struct Processes {
    pub threads: u64,
    pub private_bytes: u64,
    pub shared_bytes: u64,
}

/// A page that several of them have is counted once only past `rough_up_to` bytes, as that takes
/// a walk through their page tables. With a `uid`, other processes do not count.
pub fn processes(pids: &[Pid], uid: Option<u32>, rough_up_to: u64) -> Processes {
    let mut members: Vec<_> = pids.iter().map(|pid| procfs::living_thread(*pid)).collect();
    members.retain(|(_, status)| uid.is_none_or(|uid| field(status, "Uid") == Some(uid.into())));
    let sum = |name| members.iter().filter_map(|(_, status)| field(status, name)).sum::<u64>();
    let rough = Processes {
        threads: sum("Threads"),
        private_bytes: sum("RssAnon") * KIB,
        shared_bytes: sum("RssShmem") * KIB,
    };
    if rough.private_bytes + rough.shared_bytes <= rough_up_to {
        return rough;
    }
    members.iter().fold(
        Processes { threads: rough.threads, ..Processes::default() },
        |mut exact, (thread, _)| {
            let shares = procfs::read(*thread, "smaps_rollup");
            // It has ended since, or cannot be looked into.
            let status =
                if shares.is_empty() { procfs::read(*thread, "status") } else { String::new() };
            let bytes =
                |share, whole| field(&shares, share).or(field(&status, whole)).unwrap_or(0) * KIB;
            exact.private_bytes += bytes("Pss_Anon", "RssAnon");
            exact.shared_bytes += bytes("Pss_Shmem", "RssShmem");
            exact
        },
    )
}

/// Files that are open but have no name.
#[derive(Clone, Copy, Default)]
pub struct Nameless {
    pub memory_bytes: u64,
    pub disk_bytes: u64,
}

fn size(file: &Stat) -> u64 {
    (u64::try_from(file.st_blocks).unwrap_or(0) * 512).max(LEAST_FILE_BYTES)
}

pub fn nameless(pids: &[Pid]) -> Nameless {
    // Not the other way round: on overlayfs, a file's device need not be its directory's.
    static MEMFD_DEVICE: LazyLock<Option<u64>> = LazyLock::new(|| {
        let memfd = rustix::fs::memfd_create("sbx", MemfdFlags::CLOEXEC);
        memfd.and_then(rustix::fs::fstat).ok().map(|memfd| memfd.st_dev)
    });
    let (mut found, mut seen) = (Nameless::default(), HashSet::new());
    for (_, file) in pids.iter().flat_map(|pid| procfs::open_files(procfs::living_thread(*pid).0)) {
        let is_nameless =
            file.st_nlink == 0 && FileType::from_raw_mode(file.st_mode) == FileType::RegularFile;
        if is_nameless && seen.insert(file.st_ino ^ file.st_dev.rotate_left(40)) {
            match Some(file.st_dev) == *MEMFD_DEVICE {
                true => found.memory_bytes += size(&file),
                false => found.disk_bytes += size(&file),
            }
        }
    }
    found
}

/// If the sandbox moves a directory under the walk, this is only what was seen until then.
pub fn home(path: &Path) -> u64 {
    let (mut bytes, mut linked) = (0, HashSet::new());
    let _ = walk_home(path, &mut |file| {
        let is_linked =
            file.st_nlink > 1 && FileType::from_raw_mode(file.st_mode) != FileType::Directory;
        bytes += if !is_linked || linked.insert(file.st_ino) { size(file) } else { 0 };
    });
    bytes
}

/// A memfd that is mapped shows in both readings.
pub fn memory(processes: Processes, nameless: Nameless) -> u64 {
    processes.private_bytes + processes.shared_bytes.max(nameless.memory_bytes)
}

pub fn of_dedicated(supervisor: Option<Peer>) -> Stats {
    let mut pids = supervisor.map(Peer::descendants).unwrap_or_default();
    // The next command's process, made ahead.
    pids.retain(|pid| procfs::read(*pid, "comm") != "sbx-supervisor\n");
    let found = processes(&pids, None, 0);
    Stats {
        processes: found.threads,
        memory_bytes: memory(found, Nameless::default()),
        ..Stats::default()
    }
}
