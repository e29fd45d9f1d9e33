//! Messages between our own processes: JSON lines on a Unix socket, with descriptors beside them.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::net::UnixStream;

const MOST_FDS: usize = 4;
const FDS_SPACE: usize = rustix::cmsg_space!(ScmRights(MOST_FDS));
/// Above the largest exec body, even once JSON has escaped it again.
const MESSAGE_BYTES: usize = 128 * 1024 * 1024;

pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}

/// Sends one message on a blocking socket.
pub fn send(socket: impl AsFd, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let line = encode(message)?;
    let mut sent = send_some(&socket, &line, fds)?;
    while sent < line.len() {
        sent += send_some(&socket, &line[sent..], &[])?;
    }
    Ok(())
}

fn send_some(socket: impl AsFd, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); FDS_SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(io::Error::other("too many descriptors for one message"));
    }
    let bytes = [IoSlice::new(bytes)];
    let send = || rustix::net::sendmsg(&socket, &bytes, &mut control, SendFlags::NOSIGNAL);
    Ok(rustix::io::retry_on_intr(send)?)
}

/// What has arrived on a socket and has not been taken yet.
#[derive(Default)]
pub struct Inbox {
    bytes: Vec<u8>,
    /// How much of `bytes` is known to hold no end of line.
    searched: usize,
    fds: VecDeque<OwnedFd>,
}

impl Inbox {
    /// Reads once. The peer's closing is `UnexpectedEof`.
    pub fn fill(&mut self, socket: impl AsFd) -> io::Result<()> {
        let mut bytes = [0; 4096];
        let mut space = [MaybeUninit::uninit(); FDS_SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let read = rustix::io::retry_on_intr(|| {
            let into = &mut [IoSliceMut::new(&mut bytes)];
            rustix::net::recvmsg(&socket, into, &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(fds) = message {
                self.fds.extend(fds);
            }
        }
        if read.bytes == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if self.bytes.len() > MESSAGE_BYTES {
            return Err(io::Error::other("the message is too long"));
        }
        self.bytes.extend_from_slice(&bytes[..read.bytes]);
        Ok(())
    }

    /// The next message, if all of it has arrived.
    pub fn take<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let Some(end) = self.bytes[self.searched..].iter().position(|byte| *byte == b'\n') else {
            self.searched = self.bytes.len();
            return Ok(None);
        };
        let rest = self.bytes.split_off(self.searched + end + 1);
        let line = std::mem::replace(&mut self.bytes, rest);
        self.searched = 0;
        Ok(Some(serde_json::from_slice(&line)?))
    }

    /// The next descriptor. The kernel drops those for which the receiver has no room.
    pub fn take_fd(&mut self) -> io::Result<OwnedFd> {
        self.fds.pop_front().ok_or_else(|| rustix::io::Errno::MFILE.into())
    }

    /// Waits for the next message on a blocking socket.
    pub fn receive_blocking<T: DeserializeOwned>(&mut self, socket: impl AsFd) -> io::Result<T> {
        loop {
            match self.take()? {
                Some(message) => return Ok(message),
                None => self.fill(&socket)?,
            }
        }
    }

    /// Waits for the next message. Cancelling loses nothing.
    pub async fn receive<T: DeserializeOwned>(&mut self, socket: &UnixStream) -> io::Result<T> {
        loop {
            match self.take()? {
                Some(message) => return Ok(message),
                None => socket.async_io(Interest::READABLE, || self.fill(socket)).await?,
            }
        }
    }
}
