//! What a server and its helpers use. Commands are not counted.

use std::fmt;
use std::fs;
use std::path::Path;
use std::process::Command;

use sbx_perf::Server;

pub struct Usage {
    /// Proportional set sizes, and page tables.
    pub memory_bytes: u64,
    descriptors: usize,
    processes: usize,
    disk_kib: u64,
}

/// From the line `NAME: N kB`.
pub fn bytes(file: &Path, name: &str) -> u64 {
    let text = fs::read_to_string(file).unwrap_or_default();
    let rest = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    rest.map_or(0, |rest| rest.split_whitespace().next().unwrap().parse::<u64>().unwrap() * 1024)
}

impl Usage {
    pub fn of(server: &Server) -> Self {
        server.settle();
        let ours: Vec<_> = fs::read_dir(server.proc())
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .filter(|dir| fs::read(dir.join("comm")).is_ok_and(|name| name.starts_with(b"sbx-")))
            .collect();
        let memory = |dir: &Path| {
            bytes(&dir.join("smaps_rollup"), "Pss") + bytes(&dir.join("status"), "VmPTE")
        };
        let disk = Command::new("du").arg("-sk").arg(server.state()).output().unwrap().stdout;
        Self {
            memory_bytes: ours.iter().map(|dir| memory(dir)).sum(),
            descriptors: fs::read_dir(server.proc().join("1/fd")).unwrap().count(),
            processes: ours.len(),
            disk_kib: str::from_utf8(&disk).unwrap().split('\t').next().unwrap().parse().unwrap(),
        }
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { memory_bytes, descriptors, processes, disk_kib } = self;
        let memory = *memory_bytes as f64 / 1e6;
        write!(
            f,
            "{memory:.1} MB, {descriptors} descriptors, {processes} processes, {disk_kib} KiB of disk"
        )
    }
}
