//! A command that has started: its events, its input and its end.

use std::time::Duration;

use bytes::Bytes;
use http::Method;

use sbx_protocol::event::{Event, Exit};
use sbx_protocol::exec::{Encoding, ExecRequest, Killed, Signalled, StdinState};
use sbx_protocol::health::feature;
use sbx_protocol::ids::ProcessId;
use sbx_protocol::limits;

use crate::events::Events;
use crate::retry::Repeat;
use crate::{Command, Error, Sandbox};

const COLLECTED_BYTES: usize = 256 * 1024 * 1024;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum OutputEvent {
    Stdout(Bytes),
    Stderr(Bytes),
    /// Always the last.
    Exit(Exit),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Output {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub exit: Exit,
}

/// The command waits while its events are not read. Dropping this leaves it running.
pub struct Execution {
    events: Events,
    process: Option<Process>,
    exit: Option<Exit>,
}

impl Execution {
    pub(crate) async fn start(sandbox: &Sandbox, command: Command) -> Result<Self, Error> {
        let (request, key) = command.into_request(sandbox)?;
        // A server without the extension ignores this and sends text.
        let request = ExecRequest { encoding: Some(Encoding::Base64), ..request };
        let mut events =
            Events::new(sandbox.clone(), sandbox.start_call("/exec", &request, key).await?);
        let Event::Start { id, .. } = events.next().await? else {
            return Err(Error::Protocol("the first event is not `start`".into()));
        };
        Ok(Self { events, process: id.map(|id| sandbox.process(id)), exit: None })
    }

    /// A handle to feed, signal or kill the command while its events are being read.
    pub fn process(&self) -> Result<Process, Error> {
        self.process.clone().ok_or(Error::MissingFeature(feature::BYTES))
    }

    /// After the exit, it repeats the exit. A stream that ends without one is an error.
    pub async fn next(&mut self) -> Result<OutputEvent, Error> {
        let garbled = |error: sbx_protocol::json::Invalid| Error::Protocol(error.0);
        loop {
            if let Some(exit) = self.exit {
                return Ok(OutputEvent::Exit(exit));
            }
            match self.events.next().await? {
                Event::Stdout(chunk) => {
                    return chunk.into_bytes().map(OutputEvent::Stdout).map_err(garbled);
                }
                Event::Stderr(chunk) => {
                    return chunk.into_bytes().map(OutputEvent::Stderr).map_err(garbled);
                }
                Event::Exit(exit) => {
                    self.exit = Some(exit);
                    self.events.finish().await;
                }
                Event::Start { .. } | Event::Ping | Event::Unknown => {}
            }
        }
    }

    /// Past 256 MiB of output, the command is killed and this fails.
    pub async fn collect(mut self) -> Result<Output, Error> {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        while stdout.len() + stderr.len() <= COLLECTED_BYTES {
            match self.next().await? {
                OutputEvent::Stdout(bytes) => stdout.extend_from_slice(&bytes),
                OutputEvent::Stderr(bytes) => stderr.extend_from_slice(&bytes),
                OutputEvent::Exit(exit) => return Ok(Output { stdout, stderr, exit }),
            }
        }
        if let Some(process) = self.process {
            process.kill().await?;
        }
        Err(Error::TooLarge(COLLECTED_BYTES))
    }
}

/// A handle on a command, in the foreground or the background.
#[derive(Debug, Clone)]
pub struct Process {
    sandbox: Sandbox,
    id: ProcessId,
}

impl Process {
    pub(crate) fn new(sandbox: Sandbox, id: ProcessId) -> Self {
        Self { sandbox, id }
    }

    pub fn id(&self) -> ProcessId {
        self.id
    }

    /// Kills the command and its descendants. Returns whether it was running.
    pub async fn kill(&self) -> Result<bool, Error> {
        let call = self.sandbox.call(Method::DELETE, &format!("/processes/{}", self.id));
        Ok(self.sandbox.parse::<Killed>(call.repeated(Repeat::Harmless)).await?.killed)
    }

    /// Signals the command's process group. Returns whether it was running.
    pub async fn signal(&self, signal: i32) -> Result<bool, Error> {
        self.sandbox.server.require(feature::SIGNAL)?;
        let call = self
            .sandbox
            .call(Method::POST, &format!("/processes/{}/signal?signal={signal}", self.id));
        Ok(self.sandbox.parse::<Signalled>(call).await?.signalled)
    }

    /// Waits until the command has taken `bytes`, so read its output meanwhile. Returns whether it
    /// takes more.
    pub async fn write_stdin(&self, bytes: impl Into<Bytes>) -> Result<bool, Error> {
        let mut bytes: Bytes = bytes.into();
        loop {
            let open = self
                .send_stdin(bytes.split_to(bytes.len().min(limits::STDIN_PIECE_BYTES)), false)
                .await?;
            if !open || bytes.is_empty() {
                return Ok(open);
            }
        }
    }

    pub async fn close_stdin(&self) -> Result<(), Error> {
        self.send_stdin(Bytes::new(), true).await.map(drop)
    }

    async fn send_stdin(&self, bytes: Bytes, close: bool) -> Result<bool, Error> {
        let call =
            self.sandbox.call(Method::POST, &format!("/processes/{}/stdin?close={close}", self.id));
        // A command may rightly leave its input unread for any length of time.
        let state: StdinState =
            self.sandbox.parse(call.bytes(bytes).patience(Duration::MAX)).await?;
        Ok(state.open)
    }
}
