//! Named scenarios, with the shipped timeouts, a 105 ms round trip and a 5.8 s boot. Each asserts
//! what it is about, and a snapshot pins how it came to be.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use sbx_client::{
    Adoption, Client, Command, Error, MemberOptions, PoolOptions, Sandbox, SandboxOptions,
    SandboxPool,
};
use sbx_protocol::jobs::Stage;
use sbx_sim::faults::{Aim, Fault, Harm};
use sbx_sim::trace::{Event, with_short_ids};
use sbx_sim::{Scene, Setup, World};
use tokio::time::sleep;

type Outcome = turmoil::Result;

fn secs(secs: u64) -> Duration {
    Duration::from_secs(secs)
}

fn harm(harm: Harm, aim: Aim, times: u32) -> Fault {
    Fault::Request { harm, aim, times }
}

fn any() -> MemberOptions {
    MemberOptions::default()
}

async fn open(
    client: &Client,
    per_host: u32,
    max_hosts: Option<u32>,
) -> turmoil::Result<SandboxPool> {
    Ok(SandboxPool::open(
        client,
        &"p".parse()?,
        PoolOptions { per_host, max_hosts, ..Default::default() },
        1,
    )
    .await?)
}

fn count(scene: &Scene, wanted: impl Fn(&Event) -> bool) -> usize {
    scene.trace().events().filter(|(_, event)| wanted(event)).count()
}

/// `METHOD path` of each request that `lane` sent.
fn requests(scene: &Scene, lane: &str) -> Vec<String> {
    let entries = scene.trace().entries.into_iter().filter(|entry| entry.lane == lane);
    entries
        .filter_map(|entry| {
            if let Event::Sent(sent) = entry.event {
                Some(format!("{} {}", sent.method, sent.path))
            } else {
                None
            }
        })
        .collect()
}

/// Runs `story`, and pins what happened besides polling. Ids become `job1` and `box1`.
fn scenario<F: Future<Output = Outcome> + 'static>(
    name: &str,
    story: impl FnOnce(Client, Arc<Scene>) -> F + 'static,
) -> World {
    let mut world = World::new(Setup { tick: Duration::from_millis(15), ..Setup::realistic(1) });
    world.client("first", story);
    world.run().unwrap();
    let mut text = String::new();
    for entry in world.trace().entries {
        let what = match &entry.event {
            Event::Sent(sent) if sent.method != "GET" => {
                entry.event.to_string().split_once(' ').unwrap().1.to_owned()
            }
            Event::Sent(_) | Event::Answered { .. } | Event::Mark(_) => continue,
            Event::Served(_) | Event::Streamed(_) | Event::Wrote(_) => continue,
            event => event.to_string(),
        };
        let line = format!(
            "{:>6.1} {}: {what}\n",
            Duration::from_millis(entry.at_ms).as_secs_f64(),
            entry.lane
        );
        text += &line;
    }
    insta::assert_snapshot!(name, with_short_ids(&text));
    world
}

fn stages(world: &World) -> Vec<Stage> {
    world.jobs().iter().rev().map(|job| job.status.stage).collect()
}

#[test]
fn a_lost_reply_neither_leaks_nor_repeats() {
    scenario("lost_replies", async |client, scene| {
        let pool = open(&client, 50, None).await?;
        scene.inject(harm(Harm::LoseReply, Aim::Create, 2));
        scene.inject(harm(Harm::LoseReply, Aim::Start, 2));
        assert_eq!(
            pool.sandbox(any())
                .await?
                .run(Command::shell("echo 1; sleep 1; echo two"))
                .await?
                .stdout,
            b"1\ntwo\n"
        );
        assert_eq!(
            count(&scene, |event| matches!(event, Event::CellMade { .. } | Event::Ran { .. })),
            2
        );
        Ok(())
    });
}

#[test]
fn fifty_creates_through_a_lossy_proxy_give_fifty_known_sandboxes() -> Outcome {
    let mut world = World::new(Setup::realistic(1));
    world.client("first", async |client, scene| {
        let pool = open(&client, 64, None).await?;
        scene.inject(harm(Harm::LoseReply, Aim::Create, 30));
        let made = try_join_all((0..50).map(|_| pool.sandbox(any()))).await?;
        let mut known: Vec<_> = made.iter().map(|sandbox| sandbox.id().clone()).collect();
        let mut live: Vec<_> =
            Sandbox::list(&client).await?.into_iter().map(|info| info.id).collect();
        known.sort();
        live.sort();
        assert_eq!(
            (live.len(), count(&scene, |event| matches!(event, Event::Fault(..)))),
            (50, 30)
        );
        assert_eq!(known, live);
        Ok(())
    });
    world.run()
}

