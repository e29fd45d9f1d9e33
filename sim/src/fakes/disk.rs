//! Files and directories in memory.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use sbx_io::lock;
use sbx_protocol::files::{Kind, Mode};
use sbx_server::seams::{Disk, FileReader, FileWriter, Listing, Metadata, OpenFile, WriteOptions};

/// Told of each file that the file API writes.
type OnWrite = Arc<dyn Fn() + Send + Sync>;

pub struct SimDisk(Arc<Mutex<Tree>>, OnWrite);

/// What stands in for a tar archive: names, and for a file its mode and its bytes.
type Archive = Vec<(PathBuf, Option<(Mode, Vec<u8>)>)>;

impl SimDisk {
    pub fn new(on_write: OnWrite) -> Self {
        Self(Arc::default(), on_write)
    }

    pub fn pack(&self, root: &Path) -> io::Result<Vec<u8>> {
        let content = |file: &Arc<SimFile>| (*lock(&file.mode), lock(&file.bytes).clone());
        let tree = lock(&self.0);
        let below = tree.nodes.iter().filter_map(|(path, node)| {
            Some((path.strip_prefix(root).ok()?.to_owned(), node.as_ref().map(content)))
        });
        postcard::to_stdvec(&below.collect::<Archive>()).map_err(io::Error::other)
    }

    pub fn unpack(&self, root: &Path, archive: &[u8]) -> io::Result<()> {
        let mut tree = lock(&self.0);
        for (name, content) in postcard::from_bytes::<Archive>(archive).map_err(io::Error::other)? {
            tree.files_made += 1;
            let file = |(mode, bytes)| {
                Arc::new(SimFile {
                    identity: tree.files_made,
                    bytes: Mutex::new(bytes),
                    mode: Mutex::new(mode),
                })
            };
            let node = content.map(file);
            tree.nodes.insert(root.join(name), node);
        }
        Ok(())
    }
}

#[derive(Default)]
struct Tree {
    /// `None` is a directory.
    nodes: BTreeMap<PathBuf, Option<Arc<SimFile>>>,
    files_made: u64,
}

struct SimFile {
    identity: u64,
    bytes: Mutex<Vec<u8>>,
    mode: Mutex<Mode>,
}

/// The server of a dedicated sandbox runs in `/`.
fn absolute(path: &Path) -> PathBuf {
    Path::new("/").join(path)
}

impl Tree {
    fn get(&self, path: &Path) -> io::Result<Option<Arc<SimFile>>> {
        let is_below_a_file =
            || path.ancestors().any(|above| matches!(self.nodes.get(above), Some(Some(_))));
        let missing =
            || if is_below_a_file() { ErrorKind::NotADirectory } else { ErrorKind::NotFound };
        Ok(self.nodes.get(path).cloned().ok_or_else(missing)?)
    }

    fn require_dir(&self, path: &Path) -> io::Result<()> {
        self.get(path)?.map_or(Ok(()), |_| Err(ErrorKind::NotADirectory.into()))
    }

    fn make_dirs(&mut self, path: &Path) -> io::Result<()> {
        path.parent().map_or(Ok(()), |parent| self.make_dirs(parent))?;
        self.nodes.entry(path.to_owned()).or_default();
        self.require_dir(path)
    }
}

fn metadata(node: Option<&Arc<SimFile>>) -> Metadata {
    let (kind, size, mode) = match node {
        Some(file) => (Kind::File, lock(&file.bytes).len() as u64, *lock(&file.mode)),
        None => (Kind::Dir, 4096, Mode::new(0o755)),
    };
    Metadata { kind, size, mtime_ms: 0, mode }
}

impl Disk for SimDisk {
    fn blocks(&self) -> bool {
        false
    }

    fn open(&self, path: &Path) -> io::Result<OpenFile> {
        let file = lock(&self.0).get(&absolute(path))?.ok_or(ErrorKind::IsADirectory)?;
        Ok(OpenFile { size: metadata(Some(&file)).size, identity: file.identity, reader: file })
    }

