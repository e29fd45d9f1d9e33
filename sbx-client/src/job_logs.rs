//! The end of a job's log, for the error that says why it did not start.

use std::time::Duration;

use http::Method;
use sbx_io::body;
use sbx_protocol::ids::JobId;
use sbx_protocol::jobs::LogLine;

use crate::Client;

const LINES: usize = 10;
const LINE_CHARS: usize = 500;
const READ_BYTES: usize = 1024 * 1024;
/// The log of a running job has no end, so reading stops at a pause, or after a while.
const PAUSE: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(5);

impl Client {
    /// Empty if the log cannot be had.
    pub(crate) async fn last_log_lines(&self, id: &JobId) -> Vec<String> {
        let call = self.jobs_call(Method::GET, format!("/{id}/logs?tail={LINES}"));
        let mut events = Vec::new();
        let read = async {
            let mut log = call.attempt().await.ok()?.into_body();
            while events.len() < READ_BYTES {
                events.extend_from_slice(&body::next(&mut log, PAUSE).await.ok()??);
            }
            Some(())
        };
        let _ = tokio::time::timeout(PATIENCE.min(self.timing.patience), read).await;
        let lines = events.rsplit(|byte| *byte == b'\n').filter_map(|line| {
            let line: LogLine = serde_json::from_slice(line.strip_prefix(b"data: ")?).ok()?;
            Some(line.data.chars().take(LINE_CHARS).collect())
        });
        let mut lines: Vec<String> = lines.take(LINES).collect();
        lines.reverse();
        lines
    }
}
