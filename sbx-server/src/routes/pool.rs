//! Creating and deleting a host's sandboxes.

use std::sync::Arc;

use http::StatusCode;
use sbx_io::{Body, body};
use sbx_protocol::ids::MemberId;
use sbx_protocol::json::{self, Invalid};
use sbx_protocol::limits;
use sbx_protocol::pool::{
    CreateRequest, CreateResponse, MemberDeleted, MemberToken, MembersDeleted, NO_NETWORK_POLICY,
};
use serde::Serialize;

use super::{Reply, ok, read_json};
use crate::error::ApiError;
use crate::host::Host;

pub async fn create(host: &Arc<Host>, body: Body) -> Reply {
    let request: CreateRequest = read_json(body, limits::JSON_BODY_BYTES).await?;
    request.check()?;
    if request.network.is_some() {
        return Err(Invalid::field("network", NO_NETWORK_POLICY).into());
    }
    let wanted = request.count.unwrap_or(1);
    let failed = |error| ApiError::internal(format!("cannot create a sandbox: {error}"));
    let sandboxes = host.create(request).await.map_err(failed)?;
    let rejected = wanted - u32::try_from(sandboxes.len()).unwrap_or(wanted);
    ok(&CreateResponse { sandboxes, rejected })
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
    let (deleted, errors) = host.delete_all().await;
    torn_down(errors.is_empty(), &MembersDeleted { deleted, errors })
}

fn torn_down(fully: bool, report: &impl Serialize) -> Reply {
    let status = if fully { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR };
    Ok(body::json_response(status, json::to_vec(report)))
}
