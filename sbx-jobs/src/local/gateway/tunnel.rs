//! The way to other hosts: the one that the caller's traffic took before it came to us.

use std::io;
use std::time::Duration;

use http::Uri;
use http::uri::Authority;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use sbx_protocol::json::Invalid;
use sbx_protocol::local::GatewayRequest;
use tokio::net::TcpStream;
use tower_service::Service;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Route(Matcher);

impl Route {
    pub fn new(GatewayRequest { https_proxy, no_proxy }: &GatewayRequest) -> Result<Self, Invalid> {
        let through =
            |exceptions: &str| Matcher::builder().https(https_proxy).no(exceptions).build_lossy();
        let proxy = through("").intercept(&Uri::from_static("https://any.invalid"));
        // Going around it might be forbidden. The URL is not shown, as it may hold a password.
        if !https_proxy.is_empty()
            && proxy.is_none_or(|proxy| proxy.uri().scheme_str() != Some("http"))
        {
            return Err(Invalid(
                "your HTTPS_PROXY or ALL_PROXY must be an http:// proxy, or unset".into(),
            ));
        }
        Ok(Self(through(no_proxy)))
    }

    pub async fn dial(&self, target: &Authority) -> io::Result<TcpStream> {
        let failed =
            |error: &(dyn std::error::Error + 'static)| io::Error::other(sbx_io::root_cause(error));
        let target: Uri = format!("https://{target}").parse().map_err(|error| failed(&error))?;
        let mut direct = HttpConnector::new();
        direct.enforce_http(false);
        direct.set_nodelay(true);
        let connected = async {
            let Some(proxy) = self.0.intercept(&target) else {
                return direct.call(target).await.map_err(|error| failed(&error));
            };
            let tunnel = Tunnel::new(proxy.uri().clone(), direct);
            let mut tunnel =
                proxy.basic_auth().cloned().into_iter().fold(tunnel, Tunnel::with_auth);
            tunnel.call(target).await.map_err(|error| failed(&error))
        };
        Ok(tokio::time::timeout(CONNECT_TIMEOUT, connected).await??.into_inner())
    }
}
