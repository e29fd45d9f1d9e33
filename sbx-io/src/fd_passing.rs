//! Messages between our own processes: length-prefixed postcard on a Unix socket, with descriptors beside them.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::unix::pipe;
use tokio::sync::Mutex;

const READ_BYTES: usize = 2048;
const MOST_FDS: usize = 4;
const FDS_SPACE: usize = rustix::cmsg_space!(ScmRights(MOST_FDS));
/// Well above the largest exec body.
const MESSAGE_BYTES: usize = 64 * 1024 * 1024;
const PREFIX_BYTES: usize = size_of::<usize>();

fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = Vec::with_capacity(1024);
    frame.resize(PREFIX_BYTES, 0);
    let mut frame = postcard::to_extend(message, frame).map_err(io::Error::other)?;
    let length = frame.len() - PREFIX_BYTES;
    if length > MESSAGE_BYTES {
        return Err(io::Error::other("the message is too long"));
    }
    frame[..PREFIX_BYTES].copy_from_slice(&length.to_ne_bytes());
    Ok(frame)
}

/// Sends one message on a blocking socket.
pub fn send(socket: impl AsFd, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let frame = encode(message)?;
    let mut sent = send_some(&socket, &frame, fds)?;
    while sent < frame.len() {
        sent += send_some(&socket, &frame[sent..], &[])?;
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
    fds: VecDeque<OwnedFd>,
}

impl Inbox {
    /// Reads once, and returns whether that surely emptied the socket. The peer's closing is
    /// `UnexpectedEof`.
    pub fn fill(&mut self, socket: impl AsFd) -> io::Result<bool> {
        let fds_before = self.fds.len();
        let mut bytes = [0; READ_BYTES];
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
        if self.bytes.len() > PREFIX_BYTES + MESSAGE_BYTES {
            return Err(io::Error::other("the message is too long"));
        }
        self.bytes.extend_from_slice(&bytes[..read.bytes]);
        // A read also stops after a message that brings descriptors, or would have.
        Ok(read.bytes < READ_BYTES
            && self.fds.len() == fds_before
            && !read.flags.contains(ReturnFlags::CTRUNC))
    }

    /// The next message, if all of it has arrived.
    pub fn take<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let Some((length, rest)) = self.bytes.split_first_chunk::<PREFIX_BYTES>() else {
            return Ok(None);
        };
        let Some(frame) = rest.get(..usize::from_ne_bytes(*length)) else { return Ok(None) };
        let message = postcard::from_bytes(frame).map_err(io::Error::other)?;
        self.bytes.drain(..PREFIX_BYTES + frame.len());
        self.bytes.shrink_to(READ_BYTES);
        Ok(Some(message))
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
                None => drop(self.fill(&socket)?),
            }
        }
    }
}

/// The async end of a socket to one of our processes.
pub struct Channel {
    /// Watched as a pipe is, only for reading: a `UnixStream` wakes us each time the peer reads.
    socket: pipe::Receiver,
    sending: Mutex<()>,
}

impl Channel {
    /// Also returns the peer's end, which blocks.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        Ok((Self::new(ours)?, theirs.into()))
    }

    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket: pipe::Receiver::from_owned_fd_unchecked(socket.into())?,
            sending: Mutex::new(()),
        })
    }

    /// If this is cancelled in the middle of a long message, the channel is hung up.
    pub async fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let frame = encode(message)?;
        let _turn = self.sending.lock().await;
        let mut progress = Progress { channel: self, sent: 0, total: frame.len() };
        while progress.sent < frame.len() {
            match send_some(&self.socket, &frame[progress.sent..], &[]) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    let socket = self.socket.as_fd().try_clone_to_owned()?;
                    pipe::Sender::from_owned_fd_unchecked(socket)?.writable().await?;
                }
                sent => progress.sent += sent?,
            }
        }
        Ok(())
    }

    /// Waits for the next message. Cancelling loses nothing.
    pub async fn receive<T: DeserializeOwned>(&self, inbox: &mut Inbox) -> io::Result<T> {
        loop {
            if let Some(message) = inbox.take()? {
                return Ok(message);
            }
            self.socket.readable().await?;
            // `WouldBlock` tells tokio to wait, which saves a read that would find nothing.
            let fill = || {
                if inbox.fill(&self.socket)? {
                    Err(io::ErrorKind::WouldBlock.into())
                } else {
                    Ok(())
                }
            };
            match self.socket.try_io(fill) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                filled => filled?,
            }
        }
    }

    /// The peer reads the end of the stream, and can still answer.
    pub fn hang_up(&self) {
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Write);
    }
}

struct Progress<'a> {
    channel: &'a Channel,
    sent: usize,
    total: usize,
}

impl Drop for Progress<'_> {
    fn drop(&mut self) {
        if self.sent > 0 && self.sent < self.total {
            self.channel.hang_up();
        }
    }
}
