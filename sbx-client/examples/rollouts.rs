//! A rollout fan-out: each candidate program is scored in a fresh sandbox, offline and in limited time.
//!
//! `cargo run -p sbx-client --example rollouts [COUNT]`, with `sbx` on the `PATH`. A pool needs
//! root, or a range in `/etc/subuid`.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use sbx_client::{Client, Command, Error, MemberOptions, Policy, PoolOptions, SandboxPool};

/// Stand-ins for what a policy would sample: right, wrong, broken and endless.
const CANDIDATES: [&str; 4] = [
    "def add(a, b): return a + b",
    "def add(a, b): return a * b",
    "def add(a, b) return",
    "def add(a, b):\n    import time; time.sleep(3600)",
];
const GRADER: &str = "from solution import add; assert add(2, 3) == 5";
const AT_ONCE: usize = 16;

async fn rollout(pool: &SandboxPool, candidate: &str) -> Result<&'static str, Error> {
    let options =
        MemberOptions { network: Some(Policy::None), max_mem_mb: Some(256), ..Default::default() };
    let sandbox = pool.sandbox(options).await?;
    sandbox.files().write("solution.py", candidate).await?;
    let graded = sandbox
        .run(Command::new(["python3", "-c", GRADER]).timeout(Duration::from_secs(5)))
        .await?;
    sandbox.kill().await?;
    Ok(match graded.exit {
        exit if exit.success() => "passed",
        exit if exit.timed_out => "timed out",
        _ => "failed",
    })
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let count = std::env::args().nth(1).map_or(Ok(32), |count| count.parse())?;
    let pool = SandboxPool::create(&Client::local()?, PoolOptions::default(), 1).await?;
    let rollouts = stream::iter(CANDIDATES.iter().cycle().take(count))
        .map(|candidate| rollout(&pool, candidate));
    let verdicts: Result<Vec<_>, _> = rollouts.buffer_unordered(AT_ONCE).try_collect().await;
    // This also ends the sandbox of a rollout that met an error.
    for (host, error) in pool.close().await.failed {
        eprintln!("host {host} is left until it idles out: {error}");
    }

    let verdicts = verdicts?;
    for kind in ["passed", "failed", "timed out"] {
        println!("{kind}: {}", verdicts.iter().filter(|verdict| **verdict == kind).count());
    }
    Ok(())
}
