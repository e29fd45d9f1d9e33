//! `GET /health`.

use serde::{Deserialize, Serialize};

use crate::identity::Route;
use crate::ids::BootId;
use crate::network::Policy;
use crate::pool::Room;
use crate::signing::KeySet;

/// The extensions to protocol 3, as `features` names them.
pub mod feature {
    pub const BYTES: &str = "bytes";
    pub const STDIN: &str = "stdin";
    pub const SIGNAL: &str = "signal";
    pub const UPLOADS: &str = "uploads";
    pub const KEYS: &str = "keys";
    pub const LABELS: &str = "labels";
    pub const LIFETIME: &str = "lifetime";
    pub const RETIRE: &str = "retire";
    pub const BATCH_DELETE: &str = "batch-delete";
    pub const QUOTAS: &str = "quotas";
    pub const STATS: &str = "stats";
    pub const NARROW: &str = "narrow";
    pub const RESUME: &str = "resume";
    pub const LOGS: &str = "logs";
    pub const TERMINAL: &str = "terminal";
    pub const USER: &str = "user";
    pub const BUILTINS: &str = "builtins";
    pub const CAPABILITIES: &str = "capabilities";
    pub const PAUSE: &str = "pause";
    pub const MOVE: &str = "move";
    pub const FORK: &str = "fork";
    pub const ALL: &[&str] = &[
        BYTES,
        STDIN,
        SIGNAL,
        UPLOADS,
        KEYS,
        LABELS,
        LIFETIME,
        RETIRE,
        BATCH_DELETE,
        QUOTAS,
        STATS,
        NARROW,
        RESUME,
        LOGS,
        TERMINAL,
        USER,
        BUILTINS,
        CAPABILITIES,
        PAUSE,
        MOVE,
        FORK,
    ];
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Health {
    pub status: String,
    pub protocol: u32,
    /// Only for the holder of the job token.
    #[serde(flatten)]
    pub details: Option<Details>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Details {
    pub version: String,
    pub uptime_ms: u64,
    pub sandboxes: usize,
    pub mode: ServerMode,
    pub auth: String,
    pub landlock: Landlock,
    pub network: Option<Policy>,
    #[serde(default)]
    pub features: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boot: Option<BootId>,
    /// Only on a host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub room: Option<Room>,
    #[serde(default, skip_serializing_if = "KeySet::is_empty")]
    pub keys: KeySet,
    /// Only of a dedicated sandbox that has keys.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub route: Option<Route>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ServerMode {
    Dedicated,
    Host,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Landlock {
    pub abi: u32,
    pub features: Vec<String>,
}
