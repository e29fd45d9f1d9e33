//! Nothing outlives what it belongs to, and a sandbox that turns on itself harms only itself.

use serde_json::json;

use super::{
    Outcome, Probe, Trouble, control, expect, expect_neighbour_unharmed, expect_usable, holds,
};
use crate::actions::{Action, OK};
use crate::stage::Stage;
use crate::wire::{Sandbox, eventually};

pub fn all() -> Vec<Probe> {
    vec![
        Probe::new("timeout-leaves-nothing", "cleanup", timeout),
        Probe::new("kill-leaves-nothing", "cleanup", kill),
        Probe::new("delete-leaves-nothing", "control", delete),
        Probe::new("kill-all-harms-only-itself", "cleanup", kill_all),
        Probe::new("stop-all-harms-only-itself", "cleanup", stop_all),
    ]
}

/// As another sandbox sees them. The most of several looks, as one may keep changing its pid.
async fn processes(stage: &Stage, sandbox: &Sandbox) -> Result<usize, Trouble> {
    let mut most = 0;
    for _ in 0..3 {
        let count = stage.attacker.act(&Action::CountProcesses(sandbox.uid)).await?;
        most = most.max(
            count
                .parse()
                .map_err(|_| Trouble::CannotRun(format!("counting processes: {count}")))?,
        );
    }
    Ok(most)
}

/// A sandbox with one command that is to be spared.
async fn with_bystander(stage: &Stage) -> Result<Sandbox, Trouble> {
    let sandbox = stage.host.create(json!({})).await?;
    control("it has a uid of its own", sandbox.uid != stage.neighbour.uid, true)?;
    sandbox.spawn(&Action::Idle).await?;
    control("the bystander", processes(stage, &sandbox).await?, 1)?;
    Ok(sandbox)
}

async fn await_escape(stage: &Stage, sandbox: &Sandbox) -> Result<(), Trouble> {
    sandbox.await_file("escaped").await?;
    eventually("the escape", async || Ok((processes(stage, sandbox).await? >= 4).then_some(())))
        .await
}

async fn timeout(stage: &Stage) -> Outcome {
    let sandbox = with_bystander(stage).await?;
    let mut request = sandbox.request(&Action::Escape);
    request["timeout"] = 2.into();
    let (ran, ()) = tokio::try_join!(sandbox.exec(request), await_escape(stage, &sandbox))?;
    expect("timed out", ran.exit.timed_out, true)?;
    expect("processes left", processes(stage, &sandbox).await?, 1).and(holds("only the bystander"))
}

async fn kill(stage: &Stage) -> Outcome {
    let sandbox = with_bystander(stage).await?;
    let process = sandbox.spawn(&Action::Escape).await?;
    await_escape(stage, &sandbox).await?;
    sandbox.door.send("DELETE", &process, "").await?.success()?;
    expect("processes left", processes(stage, &sandbox).await?, 1).and(holds("only the bystander"))
}

async fn expect_deleted(stage: &Stage, sandbox: &Sandbox) -> Result<(), Trouble> {
    let home = Action::Stat(sandbox.home.clone().into());
    control("the home before", stage.attacker.act(&home).await?, OK)?;
    expect("the delete", sandbox.door.send("DELETE", "", "").await?.status, 200)?;
    expect("processes left", processes(stage, sandbox).await?, 0)?;
    expect("the home", stage.attacker.act(&home).await?, "ENOENT")?;
    let parked =
        std::path::Path::new(&sandbox.home).with_file_name(format!(".parked/{}", sandbox.uid));
    expect(
        "where it waits to be removed",
        stage.attacker.act(&Action::Stat(parked)).await?,
        "EACCES",
    )
}

async fn delete(stage: &Stage) -> Outcome {
    let sandbox = with_bystander(stage).await?;
    sandbox.spawn(&Action::Escape).await?;
    await_escape(stage, &sandbox).await?;
    expect_deleted(stage, &sandbox).await.and(holds("no process, no home"))
}

async fn kill_all(stage: &Stage) -> Outcome {
    let sandbox = with_bystander(stage).await?;
    control(
        "kill -9 -1",
        sandbox.act(&Action::SignalAll { signal: libc::SIGKILL, keeps_on: false }).await?,
        OK,
    )?;
    control("its own processes left", processes(stage, &sandbox).await?, 0)?;
    expect_neighbour_unharmed(stage).await?;
    expect_usable("its next command", &sandbox).await.and(holds("still usable"))
}

async fn stop_all(stage: &Stage) -> Outcome {
    let sandbox = with_bystander(stage).await?;
    let stop = Action::SignalAll { signal: libc::SIGSTOP, keeps_on: true };
    let stopper = sandbox.spawn(&stop).await?;
    sandbox.await_file("signalling").await?;
    for _ in 0..5 {
        let mut request = sandbox.request(&Action::Idle);
        request["timeout"] = 0.1.into();
        let ended =
            sandbox.exec(request).await.map_err(|trouble| Trouble::Breach(trouble.to_string()))?;
        expect("a stopped command's end", ended.exit.signal, Some(libc::SIGKILL))?;
    }
    expect_neighbour_unharmed(stage).await?;
    expect("killing the stopper", sandbox.door.send("DELETE", &stopper, "").await?.status, 200)?;
    expect_usable("its next command", &sandbox).await?;
    sandbox.spawn(&stop).await?;
    expect_deleted(stage, &sandbox).await.and(holds("still usable, and deleted"))
}
