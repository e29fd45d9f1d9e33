//! The routes that read, list and remove files.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{StatusCode, header};
use sbx_io::body;
use sbx_protocol::files::{Created, Deleted, Entry, IDENTITY_HEADER, Page};
use sbx_protocol::json::Invalid;
use sbx_protocol::limits;
use sbx_protocol::query::Query;

use super::{Reply, ok};
use crate::error::ReadOfDirectory;
use crate::paths;
use crate::sandbox::Sandbox;
use crate::seams::{Disk, Metadata, OpenFile, on_disk};

const READ_BYTES: usize = 512 * 1024;

pub fn path(sandbox: &Sandbox, query: &Query) -> Result<PathBuf, Invalid> {
    paths::resolve(sandbox.home.as_deref(), query.text("path").unwrap_or_default())
}

/// A position or a length, up to the largest that a file can have.
pub fn byte_count(query: &Query, name: &str) -> Result<Option<u64>, Invalid> {
    let count: Option<i64> = query.get(name, "a number of bytes")?;
    count.map(u64::try_from).transpose().map_err(|_| Invalid::field(name, "cannot be negative"))
}

/// Nothing exists below a file, and the stock client's `exists` knows only 404 as "no".
fn absent_below_a_file(error: io::Error) -> io::Error {
    match error.kind() {
        ErrorKind::NotADirectory => io::Error::new(ErrorKind::NotFound, error),
        _ => error,
    }
}

fn next_read(remaining: u64) -> usize {
    usize::try_from(remaining).map_or(READ_BYTES, |remaining| remaining.min(READ_BYTES))
}

pub async fn read(sandbox: &Sandbox, query: Query) -> Reply {
    let path = path(sandbox, &query)?;
    let start = byte_count(&query, "offset")?.unwrap_or(0);
    let asked_end = byte_count(&query, "length")?.map_or(u64::MAX, |length| start + length);
    let (OpenFile { reader, size, identity }, end, first) = sandbox
        .at_path(&path, move |disk, path| {
            let file = disk.open(path).map_err(|error| match error.kind() {
                ErrorKind::IsADirectory => io::Error::other(ReadOfDirectory),
                _ => absent_below_a_file(error),
            })?;
            let end = if file.size == 0 { asked_end } else { asked_end.min(file.size).max(start) };
            let first = file.reader.read_at(start, next_read(end - start))?;
            Ok((file, end, first))
        })
        .await?;

    let is_whole = first.len() < READ_BYTES;
    let disk = sandbox.cell.disk();
    let rest = stream::try_unfold(start + first.len() as u64, move |offset| {
        let (disk, reader) = (disk.clone(), reader.clone());
        async move {
            let piece = on_disk(&disk, move |_| reader.read_at(offset, next_read(end - offset)));
            let piece = Bytes::from(piece.await?);
            Ok((!piece.is_empty()).then(|| (piece.clone(), offset + piece.len() as u64)))
        }
    });
    let content = match is_whole {
        true => body::full(first),
        false => body::stream(stream::iter([Ok(first.into())]).chain(rest)),
    };
    let mut response = body::response(StatusCode::OK, "application/octet-stream", content);
    if !is_whole && size > 0 {
        // Should the file shrink meanwhile, the caller sees a cut response and not a short file.
        response.headers_mut().insert(header::CONTENT_LENGTH, (end - start).into());
    }
    response.headers_mut().insert(IDENTITY_HEADER, identity.into());
    Ok(response)
}

fn entry(name: String, path: String, Metadata { kind, size, mtime_ms, mode }: Metadata) -> Entry {
    Entry { name, path, kind, size, mtime_ms, mode }
}

pub async fn stat(sandbox: &Sandbox, query: Query) -> Reply {
    let path = path(sandbox, &query)?;
    let found = sandbox.at_path(&path, |disk, path| disk.lstat(path).map_err(absent_below_a_file));
    let name = paths::to_text(path.file_name().unwrap_or(path.as_os_str()));
    ok(&entry(name, paths::to_text(&path), found.await?))
}

pub async fn list(sandbox: &Sandbox, query: Query) -> Reply {
    let path = path(sandbox, &query)?;
    let limit: Option<std::num::NonZeroUsize> = query.get("limit", "a number from 1 up")?;
    let limit = limit.map_or(limits::DEFAULT_LIST_PAGE, |limit| limit.get().min(limits::LIST_PAGE));
    let after = query.text("after").map(paths::to_os);
    let page = sandbox.at_path(&path, move |disk, path| {
        let listing = disk.list(path, after.as_deref(), limit)?;
        let dir = paths::to_text(path.join(""));
        let below = |(name, found): (OsString, _)| {
            let name = paths::to_text(name);
            let mut path = String::with_capacity(dir.len() + name.len());
            path.extend([&*dir, &*name]);
            entry(name, path, found)
        };
        let page = Page {
            entries: listing.entries.into_iter().map(below).collect(),
            truncated: listing.next.is_some(),
            next: listing.next.map(paths::to_text),
        };
        Ok(page.to_json())
    });
    Ok(body::json_response(StatusCode::OK, page.await?))
}

pub async fn delete(sandbox: &Sandbox, query: Query) -> Reply {
    let path = path(sandbox, &query)?;
    let recursive = query.flag("recursive")?.unwrap_or(false);
    if sandbox.home.as_ref() == Some(&path) {
        return Err(Invalid::field("path", "the home cannot be deleted").into());
    }
    let remove = move |disk: &dyn Disk, path: &Path| disk.remove(path, recursive);
    sandbox
        .change_path(&path, move |disk, path| remove(disk, path).map_err(absent_below_a_file))
        .await?;
    ok(&Deleted { deleted: paths::to_text(path) })
}

pub async fn mkdir(sandbox: &Sandbox, query: Query) -> Reply {
    let path = path(sandbox, &query)?;
    sandbox.change_path(&path, |disk, path| disk.make_dirs(path)).await?;
    ok(&Created { created: paths::to_text(path) })
}
