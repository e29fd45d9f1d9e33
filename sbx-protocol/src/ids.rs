//! Typed ids. Each is checked when it is parsed, so it is safe in a URL, a label or a file name.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a {kind}: expected {expected}")]
pub struct InvalidId {
    text: String,
    kind: &'static str,
    expected: &'static str,
}

/// Whether `text` fits in a job label.
pub fn is_label_text(text: &str) -> bool {
    text.len() <= 100 && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-' || b == b'_')
}

macro_rules! text_id {
    ($(#[$doc:meta])* $name:ident, $kind:literal $(, $bytes:literal)?) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl $name {
            $(pub fn from_random(bytes: [u8; $bytes]) -> Self {
                Self(hex::encode(bytes))
            })?

            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = InvalidId;

            fn try_from(text: String) -> Result<Self, InvalidId> {
                if text.is_empty() || !is_label_text(&text) {
                    let expected = "1 to 100 letters, digits, '-' or '_'";
                    return Err(InvalidId { text, kind: $kind, expected });
                }
                Ok(Self(text))
            }
        }

        impl FromStr for $name {
            type Err = InvalidId;

            fn from_str(text: &str) -> Result<Self, InvalidId> {
                text.to_owned().try_into()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

text_id!(JobId, "job id", 12);
text_id!(
    /// A pooled sandbox, as its host knows it.
    MemberId, "sandbox id", 8
);
text_id!(
    /// The public half of a job token's derivation, kept in a job label.
    Nonce, "nonce", 16
);
text_id!(
/// One run of a server, from its start to its exit.
BootId, "boot id", 8
);
text_id!(UploadId, "upload id", 8);
text_id!(MoveId, "move id", 8);
text_id!(PoolId, "pool id");

impl PoolId {
    pub fn from_random(bytes: [u8; 6]) -> Self {
        Self(format!("pool-{}", hex::encode(bytes)))
    }
}

/// Lets a type travel in JSON as the text that it parses from.
macro_rules! serde_as_text {
    ($($name:ty),+) => {$(
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                out.serialize_str(&self.to_string())
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                String::deserialize(input)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )+};
}
pub(crate) use serde_as_text;

serde_as_text!(SandboxId);

/// The public id of a sandbox: `<job>` if it is dedicated, `<job>.<member>` if it is pooled. The job
/// is the one that it was made in, wherever it has moved since.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SandboxId {
    pub job: JobId,
    pub member: Option<MemberId>,
}

impl FromStr for SandboxId {
    type Err = InvalidId;

    fn from_str(text: &str) -> Result<Self, InvalidId> {
        let invalid = |_| InvalidId {
            text: text.to_owned(),
            kind: "sandbox id",
            expected: "JOB or JOB.SANDBOX, as `sbx ls` prints it",
        };
        let (job, member) = text.split_once('.').map_or((text, None), |(j, m)| (j, Some(m)));
        Ok(Self {
            job: job.parse().map_err(invalid)?,
            member: member.map(str::parse).transpose().map_err(invalid)?,
        })
    }
}

impl fmt::Display for SandboxId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.member {
            Some(member) => write!(f, "{}.{member}", self.job),
            None => self.job.fmt(f),
        }
    }
}

/// A command of one sandbox, written `p-<n>`. Unlike a pid, it is never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProcessId(pub u64);

impl FromStr for ProcessId {
    type Err = InvalidId;

    fn from_str(text: &str) -> Result<Self, InvalidId> {
        let digits = text.strip_prefix("p-").filter(|n| !n.starts_with('+'));
        digits.and_then(|n| n.parse().ok()).map(Self).ok_or_else(|| InvalidId {
            text: text.to_owned(),
            kind: "process id",
            expected: "p-<number>",
        })
    }
}

impl fmt::Display for ProcessId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "p-{}", self.0)
    }
}

impl Serialize for ProcessId {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        if out.is_human_readable() { out.collect_str(self) } else { out.serialize_u64(self.0) }
    }
}

impl<'de> Deserialize<'de> for ProcessId {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        match input.is_human_readable() {
            true => String::deserialize(input)?.parse().map_err(serde::de::Error::custom),
            false => u64::deserialize(input).map(Self),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sandbox_id_round_trips() {
        for text in ["0af3", "0af3.77b1"] {
            assert_eq!(text.parse::<SandboxId>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn an_id_cannot_change_a_url() {
        for text in ["", ".", "a.", "a.b.c", "../x", "a/b", "a?b", "a b", "a%2f"] {
            assert!(text.parse::<SandboxId>().is_err(), "{text:?}");
        }
        for text in ["1", "p-", "p--1", "p-+1", "p-1/"] {
            assert!(text.parse::<ProcessId>().is_err(), "{text:?}");
        }
    }
}
