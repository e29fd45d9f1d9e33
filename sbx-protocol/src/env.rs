//! Environment variables as they travel in JSON.

use std::collections::BTreeMap;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::json::Invalid;

pub type Env = BTreeMap<String, String>;

/// The stock client sends numbers, booleans and null as they are, so they become text here.
pub fn deserialize<'de, D: Deserializer<'de>>(json: D) -> Result<Env, D::Error> {
    let text = |(name, value): (String, Value)| match value {
        Value::String(text) => Ok((name, text)),
        Value::Null => Ok((name, String::new())),
        Value::Bool(_) | Value::Number(_) => Ok((name, value.to_string())),
        _ => Err(D::Error::custom(format!("{name:?} must be a string or a number"))),
    };
    Option::<BTreeMap<String, Value>>::deserialize(json)?.into_iter().flatten().map(text).collect()
}

/// Refuses what `execve` cannot carry.
pub fn check(field: &str, env: &Env) -> Result<(), Invalid> {
    for (name, value) in env {
        if name.is_empty() || name.contains(['=', '\0']) {
            return Err(Invalid::field(field, format!("{name:?} is not a variable name")));
        }
        if value.contains('\0') {
            return Err(Invalid::field(field, format!("the value of {name:?} holds a NUL")));
        }
    }
    Ok(())
}
