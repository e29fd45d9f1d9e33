//! What the server, the zygote and the supervisors say to each other.

use std::path::PathBuf;

use sbx_protocol::ids::ProcessId;
use sbx_protocol::quota::Quota;
use serde::{Deserialize, Serialize};

use super::invocation::{Failure, Invocation};
use super::uids::UidPair;
use crate::seams::ExitStatus;

/// What the zygote's next child is to be. It comes with the child's end of a socket.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Role {
    /// A dedicated sandbox's supervisor. Its commands get the job's own limit on open files.
    Dedicated {
        open_files: Option<u64>,
        /// With a network policy: the Landlock ABI.
        policed_at_abi: Option<u32>,
    },
    Pooled {
        confinement: Confinement,
        /// It is the first, and makes the home.
        is_new: bool,
    },
    /// Kills everything of these uids, a supervisor that hangs included.
    Sweeper(UidPair),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Confinement {
    pub uids: UidPair,
    pub home: PathBuf,
    pub quota: Quota,
    /// 0 only under `--allow-unconfined`.
    pub landlock_abi: u32,
}

/// From the zygote or a child, after each step of its start.
pub type Ready = Result<(), String>;

/// The end of the stream is a request too: end every process, then exit.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Spawn(Box<Invocation>),
    Signal(ProcessId, i32),
    Kill(ProcessId),
    /// Or with `false`, thaw.
    Freeze(bool),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// Comes with our ends of the pipes that were asked for: stdin, then stdout and stderr.
    Started(ProcessId, u32),
    NotStarted(ProcessId, Failure),
    Exited(ProcessId, ExitStatus),
    /// Whether a freeze or a thaw has succeeded.
    Settled(bool),
}
