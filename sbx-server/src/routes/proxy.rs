//! The port proxy. Each request comes through the router, so each is authorised.

use std::num::NonZeroU16;

use http::{HeaderValue, Request, StatusCode, header};
use sbx_io::{Body, SendError};
use sbx_protocol::TOKEN_HEADER;
use sbx_protocol::json::Invalid;

use super::Reply;
use crate::error::ApiError;
use crate::sandbox::Sandbox;

pub async fn forward(
    sandbox: &Sandbox,
    port: &str,
    path: &[&str],
    mut request: Request<Body>,
) -> Reply {
    let not_a_port = |_| ApiError::not_found(format!("{port:?} is not a port from 1 to 65535"));
    let port: NonZeroU16 = port.parse().map_err(not_a_port)?;
    let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    let target = format!("/{}{query}", path.join("/"));
    let target = target.parse().map_err(|error| Invalid::field("path", error))?;
    request.headers_mut().remove(TOKEN_HEADER);
    request.headers_mut().remove(header::AUTHORIZATION);
    request.headers_mut().entry(header::HOST).or_insert(HeaderValue::from_static("localhost"));
    // No connection is reused, so every request's peer is checked.
    let send = async |request| {
        let unreached = |error| SendError { cause: sbx_io::root_cause(&error), unsent: true };
        sbx_io::send_once(sandbox.cell.dial("", port.get()).await.map_err(unreached)?, request)
            .await
    };
    sbx_io::forward(send, request, target, sandbox.activity.busy()).await.map_err(|error| {
        ApiError::new(StatusCode::BAD_GATEWAY, format!("port {port} did not answer: {error}"))
    })
}