    fn write(&self, path: &Path, options: WriteOptions) -> io::Result<Arc<dyn FileWriter>> {
        let (mut tree, path) = (lock(&self.0), absolute(path));
        let parent = path.parent().ok_or(ErrorKind::IsADirectory)?;
        if options.make_parents { tree.make_dirs(parent) } else { tree.require_dir(parent) }?;
        let old =
            tree.get(&path).ok().map(|node| node.ok_or(ErrorKind::IsADirectory)).transpose()?;
        let mode =
            options.mode.or(old.as_ref().map(|old| *lock(&old.mode))).unwrap_or(Mode::new(0o644));
        tree.files_made += 1;
        let new = || {
            Arc::new(SimFile {
                identity: tree.files_made,
                bytes: Mutex::default(),
                mode: mode.into(),
            })
        };
        let file = old.filter(|_| options.in_place).unwrap_or_else(new);
        if options.in_place {
            tree.nodes.insert(path.clone(), Some(file.clone()));
        }
        Ok(Arc::new(SimWriter { on_write: self.1.clone(), tree: self.0.clone(), path, file, mode }))
    }

    fn list(&self, path: &Path, after: Option<&OsStr>, limit: usize) -> io::Result<Listing> {
        let (tree, dir) = (lock(&self.0), absolute(path));
        tree.require_dir(&dir)?;
        let inside = tree.nodes.iter().filter(|(path, _)| path.parent() == Some(&dir));
        let named = inside.filter_map(|(path, node)| {
            Some((path.file_name()?.to_owned(), metadata(node.as_ref())))
        });
        let mut later =
            named.filter(|(name, _)| after.is_none_or(|after| name.as_os_str() > after));
        let entries: Vec<_> = later.by_ref().take(limit).collect();
        let next = later.next().and(entries.last()).map(|(name, _)| name.clone());
        Ok(Listing { entries, next })
    }

    fn lstat(&self, path: &Path) -> io::Result<Metadata> {
        Ok(metadata(lock(&self.0).get(&absolute(path))?.as_ref()))
    }

    fn check_dir(&self, path: &Path) -> io::Result<()> {
        lock(&self.0).require_dir(&absolute(path))
    }

    fn remove(&self, path: &Path, recursive: bool) -> io::Result<()> {
        let (mut tree, path) = (lock(&self.0), absolute(path));
        tree.get(&path)?;
        if !recursive && tree.nodes.keys().any(|other| other.parent() == Some(&path)) {
            return Err(ErrorKind::DirectoryNotEmpty.into());
        }
        tree.nodes.retain(|other, _| !other.starts_with(&path));
        Ok(())
    }

    fn make_dirs(&self, path: &Path) -> io::Result<()> {
        lock(&self.0).make_dirs(&absolute(path))
    }
}

fn index(offset: u64) -> io::Result<usize> {
    usize::try_from(offset).map_err(io::Error::other)
}

impl FileReader for SimFile {
    fn read_at(&self, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        let bytes = lock(&self.bytes);
        let rest = bytes.get(index(offset)?..).unwrap_or_default();
        Ok(rest[..len.min(rest.len())].to_vec())
    }
}

struct SimWriter {
    on_write: OnWrite,
    tree: Arc<Mutex<Tree>>,
    path: PathBuf,
    file: Arc<SimFile>,
    mode: Mode,
}

impl FileWriter for SimWriter {
    fn write_at(&self, offset: u64, piece: &[u8]) -> io::Result<()> {
        let (mut bytes, start) = (lock(&self.file.bytes), index(offset)?);
        let len = bytes.len().max(start + piece.len());
        bytes.resize(len, 0);
        bytes[start..start + piece.len()].copy_from_slice(piece);
        Ok(())
    }

    fn finish(&self, truncate_to: Option<u64>) -> io::Result<()> {
        if let Some(len) = truncate_to {
            lock(&self.file.bytes).resize(index(len)?, 0);
        }
        (self.on_write)();
        *lock(&self.file.mode) = self.mode;
        lock(&self.tree).nodes.insert(self.path.clone(), Some(self.file.clone()));
        Ok(())
    }
}
