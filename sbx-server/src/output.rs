//! A foreground command's output, as a stream of events.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use sbx_io::{Body, body};
use sbx_protocol::event::{Chunk, ChunkEncoder, Event, Exit};
use sbx_protocol::exec::{Encoding, ExecRequest};
use sbx_protocol::limits;
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use crate::commands::Command;
use crate::replay::Replay;
use crate::seams::OutputPipe;

/// Even escaped sixfold, one read stays below the stock client's limit on a line.
const READ_BYTES: usize = 64 * 1024;
/// Events that wait for the caller. Beyond them the pipes fill and the command waits.
const QUEUED_EVENTS: usize = 2;
/// How long descendants that still hold the pipes (`> >(tee log)`) are heard after the exit.
const GRACE: Duration = Duration::from_millis(100);
/// The most that an unprivileged pipe holds, and so the most that can be unread at the exit.
const PIPE_BYTES: usize = 1024 * 1024;

pub struct EventSink {
    lines: mpsc::Sender<Bytes>,
    encoding: Encoding,
    names_the_command: bool,
    replay: Option<Arc<Replay>>,
}

struct CallerGone;

impl EventSink {
    pub fn new(request: &ExecRequest, replay: Option<Arc<Replay>>) -> (Self, Body) {
        let (lines, mut queue) = mpsc::channel(QUEUED_EVENTS);
        let queue = futures_util::stream::poll_fn(move |context| {
            queue.poll_recv(context).map(|line| line.map(Ok))
        });
        let sink = Self {
            lines,
            encoding: request.encoding.unwrap_or(Encoding::Text),
            names_the_command: request.encoding.is_some() || request.open_stdin.is_some(),
            replay,
        };
        (sink, body::stream(queue))
    }

    /// While this is there, events are still of use after the caller has gone.
    pub fn replay(&self) -> Option<Arc<Replay>> {
        self.replay.clone().filter(|replay| replay.is_whole())
    }

    async fn send(&self, event: Event) -> Result<(), CallerGone> {
        let line = event.to_line();
        if let Some(replay) = self.replay().filter(|_| event != Event::Ping) {
            replay.record(&line);
        }
        self.lines.send(line.into()).await.or_else(|_| self.replay().map(drop).ok_or(CallerGone))
    }
}

/// Sends every event of `command`, then discards what its descendants still write: a closed pipe
/// would kill them.
pub async fn relay(command: &Command, [stdout, stderr]: [OutputPipe; 2], sink: EventSink) {
    let source = |pipe, event| Source {
        pipe,
        is_open: true,
        event,
        encoder: ChunkEncoder::new(sink.encoding),
        bytes_since_exit: 0,
    };
    let mut sources = [source(stdout, Event::Stdout as _), source(stderr, Event::Stderr as _)];
    let delivered = send_events(command, &mut sources, &sink).await.is_ok();
    drop(sink);
    // Closing pipes takes a while. The exit goes out first.
    tokio::task::yield_now().await;
    let detach = async {
        if !delivered {
            command.detach();
            // Nobody will send it more input.
            command.write_stdin(&[], true).await;
        }
    };
    let [stdout, stderr] = sources.map(|mut source| async move {
        if source.is_open {
            let _ = tokio::io::copy(&mut source.pipe, &mut tokio::io::sink()).await;
        }
    });
    tokio::join!(detach, stdout, stderr);
}

struct Source {
    pipe: OutputPipe,
    is_open: bool,
    event: fn(Chunk) -> Event,
    encoder: ChunkEncoder,
    bytes_since_exit: usize,
}

impl Source {
    /// Whether it may still hold something that was written before the exit.
    fn is_owed(&self) -> bool {
        self.is_open && self.bytes_since_exit < PIPE_BYTES
    }

    fn poll_read(&mut self, context: &mut Context<'_>, read: &mut Vec<u8>) -> Poll<()> {
        pin!(self.pipe.read_buf(read))
            .poll(context)
            .map(|len| self.is_open = matches!(len, Ok(1..)))
    }
}

async fn send_events(
    command: &Command,
    sources: &mut [Source; 2],
    sink: &EventSink,
) -> Result<(), CallerGone> {
    let id = sink.names_the_command.then_some(command.id);
    sink.send(Event::Start { pid: command.pid, id }).await?;

    let mut read = Vec::with_capacity(READ_BYTES);
    let mut exit: Option<Exit> = None;
    // Until the exit it is the next ping; from then on, the end of the grace.
    let mut timer = pin!(sleep(limits::PING_INTERVAL));
    let mut exited = pin!(command.exited());
    let (mut first, mut attached) = (0, true);
    let exit = loop {
        let grace_over = exit.is_some() && timer.deadline() <= Instant::now();
        let wanted = |source: &Source| source.is_open && (!grace_over || source.is_owed());
        if let Some(exit) = exit.filter(|_| !sources.iter().any(wanted)) {
            break exit;
        }
        read.clear();
        let next_read = poll_fn(|context| {
            let mut turn = [first, 1 - first].into_iter();
            let ready = turn.find(|index| {
                wanted(&sources[*index]) && sources[*index].poll_read(context, &mut read).is_ready()
            });
            ready.map_or(Poll::Pending, Poll::Ready)
        });
        tokio::select! {
            biased;
            ended = &mut exited, if exit.is_none() => {
                exit = Some(ended);
                if sources.iter().any(Source::is_owed) {
                    timer.as_mut().reset(Instant::now() + GRACE);
                }
            }
            index = next_read => {
                // The streams take turns, so that a flood on one cannot hide the other.
                first = 1 - index;
                let source = &mut sources[index];
                source.bytes_since_exit += if exit.is_some() { read.len() } else { 0 };
                if !read.is_empty() && let Some(chunk) = source.encoder.push(&read) {
                    sink.send((source.event)(chunk)).await?;
                    if exit.is_none() {
                        timer.as_mut().reset(Instant::now() + limits::PING_INTERVAL);
                    }
                }
            }
            () = &mut timer => {
                // Reads come first, so at this point both pipes are empty.
                if let Some(exit) = exit {
                    break exit;
                }
                sink.send(Event::Ping).await?;
                timer.as_mut().reset(Instant::now() + limits::PING_INTERVAL);
            }
            () = sink.lines.closed(), if attached => {
                attached = false;
                command.detach();
                sink.replay().ok_or(CallerGone)?;
            }
        }
    };
    for source in sources {
        if let Some(chunk) = source.encoder.finish() {
            sink.send((source.event)(chunk)).await?;
        }
    }
    if let Some(exceeded) = exit.exceeded.filter(|_| !sink.names_the_command) {
        // The stock client shows stderr, and knows nothing of `exceeded`.
        let said = format!("sbx: killed: {exceeded}\n");
        if let Some(chunk) = ChunkEncoder::new(sink.encoding).push(said.as_bytes()) {
            sink.send(Event::Stderr(chunk)).await?;
        }
    }
    sink.send(Event::Exit(exit)).await
}
