//! From a command's pipes into its [`Log`].

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use sbx_protocol::event::Exit;
use tokio::io::AsyncReadExt;
use tokio::time::{Instant, sleep_until};

use super::log::{Log, State};
use crate::seams::OutputPipe;

const READ_BYTES: usize = 64 * 1024;
/// How long descendants that still hold the pipes (`> >(tee log)`) are heard after the exit.
const GRACE: Duration = Duration::from_millis(100);
/// The most that an unprivileged pipe holds, and so the most that can be unread at the exit.
const PIPE_BYTES: usize = 1024 * 1024;

pub struct Capture {
    /// stdout and stderr, until each is closed.
    pipes: [Option<OutputPipe>; 2],
    /// The streams take turns, so that a flood on one cannot hide the other.
    first: usize,
    read: Vec<u8>,
}

impl Capture {
    pub fn new(pipes: [Option<OutputPipe>; 2]) -> Self {
        Self { pipes, first: 0, read: Vec::new() }
    }

    /// Returns once everything that was written before the exit is in `log`.
    pub async fn until(&mut self, mut exited: BoxFuture<'_, Exit>, log: &Log) -> Exit {
        let exit = loop {
            let has_room = log.state().has_room();
            tokio::select! {
                biased;
                exit = &mut exited => break exit,
                () = log.until(&State::has_room), if !has_room => {}
                index = poll_fn(|context| self.poll_read(context, [has_room; 2])) => self.keep(index, log),
            }
        };
        let (deadline, mut since_exit) = (Instant::now() + GRACE, [0; 2]);
        while self.pipes.iter().any(Option::is_some) {
            // What a pipe held at the exit is read whether or not there is room.
            let is_heard = log.state().has_room() && Instant::now() < deadline;
            let wanted = since_exit.map(|bytes| bytes < PIPE_BYTES || is_heard);
            tokio::select! {
                biased;
                index = poll_fn(|context| self.poll_read(context, wanted)) => {
                    since_exit[index] += self.read.len();
                    self.keep(index, log);
                }
                // Reads come first, so at this point the pipes are empty.
                () = sleep_until(deadline) => break,
            }
        }
        exit
    }

    /// Discards what descendants still write: a closed pipe would kill them.
    pub async fn drain(mut self) {
        while self.pipes.iter().any(Option::is_some) {
            poll_fn(|context| self.poll_read(context, [true; 2])).await;
        }
    }

    fn keep(&self, index: usize, log: &Log) {
        if !self.read.is_empty() {
            log.change(|state| state.append(index == 1, &self.read));
        }
    }

    /// Returns which pipe was read, or has closed.
    fn poll_read(&mut self, context: &mut Context<'_>, wanted: [bool; 2]) -> Poll<usize> {
        self.read.clear();
        self.read.reserve(READ_BYTES);
        for index in [self.first, 1 - self.first] {
            let Some(pipe) = self.pipes[index].as_mut().filter(|_| wanted[index]) else { continue };
            if let Poll::Ready(len) = pin!(pipe.read_buf(&mut self.read)).poll(context) {
                self.pipes[index].take_if(|_| !matches!(len, Ok(1..)));
                self.first = 1 - index;
                return Poll::Ready(index);
            }
        }
        // A quiet command holds no buffer.
        self.read = Vec::new();
        Poll::Pending
    }
}
