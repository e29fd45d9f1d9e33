//! Whole directories, each as one tar stream that resumes after a cut.

use std::io;
use std::path::Path;

use sbx_protocol::exec::FileTool;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, DuplexStream, duplex};
use tokio_util::io::{InspectReader, InspectWriter, SyncIoBridge};

use crate::call::from_json;
use crate::tool::Tool;
use crate::{Error, Files};

const BRIDGE_BYTES: usize = 1024 * 1024;

impl Files<'_> {
    /// Copies what the local directory `from` holds into `to`, which is made if need be. `progress`
    /// gets the size of each piece of the stream. Returns the sockets, FIFOs and devices that it left out.
    pub async fn upload_dir(
        self,
        from: impl AsRef<Path>,
        to: impl AsRef<Path>,
        mut progress: impl FnMut(usize),
    ) -> Result<Vec<String>, Error> {
        let (from, (ours, theirs)) = (from.as_ref().to_owned(), duplex(BRIDGE_BYTES));
        // Else the sandbox would get a directory for a source that does not exist.
        sbx_io::Doing::doing(from.read_dir(), from.display())?;
        let packed = on_thread(theirs, move |sink| {
            let mut skipped = Vec::new();
            sbx_tree::pack(&from, sink, &mut |path| skipped.push(path.display().to_string()))
                .map(|()| skipped)
        });
        match tokio::join!(
            self.unpack(to, InspectReader::new(ours, |piece| progress(piece.len()))),
            packed
        ) {
            (Err(theirs), Err(ours)) if ours.kind() == io::ErrorKind::BrokenPipe => Err(theirs),
            (unpacked, packed) => {
                packed.map_err(Error::Io).and_then(|skipped| unpacked.map(|()| skipped))
            }
        }
    }

    /// The other way round. Whatever the sandbox sends, nothing outside `to` is written.
    pub async fn download_dir(
        self,
        from: impl AsRef<Path>,
        to: impl AsRef<Path>,
        mut progress: impl FnMut(usize),
    ) -> Result<Vec<String>, Error> {
        let tool = Tool::start(self, FileTool::Pack, from.as_ref()).await?;
        let (to, (ours, theirs)) = (to.as_ref().to_owned(), duplex(BRIDGE_BYTES));
        let unpacked = on_thread(theirs, move |source| sbx_tree::unpack(source, &to, None));
        match tokio::join!(
            pour(tool, InspectWriter::new(ours, |piece| progress(piece.len()))),
            unpacked
        ) {
            (Err(Error::Io(_)) | Ok(_), Err(ours)) => Err(ours.into()),
            (packed, _) => packed,
        }
    }

    /// Writes `dir` as a tar archive. Returns what it left out.
    pub async fn pack(
        self,
        dir: impl AsRef<Path>,
        sink: impl AsyncWrite + Unpin,
    ) -> Result<Vec<String>, Error> {
        pour(Tool::start(self, FileTool::Pack, dir.as_ref()).await?, sink).await
    }

    /// Adds a tar archive to `dir`. Each file is replaced only by a whole one.
    pub async fn unpack(
        self,
        dir: impl AsRef<Path>,
        archive: impl AsyncRead + Unpin,
    ) -> Result<(), Error> {
        let tool = Tool::start(self, FileTool::Unpack, dir.as_ref()).await?;
        let process = tool.process()?;
        tokio::select! {
            biased;
            done = pour(tool, tokio::io::sink()) => done.map(drop),
            Err(error) = process.feed(archive) => Err(error),
        }
    }

    /// About how many bytes the stream of `dir` has.
    pub async fn measure(self, dir: impl AsRef<Path>) -> Result<u64, Error> {
        let mut tool = Tool::start(self, FileTool::Measure, dir.as_ref()).await?;
        from_json(&tool.next_line().await?.unwrap_or_default())
    }
}

pub async fn pour(mut tool: Tool, mut sink: impl AsyncWrite + Unpin) -> Result<Vec<String>, Error> {
    while let Some(piece) = tool.next().await? {
        sink.write_all(&piece).await?;
    }
    sink.flush().await?;
    Ok(tool.notes())
}

async fn on_thread<T: Send + 'static>(
    stream: DuplexStream,
    work: impl FnOnce(&mut SyncIoBridge<DuplexStream>) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(|| work(&mut SyncIoBridge::new(stream))).await?
}
