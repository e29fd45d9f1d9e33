use std::io;
use std::net::SocketAddr;

use async_trait::async_trait;
use rustix::process::{Resource, Rlimit};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket};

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
impl Listener for TcpListener {
    async fn accept(&self) -> io::Result<Stream> {
        let (stream, _) = Self::accept(self).await?;
        // Each event is flushed as it happens.
        stream.set_nodelay(true)?;
        Ok(Box::new(stream))
    }
}

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(address.port() != 0)?;
    socket.bind(address)?;
    // A burst of creates overflows the default of 128, and a dropped SYN waits a second.
    socket.listen(4096)
}

/// Raises the limit on open files as far as it goes, and returns what it was.
pub fn raise_open_files() -> io::Result<Option<u64>> {
    let limit = rustix::process::getrlimit(Resource::Nofile);
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    Ok(limit.current)
}
