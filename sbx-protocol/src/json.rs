//! JSON in and out: errors that name the field, and lines that every client can split.

use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Why a request was refused. The text names the field.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

impl Invalid {
    pub fn field(name: &str, problem: impl std::fmt::Display) -> Self {
        Self(format!("{name}: {problem}"))
    }
}

/// The body of every error response.
#[derive(Debug, Serialize, Deserialize)]
pub struct ErrorBody {
    pub error: String,
}

/// Parses a request body, which must be one JSON object.
pub fn parse_object<T: DeserializeOwned>(body: &[u8]) -> Result<T, Invalid> {
    // serde would also fill a struct from an array.
    if !body.trim_ascii_start().starts_with(b"{") {
        return Err(Invalid::field("body", "expected a JSON object"));
    }
    let mut json = serde_json::Deserializer::from_slice(body);
    let malformed = |error| Invalid::field("body", format!("invalid JSON: {error}"));
    let value = serde_path_to_error::deserialize(&mut json).map_err(|error| {
        let path = error.path().to_string();
        match error.into_inner() {
            error if !error.is_data() => malformed(error),
            error => Invalid::field(if path == "." { "body" } else { &path }, error),
        }
    })?;
    json.end().map_err(malformed)?;
    Ok(value)
}

/// Appends `value` as JSON that holds no Unicode line break.
pub fn write(out: &mut Vec<u8>, value: &impl Serialize) {
    let mut json = serde_json::Serializer::with_formatter(out, EscapeLineBreaks);
    #[expect(
        clippy::expect_used,
        reason = "wire types have string keys, and a Vec takes any write"
    )]
    value.serialize(&mut json).expect("a wire type serialises");
}

pub fn to_vec(value: &impl Serialize) -> Vec<u8> {
    let mut out = Vec::with_capacity(128);
    write(&mut out, value);
    out
}

pub fn to_line(value: &impl Serialize) -> Vec<u8> {
    let mut out = to_vec(value);
    out.push(b'\n');
    out
}

/// The stock client splits streams with Python's `splitlines`, which also breaks at these three.
struct EscapeLineBreaks;

const LINE_BREAKS: [(&str, &str); 3] =
    [("\u{85}", "\\u0085"), ("\u{2028}", "\\u2028"), ("\u{2029}", "\\u2029")];

impl serde_json::ser::Formatter for EscapeLineBreaks {
    fn write_string_fragment<W>(&mut self, out: &mut W, fragment: &str) -> io::Result<()>
    where
        W: ?Sized + io::Write,
    {
        let bytes = fragment.as_bytes();
        let mut written = 0;
        for at in memchr::memchr2_iter(0xC2, 0xE2, bytes) {
            let found = LINE_BREAKS.iter().find(|(raw, _)| bytes[at..].starts_with(raw.as_bytes()));
            if let Some((raw, escaped)) = found {
                out.write_all(&bytes[written..at])?;
                out.write_all(escaped.as_bytes())?;
                written = at + raw.len();
            }
        }
        out.write_all(&bytes[written..])
    }
}
