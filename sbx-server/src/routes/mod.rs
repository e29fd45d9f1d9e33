//! Routing and authorisation. The credential is checked before the route is looked up.

mod commands;
mod files;
mod lifecycle;
mod pool;
mod proxy;
mod sandbox;
mod streams;
mod writes;

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode};
use sbx_io::{Body, body, lock, planted};
use sbx_protocol::health::{Details, Health, ServerMode, feature};
use sbx_protocol::job_settings::var;

use sbx_protocol::query::Query;
use sbx_protocol::{PROTOCOL, TOKEN_HEADER, headers, json, limits};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::sandbox::Visit;
use crate::authority::{Pass, is_capability};
use crate::error::ApiError;
use crate::server::{Role, Server};

type Reply = Result<Response<Body>, ApiError>;

pub async fn handle(server: Arc<Server>, request: Request<Body>) -> Response<Body> {
    route(&server, request).await.unwrap_or_else(ApiError::into_response)
}

async fn route(server: &Server, request: Request<Body>) -> Reply {
    check_addressee(server, request.headers())?;
    let uri = request.uri().clone();
    let segments: Vec<&str> = uri.path().split('/').skip(1).collect();
    let token = request.headers().get(TOKEN_HEADER).map_or(&[][..], |value| value.as_bytes());
    let has_job_token = server.config.token.matches(token);
    match (&server.role, segments.as_slice()) {
        (_, ["health"]) if request.method() == Method::GET => ok(&health(server, has_job_token)),
        (Role::Host(host), ["v1", "sandboxes", id, rest @ ..]) if rest != ["token"] => {
            let (sandbox, pass) =
                host.admit(&id.parse().map_err(|_| ApiError::forbidden())?, token)?;
            sandbox::route(Visit { server, sandbox, pass }, rest, request).await
        }
        (Role::Dedicated(sandbox), ["v1", rest @ ..])
            if rest != ["keys"] && (has_job_token || is_capability(token)) =>
        {
            let pass =
                if has_job_token { Pass(None) } else { server.authority.admit(token, sandbox)? };
            sandbox::route(Visit { server, sandbox: sandbox.clone(), pass }, rest, request).await
        }
        _ if !has_job_token => Err(ApiError::forbidden()),
        (_, ["v1", "keys"]) if request.method() == Method::PUT => {
            rotate(server, &Query::parse(uri.query()))
        }
        (Role::Host(host), ["v1", rest @ ..]) => pool::route(server, host, rest, request).await,
        _ => Err(no_route(&request)),
    }
}

/// A request for another job, or for an earlier run of this server, must have no effect. It must
/// not get a 403 either, from which its sender would conclude that its sandbox is gone.
fn check_addressee(server: &Server, headers: &HeaderMap) -> Result<(), ApiError> {
    let differs = |name, ours: &str| headers.get(name).is_some_and(|meant| meant != ours);
    let job = server.config.job_env.get(var::JOB_ID).filter(|_| !planted("addressee-unchecked"));
    if job.is_some_and(|job| differs(headers::JOB, job)) {
        return Err(ApiError::new(
            StatusCode::MISDIRECTED_REQUEST,
            "the request was meant for another job",
        ));
    }
    if differs(headers::BOOT, server.authority.boot.as_str()) && !planted("restart-unnoticed") {
        return Err(ApiError::new(StatusCode::PRECONDITION_FAILED, "the server has restarted"));
    }
    Ok(())
}

fn rotate(server: &Server, query: &Query) -> Reply {
    let new = query.get("add", "EPOCH=KEY pairs")?.unwrap_or_default();
    let mut keys = lock(&server.authority.keys);
    keys.rotate(&new, query.get("from", "an epoch")?.unwrap_or(0));
    ok(&*keys)
}

fn health(server: &Server, has_job_token: bool) -> Health {
    let (mode, sandboxes, room, network) = match &server.role {
        Role::Dedicated(sandbox) => (ServerMode::Dedicated, 0, None, sandbox.policy()),
        Role::Host(host) => (ServerMode::Host, host.len(), Some(host.room()), None),
    };
    let details = has_job_token.then(|| Details {
        version: env!("CARGO_PKG_VERSION").into(),
        uptime_ms: u64::try_from(server.booted.elapsed().as_millis()).unwrap_or(u64::MAX),
        sandboxes,
        mode,
        auth: "required".into(),
        landlock: server.seams.machine.landlock(),
        network,
        features: feature::ALL.iter().map(ToString::to_string).collect(),
        boot: Some(server.authority.boot.clone()),
        route: if let Role::Dedicated(sandbox) = &server.role {
            server.authority.route(sandbox)
        } else {
            None
        },
        keys: lock(&server.authority.keys).clone(),
        room,
    });
    Health { status: "ok".into(), protocol: PROTOCOL, details }
}

fn no_route(request: &Request<Body>) -> ApiError {
    ApiError::not_found(format!("no route {} {}", request.method(), request.uri().path()))
}

fn ok(value: &impl Serialize) -> Reply {
    Ok(body::json_response(StatusCode::OK, json::to_vec(value)))
}

fn replayed(mut response: Response<Body>) -> Response<Body> {
    response.headers_mut().insert(headers::REPLAYED, HeaderValue::from_static("true"));
    response
}

/// Also returns the bytes. An empty body counts as an empty object.
async fn read_json<T: DeserializeOwned>(body: Body, limit: usize) -> Result<(T, Bytes), ApiError> {
    let bytes = body::collect(body, limit, limits::BODY_STALL).await?;
    Ok((json::parse_object(if bytes.is_empty() { b"{}" } else { &bytes })?, bytes))
}
