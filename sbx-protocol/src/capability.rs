//! A signed, short-lived right to one kind of access to one execution.
//!
//! `sbx1:SANDBOX:GENERATION:JOB:BOOT:ACTIVATION:ACCESS:ISSUED_MS:HOLDER:EPOCH:SIGNATURE`

use std::fmt;
use std::num::NonZeroU16;
use std::str::FromStr;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use ed25519_dalek::{Signature, Signer as _};

use crate::identity::Identity;
use crate::json::Invalid;
use crate::limits::{CAPABILITY_LIFE, CLOCK_SKEW};
use crate::signing::{KeySet, Signer};
use crate::token::Token;

pub const PREFIX: &str = "sbx1:";

/// None includes another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Manage,
    Exec,
    ReadFiles,
    WriteFiles,
    /// One port, through the port proxy.
    Http(NonZeroU16),
    /// One port, as a plain connection.
    Tcp(NonZeroU16),
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Manage => f.write_str("manage"),
            Self::Exec => f.write_str("exec"),
            Self::ReadFiles => f.write_str("read"),
            Self::WriteFiles => f.write_str("write"),
            Self::Http(port) => write!(f, "http-{port}"),
            Self::Tcp(port) => write!(f, "tcp-{port}"),
        }
    }
}

impl FromStr for Access {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (kind, port) =
            text.split_once('-').map_or((text, None), |(kind, port)| (kind, Some(port.parse())));
        Ok(match (kind, port) {
            ("manage", None) => Self::Manage,
            ("exec", None) => Self::Exec,
            ("read", None) => Self::ReadFiles,
            ("write", None) => Self::WriteFiles,
            ("http", Some(Ok(port))) => Self::Http(port),
            ("tcp", Some(Ok(port))) => Self::Tcp(port),
            _ => {
                return Err(Invalid(
                    "expected manage, exec, read, write, http-PORT or tcp-PORT".into(),
                ));
            }
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Claims {
    pub identity: Identity,
    pub access: Access,
    pub issued_ms: u64,
    /// Tells the capabilities of one handle from another's.
    pub holder: u32,
    pub epoch: u32,
}

impl Claims {
    pub fn sign(&self, signer: &Signer) -> Token {
        let Self {
            identity: Identity { sandbox, generation, job, boot, activation },
            access,
            issued_ms,
            holder,
            epoch,
        } = self;
        let text = format!(
            "{PREFIX}{sandbox}:{generation}:{job}:{boot}:{activation}:{access}:{issued_ms}:{holder}:{epoch}"
        );
        Token::new(format!("{text}:{}", BASE64.encode(signer.key.sign(text.as_bytes()).to_bytes())))
    }

    /// What `capability` says, whoever made it.
    pub fn unverified(capability: &str) -> Option<Self> {
        let fields: Vec<&str> = capability.strip_prefix(PREFIX)?.splitn(11, ':').collect();
        let [sandbox, generation, job, boot, activation, access, issued_ms, holder, epoch, _] =
            fields[..]
        else {
            return None;
        };
        Some(Self {
            identity: Identity {
                sandbox: sandbox.parse().ok()?,
                generation: generation.parse().ok()?,
                job: job.parse().ok()?,
                boot: boot.parse().ok()?,
                activation: activation.parse().ok()?,
            },
            access: access.parse().ok()?,
            issued_ms: issued_ms.parse().ok()?,
            holder: holder.parse().ok()?,
            epoch: epoch.parse().ok()?,
        })
    }

    /// Whether the `capability` that these were read from has the signature of their epoch's key.
    pub fn are_signed(&self, capability: &str, keys: &KeySet) -> bool {
        let verify = || {
            let (text, signature) = capability.rsplit_once(':')?;
            let signature = Signature::from_slice(&BASE64.decode(signature).ok()?).ok()?;
            keys.get(self.epoch)?.verify_strict(text.as_bytes(), &signature).ok()
        };
        verify().is_some()
    }

    pub fn are_current(&self, now_ms: u64) -> bool {
        let allowed =
            if now_ms < self.issued_ms { CLOCK_SKEW } else { CAPABILITY_LIFE + CLOCK_SKEW };
        u128::from(now_ms.abs_diff(self.issued_ms)) <= allowed.as_millis()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claims() -> Claims {
        let (sandbox, job, boot) =
            ("a.b".parse().unwrap(), "c".parse().unwrap(), "d".parse().unwrap());
        let identity = Identity { sandbox, generation: 7, job, boot, activation: 2 };
        Claims {
            identity,
            access: "http-80".parse().unwrap(),
            issued_ms: 1_000_000,
            holder: 5,
            epoch: 1,
        }
    }

    #[test]
    fn no_byte_can_be_changed() {
        let signer = Signer::derive(&Token::new("hf"), "pool", 1);
        let is_valid = |text: &str| {
            Claims::unverified(text).is_some_and(|read| read.are_signed(text, &signer.public()))
        };
        let capability = claims().sign(&signer);
        let text = capability.expose();
        assert!(is_valid(text) && Claims::unverified(text) == Some(claims()));
        for (index, old) in text.char_indices() {
            for new in
                ["", "0", "1", "a", ":", "+1"].into_iter().filter(|new| *new != old.to_string())
            {
                assert!(
                    !is_valid(&[&text[..index], new, &text[index + 1..]].concat()),
                    "{new} at {index}"
                );
            }
        }
    }

    #[test]
    fn it_lives_two_minutes_with_fifteen_seconds_of_skew() {
        let found =
            [984_999, 985_000, 1_135_000, 1_135_001, u64::MAX].map(|now| claims().are_current(now));
        assert_eq!(found, [false, true, true, false, false]);
    }
}
