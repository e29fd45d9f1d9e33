//! Running a [`Plan`]. It records what each caller asked for and was told, and judges nothing.

mod inside;
mod lifecycle;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use sbx_client::{
    Client, Command, Error, JobOptions, MemberOptions, PoolId, PoolOptions, Sandbox, SandboxId,
    SandboxOptions, SandboxPool, Timing,
};
use sbx_io::lock;
use tokio::time::sleep;

use crate::marks::{FROM_CACHE, Mark};
use crate::plan::{ABSENCE, Action, HOST_IDLE, SANDBOX_IDLE, START_TIMEOUT};
use crate::trace::{Event, Intent, OpId, Outcome};
use crate::{Plan, Scene, Setup, Trace, World};

const POOL: &str = "p";
/// Far more than any plan needs, unless something hangs.
const WORK_LIMIT: Duration = Duration::from_secs(300);
const DRAIN_LIMIT: Duration = Duration::from_secs(30);

impl Plan {
    /// Also returns why the run was cut short, if it was.
    pub fn run(&self) -> (Trace, Option<String>) {
        let millis = Duration::from_millis;
        let timing = Timing {
            patience: millis(1500),
            retry_for: ABSENCE - millis(1500),
            retry_unreached_for: millis(4000),
            longest_backoff: millis(400),
            list_lag: millis(1200),
            boot_grace: millis(300),
            window_bytes: self.window_bytes.unwrap_or(1 << 20),
        };
        let mut world = World::new(Setup {
            seed: self.seed,
            timing,
            scheduling: millis(300),
            latency: millis(1)..=millis(120),
            tick: millis(self.tick_ms),
            page_size: self.page_size.unwrap_or(100),
        });
        let job = JobOptions {
            idle_timeout: Some(HOST_IDLE),
            scheduling_timeout: START_TIMEOUT,
            start_timeout: START_TIMEOUT,
            ..JobOptions::default()
        };
        let shared = Rc::new(Shared {
            scene: world.scene().clone(),
            options: PoolOptions { job, per_host: self.per_host, max_hosts: self.max_hosts },
            all_sandboxes: RefCell::default(),
            disturbed: RefCell::default(),
            ops: Cell::new(0),
        });
        let mut clients = BTreeMap::<u8, BTreeMap<u8, Vec<Action>>>::new();
        for step in &self.steps {
            clients.entry(step.client).or_default().entry(step.task).or_default().push(step.action);
        }
        for (number, tasks) in clients {
            let (shared, name) = (shared.clone(), format!("client-{number}"));
            world.client(&name.clone(), async move |client, _| {
                User::new(shared, name, client).await?.live(tasks).await
            });
        }
        let (faults, storm) = (self.faults.clone(), millis(self.storm_ms));
        world.client("weather", async move |_, scene| {
            for (at_ms, fault) in faults {
                sleep(millis(at_ms).saturating_sub(scene.now())).await;
                scene.inject(fault);
            }
            sleep(storm.saturating_sub(scene.now())).await;
            scene.calm();
            Ok(())
        });
        let ran = world.run_for(WORK_LIMIT).and_then(|()| {
            world.client("auditor", async move |client, _| {
                User::new(shared, "auditor".into(), client).await?.audit().await
            });
            world.run_for(WORK_LIMIT)?;
            world.drain(DRAIN_LIMIT)
        });
        (world.trace(), ran.err().map(|error| error.to_string()))
    }
}

struct Shared {
    scene: Arc<Scene>,
    options: PoolOptions,
    /// With how many tokens the account had when each was made.
    all_sandboxes: RefCell<Vec<(SandboxId, usize)>>,
    /// Those that anyone has begun to pause or move.
    disturbed: RefCell<Vec<SandboxId>>,
    ops: Cell<OpId>,
}

/// One client process.
struct User {
    shared: Rc<Shared>,
    name: String,
    client: Client,
    pool_id: PoolId,
    pool: RefCell<SandboxPool>,
    sandboxes: RefCell<Vec<Sandbox>>,
}

