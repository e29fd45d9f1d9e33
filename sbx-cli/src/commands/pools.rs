//! `pool create`, `pool ls` and `pool delete`.

use std::time::Instant;

use sbx_client::{PoolId, PoolInfo, PoolOptions, SandboxPool};
use serde_json::json;

use super::{Context, say_that_no_image_is_pulled};
use crate::args::NewPool;
use crate::error::Error;
use crate::report;

pub async fn connect(context: &Context, id: &PoolId) -> Result<SandboxPool, Error> {
    let client =
        context.backend.connect()?.ok_or_else(|| sbx_client::Error::PoolGone(id.clone()))?;
    Ok(SandboxPool::connect(&client, id).await?)
}

pub async fn create(context: &Context, args: NewPool) -> Result<(), Error> {
    let began = Instant::now();
    say_that_no_image_is_pulled(args.image.as_ref());
    let options = PoolOptions {
        job: args.job.options(args.image),
        per_host: args.per_host,
        max_hosts: args.max_hosts,
    };
    let pool = SandboxPool::create(&context.client()?, options, args.warm).await?;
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
    let pools = match context.backend.connect()? {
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
