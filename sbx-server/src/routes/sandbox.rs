//! The routes of one sandbox, with the access that each needs and the lease that each holds.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use http::{Request, StatusCode};
use sbx_io::{Body, body};
use sbx_protocol::capability::Access;
use sbx_protocol::moves::Phase;
use sbx_protocol::query::Query;

use super::commands::{self, Route};
use super::{Reply, files, lifecycle, no_route, ok, proxy, streams, writes};
use crate::authority::Pass;
use crate::error::ApiError;
use crate::life;
use crate::sandbox::Sandbox;
use crate::server::Server;

/// A request that has been admitted to a sandbox.
pub struct Visit<'a> {
    pub server: &'a Server,
    pub sandbox: Arc<Sandbox>,
    pub pass: Pass,
}

/// Completes when the execution is replaced. Until then, the sandbox is in use.
pub fn lease(sandbox: &Sandbox, pass: &Pass) -> BoxFuture<'static, ()> {
    let (busy, lease) = (sandbox.activity.busy(), sandbox.life.lease(pass));
    Box::pin(async { (lease.await, busy).0 })
}

pub async fn route(visit: Visit<'_>, route: &[&str], request: Request<Body>) -> Reply {
    let Visit { sandbox, pass, .. } = &visit;
    let mut lease = lease(sandbox, pass);
    let access = match (request.method().as_str(), route) {
        // These say for themselves.
        ("POST", ["exec" | "processes"]) | (_, ["proxy", ..]) => None,
        (_, ["processes"]) => Some(Access::Exec),
        (_, ["processes", id, ..]) => {
            sandbox.commands.log(id.parse()?).ok().and_then(|log| log.state().access)
        }
        ("GET", ["files", ..]) => Some(Access::ReadFiles),
        (_, ["files", ..]) => Some(Access::WriteFiles),
        _ => Some(Access::Manage),
    };
    access.into_iter().try_for_each(|access| pass.require(access))?;
    if sandbox.life.phase().0 == Phase::Staged && !matches!(route, ["exec" | "processes", ..]) {
        return Err(life::moving());
    }
    if matches!(route, [] | ["pause" | "resume" | "fork" | "manifest" | "move" | "network"]) {
        return lifecycle::route(&visit, route, request).await;
    }
    let response = tokio::select! {
        biased;
        // Not `RefreshRoute`, which promises that nothing was done.
        () = &mut lease => Err(ApiError::new(StatusCode::GATEWAY_TIMEOUT, "the execution was replaced during the request")),
        response = serve(&visit, route, request) => response,
    };
    Ok(response?.map(|body| body::until(body, lease)))
}

async fn serve(visit: &Visit<'_>, route: &[&str], request: Request<Body>) -> Reply {
    let Visit { sandbox, pass, .. } = visit;
    let (method, query) = (request.method().clone(), Query::parse(request.uri().query()));
    match (method.as_str(), route) {
        ("POST", ["exec"]) => commands::start(sandbox, pass, request, Route::Exec).await,
        ("POST", ["processes"]) => commands::start(sandbox, pass, request, Route::Processes).await,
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
        (_, ["proxy", port, path @ ..]) => proxy::forward(visit, port, path, request).await,
        _ => Err(no_route(&request)),
    }
}