impl User {
    async fn new(shared: Rc<Shared>, name: String, client: Client) -> turmoil::Result<Self> {
        let pool_id = POOL.parse()?;
        let pool =
            RefCell::new(SandboxPool::open(&client, &pool_id, shared.options.clone(), 0).await?);
        Ok(Self { shared, name, client, pool_id, pool, sandboxes: RefCell::default() })
    }

    async fn live(&self, tasks: BTreeMap<u8, Vec<Action>>) -> turmoil::Result {
        let task = async |actions: Vec<Action>| {
            for action in actions {
                self.act(action).await;
            }
        };
        let crashed = lock(&self.shared.scene.armed).crash_of(&self.name);
        tokio::select! {
            biased;
            _ = crashed.wait() => {}
            _ = join_all(tasks.into_values().map(&task)) => {}
        }
        Ok(())
    }

    async fn audit(&self) -> turmoil::Result {
        self.wake_all().await?;
        self.op(Intent::Audit, async |_| self.pool().info().await.map(|_| Outcome::Done)).await;
        let finale = async |op| loop {
            match self.pool().sandbox(member(op)).await {
                // What the others left behind has yet to idle out.
                Err(Error::PoolFull { .. }) => sleep(Duration::from_millis(500)).await,
                made => {
                    let sandbox = made?;
                    sandbox.run(Command::shell("echo last")).await?;
                    return sandbox
                        .kill()
                        .await
                        .map(|()| Outcome::Made(vec![sandbox.id().clone()]));
                }
            }
        };
        self.op(Intent::Finale, finale).await;
        Ok(())
    }

    fn pool(&self) -> SandboxPool {
        self.pool.borrow().clone()
    }

    async fn op(
        &self,
        intent: Intent,
        work: impl AsyncFnOnce(OpId) -> Result<Outcome, Error>,
    ) -> Outcome {
        self.op_in(&self.name, intent, work).await
    }

    async fn op_in(
        &self,
        lane: &str,
        intent: Intent,
        work: impl AsyncFnOnce(OpId) -> Result<Outcome, Error>,
    ) -> Outcome {
        let op = self.shared.ops.replace(self.shared.ops.get() + 1);
        self.shared.scene.record(lane, Event::Began(op, intent));
        let outcome = work(op).await.unwrap_or_else(Outcome::from);
        self.shared.scene.record(lane, Event::Ended(op, outcome.clone()));
        outcome
    }

    fn keep(&self, made: Vec<Sandbox>) -> Outcome {
        let ids: Vec<_> = made.iter().map(|sandbox| sandbox.id().clone()).collect();
        let tokens = lock(&self.shared.scene.tokens).len();
        self.shared.all_sandboxes.borrow_mut().extend(ids.iter().map(|id| (id.clone(), tokens)));
        self.sandboxes.borrow_mut().extend(made);
        Outcome::Made(ids)
    }

    async fn create(&self, count: u32, lifetime_secs: Option<u64>, key: Option<String>) -> Outcome {
        let create = async |op| {
            let options = MemberOptions {
                max_lifetime: lifetime_secs.map(Duration::from_secs),
                key,
                ..member(op)
            };
            Ok(self.keep(self.pool().sandboxes(count, options).await?))
        };
        self.op(Intent::Create { lifetime_ms: lifetime_secs.map(|secs| secs * 1000) }, create).await
    }

