//! Starting, listing and ending commands.

use std::fmt;
use std::num::NonZeroU16;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::capability::Access;
use crate::env::{self, Env};
use crate::ids::ProcessId;
use crate::json::Invalid;
use crate::limits;
use crate::quota::Exceeded;

/// The response header that says which [`StartFailure`] a 400 was.
pub const START_FAILURE_HEADER: &str = "x-sandbox-start-failure";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a string or an array of strings")]
pub enum Cmd {
    /// Run by `/bin/sh -c`.
    Shell(String),
    Argv(Vec<String>),
}

impl Cmd {
    pub fn argv(&self) -> Vec<String> {
        match self {
            Self::Shell(script) => vec!["/bin/sh".into(), "-c".into(), script.clone()],
            Self::Argv(argv) => argv.clone(),
        }
    }
}

impl fmt::Display for Cmd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Shell(script) => f.write_str(script),
            Self::Argv(argv) => f.write_str(&argv.join(" ")),
        }
    }
}

/// How output events carry bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    Text,
    Base64,
}

/// The terms on which output is kept until its caller has acknowledged it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resume {
    /// The command waits while this many bytes are unacknowledged.
    pub window: u32,
    /// How long the caller may be disconnected.
    pub within_secs: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub cols: u16,
}

/// Work that the server brings along, so that an image needs no tools for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Builtin<'a> {
    OnFiles(FileTool, &'a str),
    /// Packs a pooled sandbox's home, with the sandbox frozen meanwhile.
    Snapshot,
    /// Joins stdin and stdout to a port of the sandbox.
    Connect(NonZeroU16),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileTool {
    /// Writes a directory to stdout, as a tar archive.
    Pack,
    /// Reads such an archive into a directory.
    Unpack,
    /// Prints about how large the archive would be.
    Measure,
    /// Prints each change below a path.
    Watch,
}

impl FileTool {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pack => "pack",
            Self::Unpack => "unpack",
            Self::Measure => "measure",
            Self::Watch => "watch",
        }
    }
}

impl<'a> Builtin<'a> {
    const CONNECT: &'static str = "connect";
    const SNAPSHOT: &'static str = "snapshot";

    fn parse(cmd: &'a Cmd) -> Option<Self> {
        let Cmd::Argv(argv) = cmd else { return None };
        let [name, argument] = argv.as_slice() else {
            return (argv == &[Self::SNAPSHOT]).then_some(Self::Snapshot);
        };
        if name == Self::CONNECT {
            return argument.parse().ok().map(Self::Connect);
        }
        let tools = [FileTool::Pack, FileTool::Unpack, FileTool::Measure, FileTool::Watch];
        tools.into_iter().find(|tool| tool.name() == name).map(|tool| Self::OnFiles(tool, argument))
    }

