//! JSON in and out: errors that name the field, and lines that every client can split.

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

/// The stock client splits streams with Python's `splitlines`, which also breaks at these three.
const LINE_BREAKS: [(&str, &str); 3] =
    [("\u{85}", "\\u0085"), ("\u{2028}", "\\u2028"), ("\u{2029}", "\\u2029")];

/// JSON that holds no Unicode line break.
pub fn to_vec(value: &impl Serialize) -> Vec<u8> {
    #[expect(clippy::expect_used, reason = "wire types have only string keys")]
    let json = serde_json::to_vec(value).expect("a wire type serialises");
    let (mut escaped, mut copied) = (Vec::new(), 0);
    for at in memchr::memchr2_iter(0xC2, 0xE2, &json) {
        if let Some((raw, escape)) =
            LINE_BREAKS.iter().find(|(raw, _)| json[at..].starts_with(raw.as_bytes()))
        {
            escaped.extend_from_slice(&json[copied..at]);
            escaped.extend_from_slice(escape.as_bytes());
            copied = at + raw.len();
        }
    }
    if copied == 0 { json } else { [&escaped, &json[copied..]].concat() }
}

pub fn to_line(value: &impl Serialize) -> Vec<u8> {
    let mut line = to_vec(value);
    line.push(b'\n');
    line
}
