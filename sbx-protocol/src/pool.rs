//! The routes of a pool's host.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::env::{self, Env};
use crate::ids::MemberId;
use crate::json::Invalid;
use crate::limits;
use crate::token::Token;

/// Why a request for a network policy is refused: echoing it would claim that it is enforced.
pub const NO_NETWORK_POLICY: &str = "this server cannot enforce a network policy";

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
    pub network: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_procs: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_mem_mb: Option<u32>,
}

impl CreateRequest {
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
    pub network: Option<Value>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NewMember {
    #[serde(flatten)]
    pub info: MemberInfo,
    pub token: Token,
}

/// A full host answers with no sandboxes, not with an error.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CreateResponse {
    pub sandboxes: Vec<NewMember>,
    #[serde(default)]
    pub rejected: u32,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListedMember {
    #[serde(flatten)]
    pub info: MemberInfo,
    pub created_at_ms: u64,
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
}
