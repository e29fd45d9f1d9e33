//! Walking a tree that its owner may have made as deep as it likes, or may still be changing.
//!
//! A recursive walk takes a stack frame and a descriptor for each level, so a sandbox could crash
//! the server with it.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use super::{file_type, for_each_name};

struct Level {
    identity: (u64, u64),
    /// Those still to be left. While we are below this level, the last is the one we are in.
    subdirs: Vec<OsString>,
}

type Visit<'a, T> = &'a mut dyn FnMut(&OwnedFd, &OsStr) -> io::Result<T>;

/// `visit` gets each entry, and says whether it is a directory to enter. `leave` gets it afterwards.
pub fn walk(mut dir: OwnedFd, visit: Visit<'_, bool>, leave: Visit<'_, ()>) -> io::Result<()> {
    let mut enter = |dir: &OwnedFd| {
        let mut subdirs = Vec::new();
        for_each_name(dir, |name| {
            visit(dir, name).map(|is_dir| subdirs.extend(is_dir.then(|| name.to_owned())))
        })?;
        io::Result::Ok(Level { identity: identity(dir)?, subdirs })
    };
    let (mut level, mut above) = (enter(&dir)?, Vec::new());
    loop {
        if let Some(name) = level.subdirs.last() {
            match open(&dir, name).and_then(|below| Ok((enter(&below)?, below))) {
                Ok((entered, below)) => {
                    dir = below;
                    above.push(std::mem::replace(&mut level, entered));
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => drop(level.subdirs.pop()),
                Err(error) => return Err(error),
            }
            continue;
        }
        let Some(parent) = above.pop() else { return Ok(()) };
        level = parent;
        dir = open(&dir, OsStr::new(".."))?;
        // Had the directory been moved up meanwhile, `..` could lead out of the tree.
        if identity(&dir)? != level.identity {
            return Err(io::Error::other("a directory was moved meanwhile"));
        }
        if let Some(name) = level.subdirs.pop() {
            leave(&dir, &name)?;
        }
    }
}

/// Shows everything below `home`, following no link.
pub fn walk_home(home: &Path, show: &mut dyn FnMut(&Stat)) -> io::Result<()> {
    let mut visit = |dir: &OwnedFd, name: &OsStr| match rustix::fs::statat(
        dir,
        name,
        AtFlags::SYMLINK_NOFOLLOW,
    ) {
        Ok(entry) => {
            show(&entry);
            Ok(file_type(&entry) == FileType::Directory)
        }
        Err(Errno::NOENT) => Ok(false),
        Err(errno) => Err(errno.into()),
    };
    walk(open(rustix::fs::CWD, home.as_os_str())?, &mut visit, &mut |_, _| Ok(()))
}

pub fn open(dir: impl AsFd, name: &OsStr) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(dir, name, flags, Mode::empty())?)
}

fn identity(dir: &OwnedFd) -> io::Result<(u64, u64)> {
    let stat = rustix::fs::fstat(dir)?;
    Ok((stat.st_dev, stat.st_ino))
}
