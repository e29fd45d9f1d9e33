//! What to run, and how.

use std::ffi::OsStr;
use std::time::Duration;

use sbx_protocol::exec::{Cmd, ExecRequest};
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
        if self.request.open_stdin.is_some() {
            sandbox.server.require(feature::STDIN)?;
        }
        Ok((self.request, self.key))
    }
}
