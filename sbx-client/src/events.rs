//! The output of one command, each byte exactly once, across as many connections as it takes.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::future::OptionFuture;
use http::Method;
use sbx_io::{Body, body, planted};
use sbx_protocol::capability::Access;
use sbx_protocol::event::{Chunk, Event, Exit};
use sbx_protocol::exec::Resume;
use sbx_protocol::limits;
use tokio::task::JoinHandle;

use crate::call::{Call, from_json};
use crate::retry::{Repeat, Retry};
use crate::{Error, LogEvent, Process, Sandbox};

const EVENT_BYTES: usize = 8 * 1024 * 1024;

/// How the rest of the output is had after a cut.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reading {
    /// It is not: the server lacks `resume`.
    Once,
    /// As the caller, for whose acknowledgements the command waits.
    Caller(Resume),
    Logs {
        follow: bool,
    },
}

pub struct Events {
    sandbox: Sandbox,
    pub process: Option<Process>,
    reading: Reading,
    connection: Option<Lines>,
    /// Since the last connection was made.
    retry: Option<Retry>,
    offset: u64,
    acknowledged: u64,
    /// A task, as it must not stop half way while our caller does something else.
    acknowledging: Option<JoinHandle<Option<u64>>>,
    has_ended: bool,
}

impl Events {
    pub fn new(sandbox: &Sandbox, process: Option<Process>, reading: Reading) -> Self {
        Self {
            sandbox: sandbox.clone(),
            process,
            reading,
            connection: None,
            retry: None,
            offset: 0,
            acknowledged: 0,
            acknowledging: None,
            has_ended: false,
        }
    }

    /// Sends `call` until the command is known to have started.
    pub async fn start(
        sandbox: &Sandbox,
        call: Call,
        access: Access,
        reading: Reading,
    ) -> Result<Self, Error> {
        let mut retry = Retry::eager(call.client());
        let attempt = async || {
            let mut lines = Lines::open(&call).await?;
            match lines.next().await? {
                Event::Start { id, .. } => Ok((lines, id)),
                _ => Err(Error::Protocol("the first event is not `start`".into())),
            }
        };
        loop {
            match attempt().await {
                Ok((lines, id)) => {
                    let process = id.map(|id| {
                        Process::new(sandbox.clone(), id, access).until_restart(call.boot())
                    });
                    let mut events = Self::new(sandbox, process, reading);
                    events.connection = Some(lines);
                    return Ok(events);
                }
                Err(error) => {
                    retry.after(&call, error).await.map_err(|error| sandbox.explain(error))?
                }
            }
        }
    }

    /// `None` after the last. It may be cancelled, and loses nothing.
    pub async fn next(&mut self) -> Result<Option<LogEvent>, Error> {
        while !self.has_ended {
            let error = match self.next_on_this_connection().await {
                Ok(None) => continue,
                Ok(event) => return Ok(event),
                Err(error) => error,
            };
            self.connection = None;
            if planted("resumed-from-the-acknowledged") {
                self.offset = self.acknowledged;
            }
            if planted("cut-taken-as-exit") {
                let exit = Exit {
                    exit_code: Some(0),
                    signal: None,
                    timed_out: false,
                    duration_ms: 0,
                    exceeded: None,
                };
                return Ok(Some(LogEvent::Exit(exit)));
            }
            let waited = match self.call_for_the_rest() {
                Some(call) => {
                    self.retry
                        .get_or_insert_with(|| Retry::eager(call.client()))
                        .after(&call, error)
                        .await
                }
                None => Err(error),
            };
            waited.map_err(|error| match (self.sandbox.explain(error), self.reading) {
                (error, Reading::Logs { .. }) | (error @ Error::OutputLost(_), _) => error,
                (error, _) => Error::OutputLost(error.cause().to_string()),
            })?;
        }
        Ok(None)
    }

    fn call_for_the_rest(&self) -> Option<Call> {
        let how = match self.reading {
            Reading::Once => return None,
            Reading::Caller(_) => "resume=1".into(),
            Reading::Logs { follow } => format!("follow={follow}"),
        };
        Some(
            self.process
                .as_ref()?
                .call(Method::GET, &format!("/output?offset={}&{how}", self.offset)),
        )
    }

