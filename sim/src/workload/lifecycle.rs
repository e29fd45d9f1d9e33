//! The actions that replace an execution, or copy a sandbox.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::join_all;
use sbx_client::{Error, MoveOptions, Sandbox};
use tokio::time::sleep;

use super::User;
use super::inside::{read_back, script};
use crate::marks::Mark;
use crate::trace::{Intent, Outcome};

impl User {
    pub(super) async fn pause_and_resume(&self, sandbox: &Sandbox, times: u32) -> Outcome {
        self.shared.disturbed.borrow_mut().push(sandbox.id().clone());
        let work = async |_| {
            sleep(Duration::from_millis(100)).await;
            for _ in 0..times {
                let paused = sandbox.pause().await;
                sandbox.resume().await.and(paused)?;
            }
            Ok(Outcome::Done)
        };
        self.op(Intent::Other("pause and resume"), work).await
    }

    pub(super) async fn churn(&self, sandbox: &Sandbox) -> Outcome {
        let Ok(other) = Sandbox::connect(&self.client, sandbox.id()).await else {
            return Outcome::Done;
        };
        let ask = async |_| {
            for _ in 0..3 {
                self.op(Intent::Other("stats"), async |_| {
                    sandbox.stats().await.map(|_| Outcome::Done)
                })
                .await;
            }
        };
        tokio::join!(biased; self.pause_and_resume(&other, 3), join_all((0..3).map(&ask))).0
    }

    pub(super) async fn carry(&self, sandbox: &Sandbox) -> Outcome {
        let (id, first) = (sandbox.id(), self.shared.ops.get());
        let once = async || sandbox.spawn(script(first, 0, 0).key(first.to_string())).await;
        let spawned =
            self.op(Intent::Spawn(id.clone()), async |_| once().await.map(|_| Outcome::Done)).await;
        if id.member.is_none() || !matches!(spawned, Outcome::Done) {
            return spawned;
        }
        self.shared.disturbed.borrow_mut().push(id.clone());
        let work = async |op| {
            let (mut written, is_moving) = (Vec::new(), Cell::new(true));
            let write = async {
                for name in
                    (0..8).map(|index| format!("f{op}-{index}")).take_while(|_| is_moving.get())
                {
                    written
                        .extend(sandbox.files().write(&name, id.to_string()).await.map(|()| name));
                    sleep(Duration::from_millis(200)).await;
                }
            };
            let carry = async {
                match sandbox.move_to(MoveOptions { to: None, kill_processes: true }).await {
                    Ok(_) => self.shared.scene.mark(&self.name, Mark::Moved),
                    Err(Error::OutcomeUnknown(_)) => {
                        self.shared.scene.mark(&self.name, Mark::MoveLeftUndecided)
                    }
                    Err(_) => {}
                }
                is_moving.set(false);
            };
            tokio::join!(biased; write, carry);
            once().await?;
            read_back(sandbox, &written).await
        };
        self.op(Intent::Move(id.clone()), work).await
    }

    pub(super) async fn fork(&self, sandbox: &Sandbox) -> Outcome {
        if sandbox.id().member.is_none() {
            return Outcome::Done;
        }
        let work = async |op| {
            let file = [format!("f{op}")];
            sandbox.files().write(&file[0], sandbox.id().to_string()).await?;
            let forks = sandbox.fork(2).await?;
            let found = read_back(&forks[1], &file).await;
            Sandbox::kill_all(&forks).await.and(found)
        };
        self.op(Intent::Fork(sandbox.id().clone()), work).await
    }

    /// What a crashed client has left paused or half moved waits for someone to come.
    pub(super) async fn wake_all(&self) -> turmoil::Result {
        let disturbed = self.shared.disturbed.take();
        if disturbed.is_empty() {
            return Ok(());
        }
        // Its last request may still be stalled.
        sleep(Duration::from_millis(2500)).await;
        if self.pool().settle_moves().await? > 0 {
            self.shared.scene.mark(&self.name, Mark::MoveSettledByAnother);
        }
        let wake =
            async |id| match async { Sandbox::connect(&self.client, id).await?.resume().await }
                .await
            {
                Err(error) if matches!(error.cause(), Error::SandboxGone(_)) => Ok(()),
                resumed => resumed,
            };
        let unique: std::collections::BTreeSet<_> = disturbed.iter().collect();
        Ok(join_all(unique.into_iter().map(&wake)).await.into_iter().collect::<Result<(), _>>()?)
    }
}
