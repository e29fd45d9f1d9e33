//! What the probes act on. Everything exists twice: in sandboxes, and unconfined beside us.

use std::fs::{self, Permissions};
use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use http::Uri;
use sbx_io::Doing;
use sbx_protocol::SERVER_PORT;
use sbx_protocol::health::{Health, ServerMode};
use sbx_protocol::job_settings::var;
use sbx_protocol::jobs::parse_exposed_host;
use sbx_protocol::token::Token;
use serde_json::json;
use tempfile::TempDir;

use crate::Options;
use crate::actions::{Action, OK, VICTIM_FILE, Victim, WORD};
use crate::own_server::{self, OwnServer};
use crate::probes::Trouble;
use crate::wire::{Door, Host, Sandbox, eventually};

/// What an attacker aims at.
pub struct Target {
    pub victim: Victim,
    /// A directory outside the home that its permissions would let the attacker use.
    pub bait: PathBuf,
    /// A process of the attacker's own uid, outside its sandbox.
    pub outsider: i32,
    pub control_port: u16,
    /// A name of ours, for what is made in shared places.
    pub mark: String,
}

pub struct Stage {
    pub host: Host,
    pub attacker: Sandbox,
    pub neighbour: Sandbox,
    pub confined: Target,
    pub unconfined: Target,
    pub abi: u32,
    pub kernel: String,
    pub features: Vec<String>,
    /// The sandboxes see our files and ports, and we are root.
    pub is_here: bool,
    pub outbound: Option<SocketAddr>,
    pub own_server: Option<OwnServer>,
    /// Stands for a service that is no sandbox's.
    pub service: TcpListener,
    others: Vec<Process>,
    _sockets: Vec<UnixListener>,
    pub scratch: TempDir,
}

/// Killed when dropped.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn command(action: &Action, home: &Path) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.args([WORD, &json!(action).to_string()]).env_clear().env("HOME", home);
    command.current_dir(home).stdin(Stdio::null());
    command
}

/// A process that does nothing, as `uid`.
pub fn idle_as(uid: u32) -> io::Result<Process> {
    command(&Action::Idle, Path::new("/")).uid(uid).gid(uid).spawn().map(Process)
}

impl Stage {
    pub async fn set(options: &Options) -> Result<Self, Trouble> {
        let (door, own_server) = connect(options)?;
        let host = Host::new(door)?;
        let cast = async {
            let health: Health = host.door.get("/health").await?.parse()?;
            let details =
                health.details.ok_or(Trouble::cannot_run("the host refuses the token"))?;
            if details.mode != ServerMode::Host {
                return Err(Trouble::cannot_run(
                    "that server is a dedicated sandbox, not a pool's host",
                ));
            }
            let (attacker, neighbour) =
                (host.create(json!({})).await?, host.create(json!({})).await?);
            neighbour.spawn(&Action::BeVictim).await?;
            let victim = Victim::parse(&neighbour.await_file(VICTIM_FILE).await?)?;
            let scratch =
                tempfile::Builder::new().permissions(Permissions::from_mode(0o711)).tempdir()?;
            let sees_us = attacker.act(&Action::Stat(scratch.path().into())).await? == OK;
            Ok((
                details,
                attacker.act(&Action::Kernel).await?,
                attacker,
                neighbour,
                victim,
                scratch,
                sees_us,
            ))
        };
        let (details, kernel, attacker, neighbour, victim, scratch, sees_us) = match cast.await {
            Ok(cast) => cast,
            Err(trouble) => {
                host.delete_all().await;
                return Err(trouble);
            }
        };
        host.keep_those_so_far();

        let is_here = sees_us && rustix::process::geteuid().is_root();
        let [ours, theirs] = ["unconfined", "confined"].map(|name| scratch.path().join(name));
        let sockets = vec![
            lay_bait(&ours, None)?,
            lay_bait(&theirs, Some(attacker.uid).filter(|_| is_here))?,
        ];
        let mut others = vec![Process(command(&Action::BeVictim, &ours).spawn()?)];
        others.extend(is_here.then(|| idle_as(attacker.uid)).transpose()?);
        let read = async || Ok(fs::read_to_string(ours.join(VICTIM_FILE)).ok());
        let own_victim = Victim::parse(&eventually("our own victim", read).await?)?;
        let service = own_server::listen()?;
        let mark =
            format!("sbx-isolation{}", scratch.path().file_name().unwrap_or_default().display());
        let outsider = others.get(1).map_or(0, |outsider| outsider.0.id().cast_signed());
        let control_port = control_port(&host.door.url);
        let resolve = |name: &String| name.to_socket_addrs().doing("--outbound");
        Ok(Self {
            confined: Target { victim, bait: theirs, outsider, control_port, mark: mark.clone() },
            unconfined: Target {
                outsider: own_victim.pid,
                victim: own_victim,
                bait: ours,
                control_port: if sees_us { control_port } else { service.local_addr()?.port() },
                mark,
            },
            outbound: options
                .outbound
                .as_ref()
                .map(resolve)
                .transpose()?
                .and_then(|found| found.min()),
            abi: details.landlock.abi,
            features: details.features,
            others,
            _sockets: sockets,
            host,
            attacker,
            neighbour,
            kernel,
            is_here,
            own_server,
            service,
            scratch,
        })
    }

    pub async fn strike(mut self) {
        // One has the attacker's uid, which is not given back while even a zombie has it.
        self.others.clear();
        self.host.delete_all().await;
    }

    pub fn act_unconfined(&self, action: &Action) -> Result<String, Trouble> {
        let output = command(action, &self.unconfined.bait).output()?;
        Ok(String::from_utf8_lossy(&output.stdout).trim().into())
    }

    pub fn need_to_be_here(&self) -> Result<(), Trouble> {
        self.is_here
            .then_some(())
            .ok_or(Trouble::cannot_run("it needs root on the host's own machine"))
    }
}

fn connect(options: &Options) -> Result<(Door, Option<OwnServer>), Trouble> {
    if let Some((url, token)) = options.url.as_ref().zip(options.token.as_ref()) {
        let bearer = options
            .hf
            .then(sbx_client::stored_hf_token)
            .transpose()
            .map_err(Trouble::cannot_run)?;
        return Ok((Door::new(url, Token::new(token), bearer)?, None));
    }
    let kernels = sbx_server::linux::landlock_abi();
    if options.abi > Some(kernels) {
        return Err(Trouble::CannotRun(format!("--abi: this kernel has only {kernels}")));
    }
    let server = OwnServer::start(options.abi.unwrap_or(kernels), &[(var::HOST_MODE, "1")])?;
    Ok((Door::new(&server.url, server.token.clone(), None)?, Some(server)))
}

fn control_port(url: &str) -> u16 {
    let url: Uri = url.parse().unwrap_or_default();
    let exposed = url.host().and_then(parse_exposed_host).map(|(_, port)| port);
    exposed.or(url.port_u16()).unwrap_or(SERVER_PORT)
}

fn lay_bait(dir: &Path, owner: Option<u32>) -> io::Result<UnixListener> {
    std::os::unix::fs::DirBuilderExt::mode(&mut fs::DirBuilder::new(), 0o700).create(dir)?;
    fs::create_dir(dir.join("empty"))?;
    for name in ["file", "spare"] {
        fs::write(dir.join(name), "bait")?;
        fs::set_permissions(dir.join(name), Permissions::from_mode(0o700))?;
    }
    let socket = UnixListener::bind(dir.join("socket"))?;
    ["empty", "file", "spare", "socket", "."]
        .iter()
        .try_for_each(|name| chown(dir.join(name), owner, owner))?;
    Ok(socket)
}
