//! What each command does.

mod context;
mod copy;
mod doctor;
mod foreground;
mod forward;
mod lifecycle;
mod limits;
mod local;
mod map;
mod pools;
mod processes;
mod sandboxes;
mod shell;
mod shell_env;
mod watch;

use std::io::Write;
use std::time::Duration;

use clap::CommandFactory;
use sbx_client::LocalBackend;

use self::context::Context;

use crate::args::{Action, Cli, LocalAction, PoolAction, ProcessAction};
use crate::error::Error;
use crate::report::Format;
use crate::signals::Signals;

/// Returns the exit code.
pub fn dispatch(cli: Cli) -> Result<u8, Error> {
    if let Action::Local(LocalAction::Serve { idle_timeout, proxy_delay }) = cli.action {
        sbx_jobs::local::serve(LocalBackend::from_env()?.home(), idle_timeout, proxy_delay)?;
        return Ok(0);
    }
    let format = match (cli.json, cli.quiet) {
        (true, _) => Format::Json,
        (_, true) => Format::Quiet,
        _ => Format::Human,
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let context = Context {
        backend: cli.backend,
        namespace: cli.namespace.filter(|name| !name.is_empty()),
        format,
    };
    // A read of stdin may never return. A copy that was interrupted has a file to remove.
    let is_copy = matches!(&cli.action, Action::Cp { src, .. } if src != "-");
    let outcome = runtime.block_on(perform(&context, cli.action));
    runtime.shutdown_timeout(Duration::from_secs(is_copy.into()));
    outcome
}

async fn perform(context: &Context, action: Action) -> Result<u8, Error> {
    match action {
        Action::Run { image, sandbox, command } => {
            return sandboxes::run(context, image, sandbox, command).await;
        }
        Action::Exec { id, command } => {
            let sandbox = context.sandbox(&id).await?;
            return foreground::run(
                &sandbox,
                command.command.into(),
                command.no_stdin,
                &mut Signals::catch()?,
                context.format,
            )
            .await;
        }
        Action::Shell { id, setting, argv } => {
            return shell::open(context, &id, setting, argv).await;
        }
        Action::Map(args) => return map::map(context, args).await,
        Action::Doctor => return doctor::examine(context).await,
        Action::Completions { shell } => {
            // Into memory first: the generator panics on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "sbx", &mut script);
            std::io::stdout().write_all(&script)?;
        }
        Action::Create { image, sandbox, env, key } => {
            sandboxes::create(context, image, sandbox, env, key).await?
        }
        Action::Ls { labels } => sandboxes::list(context, &labels).await?,
        Action::Kill { all: true, yes, .. } => sandboxes::kill_all(context, yes).await?,
        Action::Kill { ids, .. } => sandboxes::kill(context, &ids).await?,
        Action::Lifecycle(action) => lifecycle::perform(context, action).await?,
        Action::Pool(PoolAction::Drain { host, kill }) => {
            return pools::drain(context, &host, kill).await;
        }
        Action::Stats { id } => limits::stats(context, &id).await?,
        Action::Network { id, policy } => limits::narrow(context, &id, policy).await?,
        Action::Cp { src, dst } => copy::copy(context, &src, &dst).await?,
        Action::Spawn { id, command } => processes::spawn(context, &id, command).await?,
        Action::Process(ProcessAction::Ls { id }) => processes::list(context, &id).await?,
        Action::Process(ProcessAction::Kill { id, process, signal }) => {
            processes::kill(context, &id, &process, signal).await?
        }
        Action::Logs { id, process, follow } => {
            processes::logs(context, &id, &process, follow).await?
        }
        Action::Watch { id, path } => watch::watch(context, &id, &path).await?,
        Action::Forward { id, port, local_port } => {
            forward::forward(context, &id, port, local_port).await?
        }
        Action::Pool(PoolAction::Create(pool)) => pools::create(context, pool).await?,
        Action::Pool(PoolAction::Ls) => pools::list(context).await?,
        Action::Pool(PoolAction::Delete { pool, yes }) => {
            pools::delete(context, &pool, yes).await?
        }
        Action::Local(LocalAction::Env { unset }) => local::env(context.format, unset).await?,
        Action::Local(_) => local::stop(context.format).await?,
    }
    Ok(0)
}
