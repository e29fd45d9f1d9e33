//! A handle on a command: its input, its signals and its terminal.

use std::pin::pin;
use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};
use http::Method;
use sbx_protocol::capability::Access;
use sbx_protocol::exec::{Killed, Signalled, StdinState, TerminalSize};

use sbx_protocol::health::feature;
use sbx_protocol::ids::{BootId, ProcessId};
use sbx_protocol::limits::STDIN_PIECE_BYTES;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::Mutex;

use crate::call::Call;
use crate::events::{Events, Reading};
use crate::retry::{Repeat, Retry};
use crate::{Error, Logs, Sandbox};

/// Pieces shrink while connections break, down to this.
const LEAST_PIECE_BYTES: usize = 256;

/// A command in the foreground or the background. Clones write to its input in turn.
#[derive(Debug, Clone)]
pub struct Process {
    sandbox: Sandbox,
    id: ProcessId,
    access: Access,
    /// After a restart, a dedicated server gives the same id to another command.
    boot: Option<BootId>,
    /// Taken during a write. After one that failed or was dropped, its place is unknown.
    writer: Arc<Mutex<Option<Writer>>>,
}

#[derive(Debug)]
struct Writer {
    id: u64,
    offset: u64,
    piece_bytes: usize,
}

impl Process {
    pub(crate) fn new(sandbox: Sandbox, id: ProcessId, access: Access) -> Self {
        Self { sandbox, id, access, boot: None, writer: Arc::default() }
    }

    pub(crate) fn until_restart(self, boot: Option<BootId>) -> Self {
        Self { boot, ..self }
    }

    pub(crate) fn call(&self, method: Method, route: &str) -> Call {
        let call =
            self.sandbox.call(self.access, method, &format!("/processes/{}{route}", self.id));
        call.repeated(Repeat::Harmless).until_restart(self.boot.clone())
    }

    pub fn id(&self) -> ProcessId {
        self.id
    }

    /// Kills the command and its descendants. Returns whether it was running.
    pub async fn kill(&self) -> Result<bool, Error> {
        Ok(self.sandbox.parse::<Killed>(self.call(Method::DELETE, "")).await?.killed)
    }

    /// Signals the command's process group, once. Returns whether it was running.
    pub async fn signal(&self, signal: i32) -> Result<bool, Error> {
        self.sandbox.server.require(feature::SIGNAL)?;
        let call = self.call(Method::POST, &format!("/signal?signal={signal}")).keyed(None);
        Ok(self.sandbox.parse::<Signalled>(call).await?.signalled)
    }

    /// For a command with a [terminal](crate::Command::terminal).
    pub async fn resize(&self, TerminalSize { rows, cols }: TerminalSize) -> Result<(), Error> {
        self.sandbox.server.require(feature::TERMINAL)?;
        let call = self.call(Method::POST, &format!("/resize?rows={rows}&cols={cols}"));
        call.send().await.map_err(|error| self.sandbox.explain(error))
    }

    /// The output that is kept, and with `follow` all that comes after it.
    pub async fn logs(&self, follow: bool) -> Result<Logs, Error> {
        self.sandbox.server.require(feature::LOGS)?;
        let boot =
            if self.boot.is_some() { self.boot.clone() } else { self.sandbox.boot().await? };
        Ok(Logs(Events::new(
            &self.sandbox,
            Some(self.clone().until_restart(boot)),
            Reading::Logs { follow },
        )))
    }

    /// Waits until the command has taken `bytes`, so read its output meanwhile. Returns whether it
    /// takes more.
    pub async fn write_stdin(&self, bytes: impl Into<Bytes>) -> Result<bool, Error> {
        self.send(bytes.into(), false).await
    }

    pub async fn close_stdin(&self) -> Result<(), Error> {
        self.send(Bytes::new(), true).await.map(drop)
    }

    /// Sends `source` as it comes, until the command takes no more, and closes stdin at its end.
    pub async fn feed(&self, mut source: impl AsyncRead + Unpin) -> Result<(), Error> {
        let (mut unsent, mut has_ended) = (BytesMut::new(), false);
        let mut read = async |unsent: &mut BytesMut| {
            unsent.reserve(STDIN_PIECE_BYTES / 4);
            source.read_buf(unsent).await.map(|len| len == 0)
        };
        loop {
            if unsent.is_empty() && !has_ended {
                has_ended = read(&mut unsent).await?;
            }
            let piece = unsent.split_to(unsent.len().min(STDIN_PIECE_BYTES));
            let mut sent = pin!(self.send(piece.freeze(), has_ended && unsent.is_empty()));
            // What comes during one round trip goes in the next.
            loop {
                tokio::select! {
                    biased;
                    is_open = &mut sent => if is_open? { break } else { return Ok(()) },
                    read = read(&mut unsent), if !has_ended && unsent.len() < STDIN_PIECE_BYTES => has_ended = read?,
                }
            }
        }
    }

    async fn send(&self, mut bytes: Bytes, close: bool) -> Result<bool, Error> {
        self.sandbox.server.require(feature::RESUME)?;
        let (client, mut held) = (&self.sandbox.server.client, self.writer.lock().await);
        let new = || Writer {
            id: u64::from_be_bytes(client.seams.random.bytes()),
            offset: 0,
            piece_bytes: STDIN_PIECE_BYTES,
        };
        let (mut writer, mut retry) = (held.take().unwrap_or_else(new), None);
        loop {
            let (len, id, offset) = (bytes.len().min(writer.piece_bytes), writer.id, writer.offset);
            let route =
                format!("/stdin?writer={id}&offset={offset}&close={}", close && len == bytes.len());
            let call = self.call(Method::POST, &route).bytes(bytes.slice(..len));
            match call.parse_once::<StdinState>().await {
                Ok(state) => {
                    let taken = state.offset.map_or(0, |taken| taken.saturating_sub(offset));
                    bytes.advance(usize::try_from(taken).unwrap_or(usize::MAX).min(bytes.len()));
                    (writer.offset, retry) = (offset + taken, None);
                    writer.piece_bytes = STDIN_PIECE_BYTES.min(writer.piece_bytes * 2);
                    if !state.open || (bytes.is_empty() && !close) {
                        *held = Some(writer);
                        return Ok(state.open);
                    }
                }
                Err(error) => {
                    writer.piece_bytes = LEAST_PIECE_BYTES.max(len / 4);
                    let call = call.repeated(Repeat::Placed);
                    let waited =
                        retry.get_or_insert_with(|| Retry::eager(client)).after(&call, error).await;
                    waited.map_err(|error| self.sandbox.explain(error))?;
                }
            }
        }
    }
}