#[test]
fn a_late_copy_of_a_create_makes_nothing_on_a_restarted_host() {
    scenario("late_copy_after_restart", async |client, scene| {
        let pool = open(&client, 50, None).await?;
        scene.inject(harm(Harm::Duplicate { after_ms: 2000 }, Aim::Create, 1));
        pool.sandbox(any()).await?;
        scene.inject(Fault::RestartServer);
        sleep(secs(3)).await;
        assert_eq!(Sandbox::list(&client).await?.len(), 0);
        pool.sandbox(any()).await?;
        Ok(())
    });
}

#[test]
fn a_server_that_cannot_know_is_not_asked_twice() {
    scenario("unknown_outcomes", async |client, scene| {
        let restarting = Sandbox::create(&client, SandboxOptions::default()).await?;
        let restart = async {
            sleep(secs(1)).await;
            scene.inject(Fault::RestartServer);
        };
        let (cut, ()) = tokio::join!(restarting.run(Command::shell("echo 1; sleep 5")), restart);
        assert!(matches!(cut, Err(Error::OutputLost(_))), "{cut:?}");
        restarting.run(Command::shell("echo 2")).await?;
        scene.inject(Fault::RestartServer);
        sleep(secs(1)).await;
        assert!(matches!(
            restarting.spawn(Command::shell("echo 3")).await,
            Err(Error::OutcomeUnknown(_))
        ));

        scene.inject(harm(Harm::HideFeatures, Aim::Health, 1));
        let without_keys = Sandbox::connect(&client, restarting.id()).await?;
        scene.inject(harm(Harm::LoseReply, Aim::Start, 1));
        assert!(matches!(
            without_keys.run(Command::shell("echo 4")).await,
            Err(Error::OutcomeUnknown(_))
        ));
        assert!(matches!(
            without_keys.run(Command::shell("echo 5").key("k")).await,
            Err(Error::MissingFeature("keys"))
        ));
        assert_eq!(count(&scene, |event| matches!(event, Event::Ran { .. })), 3);
        Ok(())
    });
}

#[test]
fn a_job_whose_reply_was_lost_is_found_or_its_twin_cancelled() {
    let world = scenario("duplicate_jobs", async |client, scene| {
        scene.inject(harm(Harm::LoseReply, Aim::NewJob, 1));
        Sandbox::create(&client, SandboxOptions::default()).await?;
        scene.inject(Fault::LaggingLists { lag_ms: 12_000 });
        scene.inject(harm(Harm::LoseReply, Aim::NewJob, 1));
        Sandbox::create(&client, SandboxOptions::default()).await?;
        Ok(())
    });
    assert_eq!(stages(&world), [Stage::Running, Stage::Canceled, Stage::Running]);
}

#[test]
fn a_warm_cache_makes_a_create_one_request_for_fifteen_minutes() {
    scenario("warm_cache", async |client, scene| {
        let pool = open(&client, 2, None).await?;
        pool.sandboxes(3, MemberOptions { idle_timeout: None, ..any() }).await?;
        let create = async |lane| {
            SandboxPool::connect(&scene.client(lane), pool.id())
                .await?
                .sandbox(any())
                .await?
                .kill()
                .await
        };
        create("warm").await?;
        assert_eq!(requests(&scene, "warm")[0], "POST /v1/sandboxes");
        assert_eq!(requests(&scene, "warm").len(), 2, "the create and the kill");

        let damage =
            [Fault::ExpireCache, Fault::TruncateCache, Fault::EditCache, Fault::ForeignCache];
        for (fault, lane) in damage.into_iter().zip(["expired", "truncated", "edited", "foreign"]) {
            scene.inject(fault);
            sleep(secs(1)).await;
            create(lane).await?;
            assert_eq!(requests(&scene, lane)[0], "GET /api/jobs/lab", "{lane}");
            assert!(scene.store.files()[0].1.contains("\"mac\""), "{lane} was not healed");
        }
        Ok(())
    });
}