    pub fn request(self) -> ExecRequest {
        let argv = match self {
            Self::OnFiles(tool, path) => vec![tool.name().into(), path.into()],
            Self::Snapshot => vec![Self::SNAPSHOT.into()],
            Self::Connect(port) => vec![Self::CONNECT.into(), port.to_string()],
        };
        ExecRequest { builtin: Some(true), ..ExecRequest::new(Cmd::Argv(argv)) }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ExecRequest {
    pub cmd: Cmd,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shell: Option<bool>,
    #[serde(default, deserialize_with = "env::deserialize", skip_serializing_if = "Env::is_empty")]
    pub env: Env,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
    /// Seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdin: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub background: Option<bool>,
    /// Extension `bytes`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encoding: Option<Encoding>,
    /// Extension `stdin`: input arrives in later requests.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub open_stdin: Option<bool>,
    /// Extension `resume`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resume: Option<Resume>,
    /// Extension `logs`: how much of the latest output is kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log_bytes: Option<u32>,
    /// Extension `terminal`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub terminal: Option<TerminalSize>,
    /// Extension `user`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// Extension `builtins`: `cmd` names a [`Builtin`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub builtin: Option<bool>,
}

impl ExecRequest {
    pub fn new(cmd: Cmd) -> Self {
        Self {
            cmd,
            shell: None,
            env: Env::new(),
            cwd: None,
            timeout: None,
            stdin: None,
            tag: None,
            background: None,
            encoding: None,
            open_stdin: None,
            resume: None,
            log_bytes: None,
            terminal: None,
            user: None,
            builtin: None,
        }
    }

    /// What it takes to start it, and to reach it afterwards.
    pub fn access(&self) -> Access {
        match self.builtin() {
            None => Access::Exec,
            Some(Builtin::Snapshot) => Access::Manage,
            Some(Builtin::Connect(port)) => Access::Tcp(port),
            Some(Builtin::OnFiles(FileTool::Unpack, _)) => Access::WriteFiles,
            Some(Builtin::OnFiles(..)) => Access::ReadFiles,
        }
    }

    pub fn builtin(&self) -> Option<Builtin<'_>> {
        Builtin::parse(&self.cmd).filter(|_| self.builtin == Some(true))
    }

    pub fn check(&self) -> Result<(), Invalid> {
        let refuse = |field, problem: &str| Err(Invalid::field(field, problem));
        let words = match (&self.cmd, self.shell) {
            (Cmd::Shell(_), Some(false)) => return refuse("shell", "false needs an array as cmd"),
            (Cmd::Argv(_), Some(true)) => return refuse("shell", "true needs a string as cmd"),
            (Cmd::Shell(script), _) => std::slice::from_ref(script),
            (Cmd::Argv(argv), _) => argv.as_slice(),
        };
        if words.is_empty() {
            return refuse("cmd", "the array is empty");
        }
        if words.iter().any(|word| word.contains('\0')) {
            return refuse("cmd", "holds a NUL");
        }
        if self.cwd.as_ref().is_some_and(|cwd| cwd.contains('\0')) {
            return refuse("cwd", "holds a NUL");
        }
        if self.timeout.is_some() && self.time_limit().is_none() {
            return refuse("timeout", "expected seconds, above 0 and at most ten years");
        }
        if self.tag.as_ref().is_some_and(|tag| tag.len() > limits::TAG_BYTES) {
            return refuse("tag", &format!("longer than {} bytes", limits::TAG_BYTES));
        }
        if self.stdin.is_some() && self.open_stdin == Some(true) {
            return refuse("open_stdin", "cannot be combined with stdin");
        }
        if self.builtin == Some(true)
            && (self.builtin().is_none() || self.terminal.is_some() || self.user.is_some())
        {
            let expected = "expected pack, unpack, measure or watch and a path, connect and a port, or snapshot; with no terminal or user";
            return refuse("builtin", expected);
        }
        let within =
            |field, value: u32, least: u32, most: u32| match (least..=most).contains(&value) {
                true => Ok(()),
                false => refuse(field, &format!("expected {least} to {most}")),
            };
        within("log_bytes", self.log_bytes.unwrap_or(0), 0, limits::LOG_BYTES)?;
        if let Some(Resume { window, within_secs }) = self.resume {
            within("resume.window", window, 1, limits::LOG_BYTES)?;
            within("resume.within_secs", within_secs, 0, limits::RESUME_SECS)?;
        }
        env::check("env", &self.env)
    }

    pub fn time_limit(&self) -> Option<Duration> {
        let limit = Duration::try_from_secs_f64(self.timeout.filter(|secs| *secs > 0.0)?).ok()?;
        (limit.as_secs() <= limits::DURATION_SECS).then_some(limit)
    }
}

/// The failures to start that a shell reports as exit codes 127 and 126.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StartFailure {
    NotFound,
    NotExecutable,
}

impl StartFailure {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NotFound => "not-found",
            Self::NotExecutable => "not-executable",
        }
    }

    pub fn from_header(value: &[u8]) -> Option<Self> {
        [Self::NotFound, Self::NotExecutable].into_iter().find(|f| f.as_str().as_bytes() == value)
    }
}

/// The answer to a background start.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Started {
    pub id: ProcessId,
    pub pid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cmd: Option<Cmd>,
    pub tag: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ProcessInfo {
    pub id: ProcessId,
    pub pid: u32,
    pub cmd: Cmd,
    pub tag: Option<String>,
    pub started_at_ms: u64,
    pub running: bool,
    pub exit_code: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exceeded: Option<Exceeded>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Killed {
    pub id: ProcessId,
    pub killed: bool,
}

/// Extension `signal`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Signalled {
    pub id: ProcessId,
    pub signalled: bool,
}

/// Extension `stdin`. `open` turns false once the command takes no more input.
#[derive(Debug, Serialize, Deserialize)]
pub struct StdinState {
    pub id: ProcessId,
    pub open: bool,
    /// Extension `resume`: how much of this writer's input the command has taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
}

/// The answer to a request that changes only how a command is attended to.
#[derive(Debug, Serialize, Deserialize)]
pub struct Noted {
    pub id: ProcessId,
}
