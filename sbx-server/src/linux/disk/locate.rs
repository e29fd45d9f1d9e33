//! From a path to a descriptor of its directory.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, Stat, Uid};
use rustix::io::Errno;
use sbx_protocol::limits::PATH_BYTES;

use super::{file_type, symlink_refused};

const DIRECTORY: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// A name in a directory that can no longer be swapped for another.
pub struct Located<'a> {
    pub dir: Directory,
    pub name: &'a OsStr,
}

/// `None` is the working directory.
pub struct Directory(Option<OwnedFd>);

impl AsFd for Directory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().map_or(rustix::fs::CWD, AsFd::as_fd)
    }
}

impl Located<'_> {
    pub fn lstat(&self) -> rustix::io::Result<Stat> {
        rustix::fs::statat(&self.dir, self.name, AtFlags::SYMLINK_NOFOLLOW)
    }
}

pub fn locate<'a>(
    home: Option<&Home>,
    path: &'a Path,
    make_parents: bool,
) -> io::Result<Located<'a>> {
    let is_home = home.is_some_and(|home| home.path == path);
    let (dir, name) = match path.parent().zip(path.file_name()).filter(|_| !is_home) {
        Some((dir, name)) if dir.as_os_str().is_empty() => (Path::new("."), name),
        Some(split) => split,
        None => (path, OsStr::new(".")),
    };
    Ok(Located { dir: Directory(Some(open_dir(home, dir, make_parents)?)), name })
}

/// The same for a look at one file, which saves opening a directory that no sandbox can swap.
pub fn glance<'a>(home: Option<&Home>, path: &'a Path) -> io::Result<Located<'a>> {
    let text = path.as_os_str().as_bytes();
    let name = match home {
        Some(home) => text
            .strip_prefix(home.path.as_os_str().as_bytes())
            .and_then(|rest| rest.strip_prefix(b"/")),
        None => text.rsplit(|byte| *byte == b'/').next(),
    };
    match name {
        Some(name)
            if !matches!(name, b"" | b"." | b"..")
                && !name.contains(&b'/')
                && text.len() <= PATH_BYTES =>
        {
            Ok(Located { dir: Directory(None), name: path.as_os_str() })
        }
        _ => locate(home, path, false),
    }
}

pub fn open_dir(home: Option<&Home>, path: &Path, make: bool) -> io::Result<OwnedFd> {
    if let Some(home) = home {
        return home.walk(path, make);
    }
    let open = || rustix::fs::open(path, DIRECTORY, Mode::empty());
    match open() {
        Err(Errno::NOENT) if make => std::fs::create_dir_all(path).and_then(|()| Ok(open()?)),
        opened => Ok(opened?),
    }
}

/// A pooled sandbox's home. The directory above it is root's, so its own path can be trusted.
pub struct Home {
    path: PathBuf,
    uid: u32,
}

impl Home {
    pub fn new(path: PathBuf, uid: u32) -> Self {
        Self { path, uid }
    }

    pub fn owner(&self) -> (Uid, Gid) {
        (Uid::from_raw(self.uid), Gid::from_raw(self.uid))
    }

    /// Opens one name at a time, following no link.
    fn walk(&self, path: &Path, make: bool) -> io::Result<OwnedFd> {
        let outside = || io::Error::other("outside the home");
        let mut dir = rustix::fs::open(&self.path, DIRECTORY, Mode::empty())?;
        for component in path.strip_prefix(&self.path).map_err(|_| outside())?.components() {
            let Component::Normal(name) = component else { return Err(outside()) };
            dir = match step(&dir, name) {
                Err(error) if make && error.kind() == io::ErrorKind::NotFound => {
                    self.make_dir(&dir, name)?
                }
                next => next?,
            };
        }
        Ok(dir)
    }

    fn make_dir(&self, parent: &OwnedFd, name: &OsStr) -> io::Result<OwnedFd> {
        match rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o755)) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(errno) => return Err(errno.into()),
        }
        let dir = step(parent, name)?;
        let (uid, gid) = self.owner();
        rustix::fs::chownat(&dir, "", Some(uid), Some(gid), AtFlags::EMPTY_PATH)?;
        Ok(dir)
    }
}

fn step(dir: impl AsFd, name: &OsStr) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let next = rustix::fs::openat(dir, name, flags, Mode::empty())?;
    match file_type(&rustix::fs::fstat(&next)?) {
        FileType::Directory => Ok(next),
        FileType::Symlink => Err(symlink_refused()),
        _ => Err(Errno::NOTDIR.into()),
    }
}
