//! `doctor`: tries what it can, and says how to get what is missing.

use sbx_client::{
    Client, Command, LocalBackend, MemberOptions, PoolOptions, Sandbox, SandboxOptions,
    SandboxPool, ServerBinary,
};
use sbx_jobs::local::{IdMap, machine_is_online};
use serde_json::json;

use super::Context;
use crate::args::Backend;
use crate::error::Error;

const NEEDED_ABI: u32 = 6;
const NAMESPACE_ADVICE: &str = "sbx needs user namespaces: set the sysctls user.max_user_namespaces above 0 and \
     (Ubuntu) kernel.apparmor_restrict_unprivileged_userns to 0, or run as root; a container must be privileged";
const NETWORK_ADVICE: &str = "install passt, and let your user open /dev/net/tun";

/// What works, or what is missing and how to get it.
type Finding = Result<String, String>;

/// Fails only if no sandbox can run at all.
pub async fn examine(context: &Context) -> Result<u8, Error> {
    if context.backend == Backend::Hf {
        return examine_hub(context).await;
    }
    let client = context.client().await?;
    let dedicated = try_dedicated(&client).await;
    let network = match &dedicated {
        _ if !machine_is_online() => Err("this machine has no default route".into()),
        Ok(None) => Ok("outbound, through pasta".into()),
        Ok(Some(lack)) => Err(format!("{lack}; {NETWORK_ADVICE}")),
        Err(_) => Err("no sandbox to try it in".into()),
    };
    let code = u8::from(dedicated.is_err());
    let dedicated = dedicated.map_err(|error| format!("{error}; {NAMESPACE_ADVICE}"));
    let findings: [(&str, Finding); 5] = [
        (
            "backend",
            Ok(format!("local, with its state in {}", LocalBackend::from_env()?.home().display())),
        ),
        ("dedicated", dedicated.map(|_| "a command ran in one".into())),
        ("network", network),
        ("landlock", landlock()),
        ("pools", pools(&client).await),
    ];
    show(context, findings)?;
    Ok(code)
}

/// Starts no job, as that would be billed.
async fn examine_hub(context: &Context) -> Result<u8, Error> {
    let pools = async { Ok::<_, Error>(SandboxPool::list(&context.client().await?).await?) }.await;
    let server = match ServerBinary::from_env() {
        Ok(Some(ServerBinary::Published { url, .. })) => Ok(url),
        Ok(_) => Err(sbx_client::Error::NoServer.to_string()),
        Err(error) => Err(error.to_string()),
    };
    let code = u8::from(pools.is_err());
    let api = pools.map(|_| "it accepts your token".into()).map_err(|error| error.to_string());
    show(context, [("jobs-api", api), ("server", server)])?;
    Ok(code)
}

fn show<const N: usize>(context: &Context, findings: [(&str, Finding); N]) -> std::io::Result<()> {
    let rows = findings.into_iter().map(|(check, finding)| {
        let status = if finding.is_ok() { "ok" } else { "missing" };
        [json!(check), json!(status), json!(finding.unwrap_or_else(|advice| advice))]
    });
    context.format.table(["check", "status", "detail"], rows.collect())
}

/// Returns what the sandbox lacks.
async fn try_sandbox(sandbox: Sandbox) -> Result<Option<String>, Error> {
    let ran = sandbox.run(Command::shell("true")).await;
    sandbox.kill().await?;
    let failed = || Error::Refused("`true` failed in it".into());
    ran?.exit.success().then(|| sandbox.notice().map(Into::into)).ok_or_else(failed)
}

async fn try_dedicated(client: &Client) -> Result<Option<String>, Error> {
    try_sandbox(Sandbox::create(client, SandboxOptions::default()).await?).await
}

fn landlock() -> Finding {
    match sbx_server::linux::landlock_abi() {
        abi @ NEEDED_ABI.. => Ok(format!("ABI {abi}")),
        abi => Err(format!(
            "ABI {abi}; pools need {NEEDED_ABI}: Linux 6.12 or later, with landlock in lsm="
        )),
    }
}

async fn pools(client: &Client) -> Finding {
    if let Some(lack) = IdMap::detect().lacks_for_pools() {
        return Err(lack.into());
    }
    let tried = async {
        let pool = SandboxPool::create(client, PoolOptions::default(), 1).await?;
        let ran = async { try_sandbox(pool.sandbox(MemberOptions::default()).await?).await }.await;
        pool.delete().await?;
        ran
    };
    tried.await.map(|_| "a command ran in one".into()).map_err(|error| error.to_string())
}