#[test]
fn a_dead_cached_host_is_dropped() {
    scenario("dead_cached_host", async |client, scene| {
        let id = open(&client, 2, None).await?.id().clone();
        scene.inject(Fault::CrashJob);
        sleep(secs(1)).await;
        let gone = SandboxPool::connect(&scene.client("second"), &id).await?.sandbox(any()).await;
        assert!(matches!(gone, Err(Error::PoolGone(_))), "{gone:?}");
        assert_eq!(scene.store.files(), []);
        open(&scene.client("third"), 2, None).await?.sandbox(any()).await?;
        Ok(())
    });
}

#[test]
fn an_impostor_gets_nothing() {
    scenario("impostor", async |client, scene| {
        open(&client, 1, None).await?.sandbox(any()).await?;
        scene.inject(Fault::Impostor);
        sleep(secs(7)).await;
        for (lane, adoption) in [("own", Adoption::Own), ("namespace", Adoption::Namespace)] {
            open(&scene.client(lane).with_adoption(adoption), 1, None)
                .await?
                .sandbox(any())
                .await?;
        }
        assert_eq!(Sandbox::list(&client).await?.len(), 3);
        let trace = scene.trace();
        let impostor = trace
            .events()
            .find_map(|(_, event)| if let Event::Impostor(job) = event { Some(job) } else { None });
        let refused = Sandbox::connect(&client, &format!("{}.0", impostor.unwrap()).parse()?).await;
        assert!(matches!(refused, Err(Error::NotTrusted { .. })), "{refused:?}");
        assert_eq!(
            count(
                &scene,
                |event| matches!(event, Event::Sent(sent) if sent.job.as_ref() == impostor)
            ),
            0
        );
        Ok(())
    });
}

#[test]
fn only_hosts_of_the_same_shape_are_adopted_and_none_under_never() {
    scenario("adoption", async |client, scene| {
        let first = open(&client, 9, None).await?.sandbox(any()).await?;
        let shaped = async |image: &str, flavor: &str| {
            let mut options = PoolOptions::default();
            (options.job.image, options.job.flavor) = (image.into(), flavor.into());
            let pool =
                SandboxPool::open(&scene.client("second"), &"p".parse()?, options, 1).await?;
            turmoil::Result::Ok(pool.sandbox(any()).await?.id().job == first.id().job)
        };
        assert!(shaped("docker.io/library/Python:3.12", "cpu-basic").await?);
        assert!(
            !shaped("debian", "cpu-basic").await? && !shaped("python:3.12", "cpu-upgrade").await?
        );
        let alone = open(&scene.client("never").with_adoption(Adoption::Never), 9, None).await?;
        assert_ne!(alone.sandbox(any()).await?.id().job, first.id().job);
        Ok(())
    });
}

#[test]
fn max_hosts_converges_without_killing_a_sandbox() {
    let world = scenario("max_hosts", async |_, scene| {
        // Each client sees only its own host until well after it has used it.
        scene.inject(Fault::LaggingLists { lag_ms: 9000 });
        let race = async |lane| {
            let pool = open(&scene.client(lane), 4, Some(1)).await?;
            turmoil::Result::Ok((pool.sandbox(any()).await?, pool))
        };
        let racers = try_join_all(["a", "b", "c"].map(&race)).await?;
        sleep(secs(30)).await;
        for (sandbox, pool) in &racers {
            assert!(sandbox.run(Command::shell("echo alive")).await?.exit.success());
            assert_eq!(pool.sandbox(any()).await?.id().job, pool.info().await?.hosts[0]);
            sandbox.kill().await?;
        }
        sleep(secs(2)).await;
        Ok(())
    });
    assert_eq!(stages(&world), [Stage::Running, Stage::Completed, Stage::Completed]);
}

