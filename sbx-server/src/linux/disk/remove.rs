//! Removing a file or a tree.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::AtFlags;
use rustix::io::Errno;

use super::locate::Located;
use super::walk::{open, walk};

pub fn remove(at: &Located<'_>, recursive: bool) -> io::Result<()> {
    if at.name == "." {
        return Err(io::Error::other("name the directory itself, not `/`, `.` or `..`"));
    }
    match rustix::fs::unlinkat(&at.dir, at.name, AtFlags::empty()) {
        Err(Errno::ISDIR) if recursive => {
            walk(open(&at.dir, at.name)?, &mut unlink_unless_dir, &mut |dir, name| {
                remove_dir(dir, name)
            })?
        }
        Err(Errno::ISDIR) => {}
        outcome => return Ok(outcome?),
    }
    remove_dir(&at.dir, at.name)
}

fn unlink_unless_dir(dir: &OwnedFd, name: &OsStr) -> io::Result<bool> {
    match rustix::fs::unlinkat(dir, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => Ok(false),
        // An empty one need not be entered.
        Err(Errno::ISDIR) => Ok(remove_dir(dir, name).is_err()),
        Err(errno) => Err(errno.into()),
    }
}

fn remove_dir(dir: impl AsFd, name: &OsStr) -> io::Result<()> {
    Ok(rustix::fs::unlinkat(dir, name, AtFlags::REMOVEDIR)?)
}
