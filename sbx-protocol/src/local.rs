//! The files under `SBX_HOME` through which clients find the local backend.

use serde::{Deserialize, Serialize};

use crate::token::Token;

/// Holds an [`Address`], with mode 0600. It counts only while [`BACKEND_LOCK`] is held.
pub const ADDRESS_FILE: &str = "backend.json";
/// Locked by the backend for as long as it runs.
pub const BACKEND_LOCK: &str = "backend.lock";
/// Share-locked by every client. The backend stops as idle only with this lock to itself.
pub const CLIENTS_LOCK: &str = "clients.lock";
/// Locked by a client while it looks for the backend or starts it.
pub const START_LOCK: &str = "start.lock";

/// `POST` here stops the backend and all its jobs.
pub const STOP_PATH: &str = "/local/stop";

#[derive(Debug, Serialize, Deserialize)]
pub struct Address {
    pub endpoint: String,
    pub token: Token,
}

/// `POST` a [`GatewayRequest`] here for a [`Gateway`]. The backend then stays up until stopped.
pub const GATEWAY_PATH: &str = "/local/gateway";
/// The gateway serves exposed ports at `https://<job>--<port>.<this>`.
pub const JOB_DOMAIN: &str = "jobs.sbx.test";
/// Holds the files of root certificates that trust the gateway.
pub const ROOTS_DIR: &str = "roots";

/// The proxy that the caller used so far, through which its other traffic is to go on.
#[derive(Default, Serialize, Deserialize)]
pub struct GatewayRequest {
    pub https_proxy: String,
    pub no_proxy: String,
}

/// The backend's door for programs that expect the real service.
#[derive(Serialize, Deserialize)]
pub struct Gateway {
    pub endpoint: String,
    pub token: Token,
    /// A URL with a password.
    pub https_proxy: Token,
    pub authority_pem: String,
}

/// A bearer that the backend takes only at its proxy, for one job, until a time.
pub fn proxy_bearer(token: &Token, job: &crate::ids::JobId, until_ms: u64) -> Token {
    Token::new(format!(
        "proxy.{until_ms}.{}",
        token.derive(format!("sbx-proxy:{job}:{until_ms}").as_bytes()).expose()
    ))
}

pub fn is_proxy_bearer(bearer: &str, token: &Token, job: &crate::ids::JobId, now_ms: u64) -> bool {
    let until_ms = bearer.split('.').nth(1).and_then(|until| until.parse().ok());
    until_ms.is_some_and(|until_ms| {
        now_ms <= until_ms && proxy_bearer(token, job, until_ms).matches(bearer.as_bytes())
    })
}
