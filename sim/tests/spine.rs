//! The real client, Jobs proxy and server, together on a simulated network.

use std::time::Duration;

use futures_util::future::try_join_all;
use sbx_client::{
    Command, DirectoryStore, Error, MemberOptions, PoolOptions, Sandbox, SandboxOptions,
    SandboxPool,
};
use sbx_protocol::jobs::Stage;
use sbx_sim::faults::Fault;
use sbx_sim::trace::Event;
use sbx_sim::{Setup, SimStore, World, contract};
use tokio::time::sleep;

fn world(seed: u64) -> World {
    World::new(Setup { tick: Duration::from_millis(20), ..Setup::realistic(seed) })
}

fn stages(world: &World) -> Vec<Stage> {
    world.jobs().iter().map(|job| job.status.stage).collect()
}

#[test]
fn a_dedicated_sandbox_keeps_the_contract() -> turmoil::Result {
    let mut world = world(1);
    world.client("client", async |client, _| {
        let sandbox = Sandbox::create(&client, SandboxOptions::default()).await?;
        Ok(contract::check(&client, sandbox).await?)
    });
    world.run()?;
    assert_eq!(stages(&world), [Stage::Canceled]);
    Ok(())
}

#[test]
fn a_pooled_sandbox_keeps_the_contract() -> turmoil::Result {
    let mut world = world(2);
    world.client("client", async |client, _| {
        let pool = SandboxPool::create(&client, PoolOptions::default(), 1).await?;
        Ok(contract::check(&client, pool.sandbox(MemberOptions::default()).await?).await?)
    });
    world.run()?;
    assert_eq!(stages(&world), [Stage::Running]);
    Ok(())
}

#[test]
fn a_silent_command_outlasts_the_read_and_idle_timeouts() -> turmoil::Result {
    let mut world = world(3);
    world.client("client", async |client, _| {
        let sandbox = Sandbox::create(&client, SandboxOptions::default()).await?;
        assert_eq!(sandbox.run(Command::shell("sleep 700; echo done")).await?.stdout, b"done\n");
        sleep(Duration::from_secs(595)).await;
        assert_eq!(Sandbox::list(&client).await?.len(), 1);
        sleep(Duration::from_secs(10)).await;
        Ok(())
    });
    world.run()?;
    assert_eq!(stages(&world), [Stage::Completed]);
    Ok(())
}

#[test]
fn a_host_evicts_only_idle_sandboxes_and_exits_once_empty() -> turmoil::Result {
    let mut world = world(4);
    world.client("client", async |client, _| {
        let pool = SandboxPool::create(&client, PoolOptions::default(), 1).await?;
        let options =
            MemberOptions { idle_timeout: Some(Duration::from_secs(30)), ..Default::default() };
        let (idle, busy) = (pool.sandbox(options.clone()).await?, pool.sandbox(options).await?);
        busy.spawn(Command::shell("sleep 100")).await?;
        sleep(Duration::from_secs(60)).await;
        assert!(matches!(idle.processes().await, Err(Error::SandboxGone(_))));
        assert!(busy.processes().await?[0].running);
        // The command ends at 100 s, its sandbox at 130 s and the host at 730 s.
        sleep(Duration::from_secs(660)).await;
        assert_eq!(
            (Sandbox::list(&client).await?.len(), SandboxPool::list(&client).await?.len()),
            (0, 1)
        );
        sleep(Duration::from_secs(20)).await;
        Ok(())
    });
    world.run()?;
    assert_eq!(stages(&world), [Stage::Completed]);
    Ok(())
}

#[test]
fn a_burst_overflows_to_new_hosts_up_to_the_limit() -> turmoil::Result {
    let mut world = world(5);
    world.client("client", async |client, _| {
        let options = PoolOptions { per_host: 4, max_hosts: Some(3), ..Default::default() };
        let pool = SandboxPool::create(&client, options, 1).await?;
        try_join_all((0..12).map(|_| pool.sandbox(MemberOptions::default()))).await?;
        let refused = pool.sandbox(MemberOptions::default()).await;
        assert!(matches!(refused, Err(Error::PoolFull { max_hosts: 3, .. })), "{refused:?}");
        Ok(())
    });
    world.run()?;
    assert_eq!(stages(&world), [Stage::Running; 3]);
    Ok(())
}

#[test]
fn the_start_timeout_does_not_run_while_a_job_waits_for_hardware() -> turmoil::Result {
    let mut world = world(6);
    world.client("client", async |client, scene| {
        scene.inject(Fault::SlowScheduling { ms: 300_000 });
        let mut options = SandboxOptions::default();
        options.job.start_timeout = Duration::from_secs(2);
        Ok(Sandbox::create(&client, options).await?.kill().await?)
    });
    world.run()?;
    // A free account has 1000 calls in these five minutes, for all of its jobs.
    let is_api_call = |event: &Event| matches!(event, Event::Sent(sent) if sent.job.is_none());
    assert!(world.trace().events().filter(|(_, event)| is_api_call(event)).count() < 40);
    Ok(())
}

#[test]
fn a_job_that_gets_no_hardware_in_time_or_is_abandoned_does_not_stay() -> turmoil::Result {
    let mut world = world(6);
    world.client("client", async |client, _| {
        let mut options = SandboxOptions::default();
        options.job.scheduling_timeout = Duration::from_secs(5);
        let late = Sandbox::create(&client, options).await;
        assert!(
            matches!(late, Err(Error::StartFailed { reason, .. }) if reason == "Scheduling timeout")
        );
        let patience = tokio::time::sleep(Duration::from_secs(2));
        let abandoned = Sandbox::create_unless(&client, SandboxOptions::default(), patience).await;
        assert!(matches!(abandoned, Err(Error::StartFailed { .. })));
        Ok(())
    });
    world.run()?;
    assert_eq!(stages(&world), [Stage::Canceled, Stage::Error]);
    Ok(())
}

#[tokio::test]
async fn the_fake_and_the_real_cache_store_keep_one_contract() -> std::io::Result<()> {
    use std::os::unix::fs::PermissionsExt;

    contract::check_store(&SimStore::default()).await?;
    let dir = tempfile::tempdir()?;
    contract::check_store(&DirectoryStore(dir.path().join("pools"))).await?;
    for (name, mode) in [
        ("pools", 0o700),
        ("pools/c", 0o700),
        ("pools/c/q.json", 0o600),
        ("pools/c/q.json.lock", 0o600),
    ] {
        assert_eq!(dir.path().join(name).metadata()?.permissions().mode() & 0o777, mode, "{name}");
    }
    Ok(())
}