#[test]
fn close_cancels_retires_or_reports_each_host_that_it_started() {
    let world = scenario("close", async |client, scene| {
        let (ours, theirs) =
            (open(&client, 2, None).await?, open(&scene.client("second"), 2, None).await?);
        let kept = theirs.sandbox(any()).await?;
        ours.sandboxes(3, any()).await?;
        assert!(theirs.clone().info().await?.hosts.len() == 2);
        let closed = ours.close().await;
        assert_eq!(
            (closed.retired, closed.cancelled.len(), closed.failed.len()),
            (vec![kept.id().job.clone()], 1, 0)
        );
        assert!(matches!(ours.sandbox(any()).await, Err(Error::PoolClosed(_))));
        assert!(kept.run(Command::shell("echo alive")).await?.exit.success());

        assert_ne!(theirs.sandbox(any()).await?.id().job, kept.id().job);
        scene.inject(harm(Harm::RateLimit { secs: 300 }, Aim::Delete, 9));
        assert_eq!(theirs.close().await.failed.len(), 2);
        Ok(())
    });
    assert_eq!(stages(&world), [Stage::Running, Stage::Canceled, Stage::Running]);
}

#[test]
fn a_429_is_waited_out() {
    scenario("rate_limit", async |client, scene| {
        let pool = open(&client, 2, None).await?;
        scene.inject(harm(Harm::RateLimit { secs: 40 }, Aim::Create, 2));
        let began = scene.now();
        pool.sandbox(any()).await?;
        assert_eq!((scene.now() - began).as_secs(), 80);
        Ok(())
    });
}

#[test]
fn a_rotated_token_keeps_handles_and_ids_working() {
    scenario("token_rotation", async |client, scene| {
        let pool = open(&client, 2, None).await?;
        let pooled = pool.sandbox(any()).await?;
        let dedicated = Sandbox::create(&client, SandboxOptions::default()).await?;
        scene.inject(Fault::RotateToken);
        for sandbox in [pooled, dedicated, pool.sandbox(any()).await?] {
            sandbox.run(Command::shell("echo live")).await?;
            Sandbox::connect(&scene.client("second"), sandbox.id())
                .await?
                .run(Command::shell("echo again"))
                .await?;
        }
        Ok(())
    });
}

#[test]
fn a_callers_key_finds_its_sandbox_on_any_host() {
    scenario("callers_keys", async |client, scene| {
        let pool = open(&client, 1, None).await?;
        let keyed = || MemberOptions { key: Some("rollout 7".into()), ..any() };
        let (filler, first) = (pool.sandbox(any()).await?, pool.sandbox(keyed()).await?);
        filler.kill().await?;
        assert_eq!(
            open(&scene.client("second"), 1, None).await?.sandbox(keyed()).await?.id(),
            first.id()
        );
        let keyed = || SandboxOptions { key: Some("agent".into()), ..Default::default() };
        assert_eq!(
            Sandbox::create(&client, keyed()).await?.id(),
            Sandbox::create(&client, keyed()).await?.id()
        );
        Ok(())
    });
}

#[test]
fn a_label_finds_an_abandoned_sandbox_and_its_lifetime_ends_it() {
    scenario("lifetime", async |client, scene| {
        let (labels, max_lifetime) =
            (BTreeMap::from([("run".to_owned(), "7".to_owned())]), Some(secs(60)));
        let pooled = open(&client, 2, None)
            .await?
            .sandbox(MemberOptions { labels: labels.clone(), max_lifetime, ..any() })
            .await?;
        let dedicated = Sandbox::create(
            &client,
            SandboxOptions { labels: labels.clone(), max_lifetime, ..Default::default() },
        )
        .await?;
        try_join_all(
            [pooled, dedicated].iter().map(|sandbox| sandbox.spawn(Command::shell("sleep 9999"))),
        )
        .await?;
        let finder = scene.client("finder");
        sleep(secs(50)).await;
        assert_eq!(
            Sandbox::list(&finder).await?.iter().filter(|info| info.labels == labels).count(),
            2
        );
        sleep(secs(12)).await;
        assert_eq!(Sandbox::list(&finder).await?.len(), 0);
        Ok(())
    });
}

#[test]
fn hosts_that_fail_to_schedule_are_replaced_and_then_reported() {
    scenario("scheduling", async |client, scene| {
        let mut options = PoolOptions { per_host: 1, ..Default::default() };
        options.job.scheduling_timeout = secs(120);
        let pool = SandboxPool::create(&client, options, 0).await?;
        scene.inject(Fault::SlowScheduling { ms: 500_000 });
        pool.sandbox(any()).await?;
        (0..3).for_each(|_| scene.inject(Fault::FailedScheduling));
        let failed = pool.sandbox(any()).await;
        assert!(
            matches!(&failed, Err(Error::StartFailed { reason, .. }) if reason.contains("no hardware")),
            "{failed:?}"
        );
        Ok(())
    });
}

