//! What to run, and how.

use std::ffi::OsStr;
use std::time::Duration;

use sbx_protocol::exec::{Builtin, Cmd, ExecRequest, TerminalSize};
use sbx_protocol::health::feature;
use sbx_protocol::os_text;

use crate::{Error, Sandbox};

#[derive(Debug, Clone)]
#[must_use]
pub struct Command {
    request: ExecRequest,
    key: Option<String>,
}

pub(crate) fn text(os: impl AsRef<OsStr>) -> String {
    os_text::encode(os.as_ref().as_encoded_bytes())
}

impl Command {
    /// A program and its arguments. No shell sees them.
    pub fn new(argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        Self {
            request: ExecRequest::new(Cmd::Argv(argv.into_iter().map(text).collect())),
            key: None,
        }
    }

    /// A script for `/bin/sh -c`.
    pub fn shell(script: impl AsRef<OsStr>) -> Self {
        Self { request: ExecRequest::new(Cmd::Shell(text(script))), key: None }
    }

    pub(crate) fn builtin(builtin: Builtin<'_>) -> Self {
        Self { request: builtin.request(), key: None }.log_bytes(0)
    }

    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.request.env.insert(text(name), text(value));
        self
    }

    /// In a pool, relative to the home.
    pub fn cwd(mut self, dir: impl AsRef<OsStr>) -> Self {
        self.request.cwd = Some(text(dir));
        self
    }

    /// Once it passes, the command and all its descendants are killed.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.request.timeout = Some(timeout.as_secs_f64());
        self
    }

    /// All of the command's input. Without it or [`Self::open_stdin`], there is none.
    pub fn stdin(mut self, input: impl Into<String>) -> Self {
        self.request.stdin = Some(input.into());
        self
    }

    /// Input will follow, through [`crate::Process::write_stdin`].
    pub fn open_stdin(mut self) -> Self {
        self.request.open_stdin = Some(true);
        self
    }

    /// Runs it on a terminal of its own, with open input. All of its output is then stdout.
    pub fn terminal(mut self, size: TerminalSize) -> Self {
        self.request.terminal = Some(size);
        self.open_stdin()
    }

    /// A name in the sandbox's `/etc/passwd`, or a uid. Only in a dedicated sandbox.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.request.user = Some(user.into());
        self
    }

    /// How much of the latest output [`crate::Process::logs`] can show: 1 MiB by default, and at most 16.
    pub fn log_bytes(mut self, bytes: u32) -> Self {
        self.request.log_bytes = Some(bytes);
        self
    }

    /// A name of your own, shown in the list of processes.
    pub fn tag(mut self, tag: impl Into<String>) -> Self {
        self.request.tag = Some(tag.into());
        self
    }

    /// Your own idempotency key. Until 5 minutes after the command has ended, starting it again in
    /// the same sandbox, from any process, runs nothing and gives the first answer.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.key = Some(key.into());
        self
    }

    pub(crate) fn into_request(
        self,
        sandbox: &Sandbox,
    ) -> Result<(ExecRequest, Option<String>), Error> {
        self.request.check()?;
        let ExecRequest { builtin, terminal, user, log_bytes, open_stdin, .. } = &self.request;
        // A server ignores what it does not know.
        let uses = [
            (builtin.is_some(), feature::BUILTINS),
            (terminal.is_some(), feature::TERMINAL),
            (user.is_some(), feature::USER),
            (log_bytes.is_some(), feature::LOGS),
            (open_stdin.is_some(), feature::STDIN),
        ];
        uses.into_iter()
            .filter(|(is_used, _)| *is_used)
            .try_for_each(|(_, name)| sandbox.server.require(name))?;
        Ok((self.request, self.key))
    }
}
