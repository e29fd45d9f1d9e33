//! [`Disk`] on Linux. The server is root, so in a pool every call starts from the home's own
//! path, or from a descriptor that was reached from there without following a link.

mod homes;
mod listing;
mod locate;
mod remove;
mod walk;
mod writer;

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, RawDir, Stat};
use rustix::io::Errno;
use sbx_protocol::files::{self, Kind};

pub use self::homes::{make_home, remove_home};
use self::locate::{Home, Located, glance};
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
        let (file, stat) = self.open_regular(&glance(self.home.as_ref(), path)?, OFlags::RDONLY)?;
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
        listing::page(&dir, after, limit)
    }

    fn lstat(&self, path: &Path) -> io::Result<Metadata> {
        Ok(metadata(&glance(self.home.as_ref(), path)?.lstat()?))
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

/// `dir` must be freshly opened.
fn for_each_name(
    dir: impl AsFd,
    mut visit: impl FnMut(&OsStr) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(32 * 1024);
    let mut entries = RawDir::new(dir, buffer.spare_capacity_mut());
    while let Some(entry) = entries.next() {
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
