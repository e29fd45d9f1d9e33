//! From an archive to a directory. The archive may be hostile: nothing outside the directory is
//! written, as no link in it is ever followed and no file in it is ever opened, only replaced.

use std::cell::Cell;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags, Timespec, Timestamps};
use rustix::io::Errno;
use sbx_io::{Doing, Random, SystemRandom};
use tar::{Archive, Entry, EntryType};

use crate::{BUFFER_BYTES, PERMISSIONS, STAGING_PREFIX};

/// The names and attributes of one entry, which the library holds in memory.
const HEADER_BYTES: u64 = 64 * 1024;
const PATH_BYTES: usize = 4095;
/// What any entry takes on disk, at the least.
const BLOCK_BYTES: u64 = 4096;
const DIRECTORY: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

struct Rationed<'a> {
    source: BufReader<&'a mut dyn Read>,
    left: &'a Cell<u64>,
}

impl Read for Rationed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left.get() == 0 {
            return Err(io::Error::other("an entry's header is over 64 KiB"));
        }
        let len = self.source.read(buffer)?;
        self.left.set(self.left.get().saturating_sub(len as u64));
        // Even between two entries: a whole archive has blocks that mark its end.
        if len == 0 && !buffer.is_empty() {
            return Err(io::Error::other("the archive is cut short"));
        }
        Ok(len)
    }
}

struct Unpacker {
    root: OwnedFd,
    /// The directory of the last entry, which is mostly that of the next.
    last: Option<(PathBuf, OwnedFd)>,
    /// They get their modes and times last, as filling them needs the one and changes the other.
    new_dirs: Vec<(PathBuf, Mode, Timestamps)>,
    is_root_new: bool,
    room: u64,
    staging: String,
    buffer: Vec<u8>,
}

/// Adds the archive to the directory `root`, replacing files of the same name, each only once it is
/// whole. Directories that exist keep their modes. It may take `room` bytes.
pub fn unpack(source: &mut dyn Read, root: &Path, room: Option<u64>) -> io::Result<()> {
    let (left, is_root_new) = (Cell::new(HEADER_BYTES), root.symlink_metadata().is_err());
    if is_root_new {
        std::fs::create_dir_all(root).doing(root.display())?;
    }
    let mut archive = Archive::new(Rationed {
        source: BufReader::with_capacity(BUFFER_BYTES, source),
        left: &left,
    });
    let mut unpacker = Unpacker {
        root: rustix::fs::open(root, DIRECTORY, Mode::empty()).doing(root.display())?,
        last: None,
        new_dirs: Vec::new(),
        is_root_new,
        room: room.unwrap_or(u64::MAX),
        staging: format!(
            "{STAGING_PREFIX}{:x}",
            u64::from_ne_bytes(<dyn Random>::bytes(&SystemRandom))
        ),
        buffer: vec![0; BUFFER_BYTES],
    };
    for entry in archive.entries()? {
        let mut entry = entry?;
        let name = entry.path()?.into_owned();
        left.set(entry.size().saturating_add(HEADER_BYTES));
        unpacker.add(&mut entry, &name).doing(name.display())?;
        left.set(HEADER_BYTES);
    }
    for (dir, mode, times) in unpacker.new_dirs.iter().rev() {
        let settle = |dir: OwnedFd| {
            Ok(rustix::fs::futimens(&dir, times).and(rustix::fs::fchmod(&dir, *mode))?)
        };
        open_below(&unpacker.root, dir, false).and_then(settle).doing(dir.display())?;
    }
    // Whoever still writes the padding after the end is not cut off.
    io::copy(&mut archive.into_inner().source.take(BUFFER_BYTES as u64), &mut io::sink()).map(drop)
}

/// `name` as plain names below the root.
fn inside(name: &Path) -> io::Result<PathBuf> {
    if name.as_os_str().len() > PATH_BYTES {
        return Err(Errno::NAMETOOLONG.into());
    }
    let plain = |component| match component {
        Component::Normal(name) => Some(Ok(name)),
        Component::CurDir => None,
        _ => Some(Err(io::Error::other("it leads out of the destination"))),
    };
    name.components().filter_map(plain).collect()
}

fn split(path: &Path) -> io::Result<(&Path, &OsStr)> {
    path.parent().zip(path.file_name()).ok_or_else(|| Errno::ISDIR.into())
}

