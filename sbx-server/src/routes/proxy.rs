//! The port proxy. Each request comes through the router, so each is authorised.

use std::fmt::Display;
use std::num::NonZeroU16;

use http::{HeaderValue, Request, StatusCode, header};
use sbx_io::Body;
use sbx_protocol::TOKEN_HEADER;
use sbx_protocol::capability::Access;
use sbx_protocol::json::Invalid;

use super::Reply;
use super::sandbox::{Visit, lease};
use crate::error::ApiError;
use crate::life::Work;

pub async fn forward(
    Visit { server, sandbox, pass }: &Visit<'_>,
    port: &str,
    path: &[&str],
    mut request: Request<Body>,
) -> Reply {
    let not_a_port = |_| ApiError::not_found(format!("{port:?} is not a port from 1 to 65535"));
    let port: NonZeroU16 = port.parse().map_err(not_a_port)?;
    pass.require(Access::Http(port))?;
    let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    let target = format!("/{}{query}", path.join("/"));
    let target = target.parse().map_err(|error| Invalid::field("path", error))?;
    request.headers_mut().remove(TOKEN_HEADER);
    request.headers_mut().remove(header::AUTHORIZATION);
    request.headers_mut().entry(header::HOST).or_insert(HeaderValue::from_static("localhost"));
    let unanswered = |error: &dyn Display| {
        ApiError::new(StatusCode::BAD_GATEWAY, format!("port {port} did not answer: {error}"))
    };
    drop(sandbox.life.enter(Work::Run).await?);
    // No connection is reused, so every request's peer is checked.
    let stream = sandbox.cell.dial("", port.get()).await.map_err(|error| unanswered(&error))?;
    server.authority.check_again(pass, sandbox)?;
    let send = |request| sbx_io::send_once(stream, request);
    sbx_io::forward(send, request, target, lease(sandbox, pass))
        .await
        .map_err(|error| unanswered(&error))
}
