//! `run`, `create`, `ls` and `kill`.

use std::io::{self, IsTerminal};
use std::time::Instant;

use futures_util::future::join_all;
use sbx_client::{Env, MemberOptions, Sandbox, SandboxId, SandboxOptions, SandboxPool};
use sbx_protocol::pool::NO_NETWORK_POLICY;
use serde_json::json;

use super::{Context, foreground, pools, say_that_no_image_is_pulled};
use crate::args::{Foreground, NewSandbox};
use crate::error::Error;
use crate::report;
use crate::signals::Signals;

async fn make(
    context: &Context,
    image: Option<String>,
    args: NewSandbox,
    env: Env,
    key: Option<String>,
) -> Result<Sandbox, Error> {
    if args.network.is_some() {
        return Err(Error::Refused(format!("--network: {NO_NETWORK_POLICY}")));
    }
    say_that_no_image_is_pulled(image.as_ref());
    let (job, max_lifetime) = (args.job.options(image), args.max_lifetime);
    let (secrets, labels) = (args.secrets.into_iter().collect(), args.labels.into_iter().collect());
    if let Some(pool) = &args.pool {
        let options = MemberOptions {
            env,
            labels,
            idle_timeout: job.idle_timeout,
            max_lifetime,
            key,
            ..MemberOptions::default()
        };
        return Ok(pools::connect(context, pool).await?.sandbox(options).await?);
    }
    Ok(Sandbox::create(
        &context.client()?,
        SandboxOptions { job, env, secrets, labels, max_lifetime, key },
    )
    .await?)
}

pub async fn run(
    context: &Context,
    image: Option<String>,
    args: NewSandbox,
    command: Foreground,
) -> Result<u8, Error> {
    // Caught from here on, so that a sandbox that is being made is also deleted.
    let mut signals = Signals::catch()?;
    let is_first_use = context.backend.connect()?.is_none();
    let sandbox = make(context, image, args, Env::new(), None).await?;
    // A script's stderr is the command's own, so a script is told only once.
    if is_first_use || io::stderr().is_terminal() {
        sandbox.notice().into_iter().for_each(report::note);
    }
    let outcome = foreground::run(&sandbox, command, &mut signals, context.format).await;
    if let Err(error) = sandbox.kill().await {
        report::note(format_args!("sandbox {} is left until it idles out: {error}", sandbox.id()));
    }
    outcome
}

pub async fn create(
    context: &Context,
    image: Option<String>,
    args: NewSandbox,
    env: Vec<(String, String)>,
    key: Option<String>,
) -> Result<(), Error> {
    let (began, pool) = (Instant::now(), args.pool.clone());
    let shown_image = image.clone().unwrap_or(sbx_client::JobOptions::default().image);
    let sandbox = make(context, image, args, env.into_iter().collect(), key).await?;
    sandbox.notice().into_iter().for_each(report::note);
    let id = sandbox.id();
    let mut record = vec![("id", json!(id.to_string())), ("network", json!(null))];
    match pool {
        Some(pool) => record.extend([("host", json!(id.job)), ("pool", json!(pool))]),
        None => record.push(("image", json!(shown_image))),
    }
    record.push(("elapsed", json!(began.elapsed().as_secs_f64())));
    Ok(context.format.result(record, id)?)
}

pub async fn list(context: &Context, labels: &[(String, String)]) -> Result<(), Error> {
    let mut sandboxes = match context.backend.connect()? {
        Some(client) => Sandbox::list(&client).await?,
        None => Vec::new(),
    };
    sandboxes.retain(|sandbox| {
        labels.iter().all(|(name, value)| sandbox.labels.get(name) == Some(value))
    });
    let rows = sandboxes.into_iter().map(|sandbox| {
        let created = humantime::format_rfc3339_seconds(sandbox.created_at).to_string();
        [
            json!(sandbox.id.to_string()),
            json!(sandbox.pool),
            json!(sandbox.image),
            json!(created),
            json!(sandbox.labels),
        ]
    });
    Ok(context.format.table(["id", "pool", "image", "created", "labels"], rows.collect())?)
}

/// One that cannot be killed does not spare the others.
pub async fn kill(context: &Context, ids: &[SandboxId]) -> Result<(), Error> {
    let mut first_failure = Ok(());
    for id in ids {
        let killed = async {
            context.sandbox(id).await?.kill().await?;
            Ok(context
                .format
                .result(vec![("id", json!(id.to_string()))], format_args!("Killed {id}"))?)
        };
        match killed.await {
            Err(error) if first_failure.is_err() => report::note(error),
            outcome => first_failure = first_failure.and(outcome),
        }
    }
    first_failure
}

pub async fn kill_all(context: &Context, yes: bool) -> Result<(), Error> {
    context.format.confirm("End every sandbox and every pool?", yes)?;
    let mut jobs = 0;
    if let Some(client) = context.backend.connect()? {
        for pool in SandboxPool::list(&client).await? {
            jobs += SandboxPool::connect(&client, &pool.id).await?.delete().await?;
        }
        let kill = async |id: SandboxId| Sandbox::connect(&client, &id).await?.kill().await;
        for killed in
            join_all(Sandbox::list(&client).await?.into_iter().map(|info| kill(info.id))).await
        {
            match killed {
                Err(sbx_client::Error::SandboxGone(_)) => {}
                killed => jobs += killed.map(|()| 1)?,
            }
        }
    }
    Ok(context.format.result(vec![("jobs", json!(jobs))], format_args!("Ended {jobs} job(s)"))?)
}
