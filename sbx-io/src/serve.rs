//! The HTTP/1.1 accept loop.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{Body, Listener, Stream, body};

/// How long a peer may go on sending after we have answered and closed our side.
const LINGER: Duration = Duration::from_secs(2);
const BUSY: &[u8] =
    b"HTTP/1.1 503 Service Unavailable\r\ncontent-length: 0\r\nconnection: close\r\n\r\n";

#[derive(Debug, Clone, Copy)]
pub struct ServeLimits {
    /// As many again may be waiting for their 503 to be read; beyond that they are dropped.
    pub connections: usize,
    pub header_bytes: usize,
    /// How long a connection may take to send the head of its next request.
    pub idle: Duration,
}

/// A request's share in its connection's place. An upgraded connection keeps it.
#[derive(Clone)]
pub(crate) struct Slot {
    _permit: Arc<OwnedSemaphorePermit>,
}

/// Serves `handle` until this future is dropped.
pub async fn serve<H, F>(listener: &dyn Listener, limits: ServeLimits, handle: H) -> Infallible
where
    H: Fn(Request<Body>) -> F + Clone + Send + 'static,
    F: Future<Output = Response<Body>> + Send + 'static,
{
    let served = Arc::new(Semaphore::new(limits.connections));
    let refused = Arc::new(Semaphore::new(limits.connections));
    loop {
        let Ok(mut stream) = listener.accept().await else {
            // Out of descriptors, or the peer has already left. Neither lasts.
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        if let Ok(permit) = served.clone().try_acquire_owned() {
            let (slot, handle) = (Slot { _permit: Arc::new(permit) }, handle.clone());
            crate::spawn(serve_one(stream, limits, move |mut request| {
                request.extensions_mut().insert(slot.clone());
                handle(request)
            }));
            // Its request has likely arrived, and an accept that finds nothing is not cheap.
            tokio::task::yield_now().await;
        } else if let Ok(permit) = refused.clone().try_acquire_owned() {
            crate::spawn(async move {
                if stream.write_all(BUSY).await.is_ok() {
                    linger(stream).await;
                }
                drop(permit);
            });
        }
    }
}

pub async fn serve_one<H, F>(stream: Stream, limits: ServeLimits, handle: H)
where
    H: Fn(Request<Body>) -> F,
    F: Future<Output = Response<Body>>,
{
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(limits.idle)
        .max_header_size(limits.header_bytes)
        // The date would come from the system clock, behind the seams' back.
        .auto_date_header(false);
    let service = service_fn(move |request: Request<hyper::body::Incoming>| {
        let response = handle(request.map(body::boxed));
        Box::pin(async { Ok::<_, Infallible>(response.await) })
    });
    let mut connection = http.serve_connection(TokioIo::new(stream), service).with_upgrades();
    // hyper has already answered whatever could be answered.
    let _ = (&mut connection).await;
    if let Some(parts) = connection.into_parts() {
        linger(parts.io.into_inner()).await;
    }
}

/// The connection of a `CONNECT`, once that has been answered with a success.
pub fn take_over(request: &mut Request<Body>) -> impl Future<Output = io::Result<Stream>> + use<> {
    let upgraded = hyper::upgrade::on(request);
    async { Ok(Box::new(TokioIo::new(upgraded.await.map_err(io::Error::other)?)) as Stream) }
}

/// Closing with input unread resets the connection, and the peer may never see our refusal.
async fn linger(mut stream: Stream) {
    let drain = async {
        let _ = stream.shutdown().await;
        let mut unread = Vec::with_capacity(16 * 1024);
        while matches!(stream.read_buf(&mut unread).await, Ok(1..)) {
            unread.clear();
        }
    };
    let _ = tokio::time::timeout(LINGER, drain).await;
}
