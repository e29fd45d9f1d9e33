use std::sync::Arc;

use sbx_io::{Clock, Random};
use sbx_protocol::token::Token;

use crate::{Error, LocalBackend, Transport};

/// Everything through which the client reaches the world.
#[derive(Clone)]
pub struct Seams {
    pub transport: Arc<dyn Transport>,
    pub clock: Arc<dyn Clock>,
    pub random: Arc<dyn Random>,
}

/// A Jobs API, and the token for it. Clones share their connections.
#[derive(Clone)]
pub struct Client {
    pub(crate) endpoint: Arc<str>,
    pub(crate) token: Arc<Token>,
    pub(crate) seams: Seams,
}

impl Client {
    /// The local backend of `SBX_HOME`, started with the `sbx` on `PATH` if it is not running.
    pub fn local() -> Result<Self, Error> {
        LocalBackend::from_env()?.start("sbx")
    }

    pub fn with_seams(endpoint: &str, token: Token, seams: Seams) -> Self {
        Self { endpoint: endpoint.trim_end_matches('/').into(), token: Arc::new(token), seams }
    }
}
