//! A tap on each connection that the hub or a job accepts. It digests the bytes, and at the hub
//! it can cut them off.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use sbx_io::lock;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::oneshot;
use turmoil::net::TcpStream;

use crate::Scene;
use crate::marks::Mark;
use crate::scene::HUB;
use crate::trace::Event;

const IDLE: Duration = Duration::from_millis(60);

pub struct Kill {
    last_used: Arc<Mutex<Duration>>,
    trigger: oneshot::Sender<()>,
}

/// Returns how many it closed.
pub fn kill_idle(scene: &Scene) -> usize {
    let connections = &mut lock(&scene.armed).connections;
    let idle = connections
        .extract_if(.., |kill| scene.now().saturating_sub(*lock(&kill.last_used)) >= IDLE);
    idle.filter_map(|kill| kill.trigger.send(()).ok()).count()
}

pub struct Tap {
    stream: TcpStream,
    scene: Arc<Scene>,
    lane: String,
    last_used: Arc<Mutex<Duration>>,
    killed: Option<oneshot::Receiver<()>>,
    /// Bytes until the cut: of requests, and of replies.
    left: [Option<usize>; 2],
    is_cut: bool,
    /// At a job: the token of the first caller on this connection, until a second has come.
    caller: Option<Option<Vec<u8>>>,
}

impl Tap {
    pub fn new(stream: TcpStream, scene: Arc<Scene>, lane: &str) -> Self {
        let last_used = Arc::new(Mutex::new(scene.now()));
        let killed = (lane == HUB).then(|| {
            let (trigger, killed) = oneshot::channel();
            lock(&scene.armed).connections.push(Kill { last_used: last_used.clone(), trigger });
            killed
        });
        let caller = (lane != HUB).then_some(None);
        Self {
            stream,
            scene,
            lane: lane.into(),
            last_used,
            killed,
            left: [None; 2],
            is_cut: false,
            caller,
        }
    }

    /// How many of `len` bytes get through.
    fn pass(&mut self, len: usize, of_reply: bool) -> usize {
        *lock(&self.last_used) = self.scene.now();
        let left = &mut self.left[usize::from(of_reply)];
        if self.lane == HUB && left.is_none() && len > 0 {
            *left = lock(&self.scene.armed)
                .cuts
                .extract_if(.., |(_, aimed)| *aimed == of_reply)
                .next()
                .map(|(bytes, _)| bytes);
        }
        let Some(left) = left else { return len };
        if len <= *left {
            *left -= len;
            return len;
        }
        self.is_cut = true;
        self.scene.record(
            HUB,
            Event::Fault(
                if of_reply { "cut-reply" } else { "cut-request" },
                format!("after {left} bytes"),
            ),
        );
        *left
    }

    fn check(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        if let Some(Poll::Ready(killed)) =
            self.killed.as_mut().map(|killed| Pin::new(killed).poll(context))
        {
            (self.killed, self.is_cut) = (None, self.is_cut || killed.is_ok());
        }
        if self.is_cut { Err(io::ErrorKind::ConnectionReset.into()) } else { Ok(()) }
    }

    fn note_caller(&mut self, request: &[u8]) {
        let Some(first) = &mut self.caller else { return };
        let mut lines = request.split(|byte| *byte == b'\n');
        let Some(token) =
            lines.find(|line| line.starts_with(sbx_protocol::TOKEN_HEADER.as_bytes()))
        else {
            return;
        };
        if first.get_or_insert_with(|| token.to_vec()) != token {
            self.scene.mark(&self.lane, Mark::UpstreamConnectionShared);
            self.caller = None;
        }
    }
}

impl AsyncRead for Tap {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.check(context)?;
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        let passed = self.pass(buffer.filled().len() - before, false);
        buffer.set_filled(before + passed);
        self.scene.saw_bytes(&buffer.filled()[before..]);
        self.note_caller(&buffer.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tap {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.check(context)?;
        let passed = self.pass(bytes.len(), true);
        let written = ready!(Pin::new(&mut self.stream).poll_write(context, &bytes[..passed]))?;
        self.scene.saw_bytes(&bytes[..written]);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