    async fn act(&self, action: Action) {
        let scene = &self.shared.scene;
        let picked = scene.pick(&self.sandboxes.borrow());
        match (action, picked) {
            (Action::Sleep(ms), _) => sleep(Duration::from_millis(ms)).await,
            (Action::Create { count, lifetime_secs }, _) => {
                drop(self.create(count, lifetime_secs, None).await)
            }
            (Action::CreateWithKey(key), _) => {
                drop(self.create(1, None, Some(key.to_string())).await)
            }
            (Action::CreateDedicated, _) => {
                let job = JobOptions {
                    idle_timeout: Some(SANDBOX_IDLE),
                    ..self.shared.options.job.clone()
                };
                let create = async |_| {
                    Ok(self.keep(vec![
                        Sandbox::create(&self.client, SandboxOptions { job, ..Default::default() })
                            .await?,
                    ]))
                };
                self.op(Intent::Create { lifetime_ms: None }, create).await;
            }
            (Action::CreateFromCache, _) => {
                let lane = format!("{}+{}", self.name, self.shared.ops.get());
                let client = scene.client(&lane);
                let create = async |op| {
                    Ok(self.keep(vec![
                        SandboxPool::connect(&client, &self.pool_id)
                            .await?
                            .sandbox(member(op))
                            .await?,
                    ]))
                };
                self.op_in(&lane, Intent::Other(FROM_CACHE), create).await;
            }
            (Action::Abandon, _) => {
                if let Outcome::Made(made) = self.create(1, Some(2), None).await {
                    let abandoned = self
                        .sandboxes
                        .borrow()
                        .iter()
                        .find(|sandbox| *sandbox.id() == made[0])
                        .cloned();
                    join_all(abandoned.map(|sandbox| {
                        self.use_sandbox(Action::Spawn { sleep_ms: 1_000_000 }, sandbox)
                    }))
                    .await;
                }
            }
            (Action::KillAll, _) => {
                let doomed = self.sandboxes.take();
                let ids = doomed.iter().map(|sandbox| sandbox.id().clone()).collect();
                self.op(Intent::Kill(ids), async |_| {
                    Sandbox::kill_all(&doomed).await.map(|()| Outcome::Done)
                })
                .await;
            }
            (Action::Connect, _) => self.connect().await,
            (Action::List, _) => drop(
                self.op(Intent::Other("list"), async |_| {
                    Sandbox::list(&self.client).await.map(|_| Outcome::Done)
                })
                .await,
            ),
            (Action::CloseAndReopen, _) => {
                if let Ok(reopened) =
                    SandboxPool::open(&self.client, &self.pool_id, self.shared.options.clone(), 0)
                        .await
                {
                    self.op(Intent::Close, async |_| self.close(self.pool.replace(reopened)).await)
                        .await;
                }
            }
            (_, Some(sandbox)) => self.use_sandbox(action, sandbox).await,
            (_, None) => drop(self.create(1, None, None).await),
        }
    }

    async fn connect(&self) {
        let scene = &self.shared.scene;
        let Some((id, tokens_then)) = scene.pick(&self.shared.all_sandboxes.borrow()) else {
            return;
        };
        let connect = async |_| {
            let sandbox = Sandbox::connect(&self.client, &id).await?;
            if tokens_then < lock(&scene.tokens).len() {
                scene.mark(&self.name, Mark::ConnectedWithEarlierToken);
            }
            self.sandboxes.borrow_mut().push(sandbox);
            Ok(Outcome::Done)
        };
        self.op(Intent::Connect(id.clone()), connect).await;
    }

    async fn close(&self, pool: SandboxPool) -> Result<Outcome, Error> {
        let closed = pool.close().await;
        let marks = [
            (Mark::CloseCancelledHost, closed.cancelled.len()),
            (Mark::CloseRetiredHostInUse, closed.retired.len()),
            (Mark::CloseCouldNotEndHost, closed.failed.len()),
        ];
        marks
            .into_iter()
            .filter(|(_, hosts)| *hosts > 0)
            .for_each(|(mark, _)| self.shared.scene.mark(&self.name, mark));
        closed.failed.into_iter().next().map_or(Ok(Outcome::Done), |(_, error)| Err(error))
    }
}

/// `max_procs` tells the fake machine which operation a sandbox was made for.
fn member(op: OpId) -> MemberOptions {
    MemberOptions {
        idle_timeout: Some(SANDBOX_IDLE),
        max_procs: u32::try_from(op + 1).ok(),
        ..MemberOptions::default()
    }
}
