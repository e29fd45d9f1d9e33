//! A job's log: the last lines of its output, for replay and for following.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream;
use sbx_io::{Body, Clock, body};
use sbx_protocol::jobs::{LogLine, Timestamp};
use sbx_protocol::json;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::sync::watch;

const KEPT_BYTES: usize = 256 * 1024;
/// A longer line is split.
const LINE_BYTES: u64 = 16 * 1024;

#[derive(Clone)]
pub struct Logs {
    clock: Arc<dyn Clock>,
    kept: watch::Sender<Kept>,
}

#[derive(Default)]
struct Kept {
    /// Server-sent events, oldest first.
    events: VecDeque<Bytes>,
    bytes: usize,
    dropped: usize,
    closed: bool,
}

impl Logs {
    pub fn new(clock: Arc<dyn Clock>) -> Self {
        Self { clock, kept: watch::Sender::default() }
    }

    pub fn push(&self, line: impl Into<String>) {
        let line = LogLine { data: line.into(), timestamp: Timestamp(self.clock.now()) };
        let event = [b"data: ", &json::to_line(&line)[..], b"\n"].concat();
        self.kept.send_modify(|kept| {
            kept.bytes += event.len();
            kept.events.push_back(event.into());
            while kept.bytes > KEPT_BYTES
                && let Some(oldest) = kept.events.pop_front()
            {
                kept.bytes -= oldest.len();
                kept.dropped += 1;
            }
        });
    }

    /// Logs `output` line by line, until it ends.
    pub async fn record(self, output: impl AsyncRead + Unpin) {
        let (mut output, mut line) = (BufReader::new(output), Vec::new());
        while let Ok(1..) = (&mut output).take(LINE_BYTES).read_until(b'\n', &mut line).await {
            self.push(String::from_utf8_lossy(line.strip_suffix(b"\n").unwrap_or(&line)));
            line.clear();
        }
    }

    pub(crate) fn close(&self) {
        self.kept.send_modify(|kept| kept.closed = true);
    }

    /// The last `tail` lines, then each new one until the job ends.
    pub fn follow(&self, tail: usize) -> Body {
        let kept = self.kept.subscribe();
        let first = kept.borrow().dropped + kept.borrow().events.len().saturating_sub(tail);
        body::stream(stream::unfold((kept, first), |(mut watched, next)| async move {
            let end = |kept: &Kept| kept.dropped + kept.events.len();
            let (batch, next) = {
                let kept = watched.wait_for(|kept| kept.closed || end(kept) > next).await.ok()?;
                let unsent = kept.events.iter().skip(next.saturating_sub(kept.dropped));
                (unsent.flatten().copied().collect::<Bytes>(), end(&kept))
            };
            (!batch.is_empty()).then_some((Ok(batch), (watched, next)))
        }))
    }
}
