//! The two ways to write a file: in place, or beside it and then over it.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs::{AtFlags, FallocateFlags, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use sbx_io::{Random, SystemRandom};
use sbx_protocol::files;
use sbx_protocol::ids::UploadId;

use super::locate::{Directory, Home, Located};
use super::{LinuxDisk, require_regular};
use crate::blocking::drop_on_thread;
use crate::linux::meter::Account;
use crate::seams::{FileWriter, WriteOptions};

/// A replacement needs memory beside the old file's. Larger writes are faster at best, but take long
/// runs of free pages, which a virtual machine has often given back to its host.
const REPLACE_BYTES: usize = 64 * 1024;

pub struct InPlace {
    file: File,
    mode: Option<files::Mode>,
    account: Option<Arc<Account>>,
}

impl InPlace {
    pub fn open(disk: &LinuxDisk, path: &Path, options: WriteOptions) -> io::Result<Self> {
        let at = disk.locate(path, options.make_parents)?;
        let open = || disk.open_regular(&at, OFlags::WRONLY | OFlags::CREATE);
        let mut opened = open();
        // A server that is not root cannot open what an earlier range made read-only, and a
        // parallel range may make it so again.
        for _ in 0..32 {
            let denied =
                opened.as_ref().is_err_and(|e| e.kind() == io::ErrorKind::PermissionDenied);
            let unlock = || rustix::fs::chmodat(&at.dir, at.name, Mode::WUSR, AtFlags::empty());
            if !denied || options.mode.is_none() || disk.home.is_some() || unlock().is_err() {
                break;
            }
            opened = open();
        }
        let (file, stat) = opened?;
        if let Some((uid, gid)) = disk.home.as_ref().map(Home::owner)
            && stat.st_uid != uid.as_raw()
        {
            rustix::fs::fchown(&file, Some(uid), Some(gid))?;
        }
        Ok(Self { file, mode: options.mode, account: disk.account.clone() })
    }

    fn reserve(&self, bytes: &[u8]) -> io::Result<()> {
        if self.account.as_ref().is_some_and(|account| !account.reserve_disk(bytes.len() as u64)) {
            return Err(io::Error::other(
                "it would put the sandbox over its disk quota (max_disk_mb)",
            ));
        }
        Ok(())
    }
}

impl FileWriter for InPlace {
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.reserve(bytes)?;
        self.file.write_all_at(bytes, offset)
    }

    fn finish(&self, truncate_to: Option<u64>) -> io::Result<()> {
        truncate_to.map_or(Ok(()), |len| self.file.set_len(len))?;
        let chmod =
            |mode: files::Mode| rustix::fs::fchmod(&self.file, Mode::from_raw_mode(mode.bits()));
        Ok(self.mode.map_or(Ok(()), chmod)?)
    }
}

pub struct Staged {
    staging: InPlace,
    dir: Directory,
    staging_name: OsString,
    name: OsString,
    replaces: bool,
    is_renamed: AtomicBool,
}

impl Staged {
    pub fn open(disk: &LinuxDisk, path: &Path, options: WriteOptions) -> io::Result<Self> {
        let path = if disk.home.is_some() { path.to_owned() } else { follow_links(path)? };
        let at = disk.locate(&path, options.make_parents)?;
        let old = match at.lstat() {
            Err(Errno::NOENT) => None,
            found => Some(found?),
        };
        old.iter().try_for_each(require_regular)?;

        let unique = UploadId::from_random(<dyn Random>::bytes(&SystemRandom));
        let staging_name = OsString::from(format!("{}{unique}", sbx_tree::STAGING_PREFIX));
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file =
            rustix::fs::openat(&at.dir, &staging_name, flags, Mode::RUSR | Mode::WUSR)?.into();
        // New content does not inherit setuid and setgid bits.
        let inherited = files::Mode::new(old.map_or(0o644, |old| old.st_mode & 0o777));
        let staging = InPlace {
            file,
            mode: Some(options.mode.unwrap_or(inherited)),
            account: disk.account.clone(),
        };
        let Located { dir, name } = at;
        let staged = Self {
            staging,
            dir,
            staging_name,
            name: name.to_owned(),
            replaces: old.is_some(),
            is_renamed: false.into(),
        };

        let chown = |(uid, gid)| rustix::fs::fchown(&staged.staging.file, Some(uid), Some(gid));
        match (&disk.home, old) {
            (Some(home), _) => chown(home.owner())?,
            // Keeping the owner is a courtesy that only root can afford.
            (None, Some(old)) => {
                chown((Uid::from_raw(old.st_uid), Gid::from_raw(old.st_gid))).unwrap_or(())
            }
            (None, None) => {}
        }
        Ok(staged)
    }
}

impl FileWriter for Staged {
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.staging.reserve(bytes)?;
        let file = &self.staging.file;
        if !self.replaces {
            return file.write_all_at(bytes, offset);
        }
        // Otherwise ext4 writes the file out during the rename. Not every filesystem has this.
        let _ = rustix::fs::fallocate(file, FallocateFlags::KEEP_SIZE, offset, bytes.len() as u64);
        let mut pieces = bytes.chunks(REPLACE_BYTES).zip((offset..).step_by(REPLACE_BYTES));
        pieces.try_for_each(|(piece, offset)| file.write_all_at(piece, offset))
    }

    fn finish(&self, truncate_to: Option<u64>) -> io::Result<()> {
        self.staging.finish(truncate_to)?;
        // Whoever lets go of the old file last waits while it is freed.
        let pin = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let old =
            self.replaces.then(|| rustix::fs::openat(&self.dir, &self.name, pin, Mode::empty()));
        let renamed = rustix::fs::renameat(&self.dir, &self.staging_name, &self.dir, &self.name);
        old.into_iter().for_each(drop_on_thread);
        self.is_renamed.store(renamed.is_ok(), Relaxed);
        match renamed {
            // A mount point, as /etc/hosts is in a container, can only be overwritten.
            Err(Errno::BUSY) => {
                let flags = OFlags::WRONLY | OFlags::TRUNC | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                let target = rustix::fs::openat(&self.dir, &self.name, flags, Mode::empty())?;
                io::copy(&mut &self.staging.file, &mut File::from(target)).map(drop)
            }
            renamed => Ok(renamed?),
        }
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        if !*self.is_renamed.get_mut() {
            let _ = rustix::fs::unlinkat(&self.dir, &self.staging_name, AtFlags::empty());
        }
    }
}

/// The file that `path` ends at, whether or not it exists: that is replaced, not a link to it.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..40 {
        let Ok(target) = std::fs::read_link(&path) else { return Ok(path) };
        path.pop();
        path.push(target);
    }
    Err(Errno::LOOP.into())
}
