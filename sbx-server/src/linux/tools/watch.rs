//! Reporting the changes below a path, with inotify.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use sbx_io::Doing;
use sbx_protocol::files::{Change, ChangeKind};
use sbx_protocol::json;

use crate::paths;

const EVENTS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MOVE_SELF)
    .union(WatchFlags::EXCL_UNLINK)
    .union(WatchFlags::ONLYDIR);

struct Watcher<'a> {
    inotify: &'a OwnedFd,
    root: &'a Path,
    /// By watch descriptor.
    dirs: HashMap<i32, PathBuf>,
    unsent: Vec<u8>,
    /// Where the last line of `unsent` begins.
    last_line: usize,
}

/// Returns when `root`, or the directory of a file, is gone.
pub fn watch(root: &Path, sink: &mut dyn Write) -> io::Result<()> {
    let inotify = inotify::init(CreateFlags::CLOEXEC).doing("starting inotify")?;
    let mut watcher =
        Watcher { inotify: &inotify, root, dirs: HashMap::new(), unsent: Vec::new(), last_line: 0 };
    // An editor replaces a file, and a watch on the old one would see no more.
    let is_dir = root.is_dir();
    let top = if is_dir { root } else { root.parent().unwrap_or(root) };
    let dot = if top.as_os_str().is_empty() { Path::new(".") } else { top };
    let top_id = inotify::add_watch(&inotify, dot, EVENTS).doing(top.display())?;
    watcher.dirs.insert(top_id, top.into());
    if is_dir {
        watcher.add_below(root, false)?;
    }
    watcher.report(ChangeKind::Watching, root, is_dir);

    let mut buffer = vec![MaybeUninit::uninit(); 64 * 1024];
    let mut events = inotify::Reader::new(&inotify, &mut buffer);
    loop {
        if events.is_buffer_empty() {
            watcher.flush(sink)?;
        }
        let event = events.next()?;
        let (flags, name) =
            (event.events(), event.file_name().map(|name| OsStr::from_bytes(name.to_bytes())));
        if event.wd() == top_id && flags.intersects(ReadFlags::IGNORED | ReadFlags::MOVE_SELF) {
            watcher.report(ChangeKind::Removed, top, true);
            return watcher.flush(sink);
        } else if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            watcher.report(ChangeKind::Overflow, root, is_dir);
            if is_dir {
                watcher.add_below(root, false)?;
            }
        } else if flags.contains(ReadFlags::IGNORED) {
            watcher.dirs.remove(&event.wd());
        } else if let Some((dir, name)) = watcher.dirs.get(&event.wd()).zip(name) {
            watcher.take(flags, &dir.join(name))?;
        }
    }
}

impl Watcher<'_> {
    fn take(&mut self, flags: ReadFlags, path: &Path) -> io::Result<()> {
        let is_staged = path
            .file_name()
            .is_some_and(|name| name.as_bytes().starts_with(sbx_tree::STAGING_PREFIX.as_bytes()));
        if is_staged || !path.starts_with(self.root) {
            return Ok(());
        }
        let is_dir = flags.contains(ReadFlags::ISDIR);
        if flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO) {
            self.report(ChangeKind::Created, path, is_dir);
            // It may have been filled before it could be watched.
            if is_dir && self.add(path)? {
                self.add_below(path, true)?;
            }
        } else if flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM) {
            self.report(ChangeKind::Removed, path, is_dir);
            if is_dir && flags.contains(ReadFlags::MOVED_FROM) {
                // At once, as events from its new place may be waiting already.
                for (descriptor, _) in self.dirs.extract_if(|_, dir| dir.starts_with(path)) {
                    let _ = inotify::remove_watch(self.inotify, descriptor);
                }
            }
        } else {
            self.report(ChangeKind::Modified, path, is_dir);
        }
        Ok(())
    }

    /// Returns whether `dir` is still there, and may be read.
    fn add(&mut self, dir: &Path) -> io::Result<bool> {
        match inotify::add_watch(self.inotify, dir, EVENTS | WatchFlags::DONT_FOLLOW) {
            Ok(descriptor) => drop(self.dirs.insert(descriptor, dir.into())),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) => return Ok(false),
            Err(Errno::NOSPC) => {
                return Err(io::Error::other("more directories than fs.inotify.max_user_watches"));
            }
            Err(errno) => return Err(errno).doing(dir.display()),
        }
        Ok(true)
    }

    fn add_below(&mut self, dir: &Path, is_new: bool) -> io::Result<()> {
        let mut unread = vec![dir.to_owned()];
        while let Some(dir) = unread.pop() {
            for entry in std::fs::read_dir(dir).into_iter().flatten().map_while(Result::ok) {
                let (path, is_dir) =
                    (entry.path(), entry.file_type().is_ok_and(|kind| kind.is_dir()));
                if is_new
                    && !entry
                        .file_name()
                        .as_bytes()
                        .starts_with(sbx_tree::STAGING_PREFIX.as_bytes())
                {
                    self.report(ChangeKind::Created, &path, is_dir);
                }
                if is_dir && self.add(&path)? {
                    unread.push(path);
                }
            }
        }
        Ok(())
    }

    fn report(&mut self, kind: ChangeKind, path: &Path, is_dir: bool) {
        let line = json::to_line(&Change { kind, path: paths::to_text(path), is_dir });
        if self.unsent[self.last_line..] != line {
            self.last_line = self.unsent.len();
            self.unsent.extend(line);
        }
    }

    fn flush(&mut self, sink: &mut dyn Write) -> io::Result<()> {
        self.last_line = 0;
        sink.write_all(&std::mem::take(&mut self.unsent))
    }
}
