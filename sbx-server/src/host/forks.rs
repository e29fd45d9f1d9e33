//! New sandboxes with a copy of another's files.

use std::io;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use sbx_protocol::exec::FileTool;
use sbx_protocol::ids::MemberId;
use sbx_protocol::job_settings::label;
use sbx_protocol::pool::CreateRequest;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Host, Member, tear_down};
use crate::error::ApiError;
use crate::keys::Ticket;
use crate::life::Work;
use crate::paths;
use crate::sandbox::Sandbox;
use crate::seams::{Child, ExitStatus, InputPipe, OutputPipe, Spawn};

const PIECE_BYTES: usize = 256 * 1024;

impl Host {
    /// As many as there is room for, or on an error none.
    pub async fn fork(
        self: &Arc<Self>,
        parent: &MemberId,
        count: u32,
        ticket: Option<Ticket<Vec<MemberId>>>,
    ) -> Result<Vec<MemberId>, ApiError> {
        let mut options = CreateRequest { count: Some(count), ..self.manifest(parent)?.options };
        options.labels.remove(label::KEY);
        let (host, parent) = (self.clone(), self.get(parent).ok_or_else(ApiError::forbidden)?);
        let task = sbx_io::run_apart(async move {
            let made = async {
                let forks = host.build_all(&options, None).await?;
                match copy_home(&parent, &forks).await {
                    Ok(()) => Ok(host.register(forks)),
                    Err(error) => (tear_down(forks).await, Err(error)).1,
                }
            };
            let made = made.await;
            ticket.inspect(|ticket| ticket.settle(made.clone()));
            made
        });
        task.await.map_err(ApiError::internal)?
    }
}

/// The server only passes bytes on. Both sides are confined, as in any copy.
async fn copy_home(parent: &Sandbox, forks: &[Member]) -> Result<(), ApiError> {
    if forks.is_empty() {
        return Ok(());
    }
    parent.life.enter(Work::Read).await?;
    let (mut sinks, mut ends) = (Vec::new(), Vec::new());
    for fork in forks {
        let (stdin, _, end) = start(&fork.sandbox, FileTool::Unpack).await?;
        sinks.extend(stdin);
        ends.push(end);
    }
    let (_busy, hold) = (parent.activity.busy(), parent.life.hold().await?);
    let (_, source, packed) = start(parent, FileTool::Pack).await?;
    let poured = async move {
        let (mut source, mut piece) =
            (source.ok_or(io::ErrorKind::BrokenPipe)?, Vec::with_capacity(PIECE_BYTES));
        while source.read_buf(&mut piece).await? > 0 {
            for sink in &mut sinks {
                sink.write_all(&piece).await?;
            }
            piece.clear();
        }
        io::Result::Ok(())
    };
    let (poured, packed) = tokio::join!(poured, packed);
    drop(hold);
    let mut unpacked = Ok(());
    for end in ends {
        unpacked = unpacked.and(end.await);
    }
    // The side that failed first has the cause.
    let outcome = if poured.is_ok() { packed.and(unpacked) } else { unpacked.and(packed) };
    outcome.map_err(|cause| {
        ApiError::new(http::StatusCode::CONFLICT, format!("cannot copy the home: {cause}"))
    })
}

type End = BoxFuture<'static, Result<(), String>>;

async fn start(
    sandbox: &Sandbox,
    tool: FileTool,
) -> Result<(Option<InputPipe>, Option<OutputPipe>, End), ApiError> {
    let spawn = Spawn {
        id: sandbox.commands.spare_id(),
        argv: sandbox.home.iter().map(paths::to_text).collect(),
        env: Arc::default(),
        cwd: None,
        pipe_input: tool == FileTool::Unpack,
        terminal: None,
        user: None,
        tool: Some(tool),
        activation: None,
    };
    let Child { stdin, output: [stdout, mut stderr], status, .. } =
        sandbox.cell.spawn(spawn).await?;
    let end = async move {
        let mut said = Vec::new();
        while let Some(stderr) = &mut stderr
            && let Ok(1..) = stderr.read_buf(&mut said).await
        {
            said.drain(..said.len().saturating_sub(8192));
        }
        let cause =
            || String::from_utf8_lossy(&said).lines().last().unwrap_or("it was killed").into();
        (status.await == ExitStatus::Code(0)).then_some(()).ok_or_else(cause)
    };
    Ok((stdin, stdout, Box::pin(end)))
}
