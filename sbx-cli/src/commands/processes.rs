//! `spawn`, `process ls` and `process kill`.

use sbx_client::{ProcessId, SandboxId};
use serde_json::json;

use super::Context;
use crate::args::CommandArgs;
use crate::error::Error;
use crate::report::Record;
use crate::values::SandboxName;

fn record(sandbox: &SandboxId, id: ProcessId, pid: u32) -> Record {
    vec![("id", json!(id)), ("sandbox", json!(sandbox.to_string())), ("pid", json!(pid))]
}

pub async fn spawn(
    context: &Context,
    sandbox: &SandboxName,
    command: CommandArgs,
) -> Result<(), Error> {
    let id = &sandbox.id;
    let started = context.sandbox(sandbox).await?.spawn(command.into()).await?;
    let sentence = format_args!("Started {} (pid {})", started.id, started.pid);
    Ok(context.format.result(record(id, started.id, started.pid), sentence)?)
}

pub async fn list(context: &Context, sandbox: &SandboxName) -> Result<(), Error> {
    let rows = context.sandbox(sandbox).await?.processes().await?.into_iter().map(|process| {
        let status = match (process.running, process.exit_code) {
            (true, _) => "running".into(),
            (false, Some(code)) => format!("exited ({code})"),
            (false, None) => {
                process.exceeded.map_or("killed".into(), |cause| format!("killed: {cause}"))
            }
        };
        [json!(process.id), json!(process.pid), json!(status), json!(process.cmd.to_string())]
    });
    Ok(context.format.table(["id", "pid", "status", "cmd"], rows.collect())?)
}

pub async fn kill(context: &Context, sandbox: &SandboxName, name: &str) -> Result<(), Error> {
    let (id, sandbox) = (&sandbox.id, context.sandbox(sandbox).await?);
    let not_running = || Error::Refused(format!("sandbox {id} has no running process {name}"));
    let mut running = sandbox.processes().await?.into_iter().filter(|process| process.running);
    let named =
        running.find(|process| name.parse() == Ok(process.id) || name.parse() == Ok(process.pid));
    let process = named.ok_or_else(not_running)?;
    if !sandbox.process(process.id).kill().await? {
        return Err(not_running());
    }
    Ok(context
        .format
        .result(record(id, process.id, process.pid), format_args!("Killed {}", process.id))?)
}
