use std::io;

use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncWrite};

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// One connection.
pub type Stream = Box<dyn Duplex>;

#[async_trait]
pub trait Listener: Send + Sync {
    async fn accept(&self) -> io::Result<Stream>;
}

#[async_trait]
pub trait Dial: Send + Sync {
    async fn dial(&self, host: &str, port: u16) -> io::Result<Stream>;
}

#[async_trait]
impl Listener for tokio::net::TcpListener {
    async fn accept(&self) -> io::Result<Stream> {
        let (stream, _) = Self::accept(self).await?;
        // Each event is flushed as it happens.
        stream.set_nodelay(true)?;
        Ok(Box::new(stream))
    }
}
