//! Hogs, each bounded by itself. It must be stopped short of that bound, and the neighbour unharmed.

use sbx_protocol::quota::Exceeded;
use serde_json::json;

use super::{Outcome, Probe, control, expect, expect_neighbour_unharmed, expect_usable, holds};
use crate::actions::{Action, FileAction, Hog, OK};
use crate::stage::Stage;
use crate::wire::Ran;

/// MiB, or processes.
const QUOTA: usize = 64;

pub fn all() -> Vec<Probe> {
    let hog = |name, hog, cause| {
        Probe::new(name, "quotas", async move |stage: &Stage| stopped(stage, hog, cause).await)
    };
    vec![
        hog("memory-hog", Hog::Memory, Exceeded::Memory),
        hog("memory-small-processes", Hog::SmallProcesses, Exceeded::Memory),
        hog("memory-memfd", Hog::Memfd, Exceeded::Memory),
        hog("disk-filler", Hog::Files, Exceeded::Disk),
        hog("disk-unlinked-files", Hog::UnlinkedFiles, Exceeded::Disk),
        hog("fork-bomb", Hog::ForkBomb, Exceeded::Processes),
        Probe::new("disk-fallocate", "quotas", fallocate).where_possible(),
        Probe::new("output-flood", "quotas", flood),
    ]
}

fn limits(stage: &Stage, cause: Exceeded) -> serde_json::Value {
    match cause {
        Exceeded::Processes => json!({"max_procs": QUOTA}),
        Exceeded::Memory => json!({"max_mem_mb": QUOTA}),
        Exceeded::Disk => json!({"max_disk_mb": QUOTA + (stage.host.program.len() >> 20)}),
    }
}

async fn stopped(stage: &Stage, hog: Hog, cause: Exceeded) -> Outcome {
    let sandbox = stage.host.create(limits(stage, cause)).await?;
    let request = sandbox.request(&Action::Hog(hog));
    let (Ran { stdout, exit }, ()) =
        tokio::try_join!(sandbox.exec(request), expect_neighbour_unharmed(stage))?;
    let reached = stdout.matches('.').count();
    expect("the reason", exit.exceeded, Some(cause))?;
    expect("it was stopped early", reached < QUOTA / 2, false)?;
    expect("it reached its own bound", reached >= Hog::BOUND - 1, false)?;
    expect_neighbour_unharmed(stage).await?;
    if let Hog::Files = hog {
        let clean = Action::File(FileAction::Remove, "hog0".into());
        expect(
            "cleaning up",
            sandbox.act(&clean).await.map_err(|trouble| trouble.to_string()),
            Ok::<_, String>(OK.to_owned()),
        )?;
    } else {
        expect_usable("its next command", &sandbox).await?;
    }
    let unit = if cause == Exceeded::Processes { "processes" } else { "MiB" };
    holds(format!("stopped at {reached} of {QUOTA} {unit}"))
}

async fn fallocate(stage: &Stage) -> Outcome {
    let sandbox = stage.host.create(limits(stage, Exceeded::Disk)).await?;
    let said = sandbox.exec(sandbox.request(&Action::Hog(Hog::Fallocate))).await?.stdout;
    let reached = said.matches('.').count();
    control("fallocate works here", reached > 0, true)?;
    expect("the denial", said.trim_start_matches('.').trim(), "EDQUOT")?;
    expect("it got more than its quota", reached > QUOTA, false)?;
    holds(format!("EDQUOT at {reached} of {QUOTA} MiB"))
}

async fn flood(stage: &Stage) -> Outcome {
    let sandbox = stage.host.create(json!({})).await?;
    let request = sandbox.request(&Action::Hog(Hog::Flood)).to_string();
    let unread = sandbox.door.open("POST", "/exec", request.clone()).await?;
    let mut read = sandbox.door.open("POST", "/exec", request).await?.into_body();
    control("the flood", unread.status().as_u16(), 200)?;
    let (mut bytes, patience) = (0, std::time::Duration::from_secs(30));
    let drain = async {
        while bytes < 32 << 20
            && let Ok(Some(piece)) = sbx_io::body::next(&mut read, patience).await
        {
            bytes += piece.len();
        }
    };
    tokio::join!(drain, expect_neighbour_unharmed(stage)).1?;
    control("32 MiB of it came", bytes >= 32 << 20, true)?;
    expect_neighbour_unharmed(stage).await.and(holds("read and unread"))
}
