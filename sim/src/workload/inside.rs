//! The actions on one sandbox.

use std::time::Duration;

use bytes::Bytes;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sbx_client::{Command, Error, Output, Sandbox};

use super::User;
use crate::fakes::numbers;
use crate::plan::Action;
use crate::trace::{Failure, Intent, OpId, Outcome};

/// The first word tells the fake machine whose command it is.
pub(super) fn script(op: OpId, lines: u32, sleep_ms: u64) -> Command {
    let secs = Duration::from_millis(sleep_ms).as_secs_f64();
    Command::shell(format!("echo {op}; seq {lines}; sleep {secs}; echo end"))
}

fn output_of_script(op: OpId, lines: u32) -> Vec<u8> {
    format!("{op}\n{}end\n", numbers(lines)).into()
}

fn exited(Output { stdout, stderr, exit }: Output) -> Outcome {
    Outcome::Exited { output: [stdout, stderr], success: exit.success() }
}

/// Each file holds the same. The fake disk of a dedicated sandbox does not outlive a restart.
pub(super) async fn read_back(sandbox: &Sandbox, files: &[String]) -> Result<Outcome, Error> {
    let mut outcome = Outcome::Done;
    for file in files {
        outcome = match sandbox.files().read(file).await {
            Err(Error::FileNotFound(_)) if sandbox.id().member.is_some() => {
                return Ok(Outcome::Missing(file.clone()));
            }
            content => Outcome::Read(String::from_utf8_lossy(&content?).into()),
        };
    }
    Ok(outcome)
}

impl User {
    pub(super) async fn use_sandbox(&self, action: Action, sandbox: Sandbox) {
        let id = sandbox.id().clone();
        let run = |lines| Intent::Run {
            sandbox: id.clone(),
            stdin: Vec::new(),
            output: [output_of_script(self.shared.ops.get(), lines), Vec::new()],
        };
        let outcome = match action {
            Action::Run { lines, sleep_ms } => {
                self.op(run(lines), async |op| {
                    sandbox.run(script(op, lines, sleep_ms)).await.map(exited)
                })
                .await
            }
            Action::RunTwiceWithKey => {
                let twice = async |op: OpId| {
                    sandbox.run(script(op, 2, 0).key(op.to_string())).await?;
                    sandbox.run(script(op, 2, 0).key(op.to_string())).await.map(exited)
                };
                self.op(run(2), twice).await
            }
            Action::PauseAndResume => {
                let during =
                    self.op(run(2), async |op| sandbox.run(script(op, 2, 1300)).await.map(exited));
                tokio::join!(biased; during, self.pause_and_resume(&sandbox, 1)).0
            }
            Action::Churn => self.churn(&sandbox).await,
            Action::Move => self.carry(&sandbox).await,
            Action::Fork => self.fork(&sandbox).await,
            Action::RotateKey { revoke } => {
                self.op(Intent::Other("rotate"), async |_| {
                    sandbox.rotate_key(revoke).await.map(|_| Outcome::Done)
                })
                .await
            }
            Action::Pipe { bytes } => self.pipe(&sandbox, bytes).await,
            Action::Follow { lines } => self.follow(&sandbox, lines).await,
            Action::Spawn { sleep_ms } => {
                let spawn =
                    async |op| sandbox.spawn(script(op, 0, sleep_ms)).await.map(|_| Outcome::Done);
                self.op(Intent::Spawn(id.clone()), spawn).await
            }
            Action::Files => {
                let write_and_read = async |op| {
                    sandbox.files().write(format!("f{op}"), id.to_string()).await?;
                    read_back(&sandbox, &[format!("f{op}")]).await
                };
                self.op(Intent::Files(id.clone()), write_and_read).await
            }
            _ => {
                self.op(Intent::Kill(vec![id.clone()]), async |_| {
                    sandbox.kill().await.map(|()| Outcome::Done)
                })
                .await
            }
        };
        if action == Action::Kill || matches!(outcome, Outcome::Failed(Failure::Gone, _)) {
            self.sandboxes.borrow_mut().retain(|kept| *kept.id() != id);
        }
    }

    /// It keeps no log, so only what it owes its caller can be had again.
    async fn pipe(&self, sandbox: &Sandbox, len: u16) -> Outcome {
        let op = self.shared.ops.get();
        let input: Bytes =
            StdRng::seed_from_u64(op as u64).random_iter::<u8>().take(len.into()).collect();
        let output =
            [[format!("{op}\n").as_bytes(), &input].concat(), numbers(40).repeat(2).into()];
        let intent = Intent::Run { sandbox: sandbox.id().clone(), stdin: input.to_vec(), output };
        let pipe = async |_| {
            let command = Command::shell(format!("echo {op}; seq 40 >&2; cat; seq 40 >&2"));
            let execution = sandbox.start(command.open_stdin().log_bytes(0)).await?;
            let process = execution.process()?;
            let feed = async {
                process.write_stdin(input.slice(..input.len() / 3)).await?;
                process.feed(&input[input.len() / 3..]).await
            };
            tokio::select! {
                biased;
                output = execution.collect() => output.map(exited),
                Err(error) = feed => Err(error),
            }
        };
        self.op(intent, pipe).await
    }

    async fn follow(&self, sandbox: &Sandbox, lines: u32) -> Outcome {
        let (first, mut started) = (self.shared.ops.get(), None);
        let spawn = async |op| {
            started = Some(sandbox.spawn(script(op, lines, 400).log_bytes(500)).await?.id);
            Ok(Outcome::Done)
        };
        // A restarted server would give the id to another command.
        let (spawned, is_pooled) = (
            self.op(Intent::Spawn(sandbox.id().clone()), spawn).await,
            sandbox.id().member.is_some(),
        );
        let Some(id) = started.filter(|_| is_pooled) else { return spawned };
        let follow = async |_| {
            let (mut logs, mut events) = (sandbox.process(id).logs(true).await?, Vec::new());
            while let Some(event) = logs.next().await? {
                events.push(event);
            }
            Ok::<_, Error>(Outcome::Followed(events))
        };
        self.op(Intent::Follow(output_of_script(first, lines)), follow).await
    }
}
