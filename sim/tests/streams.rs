//! A command's streams, cut at each byte in turn, and left by their caller.
#![allow(clippy::unwrap_used)]

use std::sync::Arc;
use std::time::Duration;

use sbx_client::{Command, Error, LogEvent, OutputEvent, Sandbox, SandboxOptions, Timing};
use sbx_sim::faults::{Aim, Fault, Harm};
use sbx_sim::trace::Event;
use sbx_sim::{Scene, Setup, World};
use tokio::time::sleep;

fn in_a_sandbox<F: Future<Output = turmoil::Result> + 'static>(
    story: impl FnOnce(Sandbox, Arc<Scene>) -> F + 'static,
) -> turmoil::Result {
    let timing = Timing { window_bytes: 200, ..Timing::default() };
    let mut world =
        World::new(Setup { timing, tick: Duration::from_millis(50), ..Setup::realistic(1) });
    world.client("first", async |client, scene| {
        story(Sandbox::create(&client, SandboxOptions::default()).await?, scene).await
    });
    world.run_for(Duration::from_secs(20_000))
}

/// 1200 bytes span the requests, and the replies, of one such command.
fn cut_at_each_byte(of_reply: bool) -> turmoil::Result {
    in_a_sandbox(async move |sandbox, scene| {
        let input: Vec<u8> = (0..=255).rev().collect();
        for after_bytes in 0..1200 {
            scene.inject(Fault::Cut { after_bytes, of_reply });
            let cat = sandbox
                .start(Command::shell("cat; echo end >&2").open_stdin().log_bytes(0))
                .await?;
            let process = cat.process()?;
            let (output, ()) = tokio::try_join!(cat.collect(), process.feed(&input[..]))?;
            assert_eq!(
                (&output.stdout, &*output.stderr),
                (&input, &b"end\n"[..]),
                "cut at {after_bytes}"
            );
        }
        let cuts =
            scene.trace().events().filter(|(_, event)| matches!(event, Event::Fault(..))).count();
        assert!(cuts > 1150, "only {cuts} cuts struck");
        Ok(())
    })
}

#[test]
fn a_request_may_be_cut_at_any_byte() -> turmoil::Result {
    cut_at_each_byte(false)
}

#[test]
fn a_reply_may_be_cut_at_any_byte() -> turmoil::Result {
    cut_at_each_byte(true)
}

#[test]
fn input_waits_for_a_command_that_reads_late() -> turmoil::Result {
    in_a_sandbox(async |sandbox, scene| {
        scene.inject(Fault::Request {
            harm: Harm::Duplicate { after_ms: 9000 },
            aim: Aim::Stream,
            times: 3,
        });
        let input = sbx_sim::fakes::numbers(1000);
        let cat = sandbox.start(Command::shell("sleep 400; cat").open_stdin()).await?;
        let process = cat.process()?;
        assert!(
            tokio::try_join!(cat.collect(), process.feed(input.as_bytes()))?.0.stdout
                == input.as_bytes()
        );
        Ok(())
    })
}

#[test]
fn a_dropped_execution_runs_on_and_is_listed() -> turmoil::Result {
    in_a_sandbox(async |sandbox, _| {
        let id = sandbox
            .start(Command::shell("cat; seq 5000").open_stdin().log_bytes(2000))
            .await?
            .process()?
            .id();
        sleep(Duration::from_secs(2)).await;
        assert_eq!(sandbox.processes().await?[0].exit_code, Some(0));
        let gap = sbx_sim::fakes::numbers(5000).len() as u64 - 2000;
        assert_eq!(sandbox.process(id).logs(false).await?.next().await?, Some(LogEvent::Gap(gap)));
        Ok(())
    })
}

#[test]
fn a_caller_who_was_given_up_on_is_not_shown_a_success() -> turmoil::Result {
    in_a_sandbox(async |sandbox, scene| {
        let mut cat = sandbox.start(Command::new(["cat"]).open_stdin()).await?;
        sleep(Duration::from_secs(1)).await;
        scene.inject(Fault::KillIdleConnections);
        sleep(Duration::from_secs(200)).await;
        assert!(matches!(cat.process()?.write_stdin("late").await, Err(Error::OutputLost(_))));
        assert!(matches!(cat.next().await, Err(Error::OutputLost(_))));
        Ok(())
    })
}

#[test]
fn a_stream_never_goes_on_with_a_command_of_a_restarted_server() -> turmoil::Result {
    in_a_sandbox(async |sandbox, scene| {
        let mut old = sandbox.start(Command::new(["cat"]).open_stdin()).await?;
        scene.inject(Fault::RestartServer);
        sleep(Duration::from_secs(1)).await;
        assert!(sandbox.run(Command::shell("exit 0")).await.is_err());
        let mut new = sandbox.start(Command::new(["cat"]).open_stdin()).await?;
        assert_eq!(new.process()?.id(), old.process()?.id());

        assert!(
            old.process()?.write_stdin("old").await.is_err()
                && old.process()?.kill().await.is_err()
        );
        new.process()?.write_stdin("new").await?;
        assert!(matches!(old.next().await, Err(Error::OutputLost(_))));
        assert_eq!(new.next().await?, OutputEvent::Stdout("new".into()));
        Ok(())
    })
}
