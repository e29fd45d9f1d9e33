//! `run`, `create`, `ls` and `kill`.

use std::cell::Cell;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use sbx_client::{Env, MemberOptions, Sandbox, SandboxId, SandboxOptions, SandboxPool};
use sbx_protocol::job_settings::var;
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::{Context, foreground, pools};
use crate::args::{Backend, Foreground, NewSandbox, Variables};
use crate::error::Error;
use crate::report;
use crate::signals::Signals;
use crate::values::{SandboxName, merge};

/// A create on a running host takes less, and its sandbox can then be deleted.
const CREATE_GRACE: Duration = Duration::from_secs(2);

struct Wish {
    image: Option<String>,
    args: NewSandbox,
    env: Env,
    key: Option<String>,
}

/// A signal leaves no sandbox behind.
async fn make(context: &Context, wish: Wish, signals: &mut Signals) -> Result<Sandbox, Error> {
    let Wish { image, args, mut env, key } = wish;
    let (job, max_lifetime) = (args.job.options(image.clone()), args.max_lifetime);
    context.check_job(image.as_ref(), &job)?;
    let (mut secrets, labels) =
        (merge(args.secrets_file, args.secrets), args.labels.into_iter().collect());
    let by_hand = context.token_to_pass_by_hand(args.forward_hf_token)?;
    let forward_hf_token = args.forward_hf_token && by_hand.is_none();
    let by_hand = by_hand.map(|token| (var::HF_TOKEN.into(), token.expose().into()));
    // What was made with a key may be someone else's too.
    let is_ours_alone = key.is_none();

    let (signal, signalled) = (Cell::new(None), Notify::new());
    let made = async {
        if let Some(pool) = &args.pool {
            env.extend(by_hand);
            let options = MemberOptions {
                env,
                labels,
                forward_hf_token,
                idle_timeout: job.idle_timeout,
                max_lifetime,
                key,
                ..args.limits.options()
            };
            let made = async { Ok(pools::connect(context, pool).await?.sandbox(options).await?) };
            return tokio::select! {
                made = made => made,
                () = async { signalled.notified().await; sleep(CREATE_GRACE).await } => Err(Error::Interrupted(0)),
            };
        }
        secrets.extend(by_hand);
        let options = SandboxOptions {
            job,
            env,
            secrets,
            labels,
            volumes: args.volumes,
            network: args.limits.network,
            forward_hf_token,
            max_lifetime,
            key,
        };
        Ok(Sandbox::create_unless(&context.client().await?, options, signalled.notified()).await?)
    };
    let second_signal = async {
        signal.set(Some(signals.next().await));
        signalled.notify_one();
        signals.next().await
    };
    let made = tokio::select! {
        biased;
        second = second_signal => return Err(Error::Interrupted(second)),
        made = made => made,
    };
    let Some(signal) = signal.get() else { return made };
    if let Ok(sandbox) = made
        && is_ours_alone
    {
        delete(&sandbox, signals).await;
    }
    Err(Error::Interrupted(signal))
}

async fn delete(sandbox: &Sandbox, signals: &mut Signals) {
    // The first signal may have been meant for the command.
    let deleted = tokio::select! {
        biased;
        deleted = sandbox.kill() => deleted.map_err(Error::from),
        signal = async { sleep(CREATE_GRACE).await; signals.next().await } => Err(Error::Interrupted(signal)),
    };
    if let Err(error) = deleted {
        report::note(format_args!("sandbox {} is left until it idles out: {error}", sandbox.id()));
    }
}

pub async fn run(
    context: &Context,
    image: Option<String>,
    args: NewSandbox,
    command: Foreground,
) -> Result<u8, Error> {
    let mut signals = Signals::catch()?;
    let is_first_use =
        context.backend == Backend::Local && context.running_client().await?.is_none();
    let sandbox =
        make(context, Wish { image, args, env: Env::new(), key: None }, &mut signals).await?;
    // A script's stderr is the command's own, so a script is told only once.
    if is_first_use || io::stderr().is_terminal() {
        sandbox.notice().into_iter().for_each(report::note);
    }
    let outcome = foreground::run(
        &sandbox,
        command.command.into(),
        command.no_stdin,
        &mut signals,
        context.format,
    )
    .await;
    delete(&sandbox, &mut signals).await;
    outcome
}

pub async fn create(
    context: &Context,
    image: Option<String>,
    args: NewSandbox,
    env: Variables,
    key: Option<String>,
) -> Result<(), Error> {
    let (began, pool, network) = (Instant::now(), args.pool.clone(), args.limits.network.clone());
    let shown_image = image.clone().unwrap_or(sbx_client::JobOptions::default().image);
    let sandbox =
        make(context, Wish { image, args, env: env.into(), key }, &mut Signals::catch()?).await?;
    sandbox.notice().into_iter().for_each(report::note);
    let id = sandbox.id();
    let mut record = vec![("id", json!(id.to_string())), ("network", json!(network))];
    match pool {
        Some(pool) => record.extend([("host", json!(id.job)), ("pool", json!(pool))]),
        None => record.push(("image", json!(shown_image))),
    }
    record.push(("elapsed", json!(began.elapsed().as_secs_f64())));
    Ok(context.format.result(record, id)?)
}

pub async fn list(context: &Context, labels: &[(String, String)]) -> Result<(), Error> {
    let mut sandboxes = match context.running_client().await? {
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
            json!(sandbox.host),
            json!(sandbox.paused),
        ]
    });
    Ok(context
        .format
        .table(["id", "pool", "image", "created", "labels", "host", "paused"], rows.collect())?)
}

/// One that cannot be killed does not spare the others.
pub async fn kill(context: &Context, names: &[SandboxName]) -> Result<(), Error> {
    let mut first_failure = Ok(());
    for name in names {
        let id = &name.id;
        let killed = async {
            context.sandbox(name).await?.kill().await?;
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
    if let Some(client) = context.running_client().await? {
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
