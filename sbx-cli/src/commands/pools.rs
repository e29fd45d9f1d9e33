//! `pool create`, `pool ls`, `pool drain` and `pool delete`.

use std::time::Instant;

use sbx_client::Error::{OutcomeUnknown, StartFailed};
use sbx_client::{Drained, JobId, PoolId, PoolInfo, PoolOptions, SandboxPool};
use serde_json::json;

use super::Context;
use crate::args::NewPool;
use crate::error::Error;
use crate::report;
use crate::signals::Signals;

pub async fn connect(context: &Context, id: &PoolId) -> Result<SandboxPool, Error> {
    let client =
        context.running_client().await?.ok_or_else(|| sbx_client::Error::PoolGone(id.clone()))?;
    Ok(SandboxPool::connect(&client, id).await?)
}

pub async fn create(context: &Context, args: NewPool) -> Result<(), Error> {
    let began = Instant::now();
    let job = args.job.options(args.image.clone());
    context.check_job(args.image.as_ref(), &job)?;
    let options = PoolOptions { job, per_host: args.per_host, max_hosts: args.max_hosts };
    options.check(args.warm)?;
    let pool = SandboxPool::create(&context.client().await?, options, 0).await?;
    let mut signals = Signals::catch()?;
    let warmed = signals.interrupt(async { Ok(pool.warm(args.warm).await?) }).await;
    // Nobody else knows this pool yet, so its hosts can simply be cancelled.
    if let Err(error) = warmed {
        let may_have_hosts = matches!(
            error,
            Error::Interrupted(_) | Error::Client(StartFailed { .. } | OutcomeUnknown(_))
        );
        if may_have_hosts
            && let Err(error) = signals.interrupt(async { Ok(pool.delete().await?) }).await
        {
            report::note(format_args!("{} may be left until it idles out: {error}", pool.id()));
        }
        return Err(error);
    }
    pool.notice().into_iter().for_each(report::note);
    let PoolInfo { id, options, hosts } = pool.info().await?;
    let record = vec![
        ("id", json!(id)),
        ("image", json!(options.job.image)),
        ("flavor", json!(options.job.flavor)),
        ("host", json!(hosts.first())),
        ("elapsed", json!(began.elapsed().as_secs_f64())),
    ];
    Ok(context.format.result(record, id)?)
}

pub async fn list(context: &Context) -> Result<(), Error> {
    let pools = match context.running_client().await? {
        Some(client) => SandboxPool::list(&client).await?,
        None => Vec::new(),
    };
    let rows = pools.into_iter().map(|PoolInfo { id, options, hosts }| {
        [
            json!(id),
            json!(options.job.image),
            json!(options.job.flavor),
            json!(options.per_host),
            json!(hosts.len()),
        ]
    });
    Ok(context.format.table(["id", "image", "flavor", "per_host", "hosts"], rows.collect())?)
}

pub async fn delete(context: &Context, id: &PoolId, yes: bool) -> Result<(), Error> {
    let pool = connect(context, id).await?;
    // The cache alone does not show that it still runs.
    pool.info().await?;
    context.format.confirm(format_args!("End {id} and all its sandboxes?"), yes)?;
    let hosts = pool.delete().await?;
    let record = vec![("id", json!(id)), ("hosts_terminated", json!(hosts))];
    Ok(context.format.result(record, format_args!("Deleted {id} and its {hosts} host(s)"))?)
}

/// Returns the exit code.
pub async fn drain(context: &Context, host: &JobId, kill: bool) -> Result<u8, Error> {
    let client =
        context.running_client().await?.ok_or_else(|| sbx_client::Error::JobEnded(host.clone()))?;
    let Drained { moved, failed } = SandboxPool::drain(&client, host, kill).await?;
    context
        .format
        .table(["id", "host"], moved.iter().map(|(id, to)| [json!(id), json!(to)]).collect())?;
    failed.iter().for_each(|(id, error)| report::note(format_args!("{id} stays: {error}")));
    Ok((!failed.is_empty()).into())
}
