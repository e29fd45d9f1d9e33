//! What a pooled sandbox may use, and what it does use.

use std::fmt;

use serde::{Deserialize, Serialize};

/// For all of a sandbox's processes together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quota {
    /// Threads count too.
    pub max_procs: u32,
    pub max_mem_mb: u32,
    pub max_disk_mb: u32,
}

/// The quota for which a sandbox's processes were killed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Exceeded {
    Processes,
    Memory,
    Disk,
}

impl fmt::Display for Exceeded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (what, field) = match self {
            Self::Processes => ("process", "max_procs"),
            Self::Memory => ("memory", "max_mem_mb"),
            Self::Disk => ("disk", "max_disk_mb"),
        };
        write!(f, "the sandbox is over its {what} quota ({field})")
    }
}

/// Extension `stats`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stats {
    pub processes: u64,
    pub memory_bytes: u64,
    /// This and the rest are only for a pooled sandbox.
    pub disk_bytes: Option<u64>,
    pub quota: Option<Quota>,
    /// Why its processes were last killed, if they ever were.
    pub last_exceeded: Option<Exceeded>,
}
