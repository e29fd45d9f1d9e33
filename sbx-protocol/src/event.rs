//! The NDJSON events of a running command.

use std::sync::LazyLock;

use base64::Engine as _;
use base64::engine::Simd;
use base64::engine::general_purpose::PAD;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::exec::Encoding;
use crate::ids::ProcessId;
use crate::json::{self, Invalid};
use crate::quota::Exceeded;

static BASE64: LazyLock<Simd> = LazyLock::new(|| Simd::standard(PAD));

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub enum Event {
    Start {
        pid: u32,
        /// Only for a request that uses an extension.
        #[serde(skip_serializing_if = "Option::is_none")]
        id: Option<ProcessId>,
    },
    Stdout(Chunk),
    Stderr(Chunk),
    Ping,
    Exit(Exit),
    /// This many bytes of output, from `offset` on, are no longer kept.
    Gap {
        offset: u64,
        bytes: u64,
    },
    /// All that a running command has written so far has been sent, and no more was asked for.
    End,
    /// A kind that a newer server sends.
    #[serde(other)]
    Unknown,
}

impl Event {
    /// Compiled here, with this crate's optimisation: the shipped server itself is built for size.
    #[inline(never)]
    pub fn to_line(&self) -> Vec<u8> {
        let (name, text, offset) = match self {
            Self::Stdout(Chunk { base64: Some(text), offset, .. }) => ("stdout", text, offset),
            Self::Stderr(Chunk { base64: Some(text), offset, .. }) => ("stderr", text, offset),
            _ => return json::to_line(self),
        };
        // Nothing in base64 needs escaping, and looking costs more than encoding did.
        let offset = offset.map(|offset| format!(r#","offset":{offset}"#)).unwrap_or_default();
        [r#"{"event":""#, name, r#"","base64":""#, text, "\"", &offset, "}\n"].concat().into()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Chunk {
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    base64: Option<String>,
    /// Extension `resume`: how many bytes came before it, on stdout and stderr together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
}

impl Chunk {
    pub fn into_bytes(self) -> Result<Bytes, Invalid> {
        match self.base64 {
            Some(text) => {
                BASE64.decode(text).map(Into::into).map_err(|e| Invalid::field("base64", e))
            }
            None => Ok(self.data.unwrap_or_default().into()),
        }
    }
}

/// How a command ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// `None` if a signal ended it.
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    #[serde(default)]
    pub timed_out: bool,
    #[serde(default)]
    pub duration_ms: u64,
    /// The quota for which it was killed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exceeded: Option<Exceeded>,
}

impl Exit {
    pub fn success(&self) -> bool {
        self.exit_code == Some(0)
    }
}

/// Turns the reads of one output stream into chunks, never splitting a character in text.
#[derive(Debug)]
pub struct ChunkEncoder {
    encoding: Encoding,
    unfinished: Vec<u8>,
}

impl ChunkEncoder {
    pub fn new(encoding: Encoding) -> Self {
        Self { encoding, unfinished: Vec::new() }
    }

    /// `None` while `read` only begins a character.
    pub fn push(&mut self, read: &[u8]) -> Option<Chunk> {
        if self.encoding == Encoding::Base64 {
            return Some(Chunk { data: None, base64: Some(BASE64.encode(read)), offset: None });
        }
        let mut bytes = std::mem::take(&mut self.unfinished);
        bytes.extend_from_slice(read);
        self.unfinished = bytes.split_off(bytes.len() - unfinished_len(&bytes));
        text(bytes)
    }

    /// At the end of the stream: a character that was never finished.
    pub fn finish(&mut self) -> Option<Chunk> {
        text(std::mem::take(&mut self.unfinished))
    }
}

fn text(bytes: Vec<u8>) -> Option<Chunk> {
    let text = String::from_utf8(bytes)
        .unwrap_or_else(|invalid| String::from_utf8_lossy(invalid.as_bytes()).into_owned());
    (!text.is_empty()).then_some(Chunk { data: Some(text), base64: None, offset: None })
}

/// How many bytes at the end begin a character without finishing it.
fn unfinished_len(bytes: &[u8]) -> usize {
    let is_unfinished = |len: &usize| {
        std::str::from_utf8(&bytes[bytes.len() - len..])
            .is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
    };
    (1..=bytes.len().min(3)).find(is_unfinished).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::json;

    /// Whole characters, broken ones and line breaks, cut into reads at arbitrary places.
    fn reads() -> impl Strategy<Value = Vec<Vec<u8>>> {
        let piece = prop_oneof![
            "[a€雪😀\u{85}\u{2028}\u{2029}\n\"]".prop_map(String::into_bytes),
            any::<u8>().prop_map(|byte| vec![byte]),
            (1..4usize).prop_map(|len| "😀".as_bytes()[..len].to_vec()),
        ];
        (prop::collection::vec(piece, 0..40), 1..7usize)
            .prop_map(|(pieces, size)| pieces.concat().chunks(size).map(<[u8]>::to_vec).collect())
    }

    fn through_the_wire(encoding: Encoding, reads: &[Vec<u8>]) -> Vec<u8> {
        let mut encoder = ChunkEncoder::new(encoding);
        let mut chunks: Vec<_> = reads.iter().filter_map(|read| encoder.push(read)).collect();
        chunks.extend(encoder.finish());
        let decode = |chunk| {
            let line = String::from_utf8(json::to_vec(&Event::Stdout(chunk))).unwrap();
            assert!(!line.contains(['\n', '\u{85}', '\u{2028}', '\u{2029}']), "{line:?}");
            let Ok(Event::Stdout(chunk)) = serde_json::from_str(&line) else { panic!("{line}") };
            chunk.into_bytes().unwrap()
        };
        chunks.into_iter().flat_map(decode).collect()
    }

    proptest! {
        #[test]
        fn text_does_not_depend_on_where_reads_end(reads in reads()) {
            let whole = String::from_utf8_lossy(&reads.concat()).into_owned();
            prop_assert_eq!(through_the_wire(Encoding::Text, &reads), whole.into_bytes());
        }

        #[test]
        fn a_line_of_base64_is_what_serde_would_write(read: Vec<u8>, offset: Option<u64>) {
            let chunk = Chunk { offset, ..ChunkEncoder::new(Encoding::Base64).push(&read).unwrap() };
            for event in [Event::Stdout(chunk.clone()), Event::Stderr(chunk)] {
                prop_assert_eq!(event.to_line(), json::to_line(&event));
            }
        }

        #[test]
        fn base64_keeps_every_byte(reads in reads()) {
            prop_assert_eq!(through_the_wire(Encoding::Base64, &reads), reads.concat());
        }
    }
}
