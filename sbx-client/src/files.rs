//! A sandbox's files. Large ones move in parallel ranges, a bounded number at a time.

use std::path::Path;
use std::pin::pin;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use http::{HeaderValue, Method, StatusCode};

use sbx_protocol::capability::Access;
use sbx_protocol::files::{Entry, IDENTITY_HEADER, Mode, Page, Upload};
use sbx_protocol::health::feature;
use sbx_protocol::query::Query;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::call::Call;
use crate::command::text;
use crate::retry::Repeat;
use crate::{Error, Sandbox};

const RANGE_BYTES: usize = 4 * 1024 * 1024;
const PARALLEL_RANGES: usize = 8;
const READ_BYTES: usize = 512 * 1024 * 1024;

/// In a pool, every path is rooted at the sandbox's home.
#[derive(Clone, Copy)]
pub struct Files<'a> {
    pub(crate) sandbox: &'a Sandbox,
}

fn at(path: &Path) -> Query {
    Query::default().with("path", text(path))
}

impl<'a> Files<'a> {
    pub(crate) fn new(sandbox: &'a Sandbox) -> Self {
        Self { sandbox }
    }

    fn call(self, method: Method, route: &str, query: Query) -> Call {
        let access = if method == Method::GET { Access::ReadFiles } else { Access::WriteFiles };
        self.sandbox.call(access, method, &format!("/files/{route}{query}"))
    }

    pub(crate) fn explain(self, error: Error) -> Error {
        match self.sandbox.explain(error) {
            Error::Http { status: StatusCode::NOT_FOUND, message } => Error::FileNotFound(message),
            other => other,
        }
    }

    async fn ask<T: DeserializeOwned>(
        self,
        method: Method,
        route: &str,
        query: Query,
    ) -> Result<T, Error> {
        self.call(method, route, query).parse().await.map_err(|error| self.explain(error))
    }

    async fn send(self, call: Call) -> Result<(), Error> {
        call.send().await.map_err(|error| self.explain(error))
    }

    /// Does not follow a final symlink.
    pub async fn stat(self, path: impl AsRef<Path>) -> Result<Entry, Error> {
        self.ask(Method::GET, "stat", at(path.as_ref())).await
    }

    pub async fn exists(self, path: impl AsRef<Path>) -> Result<bool, Error> {
        match self.stat(path).await {
            Err(Error::FileNotFound(_)) => Ok(false),
            found => found.map(|_| true),
        }
    }

    /// Every entry, sorted by name.
    pub async fn list(self, dir: impl AsRef<Path>) -> Result<Vec<Entry>, Error> {
        let (mut entries, mut after) = (Vec::new(), None);
        loop {
            let page: Page =
                self.ask(Method::GET, "list", at(dir.as_ref()).with_some("after", after)).await?;
            entries.extend(page.entries);
            after = page.next.filter(|_| page.truncated);
            if after.is_none() {
                return Ok(entries);
            }
        }
    }

    /// Makes parents too. A directory that exists is no error.
    pub async fn mkdir(self, dir: impl AsRef<Path>) -> Result<(), Error> {
        self.send(self.call(Method::POST, "mkdir", at(dir.as_ref())).repeated(Repeat::Harmless))
            .await
    }

    pub async fn delete(self, path: impl AsRef<Path>, recursive: bool) -> Result<(), Error> {
        let query = at(path.as_ref()).with("recursive", recursive);
        self.send(self.call(Method::DELETE, "delete", query)).await
    }

    /// Up to 512 MiB; [`Self::download`] has no limit.
    pub async fn read(self, path: impl AsRef<Path>) -> Result<Vec<u8>, Error> {
        let (mut ranges, mut whole) = (pin!(self.ranges(path.as_ref()).await?), Vec::new());
        while let Some(range) = ranges.try_next().await? {
            if whole.len() + range.len() > READ_BYTES {
                return Err(Error::TooLarge(READ_BYTES));
            }
            whole.extend_from_slice(&range);
        }
        Ok(whole)
    }

    /// Returns the file's size.
    pub async fn download(
        self,
        path: impl AsRef<Path>,
        mut sink: impl AsyncWrite + Unpin,
    ) -> Result<u64, Error> {
        let (mut ranges, mut size) = (pin!(self.ranges(path.as_ref()).await?), 0);
        while let Some(range) = ranges.try_next().await? {
            sink.write_all(&range).await?;
            size += range.len() as u64;
        }
        sink.flush().await?;
        Ok(size)
    }

