//! What the sbx client, server and Jobs API agree on: wire types, ids, tokens and limits.
//!
//! Nothing here does I/O. `docs/protocol.md` describes the routes that carry these types.
#![forbid(unsafe_code)]

pub mod bootstrap;
pub mod capability;
pub mod env;
pub mod event;
pub mod exec;
pub mod files;
pub mod headers;
pub mod health;
pub mod identity;
pub mod ids;
pub mod job_settings;
pub mod jobs;
pub mod json;
pub mod limits;
pub mod local;
pub mod moves;
pub mod network;
pub mod os_text;
pub mod pool;
pub mod query;
pub mod quota;
pub mod signing;
pub mod token;
pub mod volume;

/// The version of the Hugging Face sandbox protocol that sbx speaks.
pub const PROTOCOL: u32 = 3;

/// The port that a sandbox job exposes.
pub const SERVER_PORT: u16 = 49983;

/// The header that carries a job token or a sandbox token.
pub const TOKEN_HEADER: &str = "x-sandbox-token";
