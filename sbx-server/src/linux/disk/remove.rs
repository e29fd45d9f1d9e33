//! Removing a tree that its owner may have made as deep as it likes, or may still be changing.
//!
//! `std::fs::remove_dir_all` takes a stack frame and a descriptor for each level, so a sandbox
//! could crash the server with it.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::for_each_name;
use super::locate::Located;

pub fn remove(at: &Located<'_>, recursive: bool) -> io::Result<()> {
    if at.name == "." {
        return Err(io::Error::other("name the directory itself, not `/`, `.` or `..`"));
    }
    match rustix::fs::unlinkat(&at.dir, at.name, AtFlags::empty()) {
        Err(Errno::ISDIR) if recursive => empty(open(&at.dir, at.name)?)?,
        Err(Errno::ISDIR) => {}
        outcome => return Ok(outcome?),
    }
    Ok(rustix::fs::unlinkat(&at.dir, at.name, AtFlags::REMOVEDIR)?)
}

struct Level {
    identity: (u64, u64),
    /// Those still to be removed. While we are below this level, the last is the one we are in.
    subdirs: Vec<OsString>,
}

fn empty(mut dir: OwnedFd) -> io::Result<()> {
    let mut level = unlink_files(&dir)?;
    let mut above = Vec::new();
    loop {
        if let Some(name) = level.subdirs.last() {
            dir = open(&dir, name)?;
            above.push(std::mem::replace(&mut level, unlink_files(&dir)?));
            continue;
        }
        let Some(parent) = above.pop() else { return Ok(()) };
        level = parent;
        dir = open(&dir, OsStr::new(".."))?;
        // Had the directory been moved up meanwhile, `..` could lead out of the tree.
        if identity(&dir)? != level.identity {
            return Err(io::Error::other("a directory was moved while it was being removed"));
        }
        if let Some(name) = level.subdirs.pop() {
            rustix::fs::unlinkat(&dir, name, AtFlags::REMOVEDIR)?;
        }
    }
}

fn unlink_files(dir: &OwnedFd) -> io::Result<Level> {
    let mut subdirs = Vec::new();
    for_each_name(dir, |name| {
        match rustix::fs::unlinkat(dir, name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => {}
            Err(Errno::ISDIR) => subdirs.push(name.to_owned()),
            Err(errno) => return Err(errno.into()),
        }
        Ok(())
    })?;
    Ok(Level { identity: identity(dir)?, subdirs })
}

fn open(dir: impl AsFd, name: &OsStr) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(dir, name, flags, Mode::empty())?)
}

fn identity(dir: &OwnedFd) -> io::Result<(u64, u64)> {
    let stat = rustix::fs::fstat(dir)?;
    Ok((stat.st_dev, stat.st_ino))
}
