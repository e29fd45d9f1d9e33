//! The routes that start, signal and kill commands.

use std::sync::Arc;

use http::{HeaderMap, Request};
use sbx_io::Body;
use sbx_protocol::exec::{ExecRequest, Killed, Signalled, Started};
use sbx_protocol::ids::ProcessId;
use sbx_protocol::json::Invalid;
use sbx_protocol::limits;
use sbx_protocol::query::Query;

use super::streams::events;
use super::{Reply, ok, read_json, replayed};
use crate::authority::Pass;
use crate::commands::{self, Begun, Log, Reader};
use crate::keys::Claim;
use crate::life::Work;
use crate::sandbox::Sandbox;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Exec,
    Processes,
    Signal,
}

pub async fn start(
    sandbox: &Arc<Sandbox>,
    pass: &Pass,
    request: Request<Body>,
    route: Route,
) -> Reply {
    let (head, body) = request.into_parts();
    let (request, bytes): (ExecRequest, _) = read_json(body, limits::EXEC_BODY_BYTES).await?;
    pass.require(request.access())?;
    request.check()?;
    let claim = sandbox.commands.keys.claim(&head.headers, &[&[route as u8], &bytes]).await?;
    let (log, is_repeat) = (Log::new(&request), matches!(claim, Claim::Repeat(_)));
    let reader = match &claim {
        _ if route != Route::Exec || request.background == Some(true) => None,
        Claim::First(_) => Some(Reader::of_start(log.clone(), &request)?),
        Claim::Repeat(begun) => Some(Reader::of_start(sandbox.commands.log(begun.id)?, &request)?),
    };
    let (cmd, tag) =
        ((route == Route::Processes).then(|| request.cmd.clone()), request.tag.clone());
    let Begun { id, pid } = match claim {
        Claim::First(ticket) => {
            commands::start(sandbox, request, log, pass.clone(), ticket).await?
        }
        Claim::Repeat(begun) => begun,
    };
    let response = match reader {
        Some(reader) => events(reader.into_body(Some((id, pid)))),
        None => ok(&Started { id, pid, cmd, tag })?,
    };
    Ok(if is_repeat { replayed(response) } else { response })
}

pub async fn kill(sandbox: &Sandbox, id: ProcessId) -> Reply {
    ok(&Killed { id, killed: commands::kill(sandbox, id).await? })
}

pub async fn signal(sandbox: &Sandbox, id: ProcessId, query: Query, headers: &HeaderMap) -> Reply {
    const EXPECTED: &str = "a number from 1 to 31";
    let signal = query.get::<u8>("signal", EXPECTED)?.filter(|signal| (1..=31).contains(signal));
    let signal = signal.ok_or_else(|| Invalid::field("signal", format!("expected {EXPECTED}")))?;
    let Some(command) = sandbox.commands.get(id).filter(|command| command.is_running()) else {
        return ok(&Signalled { id, signalled: false });
    };
    let request: [&[u8]; 2] = [&[Route::Signal as u8, signal], &id.0.to_be_bytes()];
    if let Claim::First(ticket) = sandbox.commands.keys.claim(headers, &request).await? {
        // A SIGCONT would undo a freeze.
        let _entered = sandbox.life.enter(Work::Run).await?;
        sandbox.cell.signal(id, signal.into()).await;
        ticket.inspect(|ticket| ticket.settle(Ok(Begun { id, pid: command.pid })));
    }
    ok(&Signalled { id, signalled: true })
}
