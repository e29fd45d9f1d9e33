//! Moves that are broken off at each step, and routes, clocks and keys that go stale.
#![allow(clippy::unwrap_used)]

use std::sync::Arc;
use std::time::Duration;

use sbx_client::{
    Client, Command, Error, JobOptions, MemberOptions, MoveOptions, PoolOptions, Sandbox,
    SandboxPool,
};
use sbx_sim::faults::{Aim, Fault, Harm};
use sbx_sim::trace::Event;
use sbx_sim::{Plan, Scene, Setup, World, checkers};
use tokio::time::sleep;

type Outcome = turmoil::Result;

const IDLE: Duration = Duration::from_secs(20);

/// The story gets a sandbox that holds the file `f`, in a pool of two hosts.
fn with_a_sandbox<F: Future<Output = Outcome> + 'static>(
    story: impl FnOnce(Client, Arc<Scene>, SandboxPool, Sandbox) -> F + 'static,
) -> Outcome {
    let mut world = World::new(Setup { tick: Duration::from_millis(50), ..Setup::realistic(1) });
    world.client("first", async |client, scene| {
        let job = JobOptions { idle_timeout: Some(IDLE), ..JobOptions::default() };
        let pool =
            SandboxPool::create(&client, PoolOptions { job, per_host: 4, max_hosts: None }, 2)
                .await?;
        let sandbox =
            pool.sandbox(MemberOptions { idle_timeout: None, ..MemberOptions::default() }).await?;
        sandbox.files().write("f", "kept").await?;
        story(client, scene, pool, sandbox).await
    });
    world.run()?;
    for (name, check) in checkers::ALL
        .iter()
        .filter(|(name, _)| ["identity", "leases", "routes", "one-copy"].contains(name))
    {
        assert_eq!(check(&Plan::generate(0), &world.trace()), Ok(()), "{name}");
    }
    Ok(())
}

fn sent(scene: &Scene, path_end: &str) -> usize {
    scene
        .trace()
        .events()
        .filter(|(_, event)| matches!(event, Event::Sent(sent) if sent.path.ends_with(path_end)))
        .count()
}

const STEPS: [&str; 7] = ["/move", "/stage", "/exec", "/stdin", "/commit", "/activate", "/release"];

/// Returns once that request is on its way.
async fn until_sent(scene: &Scene, step: &str) {
    while sent(scene, step) == 0 {
        sleep(Duration::from_millis(1)).await;
    }
}

