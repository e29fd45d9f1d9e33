//! Processes as tasks that interpret a [`Script`].

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use sbx_io::{Dial, Stream, lock};
use sbx_protocol::health::Landlock;
use sbx_protocol::ids::{MemberId, ProcessId};
use sbx_protocol::pool::{Confinement, MemberInfo};
use sbx_server::seams::{
    Cell, Child, Disk, ExitStatus, Machine, Quota, SIGKILL, Spawn, SpawnError,
};
use tokio::io::duplex;
use tokio::sync::oneshot;

use super::disk::SimDisk;
use super::script::{Script, Stdio};

const PIPE_BYTES: usize = 64 * 1024;

#[derive(Default)]
pub struct SimMachine {
    cells_made: AtomicU32,
}

#[async_trait]
impl Machine for SimMachine {
    fn landlock(&self) -> Landlock {
        Landlock { abi: 6, features: Vec::new() }
    }

    async fn whole(&self) -> io::Result<Arc<dyn Cell>> {
        SimCell::at("/")
    }

    async fn confine(&self, id: &MemberId, _: Quota) -> io::Result<(Arc<dyn Cell>, MemberInfo)> {
        let uid = 20_000 + self.cells_made.fetch_add(1, Ordering::Relaxed);
        let home = format!("/sbx/homes/{id}");
        let cell = SimCell::at(&home)?;
        Ok((
            cell,
            MemberInfo {
                id: id.clone(),
                uid,
                home,
                confinement: Confinement::Landlock,
                network: None,
            },
        ))
    }
}

struct SimCell {
    home: String,
    disk: Arc<SimDisk>,
    /// The way to signal each command. `None` once destroyed.
    running: Mutex<Option<BTreeMap<ProcessId, oneshot::Sender<i32>>>>,
}

impl SimCell {
    fn at(home: &str) -> io::Result<Arc<dyn Cell>> {
        let disk = Arc::new(SimDisk::default());
        disk.make_dirs(Path::new(home))?;
        Ok(Arc::new(Self { home: home.into(), disk, running: Mutex::new(Some(BTreeMap::new())) }))
    }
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
        let cwd = Path::new(&self.home).join(spawn.cwd.as_deref().unwrap_or(""));
        self.disk.lstat(&cwd).map_err(|error| SpawnError::Cwd {
            cwd: spawn.cwd.clone().unwrap_or_default(),
            cause: error.to_string(),
        })?;
        let script = Script::parse(&spawn, self.disk.clone(), cwd)?;
        let (signaller, signalled) = oneshot::channel();
        let deleted = || SpawnError::Machine("the sandbox has been deleted".into());
        lock(&self.running).as_mut().ok_or_else(deleted)?.insert(spawn.id, signaller);

        let pipe = |wanted: bool| wanted.then(|| duplex(PIPE_BYTES)).unzip();
        let (to_stdin, stdin) = pipe(spawn.pipe_input);
        let ((from_stdout, stdout), (from_stderr, stderr)) =
            (pipe(spawn.pipe_output), pipe(spawn.pipe_output));
        let process = tokio::spawn(async move {
            tokio::select! {
                biased;
                signal = signalled => ExitStatus::Signal(signal.unwrap_or(SIGKILL)),
                code = script.run(Stdio { stdin, stdout, stderr }) => ExitStatus::Code(code),
            }
        });
        Ok(Child {
            pid: 100 + u32::try_from(spawn.id.0).unwrap_or(0),
            stdin: to_stdin.map(|pipe| Box::new(pipe) as _),
            output: from_stdout
                .zip(from_stderr)
                .map(|(out, err)| [Box::new(out) as _, Box::new(err) as _]),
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

    fn disk(&self) -> Arc<dyn Disk> {
        self.disk.clone()
    }

    async fn destroy(&self) -> io::Result<()> {
        lock(&self.running).take();
        self.disk.remove(Path::new(&self.home), true)
    }
}
