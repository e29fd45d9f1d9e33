//! Moving a pooled sandbox to another host. `docs/lifecycle.md` has the steps.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::ids::{BootId, JobId, MemberId, MoveId, SandboxId, serde_as_text};
use crate::json::Invalid;
use crate::pool::{CreateRequest, NewMember};

/// One attempt. Written `ID.FROM.BOOT.TO`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Move {
    pub id: MoveId,
    pub from: JobId,
    /// The run of the source's server that decides it.
    pub boot: BootId,
    pub to: JobId,
}

serde_as_text!(Move);

impl FromStr for Move {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parse = || {
            let [id, from, boot, to] = text.splitn(4, '.').collect::<Vec<_>>()[..] else {
                return None;
            };
            Some(Self {
                id: id.parse().ok()?,
                from: from.parse().ok()?,
                boot: boot.parse().ok()?,
                to: to.parse().ok()?,
            })
        };
        parse().ok_or_else(|| Invalid("expected ID.FROM.BOOT.TO".into()))
    }
}

impl fmt::Display for Move {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}.{}", self.id, self.from, self.boot, self.to)
    }
}

/// All of a sandbox but its files and its processes.
#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub sandbox: SandboxId,
    pub generation: u64,
    /// With its policy as it is now, and the lifetime that it has left.
    pub options: CreateRequest,
    pub created_at_ms: u64,
    pub paused: bool,
    pub last_process: u64,
    /// The idempotency keys of its commands, in a form that only servers read.
    pub keys: String,
}

/// What one host knows of a sandbox.
#[derive(Debug, Serialize, Deserialize)]
pub struct Whereabouts {
    pub phase: Phase,
    /// Unless it is `Left` or `Unknown`.
    pub member: Option<NewMember>,
    /// Unless it is `Here` or `Unknown`.
    #[serde(rename = "move")]
    pub transfer: Option<Move>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Here,
    /// Frozen, until its move is decided.
    Leaving,
    /// A copy that serves nobody.
    Staged,
    Left,
    Unknown,
}

/// What a source says of a move. Once it is `Committed` or `Aborted`, it stays so.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Decision {
    Pending,
    Committed,
    Aborted,
    /// The server that decided it is gone.
    Unknown,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Decided {
    pub decision: Decision,
}

/// A move that a host has taken part in.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MoveNote {
    pub member: MemberId,
    #[serde(rename = "move")]
    pub transfer: Move,
    /// It keeps this host from ending.
    pub pending: bool,
}
