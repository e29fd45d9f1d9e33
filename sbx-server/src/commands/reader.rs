//! One connection's view of a [`Log`], as a stream of events.

use std::io;

use bytes::Bytes;
use futures_util::stream;
use http::StatusCode;
use sbx_io::{Body, body};
use sbx_protocol::event::{Chunk, ChunkEncoder, Event, Exit};
use sbx_protocol::exec::{Encoding, ExecRequest};
use sbx_protocol::ids::ProcessId;
use sbx_protocol::json::Invalid;
use sbx_protocol::limits;

use super::log::{Log, State};
use crate::error::ApiError;

/// Even escaped sixfold, one event stays below the stock client's limit on a line.
const EVENT_BYTES: usize = 64 * 1024;
/// After a cut, events start this small, so that a connection that soon breaks again still carries some.
const CAUTIOUS_BYTES: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The command waits for it, and what is sent counts as received.
    PlainCaller,
    /// The command waits for its acknowledgements.
    Caller,
    /// Nothing waits for it, so it may meet gaps.
    Follower,
    /// The same, up to what has been written by now.
    Visitor,
}

impl Role {
    fn is_caller(self) -> bool {
        matches!(self, Self::PlainCaller | Self::Caller)
    }
}

pub struct Reader {
    log: Log,
    role: Role,
    offset: u64,
    until: u64,
    event_bytes: usize,
    /// For stdout and stderr.
    encoders: [ChunkEncoder; 2],
    /// Not the stock client, which knows neither ids nor quotas.
    is_ours: bool,
    is_done: bool,
}

impl Reader {
    /// For the request that starts the command, or a repeat of it.
    pub fn of_start(log: Log, request: &ExecRequest) -> Result<Self, ApiError> {
        let (role, encoding) = match request.resume {
            Some(_) => (Role::Caller, Encoding::Base64),
            None => (Role::PlainCaller, request.encoding.unwrap_or(Encoding::Text)),
        };
        log.change(|state| state.is_resumable = role == Role::Caller);
        let mut reader = Self::at(log, role, 0)?;
        reader.encoders = [encoding; 2].map(ChunkEncoder::new);
        reader.is_ours =
            role == Role::Caller || request.encoding.is_some() || request.open_stdin.is_some();
        Ok(reader)
    }

    pub fn at(log: Log, role: Role, offset: u64) -> Result<Self, ApiError> {
        let (start, end, is_forfeited, has_ended) = {
            let state = log.state();
            (state.start(), state.end(), state.is_forfeited, state.exit.is_some())
        };
        if offset > end {
            return Err(
                Invalid::field("offset", format!("only {end} bytes have been written")).into()
            );
        }
        if role.is_caller() {
            if is_forfeited {
                return Err(forfeited());
            }
            if offset < start {
                return Err(ApiError::new(
                    StatusCode::GONE,
                    format!("its first {start} bytes are no longer kept"),
                ));
            }
            log.change(|state| state.attach(offset));
        }
        Ok(Self {
            log,
            role,
            offset,
            until: if role == Role::Visitor && !has_ended { end } else { u64::MAX },
            event_bytes: if end > 0 && role != Role::PlainCaller {
                CAUTIOUS_BYTES
            } else {
                EVENT_BYTES
            },
            encoders: [Encoding::Base64; 2].map(ChunkEncoder::new),
            is_ours: true,
            is_done: false,
        })
    }

    /// `start` is the command's id and pid, for a stream that is to begin with them.
    pub fn into_body(self, start: Option<(ProcessId, u32)>) -> Body {
        let start = start.map(|(id, pid)| Event::Start { pid, id: self.is_ours.then_some(id) });
        body::stream(stream::unfold((self, start), |(mut reader, start)| async move {
            let lines = match start {
                _ if reader.is_done => return None,
                Some(start) => Ok(start.to_line()),
                None => reader.next().await,
            };
            Some((lines.map(Bytes::from), (reader, None)))
        }))
    }

    async fn next(&mut self) -> io::Result<Vec<u8>> {
        loop {
            let offset = self.offset;
            if offset >= self.until {
                self.is_done = true;
                return Ok(Event::End.to_line());
            }
            let has_news = |state: &State| state.end() > offset || state.exit.is_some();
            if tokio::time::timeout(limits::PING_INTERVAL, self.log.until(&has_news)).await.is_err()
            {
                return Ok(Event::Ping.to_line());
            }
            let (start, exit) = {
                let state = self.log.state();
                (state.start(), state.exit.filter(|_| state.end() == offset))
            };
            if offset < start {
                self.offset = start;
                // Only when a second caller with the same key has run ahead.
                if self.role.is_caller() {
                    return Err(io::Error::other("the output is no longer kept"));
                }
                return Ok(Event::Gap { offset, bytes: start - offset }.to_line());
            }
            if let Some(exit) = exit {
                return Ok(self.last_lines(exit));
            }
            if let Some(event) = self.output() {
                return Ok(event.to_line());
            }
        }
    }

    fn output(&mut self) -> Option<Event> {
        let state = self.log.state();
        let offset = Some(self.offset).filter(|_| self.role != Role::PlainCaller);
        let (is_stderr, bytes) = state.read(self.offset, self.event_bytes);
        let mut chunk = self.encoders[usize::from(is_stderr)].push(bytes);
        chunk.iter_mut().for_each(|chunk| chunk.offset = offset);
        self.offset += bytes.len() as u64;
        self.event_bytes = EVENT_BYTES.min(self.event_bytes * 2);
        drop(state);
        if self.role == Role::PlainCaller {
            self.log.change(|state| state.acknowledge(self.offset));
        }
        chunk.map(if is_stderr { Event::Stderr } else { Event::Stdout })
    }

    fn last_lines(&mut self, exit: Exit) -> Vec<u8> {
        let mut lines = Vec::new();
        let mut add = |event: fn(Chunk) -> Event, chunk: Option<Chunk>| {
            lines.extend(chunk.map(|chunk| event(chunk).to_line()).unwrap_or_default());
        };
        let [stdout, stderr] = &mut self.encoders;
        add(Event::Stdout, stdout.finish());
        add(Event::Stderr, stderr.finish());
        if let Some(exceeded) = exit.exceeded.filter(|_| !self.is_ours) {
            add(Event::Stderr, stderr.push(format!("sbx: killed: {exceeded}\n").as_bytes()));
        }
        lines.extend(Event::Exit(exit).to_line());
        self.is_done = true;
        if self.role.is_caller() {
            self.log.change(|state| state.has_sent_exit = true);
        }
        lines
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if self.role.is_caller() {
            self.log.change(|state| state.callers -= 1);
        }
    }
}

pub fn forfeited() -> ApiError {
    ApiError::new(StatusCode::GONE, "its caller was away for too long, so its input was closed")
}
