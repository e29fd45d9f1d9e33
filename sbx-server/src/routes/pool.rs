//! Creating and deleting a host's sandboxes, and retiring the host.

use std::sync::Arc;

use http::{Request, StatusCode};
use sbx_io::{Body, body, planted};
use sbx_protocol::ids::MemberId;
use sbx_protocol::json;
use sbx_protocol::limits;
use sbx_protocol::pool::{
    CreateRequest, CreateResponse, DeleteRequest, MemberDeleted, MemberToken, MembersDeleted,
};
use sbx_protocol::query::Query;
use serde::Serialize;

use super::{Reply, ok, read_json, replayed};
use crate::error::ApiError;
use crate::host::Host;
use crate::keys::Claim;

pub async fn create(host: &Arc<Host>, request: Request<Body>) -> Reply {
    let (head, body) = request.into_parts();
    let (request, bytes): (CreateRequest, _) = read_json(body, limits::JSON_BODY_BYTES).await?;
    request.check()?;

    let wanted = request.count.unwrap_or(1);
    let answer = |ids: &[MemberId], has_key: bool| {
        let sandboxes = host.hand_over(ids);
        let rejected = wanted.saturating_sub(u32::try_from(sandboxes.len()).unwrap_or(wanted));
        ok(&CreateResponse { sandboxes, rejected, room: has_key.then(|| host.room()) })
    };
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

pub fn token(host: &Host, id: &str) -> Reply {
    let unknown = || ApiError::not_found(format!("no sandbox {id}"));
    let id = id.parse().map_err(|_| unknown())?;
    let token = host.token(&id).ok_or_else(unknown)?;
    ok(&MemberToken { id, token })
}

pub async fn delete(host: &Host, id: MemberId) -> Reply {
    let error = host.delete(&id).await.pop();
    torn_down(error.is_none(), &MemberDeleted { id, deleted: true, error })
}

pub async fn delete_all(host: &Host) -> Reply {
    let report = host.delete_all().await;
    torn_down(report.errors.is_empty(), &report)
}

pub async fn delete_some(host: &Host, body: Body) -> Reply {
    let (request, _): (DeleteRequest, _) = read_json(body, limits::EXEC_BODY_BYTES).await?;
    let report: MembersDeleted = host.delete_some(&request.sandboxes).await?;
    torn_down(report.errors.is_empty(), &report)
}

pub fn retire(host: &Host, query: &Query) -> Reply {
    let room = host.retire(query.flag("if_empty")?.unwrap_or(false));
    ok(&room.map_err(|error| ApiError::internal(format!("cannot retire: {error}")))?)
}

fn torn_down(fully: bool, report: &impl Serialize) -> Reply {
    let status = if fully { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR };
    Ok(body::json_response(status, json::to_vec(report)))
}
