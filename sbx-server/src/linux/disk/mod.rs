//! [`Disk`] on Linux. The server is root, so in a pool every call starts from a descriptor that
//! was reached without following a link.

mod locate;
mod remove;
mod walk;
mod writer;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;
use sbx_protocol::files::{self, Kind};

use self::locate::{Home, Located};
pub use self::walk::walk_home;
use super::meter::Account;
use crate::seams::{Disk, FileReader, FileWriter, Listing, Metadata, OpenFile, WriteOptions};

pub struct LinuxDisk {
    /// `None` in a dedicated sandbox, which may reach every file.
    home: Option<Home>,
    account: Option<Arc<Account>>,
}

impl LinuxDisk {
    pub fn whole() -> Self {
        Self { home: None, account: None }
    }

    pub fn home(path: PathBuf, account: Arc<Account>) -> Self {
        Self { home: Some(Home::new(path, account.uid)), account: Some(account) }
    }

    pub(super) fn make_home(&self, dirs: &[&str]) -> io::Result<()> {
        self.home.iter().try_for_each(|home| home.make(dirs))
    }

    pub(super) fn remove_home(&self) -> io::Result<()> {
        self.home.iter().try_for_each(Home::remove)
    }

    pub(super) fn pin_socket(&self, path: &Path) -> io::Result<OwnedFd> {
        let socket = self.open_at(&self.locate(path, false)?, OFlags::PATH)?;
        match file_type(&rustix::fs::fstat(&socket)?) {
            FileType::Socket => Ok(socket),
            FileType::Symlink => Err(symlink_refused()),
            _ => Err(io::Error::other("not a socket")),
        }
    }

    fn locate<'a>(&self, path: &'a Path, make_parents: bool) -> io::Result<Located<'a>> {
        locate::locate(self.home.as_ref(), path, make_parents)
    }

    /// Opening never waits, whatever kind of file has been put there.
    fn open_at(&self, at: &Located<'_>, flags: OFlags) -> io::Result<OwnedFd> {
        let links = if self.home.is_some() { OFlags::NOFOLLOW } else { OFlags::empty() };
        let flags = flags | links | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        rustix::fs::openat(&at.dir, at.name, flags, Mode::from_raw_mode(0o644)).map_err(|errno| {
            let is_link = || at.lstat().is_ok_and(|stat| file_type(&stat) == FileType::Symlink);
            if self.home.is_some() && is_link() { symlink_refused() } else { errno.into() }
        })
    }

    /// Merely opening a FIFO or a device has effects, so its kind is checked before as well.
    fn open_regular(&self, at: &Located<'_>, flags: OFlags) -> io::Result<(File, Stat)> {
        let links = if self.home.is_some() { AtFlags::SYMLINK_NOFOLLOW } else { AtFlags::empty() };
        if let Ok(stat) = rustix::fs::statat(&at.dir, at.name, links) {
            require_regular(&stat)?;
        }
        let file = File::from(self.open_at(at, flags)?);
        let stat = rustix::fs::fstat(&file)?;
        require_regular(&stat)?;
        Ok((file, stat))
    }
}

impl Disk for LinuxDisk {
    fn blocks(&self) -> bool {
        true
    }

    fn open(&self, path: &Path) -> io::Result<OpenFile> {
        let (file, stat) = self.open_regular(&self.locate(path, false)?, OFlags::RDONLY)?;
        Ok(OpenFile { reader: Arc::new(file), size: metadata(&stat).size, identity: stat.st_ino })
    }

    fn write(&self, path: &Path, options: WriteOptions) -> io::Result<Arc<dyn FileWriter>> {
        match options.in_place {
            true => Ok(Arc::new(writer::InPlace::open(self, path, options)?)),
            false => Ok(Arc::new(writer::Staged::open(self, path, options)?)),
        }
    }

    fn list(&self, path: &Path, after: Option<&OsStr>, limit: usize) -> io::Result<Listing> {
        let dir = self.open_at(&self.locate(path, false)?, OFlags::RDONLY | OFlags::DIRECTORY)?;
        // One more than the page tells whether another follows.
        let mut first = std::collections::BinaryHeap::<OsString>::new();
        for_each_name(&dir, |name| {
            let fits = first.len() <= limit || first.peek().is_some_and(|last| name < last);
            if fits && after.is_none_or(|after| name > after) {
                first.push(name.to_owned());
                if first.len() > limit + 1 {
                    first.pop();
                }
            }
            Ok(())
        })?;
        let has_more = first.len() > limit && first.pop().is_some();
        let next = first.peek().filter(|_| has_more).cloned();
        let mut entries = Vec::with_capacity(first.len());
        for name in first.into_sorted_vec() {
            match rustix::fs::statat(&dir, &name, AtFlags::SYMLINK_NOFOLLOW) {
                Ok(stat) => entries.push((name, metadata(&stat))),
                Err(Errno::NOENT) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(Listing { entries, next })
    }

    fn lstat(&self, path: &Path) -> io::Result<Metadata> {
        Ok(metadata(&self.locate(path, false)?.lstat()?))
    }

    fn check_dir(&self, path: &Path) -> io::Result<()> {
        locate::open_dir(self.home.as_ref(), path, false).map(drop)
    }

    fn remove(&self, path: &Path, recursive: bool) -> io::Result<()> {
        remove::remove(&self.locate(path, false)?, recursive)
    }

    fn make_dirs(&self, path: &Path) -> io::Result<()> {
        locate::open_dir(self.home.as_ref(), path, true).map(drop)
    }
}

impl FileReader for File {
    fn read_at(&self, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(len);
        while bytes.len() < len {
            let at = offset + bytes.len() as u64;
            if rustix::io::pread(self, rustix::buffer::spare_capacity(&mut bytes), at)? == 0 {
                break;
            }
        }
        bytes.truncate(len);
        Ok(bytes)
    }
}

fn for_each_name(
    dir: impl AsFd,
    mut visit: impl FnMut(&OsStr) -> io::Result<()>,
) -> io::Result<()> {
    for entry in Dir::read_from(dir)? {
        match entry?.file_name().to_bytes() {
            b"." | b".." => {}
            name => visit(OsStr::from_bytes(name))?,
        }
    }
    Ok(())
}

fn file_type(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

fn require_regular(stat: &Stat) -> io::Result<()> {
    match file_type(stat) {
        FileType::RegularFile => Ok(()),
        FileType::Directory => Err(Errno::ISDIR.into()),
        FileType::Symlink => Err(symlink_refused()),
        _ => Err(io::Error::other("not a regular file")),
    }
}

fn symlink_refused() -> io::Error {
    io::Error::other("the path goes through a symlink, which the file API of a pool never follows")
}

fn metadata(stat: &Stat) -> Metadata {
    let millis = i64::try_from(stat.st_mtime_nsec / 1_000_000).unwrap_or(0);
    Metadata {
        kind: match file_type(stat) {
            FileType::Directory => Kind::Dir,
            FileType::Symlink => Kind::Symlink,
            _ => Kind::File,
        },
        size: u64::try_from(stat.st_size).unwrap_or(0),
        mtime_ms: stat.st_mtime.saturating_mul(1000).saturating_add(millis),
        mode: files::Mode::new(stat.st_mode),
    }
}
