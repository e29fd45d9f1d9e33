//! The commands that pause, move or copy a sandbox, or let others into it.

use std::path::PathBuf;
use std::time::Duration;

use clap::Subcommand;
use sbx_client::{Access, JobId, PoolId};

use super::{Limits, Variables};
use crate::values::{SandboxName, duration, label, time_limit};

#[derive(Subcommand)]
pub enum Lifecycle {
    /// Freeze a sandbox's processes
    Pause {
        /// The sandbox
        id: SandboxName,
    },
    /// Let a paused sandbox's processes go on
    Resume {
        /// The sandbox
        id: SandboxName,
    },
    /// Carry a pooled sandbox to another host, under the same id
    Move {
        /// The sandbox
        id: SandboxName,
        /// The host's job [default: the oldest other with room, or a new one]
        #[arg(long, value_name = "HOST")]
        to: Option<JobId>,
        /// End its processes, which cannot move
        #[arg(short, long)]
        kill: bool,
        /// Only undo a move that was interrupted, or finish it if that is too late
        #[arg(long, conflicts_with_all = ["to", "kill"])]
        abort: bool,
    },
    /// Make new sandboxes with a copy of a pooled one's files
    Fork {
        /// The sandbox
        id: SandboxName,
        /// How many
        #[arg(short = 'n', long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=100_000))]
        count: u32,
    },
    /// Save a pooled sandbox's files
    Snapshot {
        /// The sandbox
        id: SandboxName,
        /// The tar file to write
        file: PathBuf,
    },
    /// Make a sandbox from a snapshot, with its quotas and its network unless you give others
    Restore {
        /// The snapshot
        file: PathBuf,
        /// The pool to make it in
        #[arg(long)]
        pool: PoolId,
        #[command(flatten)]
        env: Variables,
        /// Label it, for `sbx ls`
        #[arg(short, long = "label", value_name = "NAME[=VALUE]", value_parser = label)]
        labels: Vec<(String, String)>,
        /// End it after this long without use; 0 is never
        #[arg(long, value_name = "TIME", value_parser = duration, default_value = "10m")]
        idle_timeout: Duration,
        /// End it this long after it was made, even if it is busy
        #[arg(long, value_name = "TIME", value_parser = time_limit)]
        max_lifetime: Option<Duration>,
        #[command(flatten)]
        limits: Limits,
    },
    /// Print a capability that gives someone else one kind of access, for two minutes
    Grant {
        /// The sandbox
        id: SandboxName,
        /// manage, exec, read, write, http-PORT or tcp-PORT
        access: Access,
    },
    /// Sign capabilities for a sandbox's job or pool with a new key
    Rotate {
        /// The sandbox
        id: SandboxName,
        /// Refuse all that was signed before
        #[arg(long)]
        revoke: bool,
    },
}
