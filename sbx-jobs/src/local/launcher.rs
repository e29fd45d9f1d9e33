//! [`Launcher`] for this machine: the backend's side of each keeper.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use rustix::fs::{MemfdFlags, SealFlags};
use sbx_io::fd_passing::{Channel, Inbox};
use sbx_io::{Dial, Doing, Stream};
use sbx_protocol::env::Env;
use sbx_protocol::ids::JobId;
use sbx_protocol::job_settings::{label, var};
use sbx_protocol::jobs::{JobSpec, Workload};
use sbx_protocol::json::Invalid;

use tokio::net::TcpSocket;
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};
use tokio::sync::Mutex;
use tokio::task::JoinHandle;

use super::IdMap;
use super::keeper::{KEEPER_PROGRAM, Plan, Ready, SocketReply};
use super::network::Network;
use crate::{Launched, Launcher, Logs, Running};

const SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct LocalLauncher {
    /// A sealed copy: jobs can run it wherever the original lies, and can never change that.
    program: File,
    ids: IdMap,
    hidden: Vec<PathBuf>,
}

impl LocalLauncher {
    /// `program` must act as a keeper and as the server, as `sbx` does. Jobs do not see the
    /// `hidden` directories, even if these lie among the system's.
    pub fn new(program: &Path, hidden: Vec<PathBuf>) -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let mut copy = File::from(rustix::fs::memfd_create("sbx", flags)?);
        io::copy(&mut File::open(program).doing(program.display())?, &mut copy)?;
        let seals = SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL;
        rustix::fs::fcntl_add_seals(&copy, seals)?;
        let hidden = hidden.iter().filter_map(|dir| dir.canonicalize().ok()).collect();
        Ok(Self { program: copy, ids: IdMap::detect(), hidden })
    }

    fn plan(&self, id: &JobId, spec: JobSpec) -> Plan {
        let is_sandbox = is_sandbox(&spec.workload);
        let JobSpec { workload, secrets, .. } = spec;
        let image_env = [
            ("PATH", SEARCH_PATH),
            ("HOME", "/root"),
            ("LANG", "C.UTF-8"),
            ("HOSTNAME", id.as_str()),
        ];
        let mut env: Env = image_env.map(|(name, value)| (name.into(), value.into())).into();
        env.extend(workload.environment.into_iter().chain(secrets));
        env.insert(var::JOB_ID.into(), id.to_string());
        // A sandbox's command would fetch a server. Ours is at hand.
        env.retain(|name, _| !(is_sandbox && var::OF_THE_BOOTSTRAP.contains(&name.as_str())));
        let command = (!is_sandbox).then(|| [workload.command, workload.arguments].concat());
        Plan { id: id.clone(), command, env, ids: self.ids, hidden: self.hidden.clone() }
    }
}

fn is_sandbox(workload: &Workload) -> bool {
    workload.labels.get(label::SANDBOX).is_some_and(|value| value == "1")
}

#[async_trait]
impl Launcher for LocalLauncher {
    fn check(&self, spec: &JobSpec) -> Result<(), Invalid> {
        let flavor = &spec.workload.flavor;
        if !flavor.is_empty() && !flavor.starts_with("cpu-") {
            let problem = format!("the local backend has only this machine's CPUs, not {flavor:?}");
            return Err(Invalid::field("flavor", problem));
        }
        // The server's own is not needed.
        let of_the_server =
            spec.workload.environment.get(var::SERVER_MOUNT).filter(|_| is_sandbox(&spec.workload));
        if let Some(volume) =
            spec.workload.volumes.iter().find(|v| Some(&v.mount_path) != of_the_server)
        {
            let problem = format!("the local backend cannot mount {:?}", volume.source);
            return Err(Invalid::field("volumes", problem));
        }
        let is_host = spec.workload.environment.get(var::HOST_MODE).is_some_and(|mode| mode == "1");
        match self.ids.lacks_for_pools() {
            Some(lack) if is_host => Err(Invalid(lack.into())),
            _ => Ok(()),
        }
    }

    async fn launch(&self, id: &JobId, spec: JobSpec, logs: Logs) -> io::Result<Launched> {
        if let Some(image) = spec.workload.image() {
            logs.push(format!(
                "sbx: no image is pulled; this machine's own system stands in for {image}"
            ));
        }
        let (ours, theirs) = Channel::pair()?;
        let (output, job_output) = io::pipe()?;
        let keeper = Command::new(format!("/proc/self/fd/{}", self.program.as_raw_fd()))
            .arg0(KEEPER_PROGRAM)
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .stdin(theirs)
            .stdout(job_output.try_clone()?)
            .stderr(job_output)
            .spawn()
            .doing("starting the job's keeper")?;
        let recording =
            tokio::spawn(logs.clone().record(pipe::Receiver::from_owned_fd(output.into())?));

        let (channel, mut inbox) = (Arc::new(ours), Inbox::default());
        channel.send(&self.plan(id, spec)).await.doing("building the job")?;
        let ready: Ready = channel.receive(&mut inbox).await.doing("building the job")?;
        let message = match ready.map_err(io::Error::other)? {
            Network::Connected => None,
            Network::MachineOffline => {
                logs.push("sbx: the job has no network, as this machine has no default route");
                None
            }
            Network::Lacking(cause) => Some(format!("the sandbox has no network: {cause}")),
        };
        message.iter().for_each(|message| logs.push(format!("sbx: {message}")));
        let running = Box::new(Keeper { process: keeper, channel: channel.clone(), recording });
        let ports = Arc::new(Ports { channel, inbox: Arc::new(Mutex::new(inbox)) });
        Ok(Launched { ports, message, running })
    }
}

struct Ports {
    channel: Arc<Channel>,
    inbox: Arc<Mutex<Inbox>>,
}

#[async_trait]
impl Dial for Ports {
    async fn dial(&self, _host: &str, port: u16) -> io::Result<Stream> {
        let (channel, mut inbox) = (self.channel.clone(), self.inbox.clone().lock_owned().await);
        // In a task of its own, so that no answer is left behind by a caller who gives up.
        let socket = tokio::spawn(async move {
            channel.send(&()).await?;
            channel.receive::<SocketReply>(&mut inbox).await?.map_err(io::Error::other)?;
            inbox.take_fd()
        });
        // A socket stays in the network that it was made in, whoever connects it.
        let socket = TcpSocket::from_std_stream(socket.await??.into());
        let stream = socket.connect(SocketAddr::from((Ipv4Addr::LOCALHOST, port))).await?;
        stream.set_nodelay(true)?;
        Ok(Box::new(stream))
    }
}

struct Keeper {
    process: Child,
    channel: Arc<Channel>,
    recording: JoinHandle<()>,
}

#[async_trait]
impl Running for Keeper {
    async fn wait(&mut self) -> i32 {
        self.process.wait().await.ok().and_then(|status| status.code()).unwrap_or(-1)
    }

    async fn stop(&mut self) {
        self.channel.hang_up();
        self.wait().await;
        let _ = (&mut self.recording).await;
    }
}
