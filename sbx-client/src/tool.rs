//! One of the server's builtins on files, as it runs.

use std::path::Path;

use bytes::{Bytes, BytesMut};
use sbx_protocol::exec::{Builtin, FileTool};
use sbx_protocol::files::Change;

use crate::call::from_json;
use crate::command::text;
use crate::{Command, Error, Execution, Files, OutputEvent, Process};

/// Of a line, and of the latest notes.
const TEXT_BYTES: usize = 1024 * 1024;

pub struct Tool {
    execution: Execution,
    unread: BytesMut,
    stderr: Vec<u8>,
}

impl Tool {
    pub async fn start(files: Files<'_>, tool: FileTool, path: &Path) -> Result<Self, Error> {
        let command = Command::builtin(Builtin::OnFiles(tool, &text(path)));
        let command = if tool == FileTool::Unpack { command.open_stdin() } else { command };
        files.sandbox.start(command).await.map(Self::of).map_err(|error| files.explain(error))
    }

    pub fn of(execution: Execution) -> Self {
        Self { execution, unread: BytesMut::new(), stderr: Vec::new() }
    }

    pub fn process(&self) -> Result<Process, Error> {
        self.execution.process()
    }

    /// `None` once it has succeeded.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        loop {
            match self.execution.next().await? {
                OutputEvent::Stdout(bytes) => return Ok(Some(bytes)),
                OutputEvent::Stderr(bytes) => {
                    self.stderr.extend_from_slice(&bytes);
                    self.stderr.drain(..self.stderr.len().saturating_sub(TEXT_BYTES));
                }
                OutputEvent::Exit(exit) if exit.success() => return Ok(None),
                OutputEvent::Exit(exit) => {
                    let said = self.notes().pop().filter(|_| exit.exit_code.is_some());
                    let cause =
                        exit.exceeded.map(|cause| format!("it was killed: {cause}")).or(said);
                    return Err(Error::ToolFailed(
                        cause.unwrap_or("it was killed, or the sandbox has ended".into()),
                    ));
                }
            }
        }
    }

    pub async fn next_line(&mut self) -> Result<Option<BytesMut>, Error> {
        while self.unread.len() <= TEXT_BYTES {
            if let Some(end) = memchr::memchr(b'\n', &self.unread) {
                return Ok(Some(self.unread.split_to(end + 1)));
            }
            let Some(piece) = self.next().await? else { return Ok(None) };
            self.unread.extend_from_slice(&piece);
        }
        Err(Error::TooLarge(TEXT_BYTES))
    }

    pub fn notes(&self) -> Vec<String> {
        String::from_utf8_lossy(&self.stderr).lines().map(Into::into).collect()
    }
}

/// Changes wait in the sandbox until they are read. Dropping this ends the watch.
pub struct Watch(Tool);

impl Watch {
    /// `None` once the watched directory is gone.
    pub async fn next(&mut self) -> Result<Option<Change>, Error> {
        self.0.next_line().await?.map(|line| from_json(&line)).transpose()
    }

    /// Like dropping it, but done by the time it returns.
    pub async fn stop(self) -> Result<(), Error> {
        self.0.process()?.kill().await.map(drop)
    }
}

impl Files<'_> {
    /// Reports each change to a file, or anywhere below a directory, that comes after this returns.
    pub async fn watch(self, path: impl AsRef<Path>) -> Result<Watch, Error> {
        let mut watch = Watch(Tool::start(self, FileTool::Watch, path.as_ref()).await?);
        watch.next().await.map(|_| watch)
    }
}
