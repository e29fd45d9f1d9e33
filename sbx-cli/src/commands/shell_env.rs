//! Changing the variables of the caller's shell, in a way that can be repeated and undone.

use serde_json::json;

use crate::error::Error;
use crate::report::{self, Format};

/// The names of the variables that have been changed.
const MARK: &str = "SBX_LOCAL_ENV";
/// Before a variable's name: what it was before the change.
const SAVED: &str = "SBX_OUTER_";

enum Value {
    Text(String),
    /// Copied by the shell, so that a user's own secrets are never printed.
    SameAs(String),
    Unset,
}

pub struct Changes(Vec<(String, Value)>);

fn current(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

pub fn is_changed() -> bool {
    current(MARK).is_some()
}

/// The value that `name` had before any change.
pub fn outer(name: &str) -> Option<String> {
    let was_changed =
        current(MARK).is_some_and(|names| names.split(' ').any(|known| known == name));
    let value = if was_changed { current(&format!("{SAVED}{name}")) } else { current(name) };
    value.filter(|value| !value.is_empty())
}

impl Changes {
    /// `None` unsets a variable.
    pub fn set(values: Vec<(&str, Option<String>)>) -> Self {
        let names = values.iter().map(|(name, _)| *name);
        let mark = (MARK.into(), Value::Text(names.clone().collect::<Vec<_>>().join(" ")));
        let saved = names.filter(|name| !is_changed() && current(name).is_some());
        let mut changes: Vec<_> = saved
            .map(|name| (format!("{SAVED}{name}"), Value::SameAs(name.into())))
            .chain([mark])
            .collect();
        let new = |(name, value): (&str, Option<String>)| {
            (name.into(), value.map_or(Value::Unset, Value::Text))
        };
        changes.extend(values.into_iter().map(new));
        Self(changes)
    }

    pub fn undo() -> Self {
        let restore = |name: &str| {
            let saved = format!("{SAVED}{name}");
            let value = current(&saved).map_or(Value::Unset, |_| Value::SameAs(saved.clone()));
            [(name.to_owned(), value), (saved, Value::Unset)]
        };
        let is_name = |name: &&str| name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
        let names = current(MARK).unwrap_or_default();
        let restored = names.split_whitespace().filter(is_name).flat_map(restore);
        Self(restored.chain([(MARK.into(), Value::Unset)]).collect())
    }

    /// As JSON, only the new values, with `null` for a variable to remove.
    pub fn print(self, format: Format) -> Result<(), Error> {
        if format == Format::Json {
            let entry = |(name, value)| match value {
                Value::Text(text) => Some((name, json!(text))),
                Value::Unset => Some((name, json!(null))),
                Value::SameAs(_) => None,
            };
            let entries = self.0.into_iter().filter(|(name, _)| name != MARK).filter_map(entry);
            return Ok(report::print(entries.collect::<serde_json::Value>())?);
        }
        let line = |(name, value)| match value {
            Value::Text(text) => {
                shlex::try_quote(&text).map(|text| format!("export {name}={text};"))
            }
            Value::SameAs(other) => Ok(format!("export {name}=\"${other}\";")),
            Value::Unset => Ok(format!("unset {name};")),
        };
        let lines: Result<Vec<_>, _> = self.0.into_iter().map(line).collect();
        Ok(report::print(lines.map_err(std::io::Error::other)?.join("\n"))?)
    }
}
