//! The output of a command: all of it for its caller, and the latest for anyone else.

use bytes::Bytes;
use sbx_protocol::event::Exit;
use sbx_protocol::exec::{Encoding, ExecRequest, Resume};
use sbx_protocol::health::feature;
use sbx_protocol::limits;

use crate::events::{Events, Reading};
use crate::{Command, Error, Process, Sandbox};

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

/// The command waits while its events are not read. Dropping this leaves it running, with its
/// input closed.
pub struct Execution {
    events: Events,
    exit: Option<Exit>,
}

impl Execution {
    pub(crate) async fn start(sandbox: &Sandbox, command: Command) -> Result<Self, Error> {
        let (request, key) = command.into_request(sandbox)?;
        let timing = sandbox.server.client.timing;
        let longest_absence =
            timing.patience.saturating_add(timing.retry_for).as_secs().saturating_add(1);
        let resume = sandbox.server.has(feature::RESUME).then(|| Resume {
            window: timing.window_bytes,
            within_secs: u32::try_from(longest_absence)
                .unwrap_or(u32::MAX)
                .min(limits::RESUME_SECS),
        });
        // A server without the extension ignores this and sends text.
        let request = ExecRequest { encoding: Some(Encoding::Base64), resume, ..request };
        let call = sandbox.start_call("/exec", &request, key).await?;
        Ok(Self {
            events: Events::start(
                sandbox,
                call,
                request.access(),
                resume.map_or(Reading::Once, Reading::Caller),
            )
            .await?,
            exit: None,
        })
    }

    /// A handle to feed, signal or kill the command while its events are being read.
    pub fn process(&self) -> Result<Process, Error> {
        self.events.process.clone().ok_or(Error::MissingFeature(feature::BYTES))
    }

    /// After the exit, it repeats the exit. A stream that ends without one is an error.
    pub async fn next(&mut self) -> Result<OutputEvent, Error> {
        loop {
            if let Some(exit) = self.exit {
                return Ok(OutputEvent::Exit(exit));
            }
            match self.events.next().await? {
                Some(LogEvent::Stdout(bytes)) => return Ok(OutputEvent::Stdout(bytes)),
                Some(LogEvent::Stderr(bytes)) => return Ok(OutputEvent::Stderr(bytes)),
                Some(LogEvent::Exit(exit)) => self.exit = Some(exit),
                Some(LogEvent::Gap(_)) | None => {
                    return Err(Error::OutputLost("a part is missing".into()));
                }
            }
            self.events.finish().await;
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
        if let Ok(process) = self.process() {
            process.kill().await?;
        }
        Err(Error::TooLarge(COLLECTED_BYTES))
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LogEvent {
    Stdout(Bytes),
    Stderr(Bytes),
    /// This many bytes, of stdout and stderr together, were no longer kept.
    Gap(u64),
    Exit(Exit),
}

/// The command never waits for this reader.
pub struct Logs(pub(crate) Events);

impl Logs {
    /// `None` after the exit, or without `follow` after what had been written.
    pub async fn next(&mut self) -> Result<Option<LogEvent>, Error> {
        self.0.next().await
    }
}