    /// The file's ranges in order, up to the first short one. A size from `stat` would be wrong
    /// for a symlink and for anything in `/proc`.
    async fn ranges(self, path: &Path) -> Result<impl Stream<Item = Result<Bytes, Error>>, Error> {
        let (first, identity) = self.range(path, 0).await?;
        let more = (first.len() == RANGE_BYTES).then(|| {
            Box::pin(
                stream::iter(1..)
                    .map(move |index| self.range(path, index))
                    .buffered(PARALLEL_RANGES),
            )
        });
        let rest = stream::try_unfold((more, identity), move |(more, identity)| async move {
            let Some(mut more) = more else { return Ok(None) };
            let Some((range, found)) = more.try_next().await? else { return Ok(None) };
            if found != identity {
                return Err(Error::FileReplaced(path.display().to_string()));
            }
            let more = (range.len() == RANGE_BYTES).then_some(more);
            Ok(Some((range, (more, identity))))
        });
        Ok(stream::iter([Ok(first)]).chain(rest))
    }

    async fn range(self, path: &Path, index: u64) -> Result<(Bytes, Option<HeaderValue>), Error> {
        let query = at(path).with("offset", index * RANGE_BYTES as u64).with("length", RANGE_BYTES);
        let answer = self.call(Method::GET, "read", query).collect(RANGE_BYTES).await;
        let (mut head, body) = answer.map_err(|error| self.explain(error))?.into_parts();
        Ok((body, head.headers.remove(IDENTITY_HEADER)))
    }

    /// Replaces the file, or on an error leaves the old one whole; the official server writes in
    /// place. Makes missing parents.
    pub async fn write(
        self,
        path: impl AsRef<Path>,
        content: impl AsRef<[u8]>,
    ) -> Result<(), Error> {
        self.upload(path, content.as_ref(), None).await.map(drop)
    }

    /// Like [`Self::write`], from a reader and with a mode. Returns the file's size.
    pub async fn upload(
        self,
        path: impl AsRef<Path>,
        mut source: impl AsyncRead + Unpin,
        mode: Option<Mode>,
    ) -> Result<u64, Error> {
        let target = at(path.as_ref()).with_some("mode", mode);
        let first = next_range(&mut source, 0).await?;
        if first.len() < RANGE_BYTES {
            let size = first.len() as u64;
            return self
                .send(self.call(Method::PUT, "write", target).bytes(first))
                .await
                .map(|()| size);
        }
        if !self.sandbox.server.has(feature::UPLOADS) {
            self.send(self.call(Method::PUT, "write", target).bytes(first)).await?;
            let next =
                |offset| self.call(Method::PUT, "write", at(path.as_ref()).with("offset", offset));
            return self.send_ranges(stream::empty(), source, RANGE_BYTES as u64, next).await;
        }
        let Upload { id, .. } = self.ask(Method::POST, "uploads", target).await?;
        let route = &format!("uploads/{id}");
        let next = |offset| self.call(Method::PUT, route, Query::default().with("offset", offset));
        let sent = self.send_ranges(stream::iter([Ok(first)]), source, 0, next).await;
        let end = if sent.is_ok() { Method::POST } else { Method::DELETE };
        let ended = self.send(self.call(end, route, Query::default())).await;
        sent.and_then(|size| ended.map(|()| size))
    }

    /// Sends `read`, and then the rest of `source`, from `offset` on. Returns where it ended.
    async fn send_ranges(
        self,
        read: impl Stream<Item = Result<Bytes, Error>>,
        source: impl AsyncRead + Unpin,
        mut offset: u64,
        call_at: impl Fn(u64) -> Call,
    ) -> Result<u64, Error> {
        let rest = stream::try_unfold(source, |mut source| async move {
            let range = next_range(&mut source, RANGE_BYTES).await?;
            Ok::<_, Error>((!range.is_empty()).then_some((range, source)))
        });
        let send = |range: Bytes| {
            let call = call_at(offset);
            offset += range.len() as u64;
            self.send(call.bytes(range).repeated(Repeat::Harmless))
        };
        read.chain(rest).try_for_each_concurrent(PARALLEL_RANGES, send).await?;
        Ok(offset)
    }
}

async fn next_range(source: impl AsyncRead + Unpin, expected: usize) -> Result<Bytes, Error> {
    let mut range = Vec::with_capacity(expected);
    source.take(RANGE_BYTES as u64).read_to_end(&mut range).await?;
    Ok(range.into())
}
