//! Routing and authorisation. The credential is checked before the route is looked up.

mod commands;
mod files;
mod pool;
mod proxy;
mod writes;

use std::sync::Arc;

use http::{Method, Request, Response, StatusCode};
use sbx_io::{Body, body};
use sbx_protocol::health::{Details, Health, ServerMode, feature};
use sbx_protocol::query::Query;
use sbx_protocol::{PROTOCOL, TOKEN_HEADER, json, limits};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::activity::Busy;
use crate::error::ApiError;
use crate::host::Host;
use crate::sandbox::Sandbox;
use crate::server::{Role, Server};

type Reply = Result<Response<Body>, ApiError>;

pub async fn handle(server: Arc<Server>, request: Request<Body>) -> Response<Body> {
    route(&server, request).await.unwrap_or_else(ApiError::into_response)
}

async fn route(server: &Server, request: Request<Body>) -> Reply {
    let uri = request.uri().clone();
    let segments: Vec<&str> = uri.path().split('/').skip(1).collect();
    let token = request.headers().get(TOKEN_HEADER).map_or(&[][..], |value| value.as_bytes());
    let has_job_token = server.config.token.matches(token);
    match (&server.role, segments.as_slice()) {
        (_, ["health"]) if request.method() == Method::GET => ok(&health(server, has_job_token)),
        (Role::Host(host), ["v1", "sandboxes", id, rest @ ..]) if rest != ["token"] => {
            let id = id.parse().map_err(|_| ApiError::forbidden())?;
            let (sandbox, busy) = host.open(&id, token).ok_or_else(ApiError::forbidden)?;
            match (request.method().clone(), rest) {
                (Method::DELETE, []) => pool::delete(host, id).await,
                _ => sandbox_route(&sandbox, busy, rest, request).await,
            }
        }
        _ if !has_job_token => Err(ApiError::forbidden()),
        (Role::Host(host), ["v1", "sandboxes", rest @ ..]) => host_route(host, rest, request).await,
        (Role::Dedicated(sandbox), ["v1", rest @ ..]) => {
            sandbox_route(sandbox, sandbox.activity.busy(), rest, request).await
        }
        _ => Err(no_route(&request)),
    }
}

async fn host_route(host: &Arc<Host>, route: &[&str], request: Request<Body>) -> Reply {
    match (request.method().clone(), route) {
        (Method::POST, []) => pool::create(host, request.into_body()).await,
        (Method::GET, []) => ok(&host.list()),
        (Method::DELETE, []) => pool::delete_all(host).await,
        (Method::GET, [id, "token"]) => pool::token(host, id),
        _ => Err(no_route(&request)),
    }
}

async fn sandbox_route(
    sandbox: &Arc<Sandbox>,
    busy: Busy,
    route: &[&str],
    request: Request<Body>,
) -> Reply {
    let (method, query) = (request.method().clone(), Query::parse(request.uri().query()));
    let response = match (method.as_str(), route) {
        ("POST", ["exec"]) => commands::exec(sandbox, request.into_body()).await,
        ("POST", ["processes"]) => commands::spawn(sandbox, request.into_body()).await,
        ("GET", ["processes"]) => ok(&sandbox.commands.list()),
        ("DELETE", ["processes", id]) => commands::kill(sandbox, id.parse()?).await,
        ("POST", ["processes", id, "signal"]) => {
            commands::signal(sandbox, id.parse()?, query).await
        }
        ("POST", ["processes", id, "stdin"]) => {
            commands::stdin(sandbox, id.parse()?, query, request.into_body()).await
        }
        ("GET", ["files", "read"]) => files::read(sandbox, query).await,
        ("GET", ["files", "list"]) => files::list(sandbox, query).await,
        ("GET", ["files", "stat"]) => files::stat(sandbox, query).await,
        ("DELETE", ["files", "delete"]) => files::delete(sandbox, query).await,
        ("POST", ["files", "mkdir"]) => files::mkdir(sandbox, query).await,
        ("PUT", ["files", "write"]) => writes::write(sandbox, query, request.into_body()).await,
        ("POST", ["files", "uploads"]) => writes::begin_upload(sandbox, query).await,
        ("PUT", ["files", "uploads", id]) => {
            writes::upload_piece(sandbox, id.parse()?, query, request.into_body()).await
        }
        ("POST", ["files", "uploads", id]) => writes::end_upload(sandbox, id.parse()?, true).await,
        ("DELETE", ["files", "uploads", id]) => {
            writes::end_upload(sandbox, id.parse()?, false).await
        }
        (_, ["proxy", port, path @ ..]) => proxy::forward(sandbox, port, path, request).await,
        _ => Err(no_route(&request)),
    };
    // A sandbox is in use for as long as a response is still being sent.
    Ok(response?.map(|body| body::holding(body, busy)))
}

fn health(server: &Server, has_job_token: bool) -> Health {
    let (mode, sandboxes) = match &server.role {
        Role::Dedicated(_) => (ServerMode::Dedicated, 0),
        Role::Host(host) => (ServerMode::Host, host.len()),
    };
    let details = has_job_token.then(|| Details {
        version: env!("CARGO_PKG_VERSION").into(),
        uptime_ms: u64::try_from(server.booted.elapsed().as_millis()).unwrap_or(u64::MAX),
        sandboxes,
        mode,
        auth: "required".into(),
        landlock: server.seams.machine.landlock(),
        network: None,
        features: feature::ALL.iter().map(ToString::to_string).collect(),
    });
    Health { status: "ok".into(), protocol: PROTOCOL, details }
}

fn no_route(request: &Request<Body>) -> ApiError {
    ApiError::not_found(format!("no route {} {}", request.method(), request.uri().path()))
}

fn ok(value: &impl Serialize) -> Reply {
    Ok(body::json_response(StatusCode::OK, json::to_vec(value)))
}

/// An empty body counts as an empty object.
async fn read_json<T: DeserializeOwned>(body: Body, limit: usize) -> Result<T, ApiError> {
    let bytes = body::collect(body, limit, limits::BODY_STALL).await?;
    Ok(json::parse_object(if bytes.is_empty() { b"{}" } else { &bytes })?)
}
