//! Hugging Face Jobs as the backend.

mod oidc;
mod stored_token;

use std::sync::Arc;
use std::time::Duration;

use http::Uri;
use sbx_io::{SystemClock, SystemRandom};
use sbx_protocol::token::Token;

pub use self::stored_token::stored_hf_token;
use crate::client::Backend;
use crate::{Client, DirectoryStore, Error, Seams, Timing, environment, transport};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
/// A spent quota is back within five minutes.
const RETRY_FOR: Duration = Duration::from_secs(330);

impl Client {
    /// Hugging Face Jobs at `HF_ENDPOINT`, with the token that `huggingface_hub` would use.
    pub async fn hf() -> Result<Self, Error> {
        let resource = environment::text("HF_OIDC_RESOURCE");
        let token = match resource.filter(|_| environment::text("HF_PROFILE").is_none()) {
            Some(resource) => oidc::log_in(&endpoint(), &resource).await?,
            None => stored_hf_token()?,
        };
        Self::hf_at(&endpoint(), token)
    }

    pub fn hf_at(endpoint: &str, token: Token) -> Result<Self, Error> {
        let is_base =
            |url: Uri| matches!(url.scheme_str(), Some("http" | "https")) && url.query().is_none();
        if !endpoint.parse().is_ok_and(is_base) {
            return Err(Error::Invalid(format!("the endpoint {endpoint:?} is not an http(s) URL")));
        }
        let seams = Seams {
            transport: Arc::new(transport::internet()?),
            clock: Arc::new(SystemClock),
            random: Arc::new(SystemRandom),
            cache: DirectoryStore::from_env().map(|store| Arc::new(store) as _),
        };
        let timing = Timing { retry_for: RETRY_FOR, ..Timing::default() };
        let mut client = Self::with_seams(endpoint, token, seams).with_timing(timing);
        client.backend = Backend::Hub;
        Ok(client)
    }
}

fn endpoint() -> String {
    let endpoint = environment::text("HF_ENDPOINT");
    endpoint.as_deref().unwrap_or(DEFAULT_ENDPOINT).trim().trim_end_matches('/').into()
}
