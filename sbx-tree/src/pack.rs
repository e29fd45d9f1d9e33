//! From a directory to an archive.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use sbx_io::Doing;
use tar::{Builder, EntryType, Header};

use crate::{BUFFER_BYTES, PERMISSIONS, STAGING_PREFIX};

const BLOCK_BYTES: u64 = 512;

/// Gets an entry's path, its name in the archive, and what it is.
type Visit<'a> = &'a mut dyn FnMut(&Path, &Path, &Metadata) -> io::Result<()>;

/// Each directory comes before what it holds. No link below `root` is followed.
fn walk(root: &Path, visit: Visit<'_>) -> io::Result<()> {
    let mut unread = vec![(root.to_owned(), PathBuf::from("."))];
    fs::metadata(root)
        .and_then(|found| visit(root, Path::new("."), &found))
        .doing(root.display())?;
    while let Some((dir, dir_name)) = unread.pop() {
        for entry in fs::read_dir(&dir).doing(dir.display())? {
            let entry = entry.doing(dir.display())?;
            if entry.file_name().as_encoded_bytes().starts_with(STAGING_PREFIX.as_bytes()) {
                continue;
            }
            let (path, name) = (entry.path(), dir_name.join(entry.file_name()));
            match entry.metadata().and_then(|found| visit(&path, &name, &found).map(|()| found)) {
                Ok(found) if found.is_dir() => unread.push((path, name)),
                // One that was removed since the listing has left nothing in the archive.
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    return Err(error).doing(path.display());
                }
                _ => {}
            }
        }
    }
    Ok(())
}

/// About how many bytes [`pack`] would write.
pub fn measure(root: &Path) -> io::Result<u64> {
    let mut bytes = 2 * BLOCK_BYTES;
    walk(root, &mut |_, _, found| {
        let content = if found.is_file() { found.len() } else { 0 };
        bytes = bytes.saturating_add(BLOCK_BYTES + content.next_multiple_of(BLOCK_BYTES));
        Ok(())
    })?;
    Ok(bytes)
}

/// `skipped` gets each socket, FIFO and device. After an error, the archive has no proper end.
pub fn pack(root: &Path, sink: &mut dyn Write, skipped: &mut dyn FnMut(&Path)) -> io::Result<()> {
    let mut sink = BufWriter::with_capacity(BUFFER_BYTES, sink);
    // Dropping it would write the end, after an error too.
    let mut archive = std::mem::ManuallyDrop::new(Builder::new(&mut sink));
    let mut first_names = HashMap::<_, PathBuf>::new();
    walk(root, &mut |path, name, found| {
        let mut header = Header::new_gnu();
        header.set_mode(found.mode() & PERMISSIONS);
        header.set_mtime(found.mtime().max(0).cast_unsigned());
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(0);

        if found.is_dir() {
            header.set_entry_type(EntryType::Directory);
            archive.append_data(&mut header, name, &mut io::empty() as &mut dyn Read)
        } else if found.is_symlink() {
            header.set_entry_type(EntryType::Symlink);
            append_link(&mut archive, header, name, &fs::read_link(path)?)
        } else if !found.is_file() {
            skipped(path);
            Ok(())
        } else if let Some(first) = first_names.get(&(found.dev(), found.ino())) {
            header.set_entry_type(EntryType::Link);
            append_link(&mut archive, header, name, first)
        } else {
            let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
            let size = file.metadata()?.len();
            let mut content = file.take(size);
            header.set_size(size);
            archive.append_data(&mut header, name, &mut content as &mut dyn Read)?;
            if found.nlink() > 1 {
                first_names.insert((found.dev(), found.ino()), name.into());
            }
            (content.limit() == 0)
                .then_some(())
                .ok_or_else(|| io::Error::other("it shrank while it was being read"))
        }
    })?;
    archive.finish()?;
    sink.flush()
}

/// The target is kept byte for byte, which the library's own way does not do for `a//b` or `a/.`.
fn append_link(
    archive: &mut Builder<impl Write>,
    mut header: Header,
    name: &Path,
    target: &Path,
) -> io::Result<()> {
    let target = target.as_os_str().as_encoded_bytes();
    if header.set_link_name_literal(target).is_err() {
        let mut long = Header::new_gnu();
        long.set_entry_type(EntryType::GNULongLink);
        long.set_size(target.len() as u64 + 1);
        archive.append_data(
            &mut long,
            Path::new("@LongLink"),
            &mut target.chain(&[0][..]) as &mut dyn Read,
        )?;
    }
    archive.append_data(&mut header, name, &mut io::empty() as &mut dyn Read)
}