fn open_below(root: &OwnedFd, dir: &Path, make: bool) -> io::Result<OwnedFd> {
    dir.iter().try_fold(root.try_clone()?, |dir, name| {
        if make {
            make_dir(&dir, name, 0o755)?;
        }
        rustix::fs::openat(&dir, name, DIRECTORY | OFlags::NOFOLLOW, Mode::empty()).map_err(
            |errno| match errno {
                Errno::NOTDIR | Errno::LOOP => io::Error::other(format!(
                    "{} is in the way, as a file or a symlink",
                    name.display()
                )),
                _ => errno.into(),
            },
        )
    })
}

/// Returns whether it is new.
fn make_dir(parent: impl AsFd, name: &OsStr, mode: u32) -> io::Result<bool> {
    match rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(mode)) {
        Err(Errno::EXIST) => Ok(false),
        made => Ok(made.map(|()| true)?),
    }
}

impl Unpacker {
    fn add(&mut self, entry: &mut Entry<'_, Rationed<'_>>, name: &Path) -> io::Result<()> {
        let (path, header) = (inside(name)?, entry.header());
        let (kind, mode) = (header.entry_type(), Mode::from_raw_mode(header.mode()? & PERMISSIONS));
        let time = Timespec { tv_sec: i64::try_from(header.mtime()?).unwrap_or(0), tv_nsec: 0 };
        let times = Timestamps { last_access: time, last_modification: time };
        if kind == EntryType::XGlobalHeader || (kind.is_dir() && path.as_os_str().is_empty()) {
            self.new_dirs
                .extend((kind.is_dir() && self.is_root_new).then_some((path, mode, times)));
            return Ok(());
        }
        let (parent, name) = split(&path)?;
        let dir = match self.last.take() {
            Some((last, dir)) if last == parent => dir,
            _ => open_below(&self.root, parent, true)?,
        };
        let old = rustix::fs::statat(&dir, name, AtFlags::SYMLINK_NOFOLLOW).ok();
        let over_quota =
            || io::Error::other("it would put the sandbox over its disk quota (max_disk_mb)");
        self.room = self.room.checked_sub(entry.size().max(BLOCK_BYTES)).ok_or_else(over_quota)?;
        if !kind.is_dir() {
            let staged = self.stage(entry, &dir, mode, &times);
            let placed =
                staged.and_then(|()| Ok(rustix::fs::renameat(&dir, &self.staging, &dir, name)?));
            // A rename does nothing if both names are links to one file.
            if placed.is_err() || kind.is_hard_link() {
                let _ = rustix::fs::unlinkat(&dir, &self.staging, AtFlags::empty());
            }
            placed?;
        } else if make_dir(&dir, name, 0o700)? {
            self.new_dirs.push((path.clone(), mode, times));
        } else {
            open_below(&dir, Path::new(name), false)?;
        }
        let freed = old
            .filter(|old| kind.is_dir() || old.st_nlink == 1)
            .map_or(0, |old| old.st_blocks.cast_unsigned() * 512);
        self.room = self.room.saturating_add(freed);
        self.last = Some((parent.into(), dir));
        Ok(())
    }

    fn stage(
        &mut self,
        entry: &mut Entry<'_, Rationed<'_>>,
        dir: &OwnedFd,
        mode: Mode,
        times: &Timestamps,
    ) -> io::Result<()> {
        let (staging, target) =
            (self.staging.as_str(), entry.link_name()?.unwrap_or_default().into_owned());
        match entry.header().entry_type() {
            EntryType::Regular | EntryType::Continuous => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file =
                    File::from(rustix::fs::openat(dir, staging, flags, Mode::RUSR | Mode::WUSR)?);
                while let len @ 1.. = entry.read(&mut self.buffer)? {
                    file.write_all(&self.buffer[..len])?;
                }
                rustix::fs::fchmod(&file, mode)?;
                Ok(rustix::fs::futimens(&file, times)?)
            }
            EntryType::Symlink => {
                rustix::fs::symlinkat(&target, dir, staging)?;
                Ok(rustix::fs::utimensat(dir, staging, times, AtFlags::SYMLINK_NOFOLLOW)?)
            }
            EntryType::Link => {
                let target = inside(&target)?;
                let (parent, name) = split(&target)?;
                Ok(rustix::fs::linkat(
                    open_below(&self.root, parent, false)?,
                    name,
                    dir,
                    staging,
                    AtFlags::empty(),
                )?)
            }
            _ => Err(io::Error::other("it is not a file, a directory or a link")),
        }
    }
}
