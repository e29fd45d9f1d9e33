//! The routes that start, feed, signal and kill commands.

use std::sync::Arc;

use http::StatusCode;
use sbx_io::{Body, body};
use sbx_protocol::exec::{ExecRequest, Killed, Signalled, Started, StdinState};
use sbx_protocol::ids::ProcessId;
use sbx_protocol::json::Invalid;
use sbx_protocol::limits;
use sbx_protocol::query::Query;

use super::{Reply, ok, read_json};
use crate::commands;
use crate::error::ApiError;
use crate::output::EventSink;
use crate::sandbox::Sandbox;

async fn read_request(body: Body) -> Result<ExecRequest, ApiError> {
    let request: ExecRequest = read_json(body, limits::EXEC_BODY_BYTES).await?;
    request.check()?;
    Ok(request)
}

pub async fn exec(sandbox: &Arc<Sandbox>, body: Body) -> Reply {
    let request = read_request(body).await?;
    if request.background == Some(true) {
        return ok(&Started { cmd: None, ..start_in_background(sandbox, request).await? });
    }
    let (sink, events) = EventSink::new(&request);
    commands::start(sandbox, request, Some(sink)).await?;
    Ok(body::response(StatusCode::OK, "application/x-ndjson", events))
}

pub async fn spawn(sandbox: &Arc<Sandbox>, body: Body) -> Reply {
    ok(&start_in_background(sandbox, read_request(body).await?).await?)
}

async fn start_in_background(
    sandbox: &Arc<Sandbox>,
    request: ExecRequest,
) -> Result<Started, ApiError> {
    let command = commands::start(sandbox, request, None).await?;
    let (cmd, tag) = (Some(command.cmd.clone()), command.tag.clone());
    Ok(Started { id: command.id, pid: command.pid, cmd, tag })
}

pub async fn kill(sandbox: &Sandbox, id: ProcessId) -> Reply {
    ok(&Killed { id, killed: commands::kill(sandbox, id).await? })
}

pub async fn signal(sandbox: &Sandbox, id: ProcessId, query: Query) -> Reply {
    const EXPECTED: &str = "a number from 1 to 31";
    let signal = query.get("signal", EXPECTED)?.filter(|signal| (1..=31).contains(signal));
    let signal = signal.ok_or_else(|| Invalid::field("signal", format!("expected {EXPECTED}")))?;
    let signalled = sandbox.commands.get(id).is_some_and(|command| command.is_running());
    if signalled {
        sandbox.cell.signal(id, signal).await;
    }
    ok(&Signalled { id, signalled })
}

pub async fn stdin(sandbox: &Sandbox, id: ProcessId, query: Query, body: Body) -> Reply {
    let close = query.flag("close")?.unwrap_or(false);
    let bytes = body::collect(body, limits::STDIN_PIECE_BYTES, limits::BODY_STALL).await?;
    let open = match sandbox.commands.get(id) {
        Some(command) => command.write_stdin(&bytes, close).await,
        None => false,
    };
    ok(&StdinState { id, open })
}
