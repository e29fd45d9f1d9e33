//! The events of one command, each exactly once, across as many connections as it takes.

use std::time::Duration;

use bytes::BytesMut;
use sbx_io::{Body, body, planted};
use sbx_protocol::event::{Event, Exit};
use sbx_protocol::headers;

use crate::call::Call;
use crate::retry::Retry;
use crate::{Error, Sandbox};

const EVENT_BYTES: usize = 8 * 1024 * 1024;

pub struct Events {
    sandbox: Sandbox,
    call: Call,
    retry: Retry,
    connection: Option<Connection>,
    /// Pings do not count: a replay does not have them.
    delivered: usize,
}

struct Connection {
    body: Body,
    unread: BytesMut,
    seen: usize,
}

impl Events {
    pub fn new(sandbox: Sandbox, call: Call) -> Self {
        Self { sandbox, retry: Retry::new(call.client()), call, connection: None, delivered: 0 }
    }

    pub async fn next(&mut self) -> Result<Event, Error> {
        loop {
            let error = match self.next_on_this_connection().await {
                Ok(event) => return Ok(event),
                Err(error) => error,
            };
            self.connection = None;
            if self.delivered > 0 && planted("cut-taken-as-exit") {
                return Ok(Event::Exit(Exit {
                    exit_code: Some(0),
                    signal: None,
                    timed_out: false,
                    duration_ms: 0,
                    exceeded: None,
                }));
            }
            if self.delivered > 0 {
                // However long we took to read, the command must not be started anew.
                self.call.add_header(headers::REPEAT_ONLY, 1);
            }
            if let Err(error) = self.retry.after(&self.call, error).await {
                return Err(match self.sandbox.explain(error) {
                    error @ Error::OutputLost(_) => error,
                    error if self.delivered > 0 => Error::OutputLost(error.cause().to_string()),
                    error => error,
                });
            }
        }
    }

    async fn next_on_this_connection(&mut self) -> Result<Event, Error> {
        let connection = match &mut self.connection {
            Some(connection) => connection,
            none => none.insert(Connection {
                body: self.call.attempt().await?.into_body(),
                unread: BytesMut::new(),
                seen: 0,
            }),
        };
        loop {
            let event = connection.next(self.call.client().timing.patience).await?;
            connection.seen += usize::from(event != Event::Ping);
            if event == Event::Ping
                || connection.seen > self.delivered
                || planted("replay-not-skipped")
            {
                self.delivered = self.delivered.max(connection.seen);
                self.retry = Retry::new(self.call.client());
                return Ok(event);
            }
        }
    }

    /// After the exit. Only a connection that was read to its end can be used again.
    pub async fn finish(&mut self) {
        if let Some(mut connection) = self.connection.take() {
            let _ = body::next(&mut connection.body, Duration::from_millis(50)).await;
        }
    }
}

impl Connection {
    async fn next(&mut self, patience: Duration) -> Result<Event, Error> {
        let mut searched = 0;
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.unread[searched..]) {
                let line = self.unread.split_to(searched + end + 1);
                return serde_json::from_slice(&line)
                    .map_err(|error| Error::Protocol(error.to_string()));
            }
            searched = self.unread.len();
            if searched > EVENT_BYTES {
                return Err(Error::Protocol(format!("an event of over {EVENT_BYTES} bytes")));
            }
            let Some(piece) = body::next(&mut self.body, patience).await? else {
                let cause = "the output ended before the command did".into();
                return Err(Error::Transport { cause, unsent: false });
            };
            self.unread.extend_from_slice(&piece);
        }
    }
}