#[test]
fn whenever_the_mover_dies_both_hosts_wait_and_anyone_can_end_the_move() -> Outcome {
    for step in STEPS {
        with_a_sandbox(async move |_, scene, _, sandbox| {
            let (id, first) = (sandbox.id().clone(), sandbox.execution().unwrap());
            tokio::select! {
                biased;
                () = until_sent(&scene, step) => {}
                moved = sandbox.move_to(MoveOptions::default()) => unreachable!("{step:?}: {moved:?}"),
            }
            sleep(IDLE * 3).await;
            let other = scene.client("second");
            Sandbox::settle_move(&other, &id).await?;
            for handle in [Sandbox::connect(&other, &id).await?, sandbox] {
                assert_eq!(
                    handle.run(Command::new(["cat", "f"])).await?.stdout,
                    b"kept",
                    "{step:?}"
                );
            }
            // A commit that was sent may or may not have left the dead client.
            let has_moved =
                Sandbox::connect(&other, &id).await?.execution().unwrap().job != first.job;
            assert!(
                step == "/commit" || has_moved == ["/activate", "/release"].contains(&step),
                "{step:?}"
            );
            sleep(IDLE * 2).await;
            assert_eq!(
                (
                    Sandbox::list(&other).await?.len(),
                    SandboxPool::list(&other).await?[0].hosts.len()
                ),
                (1, 1),
                "{step:?}"
            );
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn whenever_a_host_dies_the_sandbox_is_lost_only_with_the_one_that_holds_it() -> Outcome {
    for (step, is_source, restarts) in
        STEPS.into_iter().flat_map(|step| [0, 1, 2, 3].map(|case| (step, case < 2, case % 2 == 1)))
    {
        with_a_sandbox(async move |client, scene, pool, sandbox| {
            let hosts = pool.info().await?.hosts;
            let victim = hosts
                .iter()
                .find(|host| (**host == sandbox.id().job) == is_source)
                .unwrap()
                .clone();
            let strike = async {
                until_sent(&scene, step).await;
                scene.end_job(&victim, restarts);
            };
            let _ = tokio::join!(biased; sandbox.move_to(MoveOptions::default()), strike);
            Sandbox::settle_move(&client, sandbox.id()).await?;
            let found = async {
                Sandbox::connect(&scene.client("second"), sandbox.id())
                    .await?
                    .files()
                    .read("f")
                    .await
            }
            .await;
            let case = format!("{step:?}, source {is_source}, restart {restarts}: {found:?}");
            // The source dies before the commit reaches it. A target is trusted once it has the files.
            let is_with_the_target = match is_source {
                true => ["/activate", "/release"].contains(&step),
                false => ["/commit", "/activate", "/release"].contains(&step),
            };
            match is_source == is_with_the_target {
                true => assert_eq!(found.ok().as_deref(), Some(&b"kept"[..]), "{case}"),
                false => assert!(matches!(found, Err(Error::SandboxGone(_))), "{case}"),
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn the_id_and_old_handles_outlive_the_first_host() -> Outcome {
    with_a_sandbox(async |client, scene, pool, sandbox| {
        let key = || Command::shell("echo 7").key("once");
        sandbox.run(key()).await?;
        let old = [
            Sandbox::connect(&client, sandbox.id()).await?,
            Sandbox::connect(&client, sandbox.id()).await?,
        ];
        let drained = SandboxPool::drain(&client, &sandbox.id().job, false).await?;
        assert_eq!((drained.moved.len(), drained.failed.len()), (1, 0));
        sleep(Duration::from_secs(3)).await;
        assert_eq!(pool.info().await?.hosts, [drained.moved[0].1.clone()]);

        old[0].files().write("g", "new").await?;
        assert!(matches!(old[0].run(key()).await, Err(Error::OutputLost(_))));
        assert_eq!(
            Sandbox::connect(&scene.client("second"), sandbox.id())
                .await?
                .files()
                .read("g")
                .await?,
            b"new"
        );
        Sandbox::kill_all(&old[1..]).await?;
        assert_eq!(Sandbox::list(&client).await?.len(), 0);
        Ok(())
    })
}

#[test]
fn a_route_is_repaired_once_and_no_repair_makes_it_last_longer() -> Outcome {
    with_a_sandbox(async |client, scene, _, sandbox| {
        let (other, member) =
            (Sandbox::connect(&client, sandbox.id()).await?, sandbox.id().member.clone().unwrap());
        let lookups = || sent(&scene, &format!("/host/sandboxes/{member}"));
        let replace = async || other.pause().await.and(other.resume().await);
        sleep(Duration::from_secs(500)).await;
        replace().await?;
        for (wait, expected) in [(0, 1), (0, 0), (110, 1), (500, 0)] {
            sleep(Duration::from_secs(wait)).await;
            let before = lookups();
            sandbox.files().read("f").await?;
            assert_eq!(lookups() - before, expected, "after {wait} s");
        }

        replace().await?;
        let reads = sent(&scene, "/read");
        let again = async {
            while sent(&scene, "/read") == reads {
                sleep(Duration::from_millis(1)).await;
            }
            // The lookup has been answered when the retry is sent, and that is held up.
            let before = lookups();
            while lookups() == before {
                sleep(Duration::from_millis(1)).await;
            }
            sleep(Duration::from_millis(100)).await;
            scene.inject(Fault::Request {
                harm: Harm::Stall { ms: 3000 },
                aim: Aim::Any,
                times: 1,
            });
            sleep(Duration::from_millis(500)).await;
            replace().await
        };
        let (read, _) = tokio::join!(biased; sandbox.files().read("f"), again);
        assert!(
            matches!(read, Err(Error::StaleRoute)) && sent(&scene, "/read") == reads + 2,
            "{read:?}"
        );
        Ok(())
    })
}

#[test]
fn wrong_clocks_and_a_revoked_key_correct_themselves() -> Outcome {
    with_a_sandbox(async |client, scene, pool, sandbox| {
        for secs in [3600, -7200, 140, -20] {
            scene.inject(Fault::ClockJump { secs });
            (0..4).for_each(|_| scene.inject(Fault::ServerClockJump { secs }));
            sandbox.run(Command::shell("exit 0")).await?;
        }
        assert_eq!(Sandbox::connect(&client, sandbox.id()).await?.rotate_key(true).await?, 1);
        sandbox.files().read("f").await?;
        // Seven more fill both hosts, so the last is on a new one.
        let last = pool.sandboxes(8, MemberOptions::default()).await?.pop().unwrap();
        assert!(
            last.grant(sbx_client::Access::Exec).await?.capability.expose().rsplit(':').nth(1)
                == Some("1")
        );
        Ok(())
    })
}

#[test]
fn forks_are_made_once_and_spill_over_to_other_hosts() -> Outcome {
    with_a_sandbox(async |client, scene, _, sandbox| {
        scene.inject(Fault::Request { harm: Harm::LoseReply, aim: Aim::Lifecycle, times: 2 });
        let forks = sandbox.fork(9).await?;
        for fork in &forks {
            assert_eq!(fork.files().read("f").await?, b"kept");
        }
        assert_eq!((forks.len(), Sandbox::list(&client).await?.len()), (9, 10));
        Ok(())
    })
}
