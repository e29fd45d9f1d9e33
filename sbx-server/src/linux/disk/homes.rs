//! Making and removing a pooled sandbox's home.

use std::io;
use std::path::Path;

use rustix::fs::Mode;
use rustix::io::Errno;

use super::locate::locate;
use super::remove::remove;
use crate::seams::{PROXY_DIR, TMP_DIR};

/// In a directory that only root can enter.
pub fn make_home(home: &Path, uid: u32) -> io::Result<()> {
    let make = |dir: &Path, mode| {
        rustix::fs::mkdir(dir, Mode::from_raw_mode(mode))?;
        std::os::unix::fs::lchown(dir, Some(uid), Some(uid))
    };
    if make(home, 0o700).is_err() {
        // A server that was killed may have left one.
        remove_home(home)?;
        make(home, 0o700)?;
    }
    let proxy = home.join(PROXY_DIR);
    [&home.join(TMP_DIR), proxy.parent().unwrap_or(home), &proxy]
        .into_iter()
        .try_for_each(|dir| make(dir, 0o755))
}

pub fn remove_home(home: &Path) -> io::Result<()> {
    let at = locate(None, home, false)?;
    // A file request that began before the delete may add a name behind our back.
    for _ in 0..100 {
        match remove(&at, true) {
            Err(_) if at.lstat().err() == Some(Errno::NOENT) => return Ok(()),
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {}
            outcome => return outcome,
        }
    }
    Err(Errno::NOTEMPTY.into())
}
