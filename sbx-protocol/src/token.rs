//! Secrets: compared in constant time, and never printed.

use std::fmt;

use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::ids::Nonce;

/// A Hugging Face token, a job token or a sandbox token.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Token(String);

impl Token {
    pub fn new(secret: impl Into<String>) -> Self {
        Self(secret.into())
    }

    pub fn from_random(bytes: [u8; 32]) -> Self {
        Self(hex::encode(bytes))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    pub fn matches(&self, presented: &[u8]) -> bool {
        self.0.as_bytes().ct_eq(presented).into()
    }

    /// The token of the job labelled with `nonce`, derived from this Hugging Face token.
    pub fn for_job(&self, nonce: &Nonce) -> Self {
        self.derive(format!("hf-sandbox:{nonce}").as_bytes())
    }

    /// The HMAC-SHA256 of `message` under this token.
    pub fn derive(&self, message: &[u8]) -> Self {
        Self(hex::encode(self.mac(message)))
    }

    pub(crate) fn mac(&self, message: &[u8]) -> [u8; 32] {
        #[expect(clippy::expect_used, reason = "HMAC takes a key of any length")]
        let mac = Hmac::<Sha256>::new_from_slice(self.0.as_bytes()).expect("any key length");
        mac.chain_update(message).finalize().into_bytes().into()
    }
}

/// A short, collision-resistant name for `parts`.
pub fn digest(parts: &[&[u8]]) -> [u8; 16] {
    let add = |hash: Sha256, part: &&[u8]| {
        hash.chain_update((part.len() as u64).to_le_bytes()).chain_update(part)
    };
    let hash = parts.iter().fold(Sha256::new(), add).finalize();
    std::array::from_fn(|index| hash[index])
}

pub fn hex_digest(parts: &[&[u8]]) -> String {
    hex::encode(digest(parts))
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_token_matches_the_stock_client() {
        let token = Token::new("hf_dummy").for_job(&Nonce::from_random([0; 16]));
        let stock = "b3ba2ec30e011795f4888b11bfc0a5faf050bf2809041eecb556c1a8806b21bb";
        assert_eq!(token.expose(), stock);
    }

    #[test]
    fn only_the_whole_token_matches() {
        let token = Token::new("secret");
        assert!(token.matches(b"secret"));
        for wrong in ["", "secre", "secrets", "Secret"] {
            assert!(!token.matches(wrong.as_bytes()));
        }
        assert!(!format!("{token:?}").contains("secret"));
    }
}
