//! The events of a command with little output, kept for a caller whose answer was lost.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream;
use sbx_io::{Body, body, planted};
use sbx_protocol::event::Event;
use sbx_protocol::{json, limits};
use tokio::sync::watch;

pub struct Replay(watch::Sender<Log>);

#[derive(Default)]
struct Log {
    lines: Vec<u8>,
    overflowed: bool,
}

impl Replay {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(watch::Sender::default()))
    }

    pub fn is_whole(&self) -> bool {
        !self.0.borrow().overflowed
    }

    pub fn record(&self, line: &[u8]) {
        self.0.send_modify(|log| {
            match log.overflowed || log.lines.len() + line.len() > limits::REPLAY_BYTES {
                true if planted("replay-skips-large-events") => {}
                true => *log = Log { lines: Vec::new(), overflowed: true },
                false => log.lines.extend_from_slice(line),
            }
        });
    }

    /// Every event from the first, and each new one up to the exit. It is cut off should the
    /// output outgrow the log.
    pub fn follow(self: Arc<Self>) -> Body {
        let start = Some((self.0.subscribe(), self, 0));
        body::stream(stream::try_unfold(start, |state| async move {
            let Some((mut watched, replay, sent)) = state else { return Ok(None) };
            let grown = watched.wait_for(|log| log.overflowed || log.lines.len() > sent);
            let lines = match tokio::time::timeout(limits::PING_INTERVAL, grown).await {
                Ok(Ok(log)) if !log.overflowed => Some(Bytes::copy_from_slice(&log.lines[sent..])),
                Ok(_) => return Err(io::Error::other("the output is no longer kept")),
                Err(_) => None,
            };
            let Some(lines) = lines else {
                return Ok(Some((
                    json::to_line(&Event::Ping).into(),
                    Some((watched, replay, sent)),
                )));
            };
            let last =
                lines.trim_ascii_end().rsplit(|byte| *byte == b'\n').next().unwrap_or_default();
            let goes_on = !matches!(json::parse_object(last), Ok(Event::Exit(_)));
            let sent = sent + lines.len();
            Ok(Some((lines, goes_on.then_some((watched, replay, sent)))))
        }))
    }
}
