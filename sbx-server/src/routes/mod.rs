//! Routing and authorisation. The credential is checked before the route is looked up.

mod commands;
mod files;
mod pool;
mod proxy;
mod streams;
mod writes;

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode};
use sbx_io::{Body, body, planted};
use sbx_protocol::health::{Details, Health, ServerMode, feature};
use sbx_protocol::job_settings::var;
use sbx_protocol::network::Narrowing;
use sbx_protocol::query::Query;
use sbx_protocol::{PROTOCOL, TOKEN_HEADER, headers, json, limits};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::commands::Route;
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
    check_addressee(server, request.headers())?;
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
        (Role::Host(host), ["v1", "host", "sandboxes", id, "network"]) => {
            let unknown = || ApiError::not_found(format!("no sandbox {id}"));
            narrow(
                server,
                id.parse().ok().and_then(|id| host.get(&id)).ok_or_else(unknown)?,
                request,
            )
            .await
        }
        (Role::Dedicated(sandbox), ["v1", "network"]) => {
            narrow(server, sandbox.clone(), request).await
        }
        (Role::Host(host), ["v1", rest @ ..]) => host_route(host, rest, request).await,
        (Role::Dedicated(sandbox), ["v1", rest @ ..]) => {
            sandbox_route(sandbox, sandbox.activity.busy(), rest, request).await
        }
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
    if differs(headers::BOOT, server.boot.as_str()) && !planted("restart-unnoticed") {
        return Err(ApiError::new(StatusCode::PRECONDITION_FAILED, "the server has restarted"));
    }
    Ok(())
}

async fn host_route(host: &Arc<Host>, route: &[&str], request: Request<Body>) -> Reply {
    match (request.method().clone(), route) {
        (Method::POST, ["sandboxes"]) => pool::create(host, request).await,
        (Method::GET, ["sandboxes"]) => ok(&host.list()),
        (Method::DELETE, ["sandboxes"]) => pool::delete_all(host).await,
        (Method::GET, ["sandboxes", id, "token"]) => pool::token(host, id),
        (Method::POST, ["host", "delete"]) => pool::delete_some(host, request.into_body()).await,
        (Method::POST, ["host", "retire"]) => {
            pool::retire(host, &Query::parse(request.uri().query()))
        }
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
        ("POST", ["exec"]) => commands::start(sandbox, request, Route::Exec).await,
        ("POST", ["processes"]) => commands::start(sandbox, request, Route::Processes).await,
        ("GET", ["processes"]) => ok(&sandbox.commands.list()),
        ("DELETE", ["processes", id]) => commands::kill(sandbox, id.parse()?).await,
        ("POST", ["processes", id, "signal"]) => {
            commands::signal(sandbox, id.parse()?, query, &request.into_parts().0.headers).await
        }
        ("GET", ["processes", id, "output"]) => streams::output(sandbox, id.parse()?, &query),
        ("POST", ["processes", id, "ack"]) => streams::acknowledge(sandbox, id.parse()?, &query),
        ("POST", ["processes", id, "detach"]) => streams::detach(sandbox, id.parse()?),
        ("POST", ["processes", id, "resize"]) => streams::resize(sandbox, id.parse()?, &query),
        ("POST", ["processes", id, "stdin"]) => {
            streams::stdin(sandbox, id.parse()?, query, request.into_body()).await
        }
        ("GET", ["stats"]) => ok(&sandbox.cell.stats().await.map_err(ApiError::internal)?),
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

async fn narrow(server: &Server, sandbox: Arc<Sandbox>, request: Request<Body>) -> Reply {
    if request.method() != Method::PUT {
        return Err(no_route(&request));
    }
    let (narrowing, _): (Narrowing, _) =
        read_json(request.into_body(), limits::JSON_BODY_BYTES).await?;
    let (machine, policy) = (server.seams.machine.clone(), narrowing.network.clone());
    // In a task of its own, so that a caller who disconnects cannot leave it half done.
    let narrowed = sbx_io::run_apart(async move {
        let _busy = sandbox.activity.busy();
        sandbox.narrow(policy, &*machine).await
    });
    narrowed.await.map_err(ApiError::internal)??;
    ok(&narrowing)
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
        boot: Some(server.boot.clone()),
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
