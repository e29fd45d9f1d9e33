//! The routes that start, feed, signal and kill commands.

use std::sync::Arc;

use http::{Request, StatusCode};
use sbx_io::{Body, body};
use sbx_protocol::exec::{ExecRequest, Killed, Signalled, Started, StdinState};
use sbx_protocol::ids::ProcessId;
use sbx_protocol::json::Invalid;
use sbx_protocol::limits;
use sbx_protocol::query::Query;

use super::{Reply, ok, read_json, replayed};
use crate::commands::{self, Begun};
use crate::error::ApiError;
use crate::keys::Claim;
use crate::output::EventSink;
use crate::replay::Replay;
use crate::sandbox::Sandbox;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Exec,
    Processes,
}

pub async fn start(sandbox: &Arc<Sandbox>, request: Request<Body>, route: Route) -> Reply {
    let (head, body) = request.into_parts();
    let (request, bytes): (ExecRequest, _) = read_json(body, limits::EXEC_BODY_BYTES).await?;
    request.check()?;
    let claim = sandbox.commands.keys.claim(&head.headers, &[&[route as u8], &bytes]).await?;
    if route == Route::Exec && request.background != Some(true) {
        return in_foreground(sandbox, request, claim).await;
    }
    let (cmd, tag) =
        ((route == Route::Processes).then(|| request.cmd.clone()), request.tag.clone());
    let answer = |Begun { id, pid, .. }| ok(&Started { id, pid, cmd, tag });
    match claim {
        Claim::First(ticket) => answer(commands::start(sandbox, request, None, ticket).await?),
        Claim::Repeat(begun) => answer(begun).map(replayed),
    }
}

async fn in_foreground(sandbox: &Arc<Sandbox>, request: ExecRequest, claim: Claim<Begun>) -> Reply {
    let respond = |events| body::response(StatusCode::OK, "application/x-ndjson", events);
    match claim {
        Claim::First(ticket) => {
            // Open input is closed when the first caller goes, so a second would see a wrong run.
            let replay = (ticket.is_some() && request.open_stdin != Some(true)).then(Replay::new);
            let (sink, events) = EventSink::new(&request, replay);
            commands::start(sandbox, request, Some(sink), ticket).await?;
            Ok(respond(events))
        }
        Claim::Repeat(Begun { id, replay, .. }) => {
            let lost = || {
                ApiError::new(
                    StatusCode::GONE,
                    format!("the command was started as {id}, and its output is not kept"),
                )
            };
            let replay = replay.upgrade().filter(|replay| replay.is_whole()).ok_or_else(lost)?;
            Ok(replayed(respond(replay.follow())))
        }
    }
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
