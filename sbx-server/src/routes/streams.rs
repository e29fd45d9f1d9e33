//! The routes of a command that has started: its output, its input and its terminal.

use std::time::Duration;

use http::{Response, StatusCode};
use sbx_io::{Body, body};
use sbx_protocol::exec::{Noted, StdinState, TerminalSize};
use sbx_protocol::ids::ProcessId;
use sbx_protocol::json::Invalid;
use sbx_protocol::limits;
use sbx_protocol::query::Query;

use super::files::byte_count;
use super::{Reply, ok};
use crate::commands::{Place, Reader, Role, forfeited};
use crate::sandbox::Sandbox;

pub fn events(body: Body) -> Response<Body> {
    body::response(StatusCode::OK, "application/x-ndjson", body)
}

fn offset(query: &Query) -> Result<u64, Invalid> {
    Ok(byte_count(query, "offset")?.unwrap_or(0))
}

pub fn output(sandbox: &Sandbox, id: ProcessId, query: &Query) -> Reply {
    let role = match (query.flag("resume")?, query.flag("follow")?) {
        (Some(true), _) => Role::Caller,
        (_, Some(true)) => Role::Follower,
        _ => Role::Visitor,
    };
    let log = sandbox.commands.log(id)?;
    if role == Role::Caller && !log.state().is_resumable {
        return Err(Invalid::field(
            "resume",
            "the command was not started in the foreground with it",
        )
        .into());
    }
    Ok(events(Reader::at(log, role, offset(query)?)?.into_body(None)))
}

pub fn acknowledge(sandbox: &Sandbox, id: ProcessId, query: &Query) -> Reply {
    let offset = offset(query)?;
    sandbox
        .commands
        .get(id)
        .inspect(|command| command.log.change(|state| state.acknowledge(offset)));
    ok(&Noted { id })
}

pub fn detach(sandbox: &Sandbox, id: ProcessId) -> Reply {
    sandbox
        .commands
        .get(id)
        .inspect(|command| command.log.change(|state| state.patience = Duration::ZERO));
    ok(&Noted { id })
}

pub fn resize(sandbox: &Sandbox, id: ProcessId, query: &Query) -> Reply {
    let side = |name| {
        query.get(name, "a number up to 65535")?.ok_or_else(|| Invalid::field(name, "is missing"))
    };
    let size = TerminalSize { rows: side("rows")?, cols: side("cols")? };
    sandbox.commands.get(id).map(|command| command.resize(size)).transpose()?;
    ok(&Noted { id })
}

pub async fn stdin(sandbox: &Sandbox, id: ProcessId, query: Query, body: Body) -> Reply {
    let (close, offset) = (query.flag("close")?.unwrap_or(false), offset(&query)?);
    let place = query.get("writer", "a 64-bit number")?.map(|writer| Place { writer, offset });
    // Before the body: a capability was checked against no command that starts later.
    let command = sandbox.commands.get(id);
    let bytes = body::collect(body, limits::STDIN_PIECE_BYTES, limits::BODY_STALL).await?;
    if place.is_some() && sandbox.commands.log(id).is_ok_and(|log| log.state().is_forfeited) {
        return Err(forfeited());
    }
    let Some(command) = command else {
        return ok(&StdinState { id, open: false, offset: None });
    };
    // A writer that can tell how far it came is answered in any case, so that silence means a cut.
    let longest = if place.is_some() { limits::PING_INTERVAL } else { Duration::MAX };
    tokio::time::timeout(longest, command.input.write(place, &bytes, close))
        .await
        .unwrap_or(Ok(()))?;
    let offset = place.map(|place| command.input.taken_from(place.writer));
    ok(&StdinState { id, open: command.input.is_open(), offset })
}
