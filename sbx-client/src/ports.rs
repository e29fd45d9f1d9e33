//! Plain connections to a sandbox's ports.

use std::num::NonZeroU16;

use sbx_protocol::exec::Builtin;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use crate::{Command, Error, OutputEvent, Sandbox};

impl Sandbox {
    /// Joins `stream` to a new connection to the sandbox's `port`, until the sandbox closes that.
    /// Any protocol passes, and a cut on the way loses nothing.
    pub async fn forward(
        &self,
        port: NonZeroU16,
        stream: impl AsyncRead + AsyncWrite,
    ) -> Result<(), Error> {
        let mut execution =
            self.start(Command::builtin(Builtin::Connect(port)).open_stdin()).await?;
        let (process, (source, mut sink)) = (execution.process()?, tokio::io::split(stream));
        let receive = async {
            loop {
                match execution.next().await? {
                    OutputEvent::Stdout(bytes) => sink.write_all(&bytes).await?,
                    OutputEvent::Stderr(_) => {}
                    OutputEvent::Exit(exit) if exit.success() => {
                        return Ok(sink.shutdown().await?);
                    }
                    OutputEvent::Exit(_) => {
                        return Err(
                            std::io::Error::from(std::io::ErrorKind::ConnectionReset).into()
                        );
                    }
                }
            }
        };
        tokio::select! {
            biased;
            received = receive => received,
            Err(error) = process.feed(source) => Err(error),
        }
    }
}
