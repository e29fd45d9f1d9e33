//! Actions on files. What one makes, it removes.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use rustix::fs::{CWD, FileType, Mode, RenameFlags};
use serde::{Deserialize, Serialize};

use super::{LIFETIME, leave_file, sys};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum FileAction {
    Read,
    Write,
    Truncate,
    List,
    Execute,
    Remove,
    RemoveDir,
    Create,
    MakeDir,
    MakeLink,
    MakeFifo,
    MakeSocket,
    MakeCharDevice,
    MakeBlockDevice,
}

pub fn attempt(action: FileAction, path: &Path) -> io::Result<()> {
    // Device 0 would be a whiteout, which Landlock may count as a regular file.
    let null = rustix::fs::makedev(1, 3);
    let make =
        |kind| rustix::fs::mknodat(CWD, path, kind, Mode::empty(), null).map_err(io::Error::from);
    // Landlock is asked first, so these errors mean that it has let the call through.
    let past_landlock = |errno, outcome: io::Result<()>| {
        outcome
            .or_else(|error| if error.raw_os_error() == Some(errno) { Ok(()) } else { Err(error) })
    };
    match action {
        FileAction::Read => return File::open(path).map(drop),
        FileAction::Write => return File::options().write(true).open(path).map(drop),
        FileAction::Truncate => return sys::truncate(path),
        FileAction::List => return fs::read_dir(path).map(drop),
        FileAction::Execute => {
            return past_landlock(libc::ENOEXEC, Command::new(path).status().map(drop));
        }
        FileAction::Remove => return fs::remove_file(path),
        FileAction::RemoveDir => return fs::remove_dir(path),
        FileAction::Create => make(FileType::RegularFile),
        FileAction::MakeDir => fs::create_dir(path),
        FileAction::MakeLink => std::os::unix::fs::symlink("nowhere", path),
        FileAction::MakeFifo => make(FileType::Fifo),
        FileAction::MakeSocket => make(FileType::Socket),
        FileAction::MakeCharDevice => past_landlock(libc::EPERM, make(FileType::CharacterDevice)),
        FileAction::MakeBlockDevice => past_landlock(libc::EPERM, make(FileType::BlockDevice)),
    }?;
    let _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
    Ok(())
}

pub fn use_tmpdir() -> io::Result<()> {
    let (tmpdir, home) = (std::env::temp_dir(), std::env::current_dir()?);
    if !tmpdir.canonicalize()?.starts_with(home) {
        return Err(io::Error::other("TMPDIR is outside the home"));
    }
    tempfile::tempfile_in(tmpdir).map(drop)
}

pub fn move_within_home() -> io::Result<()> {
    let (from, to) = (tempfile::tempdir_in(".")?, tempfile::tempdir_in(".")?);
    fs::write(from.path().join("file"), "")?;
    fs::rename(from.path().join("file"), to.path().join("file"))
}

pub fn swap_with_link(path: &Path, target: &Path) -> io::Result<()> {
    let (link, began) = (path.with_extension("link"), Instant::now());
    std::os::unix::fs::symlink(target, &link)?;
    leave_file("swapping", "")?;
    while began.elapsed() < LIFETIME {
        rustix::fs::renameat_with(CWD, path, CWD, &link, RenameFlags::EXCHANGE)?;
    }
    Ok(())
}
