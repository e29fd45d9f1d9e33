//! A command's pseudo-terminal. The server holds its master, and the command opens the other end.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags};
use rustix::termios::{InputModes, OptionalActions, Winsize};
use sbx_protocol::exec::TerminalSize;

use super::sys;
use crate::seams::Terminal;

pub struct Master {
    pub fd: OwnedFd,
    /// Of the other end.
    pub path: String,
}

impl Master {
    /// The other end belongs to `owner`, a uid and a gid.
    pub fn open(size: TerminalSize, owner: Option<(u32, u32)>) -> io::Result<Self> {
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let open = || rustix::fs::open("/dev/ptmx", flags, Mode::empty());
        let fd = owner.map_or_else(open, |(uid, gid)| sys::as_owner(uid, gid, open))?;
        rustix::pty::unlockpt(&fd)?;
        // So that erasing takes back a whole character.
        let mut modes = rustix::termios::tcgetattr(&fd)?;
        modes.input_modes |= InputModes::IUTF8;
        rustix::termios::tcsetattr(&fd, OptionalActions::Now, &modes)?;
        let path = rustix::pty::ptsname(&fd, Vec::new())?.to_string_lossy().into_owned();
        let master = Self { fd, path };
        master.resize(size).map(|()| master)
    }
}

impl Terminal for Master {
    fn resize(&self, TerminalSize { rows, cols }: TerminalSize) -> io::Result<()> {
        let size = Winsize { ws_row: rows, ws_col: cols, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(rustix::termios::tcsetwinsize(&self.fd, size)?)
    }
}
