//! The routes that write files: in one request, in ranges, or as a staged upload.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use sbx_io::{Body, body};
use sbx_protocol::files::{Upload, Written};
use sbx_protocol::ids::UploadId;
use sbx_protocol::json::Invalid;
use sbx_protocol::limits;
use sbx_protocol::query::Query;

use super::files::{self, byte_count};
use super::{Reply, ok};
use crate::error::ApiError;
use crate::paths;
use crate::sandbox::Sandbox;
use crate::seams::{Disk, FileWriter, WriteOptions};

/// A body up to this size is whole before the disk is touched. The stock client's ranges fit.
const BATCH_BYTES: u64 = 1024 * 1024;

fn target(
    sandbox: &Sandbox,
    query: &Query,
    in_place: bool,
) -> Result<(PathBuf, WriteOptions), Invalid> {
    if query.text("path").is_some_and(|path| path.ends_with('/')) {
        return Err(Invalid::field("path", "ends with a slash, so it cannot name a file"));
    }
    let options = WriteOptions {
        in_place,
        make_parents: query.flag("mkdir")?.unwrap_or(true),
        mode: query.get("mode", "an octal mode up to 7777")?,
    };
    Ok((files::path(sandbox, query)?, options))
}

pub async fn write(sandbox: &Sandbox, query: Query, body: Body) -> Reply {
    let offset = byte_count(&query, "offset")?;
    let truncate_to = byte_count(&query, "truncate_to")?;
    let (path, options) = target(sandbox, &query, offset.is_some())?;
    let open = move |disk: &dyn Disk, path: &Path| disk.write(path, options);
    let finish = move |writer: &dyn FileWriter| writer.finish(truncate_to);
    receive(sandbox, &path, offset.unwrap_or(0), body, open, finish).await
}

pub async fn begin_upload(sandbox: &Sandbox, query: Query) -> Reply {
    let (path, options) = target(sandbox, &query, false)?;
    let writer = sandbox.change_path(&path, move |disk, path| disk.write(path, options)).await?;
    ok(&Upload { path: paths::to_text(&path), id: sandbox.uploads.add(path, writer)? })
}

pub async fn upload_piece(sandbox: &Sandbox, id: UploadId, query: Query, body: Body) -> Reply {
    let offset = byte_count(&query, "offset")?.unwrap_or(0);
    let upload = sandbox.uploads.get(&id)?;
    let _busy = upload.activity.busy();
    let writer = upload.writer.clone();
    receive(sandbox, &upload.path, offset, body, |_, _| Ok(writer), |_| Ok(())).await
}

pub async fn end_upload(sandbox: &Sandbox, id: UploadId, commit: bool) -> Reply {
    let upload = sandbox.uploads.take(&id)?;
    let path = upload.path.clone();
    let end =
        move |_: &dyn Disk, _: &Path| if commit { upload.writer.finish(None) } else { Ok(()) };
    sandbox.change_path(&path, end).await?;
    ok(&Upload { id, path: paths::to_text(path) })
}

/// Writes `body` from `start` on. A small one costs a single trip to the disk's thread; of a large
/// one, the next batch arrives while the last is written.
async fn receive(
    sandbox: &Sandbox,
    path: &Path,
    start: u64,
    mut body: Body,
    open: impl FnOnce(&dyn Disk, &Path) -> io::Result<Arc<dyn FileWriter>> + Send + 'static,
    finish: impl Fn(&dyn FileWriter) -> io::Result<()> + Copy + Send + 'static,
) -> Reply {
    let store = move |batch: Batch, writer: Arc<dyn FileWriter>| {
        let mut offset = batch.start;
        for piece in &batch.pieces {
            writer.write_at(offset, piece)?;
            offset += piece.len() as u64;
        }
        if batch.is_last {
            finish(&*writer)?;
        }
        Ok(writer)
    };
    let first = Batch::gather(&mut body, start).await?;
    let (mut end, mut is_last) = (first.end, first.is_last);
    let mut writer =
        sandbox.change_path(path, move |disk, path| store(first, open(disk, path)?)).await?;
    let mut pending = if is_last { None } else { Some(Batch::gather(&mut body, end).await?) };
    while let Some(batch) = pending {
        (end, is_last) = (batch.end, batch.is_last);
        let next = async {
            if is_last { Ok(None) } else { Batch::gather(&mut body, end).await.map(Some) }
        };
        let stored = sandbox.change_path(path, move |_, _| store(batch, writer));
        (writer, pending) = tokio::try_join!(stored, next)?;
    }
    ok(&Written { path: paths::to_text(path), size: end - start })
}

struct Batch {
    start: u64,
    end: u64,
    pieces: Vec<Bytes>,
    is_last: bool,
}

impl Batch {
    /// A trickle of tiny pieces must not pin a read buffer each.
    const MOST_PIECES: usize = 1024;

    async fn gather(body: &mut Body, start: u64) -> Result<Self, ApiError> {
        let mut batch = Self { start, end: start, pieces: Vec::new(), is_last: false };
        while batch.end - start <= BATCH_BYTES && batch.pieces.len() < Self::MOST_PIECES {
            let Some(piece) = body::next(body, limits::BODY_STALL).await? else {
                batch.is_last = true;
                break;
            };
            batch.end += piece.len() as u64;
            batch.pieces.push(piece);
        }
        Ok(batch)
    }
}
