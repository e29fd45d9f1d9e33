//! `pause`, `resume`, `move`, `fork`, `snapshot`, `restore`, `grant` and `rotate`.

use std::path::Path;

use sbx_client::{Access, Grant, MemberOptions, MoveOptions, PoolId, Sandbox, Snapshot};
use serde_json::json;

use super::{Context, pools};
use crate::args::Lifecycle;
use crate::error::Error;
use crate::report::{self, Format, Record};
use crate::signals::Signals;
use crate::values::SandboxName;

pub async fn perform(context: &Context, action: Lifecycle) -> Result<(), Error> {
    let format = context.format;
    match action {
        Lifecycle::Pause { id } => {
            let sandbox = context.sandbox(&id).await?;
            sandbox.pause().await?;
            format.result(record(&sandbox), format_args!("Paused {}", id.id))?
        }
        Lifecycle::Resume { id } => {
            let sandbox = context.sandbox(&id).await?;
            sandbox.resume().await?;
            format.result(record(&sandbox), format_args!("Resumed {}", id.id))?
        }
        Lifecycle::Move { id, abort: true, .. } => {
            let was_moving = Sandbox::settle_move(&context.client_of(&id).await?, &id.id).await?;
            let sentence = if was_moving { "Settled its move" } else { "It was not being moved" };
            format
                .result(vec![("id", json!(id.id)), ("was_moving", json!(was_moving))], sentence)?
        }
        Lifecycle::Move { id, to, kill, .. } => {
            carry(context, &id, MoveOptions { to, kill_processes: kill }).await?
        }
        Lifecycle::Fork { id, count } => {
            let forks = context.sandbox(&id).await?.fork(count).await?;
            let format = if format == Format::Human { Format::Quiet } else { format };
            format.table(["id"], forks.iter().map(|fork| [json!(fork.id())]).collect())?
        }
        Lifecycle::Snapshot { id, file } => {
            let sandbox = context.sandbox(&id).await?;
            Signals::catch()?.interrupt(async { Ok(sandbox.snapshot(&file).await?) }).await?;
            let record = vec![("file", json!(file.to_string_lossy())), ("id", json!(id.id))];
            format.result(record, format_args!("Saved {} to {}", id.id, file.display()))?
        }
        Lifecycle::Restore { file, pool, env, labels, idle_timeout, max_lifetime, limits } => {
            let (env, labels) = (env.into(), labels.into_iter().collect());
            let idle_timeout = Some(idle_timeout).filter(|timeout| !timeout.is_zero());
            restore(
                context,
                &file,
                &pool,
                MemberOptions { env, labels, idle_timeout, max_lifetime, ..limits.options() },
            )
            .await?
        }
        Lifecycle::Grant { id, access } => grant(context, &id, access).await?,
        Lifecycle::Rotate { id, revoke } => {
            let epoch = context.sandbox(&id).await?.rotate_key(revoke).await?;
            format.result(
                vec![("epoch", json!(epoch))],
                format_args!("The key is now that of epoch {epoch}"),
            )?
        }
    }
    Ok(())
}

fn record(sandbox: &Sandbox) -> Record {
    let (generation, host) =
        sandbox.execution().map(|execution| (execution.generation, execution.job)).unzip();
    vec![("id", json!(sandbox.id())), ("generation", json!(generation)), ("host", json!(host))]
}

async fn carry(context: &Context, name: &SandboxName, options: MoveOptions) -> Result<(), Error> {
    let (sandbox, mut signals) = (context.sandbox(name).await?, Signals::catch()?);
    let moved = signals.interrupt(async { Ok(sandbox.move_to(options).await?) }).await;
    if let Err(Error::Interrupted(_) | Error::Client(sbx_client::Error::OutcomeUnknown(_))) = moved
    {
        let settle =
            async { Ok(Sandbox::settle_move(&context.client_of(name).await?, &name.id).await?) };
        if signals.interrupt(settle).await.is_err() {
            report::note(format_args!("it may stay frozen until `sbx move --abort {}`", name.id));
        }
    }
    Ok(context.format.result(record(&sandbox), format_args!("Moved {} to {}", name.id, moved?))?)
}

async fn restore(
    context: &Context,
    file: &Path,
    pool: &PoolId,
    options: MemberOptions,
) -> Result<(), Error> {
    let snapshot = Snapshot::open(file).await?;
    let unset: Vec<_> = snapshot
        .info
        .variables
        .iter()
        .filter(|name| !options.env.contains_key(*name))
        .cloned()
        .collect();
    let (pool, mut signals) = (pools::connect(context, pool).await?, Signals::catch()?);
    let restored = signals.interrupt(async { Ok(pool.restore(snapshot, options).await?) }).await;
    if let Err(Error::Interrupted(_)) = restored {
        signals.briefly(pool.close()).await;
    }
    let sandbox = restored?;
    if !unset.is_empty() {
        report::note(format_args!(
            "a snapshot has no values of variables; pass -e for {}",
            unset.join(", ")
        ));
    }
    Ok(context.format.result(record(&sandbox), sandbox.id())?)
}

async fn grant(context: &Context, name: &SandboxName, access: Access) -> Result<(), Error> {
    let Grant { url, capability, bearer } = context.sandbox(name).await?.grant(access).await?;
    if context.format != Format::Human {
        let record =
            vec![("capability", json!(capability)), ("url", json!(url)), ("bearer", json!(bearer))];
        return Ok(context.format.result(record, "")?);
    }
    // As `curl -H @FILE` reads them.
    report::note(format_args!("for two minutes, these headers open {url}"));
    bearer.iter().try_for_each(|bearer| {
        report::print(format_args!("Authorization: Bearer {}", bearer.expose()))
    })?;
    Ok(report::print(format_args!("X-Sandbox-Token: {}", capability.expose()))?)
}
