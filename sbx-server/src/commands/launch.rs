//! From a request to a [`Child`]: a program, a tool on files, or a connection to a port.

use std::io;
use std::path::Path;
use std::sync::Arc;

use futures_util::FutureExt;
use http::StatusCode;
use sbx_protocol::exec::{Builtin, ExecRequest, FileTool};
use sbx_protocol::files::Kind;
use sbx_protocol::ids::ProcessId;
use sbx_protocol::json::Invalid;
use tokio::sync::Notify;

use super::users;
use crate::authority::Pass;
use crate::error::ApiError;
use crate::life::Work;
use crate::paths;
use crate::sandbox::Sandbox;
use crate::seams::{Child, Disk, ExitStatus, SIGKILL, Spawn};

pub async fn launch(
    sandbox: &Sandbox,
    id: ProcessId,
    request: &mut ExecRequest,
    pass: &Pass,
    stop: &Arc<Notify>,
) -> Result<Child, ApiError> {
    let work = match request.builtin() {
        Some(Builtin::Snapshot | Builtin::OnFiles(FileTool::Pack | FileTool::Measure, _)) => {
            Work::Read
        }
        Some(Builtin::OnFiles(FileTool::Unpack, _)) => Work::Unpack,
        _ => Work::Run,
    };
    let _entered = sandbox.life.enter(work).await?;
    check_generation(sandbox, pass)?;
    let mut spawn = Spawn {
        id,
        argv: request.cmd.argv(),
        env: sandbox.env.clone(),
        cwd: request.cwd.take(),
        pipe_input: request.stdin.is_some() || request.open_stdin == Some(true),
        terminal: request.terminal,
        user: None,
        tool: None,
        activation: pass.activation(),
    };
    match request.builtin() {
        Some(Builtin::Connect(port)) => {
            let child = connect(sandbox, port.get(), stop.clone()).await?;
            return check_generation(sandbox, pass).map(|()| child);
        }
        Some(Builtin::Snapshot) => {
            let home = sandbox
                .home
                .as_ref()
                .ok_or_else(|| Invalid::field("builtin", "only a pooled sandbox has a snapshot"))?;
            (spawn.argv, spawn.tool) = (vec![paths::to_text(home)], Some(FileTool::Pack));
            let (hold, child) = (sandbox.life.hold().await?, sandbox.cell.spawn(spawn).await?);
            return Ok(Child { status: Box::pin(child.status.inspect(|_| drop(hold))), ..child });
        }
        Some(Builtin::OnFiles(tool, path)) => {
            let path = paths::resolve(sandbox.home.as_deref(), path)?;
            sandbox.at_path(&path, move |disk, path| prepare(disk, tool, path)).await?;
            (spawn.argv, spawn.tool) = (vec![paths::to_text(path)], Some(tool));
        }
        None => {}
    }
    if let Some(name) = &request.user {
        if sandbox.home.is_some() {
            return Err(Invalid::field("user", "a pooled sandbox has no user but its own").into());
        }
        let (user, variables) = users::find(sandbox, name).await?;
        Arc::make_mut(&mut spawn.env).extend(variables);
        spawn.user = Some(user);
    }
    if !request.env.is_empty() {
        Arc::make_mut(&mut spawn.env).extend(std::mem::take(&mut request.env));
    }
    Ok(sandbox.cell.spawn(spawn).await?)
}

/// It may have had to wait since it was admitted.
fn check_generation(sandbox: &Sandbox, pass: &Pass) -> Result<(), ApiError> {
    let is_ours = pass.generation().is_none_or(|named| named == sandbox.life.generation());
    (is_ours || sbx_io::planted("only-the-sandbox-id-compared"))
        .then_some(())
        .ok_or_else(ApiError::replaced)
}

/// So that a bad path is refused as the file routes would refuse it.
fn prepare(disk: &dyn Disk, tool: FileTool, path: &Path) -> io::Result<()> {
    match tool {
        FileTool::Unpack => disk.check_dir(path).or_else(|error| match error.kind() {
            io::ErrorKind::NotFound => Ok(()),
            _ => Err(error),
        }),
        FileTool::Watch if disk.lstat(path)?.kind == Kind::File => Ok(()),
        _ => disk.check_dir(path),
    }
}

/// It ends when the other side has said everything.
async fn connect(sandbox: &Sandbox, port: u16, stop: Arc<Notify>) -> Result<Child, ApiError> {
    // Not a 502, which a client takes for the Jobs proxy's and repeats.
    let refused =
        |error| ApiError::new(StatusCode::CONFLICT, format!("port {port} did not answer: {error}"));
    let (mut from_port, to_port) =
        tokio::io::split(sandbox.cell.dial("", port).await.map_err(refused)?);
    let (mut relayed, output) = tokio::io::duplex(64 * 1024);
    let status = async move {
        tokio::select! {
            biased;
            () = stop.notified() => ExitStatus::Signal(SIGKILL),
            copied = tokio::io::copy(&mut from_port, &mut relayed) => ExitStatus::Code(copied.is_err().into()),
        }
    };
    Ok(Child {
        pid: 0,
        stdin: Some(Box::new(to_port)),
        output: [Some(Box::new(output)), None],
        terminal: None,
        status: Box::pin(status),
    })
}
