//! Query strings, in form encoding.

use std::fmt::Display;
use std::str::FromStr;

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::json::Invalid;
use crate::os_text;

#[derive(Debug, Default)]
pub struct Query(Vec<(String, String)>);

impl Query {
    /// Bytes that are not UTF-8 are kept, as [`os_text`].
    pub fn parse(raw: Option<&str>) -> Self {
        let decode = |text: &str| {
            let bytes: Vec<u8> = percent_decode_str(&text.replace('+', " ")).collect();
            String::from_utf8(bytes).unwrap_or_else(|error| os_text::encode(error.as_bytes()))
        };
        let pairs = raw.into_iter().flat_map(|raw| raw.split('&'));
        let pairs = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        Self(pairs.map(|(name, value)| (decode(name), decode(value))).collect())
    }

    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        self.0.push((name.to_owned(), value.to_string()));
        self
    }

    pub fn with_some(self, name: &str, value: Option<impl Display>) -> Self {
        value.into_iter().fold(self, |query, value| query.with(name, value))
    }

    pub fn without(mut self, name: &str) -> Self {
        self.0.retain(|(key, _)| key != name);
        self
    }

    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn text<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        self.all(name).next()
    }

    /// The value of `name`, if present; `expected` words the error.
    pub fn get<T: FromStr>(&self, name: &str, expected: &str) -> Result<Option<T>, Invalid> {
        let invalid = |text| Invalid::field(name, format!("expected {expected}, got {text:?}"));
        self.text(name).map(|text| text.parse().map_err(|_| invalid(text))).transpose()
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>, Invalid> {
        match self.text(name) {
            Some("1") => Ok(Some(true)),
            Some("0") => Ok(Some(false)),
            _ => self.get(name, "1, true, 0 or false"),
        }
    }
}

/// With its leading `?`, or empty.
impl Display for Query {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        for (index, (name, value)) in self.0.iter().enumerate() {
            let separator = if index == 0 { '?' } else { '&' };
            write!(f, "{separator}{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn plus_is_a_space_and_stray_bytes_survive() {
        let query = Query::parse(Some("path=a+b%2B%FF"));
        assert_eq!(os_text::decode(query.text("path").unwrap()), b"a b+\xff");
    }

    proptest! {
        #[test]
        fn any_value_round_trips(value in any::<String>()) {
            let raw = Query::default().with("path", &value).with("next", 1).to_string();
            let parsed = Query::parse(raw.strip_prefix('?'));
            prop_assert_eq!(parsed.text("path"), Some(value.as_str()));
        }
    }
}
