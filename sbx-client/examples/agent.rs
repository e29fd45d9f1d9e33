//! An agent loop: a project goes in, the agent runs commands until the tests pass, and the result
//! comes back.
//!
//! `cargo run -p sbx-client --example agent`, with `sbx` on the `PATH`.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use sbx_client::{Client, Command, Error, OutputEvent, Policy, Sandbox, SandboxOptions};

const TEST: &str = "python3 -B test_mean.py";
const MOST_STEPS: usize = 10;

struct Step {
    command: &'static str,
    output: String,
    succeeded: bool,
}

/// A script stands in for the model. It sees what a model would: the steps so far.
fn decide(history: &[Step]) -> Option<&'static str> {
    match history.last() {
        Some(Step { command: TEST, succeeded: true, .. }) => None,
        Some(Step { command: TEST, .. }) => Some("cat mean.py"),
        Some(step) if step.output.contains("//") => Some("sed -i 's|//|/|' mean.py"),
        _ => Some(TEST),
    }
}

/// Shows the output as it comes.
async fn act(sandbox: &Sandbox, command: &'static str) -> Result<Step, Error> {
    println!("$ {command}");
    let limited = Command::shell(command).cwd("/work").timeout(Duration::from_secs(60));
    let (mut execution, mut output) = (sandbox.start(limited).await?, Vec::new());
    loop {
        match execution.next().await? {
            OutputEvent::Stdout(bytes) | OutputEvent::Stderr(bytes) => {
                std::io::stdout().write_all(&bytes)?;
                output.extend(bytes);
            }
            OutputEvent::Exit(exit) => {
                return Ok(Step {
                    command,
                    output: String::from_utf8_lossy(&output).into(),
                    succeeded: exit.success(),
                });
            }
        }
    }
}

async fn solve(sandbox: &Sandbox, project: &Path) -> Result<usize, Error> {
    sandbox.files().upload_dir(project, "/work", |_| ()).await?;
    let mut history = Vec::new();
    while let Some(command) = decide(&history).filter(|_| history.len() < MOST_STEPS) {
        history.push(act(sandbox, command).await?);
    }
    sandbox.files().download_dir("/work", project, |_| ()).await?;
    Ok(history.len())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let project = tempfile::tempdir()?;
    std::fs::write(project.path().join("mean.py"), "def mean(xs): return sum(xs) // len(xs)\n")?;
    std::fs::write(
        project.path().join("test_mean.py"),
        "from mean import mean\nassert mean([1, 2]) == 1.5\n",
    )?;

    let options = SandboxOptions { network: Some(Policy::None), ..Default::default() };
    let sandbox = Sandbox::create(&Client::local()?, options).await?;
    let steps = solve(&sandbox, project.path()).await;
    sandbox.kill().await?;
    print!("After {} steps: {}", steps?, std::fs::read_to_string(project.path().join("mean.py"))?);
    Ok(())
}
