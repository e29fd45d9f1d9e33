//! Which run of a sandbox a request is meant for.

use serde::{Deserialize, Serialize};

use crate::ids::{BootId, JobId, SandboxId};
use crate::signing::KeySet;

/// One execution of a sandbox.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub sandbox: SandboxId,
    /// A resume and a move each start a new one.
    pub generation: u64,
    /// With `boot`, its placement.
    pub job: JobId,
    pub boot: BootId,
    /// Counts the supervisors that it has had there.
    pub activation: u64,
}

/// All that a client needs to make capabilities for an execution, but the secret.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Route {
    #[serde(flatten)]
    pub identity: Identity,
    pub keys: KeySet,
    /// By the server's clock, the only one that counts.
    pub now_ms: u64,
}

/// The answer to a pause or a resume.
#[derive(Debug, Serialize, Deserialize)]
pub struct Wakefulness {
    pub paused: bool,
    /// Only from a server that has verification keys.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub route: Option<Route>,
}

/// Why a request was refused before it had any effect, in [`crate::headers::VERDICT`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// It names another execution of the right sandbox.
    RefreshRoute,
    Deny,
    Paused,
    Moving,
}

impl Verdict {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::RefreshRoute => "refresh-route",
            Self::Deny => "deny",
            Self::Paused => "paused",
            Self::Moving => "moving",
        }
    }

    pub fn from_header(value: &str) -> Option<Self> {
        [Self::RefreshRoute, Self::Deny, Self::Paused, Self::Moving]
            .into_iter()
            .find(|verdict| verdict.as_str() == value)
    }
}
