//! An HTTP/1.1 client over any [`Dial`].

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{Request, Response, Uri};
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};

use crate::{Body, Dial, Stream, body};

/// Shorter than any server of ours waits, so that it is never the server that closes first.
const IDLE: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct SendError {
    pub cause: String,
    /// No connection was made, so the peer cannot have seen the request.
    pub unsent: bool,
}

#[derive(Clone)]
pub struct HttpClient(Client<Connector, Body>);

impl HttpClient {
    /// Keeps up to `idle_connections` a host for reuse.
    pub fn new(dial: Arc<dyn Dial>, idle_connections: usize) -> Self {
        let mut client = Client::builder(TokioExecutor::new());
        client.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE);
        Self(client.pool_max_idle_per_host(idle_connections).build(Connector(dial)))
    }

    pub async fn send(&self, request: Request<Body>) -> Result<Response<Body>, SendError> {
        match self.0.request(request).await {
            Ok(response) => Ok(response.map(body::boxed)),
            Err(error) => {
                Err(SendError { cause: crate::root_cause(&error), unsent: error.is_connect() })
            }
        }
    }
}

/// On a connection of its own. The request must name only a path, and have its `Host`.
pub async fn send_once(
    stream: Stream,
    request: Request<Body>,
) -> Result<Response<Body>, SendError> {
    let failed =
        |error: hyper::Error| SendError { cause: crate::root_cause(&error), unsent: false };
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(failed)?;
    crate::spawn(async { drop(connection.with_upgrades().await) });
    Ok(sender.send_request(request).await.map_err(failed)?.map(body::boxed))
}

#[derive(Clone)]
struct Connector(Arc<dyn Dial>);

impl tower_service::Service<Uri> for Connector {
    type Response = Dialled;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Dialled>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let dial = self.0.clone();
        Box::pin(async move {
            let stream = dial.dial(uri.host().unwrap_or_default(), uri.port_u16().unwrap_or(80));
            Ok(Dialled(TokioIo::new(stream.await?)))
        })
    }
}

struct Dialled(TokioIo<Stream>);

impl Connection for Dialled {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl Read for Dialled {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl Write for Dialled {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
