//! Processes as tasks that interpret a [`Script`].

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use sbx_io::{Dial, Stream, lock};
use sbx_protocol::exec::FileTool;
use sbx_protocol::health::Landlock;
use sbx_protocol::ids::{JobId, MemberId, ProcessId, SandboxId};
use sbx_protocol::network::Rules;
use sbx_protocol::pool::{Confinement, MemberInfo};
use sbx_protocol::quota::{Quota, Stats};
use sbx_server::seams::{Cell, Child, Disk, ExitStatus, Machine, SIGKILL, Spawn, SpawnError};
use tokio::io::duplex;
use tokio::sync::{oneshot, watch};
use tokio::time::sleep;

use super::disk::SimDisk;
use super::script::{Script, Stdio};
use crate::Scene;
use crate::trace::{Event, OpId};

/// Small, so that a little output makes many events.
const PIPE_BYTES: usize = 1024;

/// Building and tearing down take time, so that other requests fall in between.
const WORK: Duration = Duration::from_millis(3);

pub struct SimMachine {
    scene: Arc<Scene>,
    job: JobId,
    cells_made: AtomicU32,
    /// On the job's disk, which outlives a restart.
    retired: Arc<AtomicBool>,
}

impl SimMachine {
    pub fn new(scene: Arc<Scene>, job: JobId, retired: Arc<AtomicBool>) -> Self {
        Self { scene, job, cells_made: AtomicU32::new(0), retired }
    }

    fn cell(
        &self,
        member: Option<MemberId>,
        home: &str,
        order: Option<OpId>,
    ) -> io::Result<Arc<dyn Cell>> {
        let (scene, id) = (self.scene.clone(), SandboxId { job: self.job.clone(), member });
        let (witness, written) = (scene.clone(), id.clone());
        let disk = Arc::new(SimDisk::new(Arc::new(move || {
            witness.record(written.job.as_str(), Event::Wrote(written.clone()))
        })));
        disk.make_dirs(Path::new(home))?;
        scene.record(self.job.as_str(), Event::CellMade { sandbox: id.clone(), order });
        Ok(Arc::new(SimCell {
            scene,
            id,
            home: home.into(),
            disk,
            running: Mutex::new(Some(BTreeMap::new())),
            is_frozen: watch::Sender::new(false),
            activation: AtomicU64::new(1),
        }))
    }
}

#[async_trait]
impl Machine for SimMachine {
    fn landlock(&self) -> Landlock {
        Landlock { abi: 6, features: Vec::new() }
    }

    fn preload(&self) -> Option<&str> {
        None
    }

    fn keep_retired(&self) -> io::Result<()> {
        self.retired.store(true, Ordering::Relaxed);
        Ok(())
    }

    fn was_retired(&self) -> bool {
        self.retired.load(Ordering::Relaxed)
    }

    async fn pin_name(&self, _: &str) -> io::Result<Vec<IpAddr>> {
        Err(io::Error::other("it does not resolve"))
    }

    async fn whole(&self, _: Option<Rules>) -> io::Result<Arc<dyn Cell>> {
        self.cell(None, "/", None)
    }

    async fn confine(
        &self,
        id: &MemberId,
        quota: Quota,
        _: Option<Rules>,
    ) -> io::Result<(Arc<dyn Cell>, MemberInfo)> {
        let uid = 20_000 + self.cells_made.fetch_add(1, Ordering::Relaxed);
        let home = format!("/sbx/homes/{id}");
        let cell = self.cell(Some(id.clone()), &home, (quota.max_procs as usize).checked_sub(1))?;
        sleep(WORK).await;
        Ok((
            cell,
            MemberInfo {
                id: id.clone(),
                uid,
                home,
                confinement: Confinement::Landlock,
                network: None,
                origin: None,
            },
        ))
    }
}

struct SimCell {
    scene: Arc<Scene>,
    id: SandboxId,
    home: String,
    disk: Arc<SimDisk>,
    /// The way to signal each command. `None` once destroyed.
    running: Mutex<Option<BTreeMap<ProcessId, oneshot::Sender<i32>>>>,
    is_frozen: watch::Sender<bool>,
    activation: AtomicU64,
}

#[async_trait]
impl Dial for SimCell {
    async fn dial(&self, _: &str, _: u16) -> io::Result<Stream> {
        Err(io::ErrorKind::ConnectionRefused.into())
    }
}

