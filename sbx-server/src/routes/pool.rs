//! The routes of a pool's host.

use std::sync::Arc;

use http::{Request, StatusCode};
use sbx_io::{Body, body, planted};
use sbx_protocol::ids::MemberId;
use sbx_protocol::json::{self, Invalid};
use sbx_protocol::limits;
use sbx_protocol::moves::{Decided, Move};
use sbx_protocol::pool::{
    CreateRequest, CreateResponse, DeleteRequest, MemberDeleted, MemberToken, MembersDeleted,
};
use sbx_protocol::query::Query;
use serde::Serialize;

use super::lifecycle::narrow;
use super::{Reply, no_route, ok, read_json, replayed};
use crate::error::ApiError;
use crate::host::Host;
use crate::keys::Claim;
use crate::server::Server;

pub async fn route(
    server: &Server,
    host: &Arc<Host>,
    route: &[&str],
    request: Request<Body>,
) -> Reply {
    let (method, query) = (request.method().clone(), Query::parse(request.uri().query()));
    match (method.as_str(), route) {
        ("POST", ["sandboxes"]) => create(host, request).await,
        ("GET", ["sandboxes"]) => ok(&host.list()),
        ("DELETE", ["sandboxes"]) => delete_all(host).await,
        ("GET", ["sandboxes", id, "token"]) => token(host, id),
        ("POST", ["host", "delete"]) => delete_some(host, request.into_body()).await,
        ("POST", ["host", "retire"]) => retire(host, &query),
        ("GET", ["host", "moves"]) => ok(&host.moves()),
        ("GET", ["host", "sandboxes", id]) => ok(&host.whereabouts(&id.parse()?)),
        ("PUT", ["host", "sandboxes", id, "network"]) => {
            let unknown = || ApiError::not_found(format!("no sandbox {id}"));
            narrow(
                server,
                id.parse().ok().and_then(|id| host.get(&id)).ok_or_else(unknown)?,
                request,
            )
            .await
        }
        ("POST", ["host", "sandboxes", id, step]) => {
            let (id, transfer) = (id.parse()?, transfer(&query)?);
            match *step {
                "inquire" => return ok(&Decided { decision: host.decision(&id, &transfer) }),
                "commit" | "abort" => {
                    return ok(&Decided {
                        decision: host.decide(&id, transfer, *step == "commit").await,
                    });
                }
                "release" => host.release(&transfer),
                "stage" => {
                    let manifest = body::collect(
                        request.into_body(),
                        limits::MANIFEST_BYTES,
                        limits::BODY_STALL,
                    )
                    .await?;
                    let manifest = serde_json::from_slice(&manifest)
                        .map_err(|error| Invalid::field("body", error))?;
                    host.stage(&id, transfer, manifest).await?;
                }
                "activate" | "discard" => {
                    host.resolve_staged(&id, transfer, *step == "activate").await
                }
                _ => return Err(no_route(&request)),
            }
            ok(&host.whereabouts(&id))
        }
        _ => Err(no_route(&request)),
    }
}

pub fn transfer(query: &Query) -> Result<Move, Invalid> {
    query.get("move", "ID.FROM.BOOT.TO")?.ok_or_else(|| Invalid::field("move", "is missing"))
}

/// The stock client, which sends no key, fails on what it does not know.
pub fn made(host: &Host, ids: &[MemberId], wanted: u32, has_key: bool) -> Reply {
    let mut sandboxes = host.hand_over(ids);
    sandboxes.iter_mut().for_each(|new| drop(new.route.take_if(|_| !has_key)));
    let rejected = wanted.saturating_sub(u32::try_from(sandboxes.len()).unwrap_or(wanted));
    ok(&CreateResponse { sandboxes, rejected, room: has_key.then(|| host.room()) })
}

async fn create(host: &Arc<Host>, request: Request<Body>) -> Reply {
    let (head, body) = request.into_parts();
    let (request, bytes): (CreateRequest, _) = read_json(body, limits::JSON_BODY_BYTES).await?;
    request.check()?;

    let wanted = request.count.unwrap_or(1);
    let answer = |ids: &[MemberId], has_key| made(host, ids, wanted, has_key);
    match host.keys.claim(&head.headers, &[&bytes]).await? {
        Claim::Repeat(_) if planted("create-ignores-key") => {
            answer(&host.create(request, None).await?, true)
        }
        Claim::Repeat(ids) => answer(&ids, true).map(replayed),
        Claim::First(ticket) => {
            let has_key = ticket.is_some();
            answer(&host.create(request, ticket).await?, has_key)
        }
    }
}

fn token(host: &Host, id: &str) -> Reply {
    let unknown = || ApiError::not_found(format!("no sandbox {id}"));
    let id = id.parse().map_err(|_| unknown())?;
    let token = host.token(&id).ok_or_else(unknown)?;
    ok(&MemberToken { id, token })
}

pub async fn delete(host: &Host, id: MemberId) -> Reply {
    let error = host.delete(&id).await.pop();
    torn_down(error.is_none(), &MemberDeleted { id, deleted: true, error })
}

async fn delete_all(host: &Host) -> Reply {
    let report = host.delete_all().await;
    torn_down(report.errors.is_empty(), &report)
}

async fn delete_some(host: &Host, body: Body) -> Reply {
    let (request, _): (DeleteRequest, _) = read_json(body, limits::EXEC_BODY_BYTES).await?;
    let report: MembersDeleted = host.delete_some(&request.sandboxes).await?;
    torn_down(report.errors.is_empty(), &report)
}

fn retire(host: &Host, query: &Query) -> Reply {
    let room = host.retire(query.flag("if_empty")?.unwrap_or(false));
    ok(&room.map_err(|error| ApiError::internal(format!("cannot retire: {error}")))?)
}

fn torn_down(fully: bool, report: &impl Serialize) -> Reply {
    let status = if fully { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR };
    Ok(body::json_response(status, json::to_vec(report)))
}
