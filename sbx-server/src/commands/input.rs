//! A command's stdin, which takes each byte once however often it is sent.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use sbx_io::{lock, planted};
use sbx_protocol::json::Invalid;
use sbx_protocol::limits;
use tokio::io::AsyncWriteExt;

use super::log::Log;
use crate::seams::InputPipe;

/// Where a piece belongs in all that one writer sends.
#[derive(Clone, Copy)]
pub struct Place {
    pub writer: u64,
    pub offset: u64,
}

pub struct Input {
    pipe: tokio::sync::Mutex<Option<InputPipe>>,
    is_open: AtomicBool,
    /// How far each writer has come. The latest is first.
    writers: Mutex<VecDeque<Place>>,
    log: Log,
}

impl Input {
    pub fn new(pipe: Option<InputPipe>, log: Log) -> Self {
        Self { is_open: pipe.is_some().into(), pipe: pipe.into(), writers: Mutex::default(), log }
    }

    pub fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    pub fn taken_from(&self, writer: u64) -> u64 {
        lock(&self.writers)
            .iter()
            .find(|place| place.writer == writer)
            .map_or(0, |place| place.offset)
    }

    /// Waits until the command has taken `bytes`, or takes no more. If this is dropped half way,
    /// the same piece can be sent again.
    pub async fn write(
        &self,
        place: Option<Place>,
        mut bytes: &[u8],
        close: bool,
    ) -> Result<(), Invalid> {
        let mut held = self.pipe.lock().await;
        let Some(pipe) = held.as_mut() else { return Ok(()) };
        if let Some(Place { writer, offset }) = place {
            let taken = self.taken_from(writer);
            let hole = || Invalid::field("offset", format!("only {taken} bytes have been taken"));
            let repeated =
                usize::try_from(taken.checked_sub(offset).ok_or_else(hole)?).unwrap_or(usize::MAX);
            if !planted("stdin-repeated") {
                bytes = bytes.get(repeated..).unwrap_or_default();
            }
        }
        while !bytes.is_empty() {
            let written = tokio::select! {
                biased;
                written = pipe.write(bytes) => written.unwrap_or(0),
                () = self.log.ended() => 0,
            };
            if written == 0 {
                break;
            }
            bytes = &bytes[written..];
            place.inspect(|place| self.advance(place.writer, written));
        }
        if close || !bytes.is_empty() {
            let _ = pipe.shutdown().await;
            *held = None;
            self.is_open.store(false, Relaxed);
        }
        Ok(())
    }

    pub async fn close(&self) {
        let _ = self.write(None, &[], true).await;
    }

    fn advance(&self, writer: u64, bytes: usize) {
        let offset = self.taken_from(writer) + bytes as u64;
        let mut writers = lock(&self.writers);
        writers.retain(|place| place.writer != writer);
        writers.truncate(limits::WRITERS - 1);
        writers.push_front(Place { writer, offset });
    }
}
