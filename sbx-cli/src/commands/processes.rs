//! `spawn`, `logs`, `process ls` and `process kill`.

use std::io;

use sbx_client::{LogEvent, ProcessId, ProcessInfo, Sandbox, SandboxId};
use sbx_protocol::event::{ChunkEncoder, Event};
use sbx_protocol::exec::Encoding;
use serde_json::json;

use super::Context;
use super::foreground::{unbuffered, write_output};
use crate::args::CommandArgs;
use crate::error::Error;
use crate::report::{self, Format, Record};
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

/// By its id or its pid, which an earlier one may have had too.
async fn find(sandbox: &Sandbox, name: &str) -> Result<Option<ProcessInfo>, Error> {
    let mut all = sandbox.processes().await?.into_iter();
    Ok(all.rfind(|process| name.parse() == Ok(process.id) || name.parse() == Ok(process.pid)))
}

pub async fn kill(
    context: &Context,
    sandbox: &SandboxName,
    name: &str,
    signal: Option<i32>,
) -> Result<(), Error> {
    let (id, sandbox) = (&sandbox.id, context.sandbox(sandbox).await?);
    let not_running = || Error::Refused(format!("sandbox {id} has no running process {name}"));
    let found =
        find(&sandbox, name).await?.filter(|process| process.running).ok_or_else(not_running)?;
    let process = sandbox.process(found.id);
    let (was_running, done) = match signal {
        Some(signal) => (process.signal(signal).await?, "Signalled"),
        None => (process.kill().await?, "Killed"),
    };
    if !was_running {
        return Err(not_running());
    }
    Ok(context
        .format
        .result(record(id, found.id, found.pid), format_args!("{done} {}", found.id))?)
}

pub async fn logs(
    context: &Context,
    sandbox: &SandboxName,
    name: &str,
    follow: bool,
) -> Result<(), Error> {
    let sandbox = context.sandbox(sandbox).await?;
    let unknown = || Error::Refused(format!("sandbox {} has no process {name}", sandbox.id()));
    let id = match name.parse() {
        Ok(id) => id,
        Err(_) => find(&sandbox, name).await?.ok_or_else(unknown)?.id,
    };
    let mut logs = sandbox.process(id).logs(follow).await?;
    let mut streams = [unbuffered(io::stdout())?, unbuffered(io::stderr())?];
    let mut encoders = [Encoding::Text; 2].map(ChunkEncoder::new);
    let is_json = context.format == Format::Json;
    let print = |event: Event| report::print(json!(event));
    let text_event = |index: usize, chunk| [Event::Stdout, Event::Stderr][index](chunk);
    while let Some(event) = logs.next().await? {
        let (index, bytes) = match event {
            LogEvent::Stdout(bytes) => (0, bytes),
            LogEvent::Stderr(bytes) => (1, bytes),
            LogEvent::Gap(bytes) if is_json => {
                report::print(json!({"event": "gap", "bytes": bytes}))?;
                continue;
            }
            LogEvent::Gap(bytes) => {
                report::note(format_args!("{bytes} bytes of output are no longer kept"));
                continue;
            }
            LogEvent::Exit(exit) if is_json => return Ok(print(Event::Exit(exit))?),
            LogEvent::Exit(_) => break,
        };
        match is_json {
            true => encoders[index]
                .push(&bytes)
                .into_iter()
                .try_for_each(|chunk| print(text_event(index, chunk)))?,
            false => write_output(&mut streams[index], &bytes).await?,
        }
    }
    Ok(())
}
