//! The seam below which nothing happens but the sending of bytes.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, Response};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use sbx_io::{Body, HttpClient, SendError, body};

#[async_trait]
pub trait Transport: Send + Sync {
    /// Follows no redirect and repeats nothing that may have been received.
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Body>, SendError>;
}

#[async_trait]
impl Transport for HttpClient {
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Body>, SendError> {
        Self::send(self, request.map(body::full)).await
    }
}

#[async_trait]
impl Transport for reqwest::Client {
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Body>, SendError> {
        let failed = |error: reqwest::Error| SendError {
            cause: sbx_io::root_cause(&error),
            unsent: error.is_connect() || error.is_builder(),
        };
        let response = self.execute(request.try_into().map_err(failed)?).await.map_err(failed)?;
        Ok(Response::from(response).map(body::boxed))
    }
}

/// For the local backend: whatever the name, and whatever proxy the environment sets, no request
/// leaves this machine.
pub fn loopback() -> reqwest::Result<reqwest::Client> {
    reqwest::Client::builder()
        .no_proxy()
        .dns_resolver(Loopback)
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(Duration::from_secs(10))
        .pool_idle_timeout(Duration::from_secs(20))
        .build()
}

struct Loopback;

impl Resolve for Loopback {
    fn resolve(&self, _: Name) -> Resolving {
        let addresses: Addrs =
            Box::new(std::iter::once(SocketAddr::from((Ipv4Addr::LOCALHOST, 0))));
        Box::pin(std::future::ready(Ok(addresses)))
    }
}
