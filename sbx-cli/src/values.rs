//! Values as people type them, in flags and in files.

use std::convert::Infallible;
use std::str::FromStr;
use std::time::Duration;

use dotenv::{EnvLoader, EnvSequence};
use sbx_client::{Env, SandboxId};
use sbx_protocol::ids::InvalidId;

/// The most that a job's spec holds.
const ENV_FILE_BYTES: u64 = 1024 * 1024;

/// `[NAMESPACE/]ID`.
#[derive(Clone)]
pub struct SandboxName {
    pub namespace: Option<String>,
    pub id: SandboxId,
}

impl FromStr for SandboxName {
    type Err = InvalidId;

    fn from_str(text: &str) -> Result<Self, InvalidId> {
        let named = text.split_once('/').filter(|(namespace, _)| !namespace.starts_with('.'));
        let (namespace, id) =
            named.map_or((None, text), |(namespace, id)| (Some(namespace.into()), id));
        Ok(Self { namespace, id: id.parse()? })
    }
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = seconds.or_else(|| humantime::parse_duration(text).ok());
    let duration = duration.ok_or("expected a time such as 90, 90s, 10m or 2h")?;
    (duration.as_secs() <= sbx_protocol::limits::DURATION_SECS)
        .then_some(duration)
        .ok_or("more than ten years")
}

pub fn time_limit(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?).filter(|limit| !limit.is_zero()).ok_or("must be above 0")
}

pub fn scheduling_limit(text: &str) -> Result<Duration, &'static str> {
    let is_allowed =
        |limit: &Duration| sbx_protocol::jobs::SCHEDULING_TIMEOUT_SECS.contains(&limit.as_secs());
    Some(duration(text)?).filter(is_allowed).ok_or("must be 5s to 24h")
}

pub fn variable(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some(("", _)) => Err("the name is empty".into()),
        Some((name, value)) => Ok((name.into(), value.into())),
        None => Ok((text.into(), std::env::var(text).map_err(|error| error.to_string())?)),
    }
}

pub fn label(text: &str) -> Result<(String, String), Infallible> {
    let (name, value) = text.split_once('=').unwrap_or((text, ""));
    Ok((name.into(), value.into()))
}

pub fn env_file(path: &str) -> Result<Env, String> {
    let file = std::fs::File::open(path).map_err(|error| error.to_string())?;
    let text = std::io::read_to_string(std::io::Read::take(file, ENV_FILE_BYTES + 1));
    let text = text.map_err(|error| error.to_string())?;
    if text.len() as u64 > ENV_FILE_BYTES {
        return Err(format!("larger than {ENV_FILE_BYTES} bytes"));
    }
    match EnvLoader::with_reader(text.as_bytes()).sequence(EnvSequence::InputOnly).load() {
        Ok(variables) => Ok(variables.into_iter().collect()),
        // Its own message quotes the line, which may be a secret.
        Err(dotenv::Error::Parse(error, _)) => {
            Err(format!("line {}: {}", error.line(), error.kind()))
        }
        Err(error) => Err(error.to_string()),
    }
}

/// Later files override earlier ones, and flags override files.
pub fn merge(files: Vec<Env>, flags: Vec<(String, String)>) -> Env {
    files.into_iter().flatten().chain(flags).collect()
}

pub fn signal(text: &str) -> Result<i32, String> {
    use rustix::process::Signal as S;
    let names = [
        ("HUP", S::HUP),
        ("INT", S::INT),
        ("QUIT", S::QUIT),
        ("KILL", S::KILL),
        ("USR1", S::USR1),
        ("USR2", S::USR2),
        ("ALRM", S::ALARM),
        ("TERM", S::TERM),
        ("CONT", S::CONT),
        ("STOP", S::STOP),
        ("TSTP", S::TSTP),
        ("WINCH", S::WINCH),
    ];
    let upper = text.to_ascii_uppercase();
    let named = names.iter().find(|(name, _)| *name == upper.trim_start_matches("SIG"));
    let number = text.parse().ok().filter(|number| (1..=31).contains(number));
    named
        .map(|(_, signal)| signal.as_raw())
        .or(number)
        .ok_or("expected a name such as TERM, or 1 to 31".into())
}
