//! A command in the form that `execve` takes. The server prepares it and words its failure, so
//! that a supervisor, whose caches are cold, has next to nothing to do.

use std::ffi::CStr;
use std::io;

use bytes::Bytes;
use rustix::io::Errno;
use sbx_protocol::exec::{FileTool, StartFailure};
use sbx_protocol::ids::ProcessId;
use sbx_protocol::os_text;
use serde::{Deserialize, Serialize};

use crate::seams::{Spawn, SpawnError, User};

/// For a command whose environment has no `PATH`.
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
/// A longer name is in no directory, and must not be copied once for each.
const NAME_BYTES: usize = 1024;

#[derive(Debug, Serialize, Deserialize)]
pub struct Invocation {
    pub id: ProcessId,
    /// The files to try, in the order of `PATH`.
    pub candidates: CStrings,
    pub argv: CStrings,
    pub env: CStrings,
    /// One, or none.
    pub cwd: CStrings,
    pub pipe_input: bool,
    /// The path of its terminal, or none.
    pub terminal: CStrings,
    pub user: Option<User>,
    pub tool: Option<FileTool>,
    pub allowance: Allowance,
}

/// What the disk quota leaves to a command.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Allowance {
    /// It may delete files, but write to none.
    pub is_overdrawn: bool,
    /// Only for a tool that writes.
    pub bytes: Option<u64>,
}

impl Invocation {
    pub fn of(spawn: &Spawn, terminal: Option<&str>, allowance: Allowance) -> Self {
        let program = program(spawn);
        let candidates = if program.is_empty()
            || program.contains('/')
            || program.len() > NAME_BYTES
        {
            CStrings::join([[program]])
        } else {
            let search = spawn.env.get("PATH").map_or(DEFAULT_PATH, String::as_str).split(':');
            CStrings::join(
                search.take(1024).map(|dir| [if dir.is_empty() { "." } else { dir }, "/", program]),
            )
        };
        Self {
            id: spawn.id,
            candidates,
            argv: CStrings::join(spawn.argv.iter().map(|word| [word.as_str()])),
            env: CStrings::join(spawn.env.iter().map(|(name, value)| [name.as_str(), "=", value])),
            cwd: CStrings::join(spawn.cwd.as_deref().map(|cwd| [cwd])),
            pipe_input: spawn.pipe_input,
            terminal: CStrings::join(terminal.map(|path| [path])),
            user: spawn.user.clone(),
            tool: spawn.tool,
            allowance,
        }
    }

    /// Which of stdin, stdout and stderr are pipes.
    pub fn pipes(&self) -> [bool; 3] {
        [self.pipe_input, true, true].map(|is_piped| is_piped && self.terminal.0.is_empty())
    }
}

fn program(spawn: &Spawn) -> &str {
    spawn.argv.first().map_or("", String::as_str)
}

/// C strings, one after another.
#[derive(Debug, Serialize, Deserialize)]
pub struct CStrings(Bytes);

impl CStrings {
    fn join<'a, const PARTS: usize>(strings: impl IntoIterator<Item = [&'a str; PARTS]>) -> Self {
        let mut text = String::with_capacity(512);
        for parts in strings {
            text.extend(parts);
            text.push('\0');
        }
        Self(os_text::decode(&text).into())
    }

    /// Does not allocate.
    pub fn iter(&self) -> impl Iterator<Item = &CStr> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let string = CStr::from_bytes_until_nul(rest).ok()?;
            rest = &rest[string.count_bytes() + 1..];
            Some(string)
        })
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Step {
    Setup,
    Cwd,
    Exec,
}

/// Where a start failed, and with which errno.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Failure(Step, i32);

impl Step {
    pub fn failed(self, errno: Errno) -> Failure {
        Failure(self, errno.raw_os_error())
    }
}

impl Failure {
    pub fn explain(self, spawn: &Spawn) -> SpawnError {
        let cause = io::Error::from_raw_os_error(self.1).to_string();
        let (cause, failure) = match self {
            Self(_, libc::EAGAIN) => ("the sandbox has reached max_procs".into(), None),
            Self(Step::Setup, _) => return SpawnError::Machine(cause),
            Self(Step::Cwd, _) => {
                return SpawnError::Cwd { cwd: spawn.cwd.clone().unwrap_or_default(), cause };
            }
            Self(_, libc::ENOENT) => ("no such program".into(), Some(StartFailure::NotFound)),
            Self(_, libc::EACCES | libc::ENOEXEC) => (cause, Some(StartFailure::NotExecutable)),

            _ => (cause, None),
        };
        SpawnError::Program { program: program(spawn).to_owned(), cause, failure }
    }
}
