//! The routes that manage one sandbox.

use std::sync::Arc;

use http::Request;
use sbx_io::Body;
use sbx_protocol::identity::Wakefulness;
use sbx_protocol::json::Invalid;
use sbx_protocol::limits;
use sbx_protocol::network::Narrowing;
use sbx_protocol::query::Query;

use super::sandbox::Visit;
use super::{Reply, no_route, ok, pool, read_json};
use crate::error::ApiError;
use crate::keys::Claim;
use crate::sandbox::Sandbox;
use crate::server::{Role, Server};

pub async fn route(
    Visit { server, sandbox, pass }: &Visit<'_>,
    route: &[&str],
    request: Request<Body>,
) -> Reply {
    let (method, query) = (request.method().clone(), Query::parse(request.uri().query()));
    let pooled = if let Role::Host(host) = &server.role {
        sandbox.id.member.as_ref().map(|id| (host, id))
    } else {
        None
    };
    match (method.as_str(), route, pooled) {
        ("POST", [step @ ("pause" | "resume")], _) => {
            sandbox.life.set_paused(*step == "pause").await?;
            ok(&Wakefulness {
                paused: sandbox.life.is_paused(),
                route: server.authority.route(sandbox),
            })
        }
        // A pooled sandbox's own token may not.
        ("PUT", ["network"], _) if pooled.is_none() || pass.0.is_some() => {
            narrow(server, sandbox.clone(), request).await
        }
        ("DELETE", [], Some((host, id))) => pool::delete(host, id.clone()).await,
        ("GET", ["manifest"], Some((host, id))) if pass.0.is_some() => ok(&host.manifest(id)?),
        ("POST", ["move"], Some((host, id))) if pass.0.is_some() => {
            let transfer = pool::transfer(&query)?;
            ok(&host.begin_move(id, transfer, query.flag("kill")?.unwrap_or(false)).await?)
        }
        ("POST", ["fork"], Some((host, id))) if pass.0.is_some() => {
            let count = query
                .get("count", "a number")?
                .filter(|count| (1..=limits::CAPACITY).contains(count));
            let count = count.ok_or_else(|| {
                Invalid::field("count", format!("expected 1 to {}", limits::CAPACITY))
            })?;
            let (head, _) = request.into_parts();
            let ids = match host
                .keys
                .claim(&head.headers, &[id.as_str().as_bytes(), &count.to_be_bytes()])
                .await?
            {
                Claim::First(ticket) => host.fork(id, count, ticket).await?,
                Claim::Repeat(ids) => ids,
            };
            pool::made(host, &ids, count, true)
        }
        _ => Err(no_route(&request)),
    }
}

pub async fn narrow(server: &Server, sandbox: Arc<Sandbox>, request: Request<Body>) -> Reply {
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