#[test]
fn a_narrowing_survives_a_lost_reply_and_a_late_copy_of_an_earlier_one() {
    scenario("narrowing", async |client, scene| {
        let sandbox = open(&client, 50, None).await?.sandbox(any()).await?;
        let narrow = async |policy: &str| sandbox.narrow_network(policy.parse()?).await;
        scene.inject(harm(Harm::Duplicate { after_ms: 5000 }, Aim::Any, 1));
        narrow("10.0.0.0/8").await?;
        scene.inject(harm(Harm::LoseReply, Aim::Any, 1));
        narrow("none").await?;
        sleep(secs(10)).await;
        assert!(matches!(narrow("10.0.0.1").await, Err(Error::Invalid(_))));
        Ok(())
    });
}

/// In simulated time, so the bound is exact and not a measure of this machine.
#[test]
fn a_thousand_sandboxes_on_twenty_hosts_take_at_most_seven_seconds() -> Outcome {
    let mut world = World::new(Setup { tick: Duration::from_millis(1), ..Setup::realistic(1) });
    world.client("first", async |client, scene| {
        let pool = SandboxPool::create(&client, PoolOptions::default(), 20).await?;
        let sandboxes = pool.sandboxes(1000, any()).await?;
        let outputs =
            try_join_all(sandboxes.iter().map(|sandbox| sandbox.run(Command::shell("echo hi"))))
                .await?;
        Sandbox::kill_all(&sandboxes).await?;
        println!("1000 sandboxes took {:?}", scene.now());
        assert!(scene.now() <= secs(7) && outputs.iter().all(|output| output.stdout == b"hi\n"));
        assert_eq!(count(&scene, |event| matches!(event, Event::CellGone(_))), 1000);
        for route in ["POST /api/jobs/lab", "POST /v1/sandboxes", "POST /v1/host/delete"] {
            assert_eq!(
                requests(&scene, "first").iter().filter(|request| *request == route).count(),
                20,
                "{route}"
            );
        }
        Ok(())
    });
    world.run()
}

#[test]
fn ten_times_the_hosts_take_ten_times_the_requests_and_hardly_longer() -> Outcome {
    let costs = Arc::new(std::sync::Mutex::new(Vec::new()));
    for hosts in [20, 200] {
        let (mut world, costs) = (World::new(Setup::realistic(1)), costs.clone());
        world.client("first", async move |client, scene| {
            let options = PoolOptions { per_host: 5, ..Default::default() };
            let pool = SandboxPool::create(&client, options, hosts).await?;
            let sandboxes = try_join_all((0..hosts * 5).map(|_| pool.sandbox(any()))).await?;
            try_join_all(sandboxes.iter().map(|sandbox| sandbox.run(Command::shell("echo hi"))))
                .await?;
            Sandbox::kill_all(&sandboxes).await?;
            assert!(pool.close().await.failed.is_empty());
            sbx_io::lock(&costs).push((requests(&scene, "first").len(), scene.now()));
            Ok(())
        });
        let began = std::time::Instant::now();
        world.run()?;
        println!("{hosts} hosts: {:?} of this machine's time", began.elapsed());
    }
    let costs = sbx_io::lock(&costs);
    println!("requests and simulated time: {costs:?}");
    assert!(costs[1].0 <= costs[0].0 * 11 && costs[1].1 <= costs[0].1 * 3 / 2, "{costs:?}");
    Ok(())
}

#[test]
fn single_creates_that_wait_together_boot_their_hosts_together() -> Outcome {
    let mut world = World::new(Setup::realistic(1));
    world.client("first", async |client, scene| {
        let pool =
            SandboxPool::create(&client, PoolOptions { per_host: 10, ..Default::default() }, 0)
                .await?;
        try_join_all((0..100).map(|_| pool.sandbox(any()))).await?;
        assert!(scene.now() < secs(8), "{:?}", scene.now());
        Ok(())
    });
    world.run()?;
    assert_eq!(stages(&world), [Stage::Running; 10]);
    Ok(())
}
