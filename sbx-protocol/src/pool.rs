//! The routes of a pool's host.

use serde::{Deserialize, Serialize};

use crate::env::{self, Env};
use crate::identity::Route;
use crate::ids::{JobId, MemberId};
use crate::job_settings::label;
use crate::jobs::{self, Labels};
use crate::json::Invalid;
use crate::limits;
use crate::network::Policy;
use crate::quota::Quota;
use crate::token::Token;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CreateRequest {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u32>,
    #[serde(default, deserialize_with = "env::deserialize", skip_serializing_if = "Env::is_empty")]
    pub env: Env,
    /// Absent or 0: never.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_timeout_secs: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<Policy>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_procs: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_mem_mb: Option<u32>,
    /// Extension `quotas`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_disk_mb: Option<u32>,
    /// Extension `labels`.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// Extension `lifetime`: it is deleted this long after it was made, busy or not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_lifetime_secs: Option<u64>,
}

impl CreateRequest {
    pub fn quota(&self) -> Quota {
        Quota {
            max_procs: self.max_procs.unwrap_or(limits::DEFAULT_MAX_PROCS),
            max_mem_mb: self.max_mem_mb.unwrap_or(limits::DEFAULT_MAX_MEM_MB),
            max_disk_mb: self.max_disk_mb.unwrap_or(limits::DEFAULT_MAX_DISK_MB),
        }
    }

    pub fn check(&self) -> Result<(), Invalid> {
        let within = |field, value: Option<u64>, low, high| match value {
            Some(n) if n < low || n > high => {
                Err(Invalid::field(field, format!("expected {low} to {high}, got {n}")))
            }
            _ => Ok(()),
        };
        within("count", self.count.map(u64::from), 1, limits::CAPACITY.into())?;
        within("idle_timeout_secs", self.idle_timeout_secs, 0, limits::DURATION_SECS)?;
        within("max_procs", self.max_procs.map(u64::from), 1, limits::MAX_PROCS.into())?;
        within("max_mem_mb", self.max_mem_mb.map(u64::from), 1, limits::MAX_MEM_MB.into())?;
        within("max_disk_mb", self.max_disk_mb.map(u64::from), 1, limits::MAX_DISK_MB.into())?;
        self.network.as_ref().map(Policy::entries).transpose()?;
        within("max_lifetime_secs", self.max_lifetime_secs, 1, limits::DURATION_SECS)?;
        jobs::check_labels(&self.labels)?;
        if self.labels.contains_key(label::KEY) {
            within("count", self.count.map(u64::from), 1, 1)?;
        }
        let env_bytes: usize = self.env.iter().map(|(name, value)| name.len() + value.len()).sum();
        if env_bytes > limits::SANDBOX_ENV_BYTES {
            let problem = format!("larger than {} bytes", limits::SANDBOX_ENV_BYTES);
            return Err(Invalid::field("env", problem));
        }
        env::check("env", &self.env)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Confinement {
    Landlock,
    UidOnly,
}

/// What every response says of a pooled sandbox.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MemberInfo {
    pub id: MemberId,
    pub uid: u32,
    pub home: String,
    pub confinement: Confinement,
    pub network: Option<Policy>,
    /// The job in its public id, if that is another than its host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<JobId>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NewMember {
    #[serde(flatten)]
    pub info: MemberInfo,
    pub token: Token,
    /// Only for our own client, from a host that has verification keys.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub route: Option<Route>,
}

/// A full host answers with no sandboxes, not with an error.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CreateResponse {
    pub sandboxes: Vec<NewMember>,
    #[serde(default)]
    pub rejected: u32,
    /// Only for a request with an idempotency key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub room: Option<Room>,
}

/// How full a host is, counting sandboxes that are being built or torn down.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Room {
    pub used: u32,
    pub free: u32,
    /// It admits no more, and exits once it is empty.
    pub retired: bool,
}

impl Room {
    /// Nobody has a sandbox there, and nobody can get one.
    pub fn is_spent(self) -> bool {
        self.retired && self.used == 0
    }
}

/// Extension `batch-delete`.
#[derive(Debug, Serialize, Deserialize)]
pub struct DeleteRequest {
    pub sandboxes: Vec<MemberToken>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListedMember {
    #[serde(flatten)]
    pub info: MemberInfo,
    pub created_at_ms: u64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub paused: bool,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MemberToken {
    pub id: MemberId,
    pub token: Token,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MemberDeleted {
    pub id: MemberId,
    pub deleted: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MembersDeleted {
    pub deleted: usize,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub errors: Vec<String>,
    /// Those that were spared, as their capabilities were refused.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refused: Vec<MemberId>,
}
