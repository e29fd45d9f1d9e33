//! The seam below which nothing happens but the sending of bytes.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, Response};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use rustls::{ClientConfig, RootCertStore};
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

/// Through the proxies that the environment names, trusting the system's roots or `SSL_CERT_FILE`.
pub fn internet() -> io::Result<reqwest::Client> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    trusting(roots)?.build().map_err(io::Error::other)
}

/// For the local backend: whatever the name, and whatever proxy the environment sets, no request
/// leaves this machine.
pub fn loopback() -> io::Result<reqwest::Client> {
    let client = trusting(RootCertStore::empty())?.no_proxy().dns_resolver(Loopback);
    client.build().map_err(io::Error::other)
}

fn trusting(roots: RootCertStore) -> io::Result<reqwest::ClientBuilder> {
    // Named here, so that the choice of a default provider stays with the application.
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
    let tls = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let tls = tls.with_safe_default_protocol_versions().map_err(io::Error::other)?;
    Ok(reqwest::Client::builder()
        .tls_backend_preconfigured(tls.with_root_certificates(roots).with_no_client_auth())
        .user_agent(concat!("sbx/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(Duration::from_secs(10))
        .pool_idle_timeout(Duration::from_secs(20)))
}

struct Loopback;

impl Resolve for Loopback {
    fn resolve(&self, _: Name) -> Resolving {
        let addresses: Addrs =
            Box::new(std::iter::once(SocketAddr::from((Ipv4Addr::LOCALHOST, 0))));
        Box::pin(std::future::ready(Ok(addresses)))
    }
}