    /// `None` for what the caller does not see.
    async fn next_on_this_connection(&mut self) -> Result<Option<LogEvent>, Error> {
        if let Reading::Caller(Resume { window, .. }) = self.reading
            && self.offset - self.acknowledged > u64::from(window / 4)
            && self.acknowledging.is_none()
        {
            self.acknowledging = self.acknowledgement(Repeat::Harmless);
        }
        let Some(lines) = &mut self.connection else {
            let call = self
                .call_for_the_rest()
                .ok_or_else(|| Error::OutputLost("the connection is gone".into()))?;
            let lines = Lines::open(&call).await?;
            (self.connection, self.acknowledged) = (Some(lines), self.offset);
            self.retry.iter_mut().for_each(|retry| retry.restart_clock(call.client()));
            return Ok(None);
        };
        let event = match &mut self.acknowledging {
            None => lines.next().await?,
            Some(acknowledging) => tokio::select! {
                biased;
                offset = acknowledging => {
                    let offset = offset.ok().flatten();
                    self.acknowledging = None;
                    // After a failure, a new connection says the same, or tells why it cannot.
                    self.connection.take_if(|_| offset.is_none());
                    self.acknowledged = self.acknowledged.max(offset.unwrap_or(0));
                    return Ok(None);
                }
                event = lines.next() => event?,
            },
        };
        self.retry = None;
        self.take(event)
    }

    fn take(&mut self, event: Event) -> Result<Option<LogEvent>, Error> {
        self.has_ended = matches!(event, Event::Exit(_) | Event::End);
        Ok(match event {
            Event::Stdout(chunk) => Some(LogEvent::Stdout(self.bytes_of(chunk)?)),
            Event::Stderr(chunk) => Some(LogEvent::Stderr(self.bytes_of(chunk)?)),
            Event::Gap { bytes, .. } => {
                self.offset = self.offset.saturating_add(bytes);
                Some(LogEvent::Gap(bytes)).filter(|_| !planted("gap-unreported"))
            }
            Event::Exit(exit) => Some(LogEvent::Exit(exit)),
            Event::Start { .. } | Event::Ping | Event::End | Event::Unknown => None,
        })
    }

    fn bytes_of(&mut self, chunk: Chunk) -> Result<Bytes, Error> {
        if let Some(offset) = chunk.offset.filter(|offset| *offset != self.offset) {
            return Err(Error::Protocol(format!(
                "output at {offset} where {} was next",
                self.offset
            )));
        }
        let bytes = chunk.into_bytes().map_err(|error| Error::Protocol(error.0))?;
        self.offset = self.offset.saturating_add(bytes.len() as u64);
        Ok(bytes)
    }

    fn acknowledgement(&self, repeat: Repeat) -> Option<JoinHandle<Option<u64>>> {
        let offset = self.offset;
        let call = self.process.as_ref()?.call(Method::POST, &format!("/ack?offset={offset}"));
        Some(tokio::spawn(async move { call.repeated(repeat).send().await.ok().map(|()| offset) }))
    }

    /// After the exit. Only a connection that was read to its end can be used again.
    pub async fn finish(&mut self) {
        if let Some(mut lines) = self.connection.take() {
            let _ = body::next(&mut lines.body, Duration::from_millis(50)).await;
        }
        // Otherwise the server keeps it until it gives up on us.
        if matches!(self.reading, Reading::Caller(_))
            && self.offset - self.acknowledged > limits::REPLAY_BYTES as u64
        {
            OptionFuture::from(self.acknowledgement(Repeat::Pointless)).await;
        }
    }
}

/// Tells the command not to wait for us.
impl Drop for Events {
    fn drop(&mut self) {
        let is_awaited = matches!(self.reading, Reading::Caller(_)) && !self.has_ended;
        if let Some(process) = self.process.as_ref().filter(|_| is_awaited)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(process.call(Method::POST, "/detach").repeated(Repeat::Pointless).send());
        }
    }
}

/// The events of one connection.
struct Lines {
    body: Body,
    unread: BytesMut,
    patience: Duration,
}

impl Lines {
    async fn open(call: &Call) -> Result<Self, Error> {
        let patience = call.client().timing.patience;
        Ok(Self { body: call.attempt().await?.into_body(), unread: BytesMut::new(), patience })
    }

    async fn next(&mut self) -> Result<Event, Error> {
        let mut searched = 0;
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.unread[searched..]) {
                let line = self.unread.split_to(searched + end + 1);
                return from_json(&line);
            }
            searched = self.unread.len();
            if searched > EVENT_BYTES {
                return Err(Error::Protocol(format!("an event of over {EVENT_BYTES} bytes")));
            }
            let Some(piece) = body::next(&mut self.body, self.patience).await? else {
                let cause = "the output ended before the command did".into();
                return Err(Error::Transport { cause, unsent: false });
            };
            self.unread.extend_from_slice(&piece);
        }
    }
}
