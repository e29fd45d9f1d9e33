//! A directory's entries, sorted by name, a page at a time.
//!
//! The kernel gives names in no order, so finding one page means reading them all. The names that
//! follow are kept for the next page, or a long listing would take quadratic time.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::fs::AtFlags;
use rustix::io::Errno;
use sbx_io::lock;

use super::{for_each_name, metadata};
use crate::seams::Listing;

/// How many names one reading keeps beyond its page.
const AHEAD: usize = 128 * 1024;
/// Of unfinished listings, only the latest.
const KEPT: usize = 4;
/// A mounted volume may not say that it has changed.
const TRUSTED_FOR: Duration = Duration::from_secs(10);

static UNFINISHED: Mutex<Vec<Rest>> = Mutex::new(Vec::new());

struct Rest {
    /// The directory, and when it last changed.
    version: (u64, u64, i64, u64),
    after: Option<OsString>,
    /// The last first.
    names: Vec<OsString>,
    is_complete: bool,
    used: Instant,
}

pub fn page(dir: &OwnedFd, after: Option<&OsStr>, limit: usize) -> io::Result<Listing> {
    let stat = rustix::fs::fstat(dir)?;
    let version = (stat.st_dev, stat.st_ino, stat.st_ctime, stat.st_ctime_nsec);
    let kept = lock(&UNFINISHED)
        .extract_if(.., |rest| rest.version == version && rest.after.as_deref() == after)
        .next()
        .filter(|rest| rest.used.elapsed() < TRUSTED_FOR);
    let mut rest = match kept.filter(|rest| rest.is_complete || rest.names.len() > limit) {
        Some(rest) => rest,
        None => {
            let mut names = first_names(dir, after, limit + AHEAD)?;
            names.reverse();
            Rest {
                version,
                after: None,
                is_complete: names.len() < limit + AHEAD,
                names,
                used: Instant::now(),
            }
        }
    };
    let page = rest.names.split_off(rest.names.len().saturating_sub(limit));
    let next = page.first().filter(|_| !rest.names.is_empty()).cloned();
    let mut entries = Vec::with_capacity(page.len());
    for name in page.into_iter().rev() {
        match rustix::fs::statat(dir, &name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(stat) => entries.push((name, metadata(&stat))),
            Err(Errno::NOENT) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    if next.is_some() {
        let mut unfinished = lock(&UNFINISHED);
        unfinished.insert(0, Rest { after: next.clone(), used: Instant::now(), ..rest });
        unfinished.truncate(KEPT);
    }
    Ok(Listing { entries, next })
}

/// In order, and never more than twice `most` in memory.
fn first_names(dir: &OwnedFd, after: Option<&OsStr>, most: usize) -> io::Result<Vec<OsString>> {
    let mut names = Vec::new();
    let keep_first = |names: &mut Vec<OsString>| {
        names.sort_unstable();
        names.truncate(most);
    };
    for_each_name(dir, |name| {
        if after.is_none_or(|after| name > after) {
            names.push(name.to_owned());
        }
        if names.len() == 2 * most {
            keep_first(&mut names);
        }
        Ok(())
    })?;
    keep_first(&mut names);
    Ok(names)
}