#[async_trait]
impl Cell for SimCell {
    async fn spawn(&self, spawn: Spawn) -> Result<Child, SpawnError> {
        let deleted = || SpawnError::Machine("the sandbox has been deleted".into());
        lock(&self.running).as_ref().ok_or_else(deleted)?;
        let cwd = Path::new(&self.home).join(spawn.cwd.as_deref().unwrap_or(""));
        self.disk.lstat(&cwd).map_err(|error| SpawnError::Cwd {
            cwd: spawn.cwd.clone().unwrap_or_default(),
            cause: error.to_string(),
        })?;
        if spawn.terminal.is_some()
            || matches!(spawn.tool, Some(FileTool::Watch | FileTool::Measure))
        {
            return Err(SpawnError::Machine("terminals and watches are not simulated".into()));
        }
        if spawn.activation.is_some_and(|named| named != self.activation()) {
            return Err(SpawnError::Replaced);
        }
        let script = Script::parse(&spawn, self.disk.clone(), cwd)?;
        let (signaller, signalled) = oneshot::channel();

        lock(&self.running).as_mut().ok_or_else(deleted)?.insert(spawn.id, signaller);
        if let Some(op) = script.op() {
            self.scene.record(self.id.job.as_str(), Event::Ran { sandbox: self.id.clone(), op });
        }

        let (to_stdin, stdin) = spawn.pipe_input.then(|| duplex(PIPE_BYTES)).unzip();
        let (scene, job, op) = (self.scene.clone(), self.id.job.clone(), script.op());
        let on_read = Box::new(move |bytes: &[u8]| {
            op.inspect(|op| {
                scene.record(job.as_str(), Event::Fed { op: *op, bytes: bytes.into() })
            });
        });
        let ((from_stdout, stdout), (from_stderr, stderr)) =
            (duplex(PIPE_BYTES), duplex(PIPE_BYTES));
        // A tool that starts during a freeze runs.
        let mut is_frozen = Some(self.is_frozen.subscribe()).filter(|_| spawn.tool.is_none());
        let mut run = Box::pin(script.run(Stdio { stdin, stdout, stderr, on_read }));
        let run = async move {
            let Some(is_frozen) = &mut is_frozen else { return run.await };
            loop {
                drop(is_frozen.wait_for(|is_frozen| !is_frozen).await);
                tokio::select! {
                    biased;
                    true = async { is_frozen.wait_for(|is_frozen| *is_frozen).await.is_ok() } => {}
                    code = &mut run => return code,
                }
            }
        };
        let process = tokio::spawn(async move {
            tokio::select! {
                biased;
                signal = signalled => ExitStatus::Signal(signal.unwrap_or(SIGKILL)),
                code = run => ExitStatus::Code(code),
            }
        });
        Ok(Child {
            pid: 100 + u32::try_from(spawn.id.0).unwrap_or(0),
            stdin: to_stdin.map(|pipe| Box::new(pipe) as _),
            output: [from_stdout, from_stderr].map(|pipe| Some(Box::new(pipe) as _)),
            terminal: None,
            status: Box::pin(async { process.await.unwrap_or(ExitStatus::Signal(SIGKILL)) }),
        })
    }

    async fn signal(&self, command: ProcessId, signal: i32) {
        let signaller = lock(&self.running).as_mut().and_then(|running| running.remove(&command));
        signaller.map(|signaller| signaller.send(signal));
    }

    async fn kill(&self, command: ProcessId) {
        self.signal(command, SIGKILL).await;
    }

    async fn freeze(&self, is_frozen: bool) -> io::Result<()> {
        sleep(WORK).await;
        self.is_frozen.send_replace(is_frozen);
        Ok(())
    }

    async fn clear(&self) -> io::Result<()> {
        lock(&self.running).iter_mut().for_each(BTreeMap::clear);
        sleep(WORK).await;
        self.activation.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    fn activation(&self) -> u64 {
        self.activation.load(Ordering::Relaxed)
    }

    fn disk(&self) -> Arc<dyn Disk> {
        self.disk.clone()
    }

    // A script has no network.
    async fn restrict(&self, _: Rules) -> io::Result<()> {
        Ok(())
    }

    async fn stats(&self) -> io::Result<Stats> {
        let processes = lock(&self.running)
            .iter()
            .flatten()
            .filter(|(_, signaller)| !signaller.is_closed())
            .count() as u64;
        Ok(Stats { processes, ..Stats::default() })
    }

    async fn destroy(&self) -> io::Result<()> {
        lock(&self.running).take();
        self.scene.record(self.id.job.as_str(), Event::CellGone(self.id.clone()));
        sleep(WORK).await;
        self.disk.remove(Path::new(&self.home), true)
    }
}
