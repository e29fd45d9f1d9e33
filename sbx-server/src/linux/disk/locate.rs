//! From a path to a descriptor of its directory.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, Stat, Uid};
use rustix::io::Errno;

use super::{file_type, remove, symlink_refused};

const DIRECTORY: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// A name in a directory that can no longer be swapped for another.
pub struct Located<'a> {
    pub dir: OwnedFd,
    pub name: &'a OsStr,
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
    Ok(Located { dir: open_dir(home, dir, make_parents)?, name })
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

    pub fn make(&self, dirs: &[&str]) -> io::Result<()> {
        rustix::fs::mkdir(&self.path, Mode::RWXU)?;
        std::os::unix::fs::lchown(&self.path, Some(self.uid), Some(self.uid))?;
        dirs.iter().try_for_each(|dir| self.walk(&self.path.join(dir), true).map(drop))
    }

    pub fn remove(&self) -> io::Result<()> {
        let at = locate(None, &self.path, false)?;
        // A file request that began before the delete may add a name behind our back.
        for _ in 0..100 {
            match remove::remove(&at, true) {
                Err(_) if at.lstat().err() == Some(Errno::NOENT) => return Ok(()),
                Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {}
                outcome => return outcome,
            }
        }
        Err(Errno::NOTEMPTY.into())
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
