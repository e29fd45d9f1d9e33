//! A server of our own: this program, under another name.

use std::io::{self, BufRead, BufReader};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode, Stdio};

use rustix::process::{Pid, Signal};
use sbx_io::{Random, SystemRandom};
use sbx_protocol::job_settings::{SERVER_PROGRAM, var};
use sbx_protocol::token::Token;

const HELD_TO: &str = "SBX_ISOLATION_ABI";

pub fn be() -> ExitCode {
    let kernels = sbx_server::linux::landlock_abi();
    let held_to = std::env::var(HELD_TO).ok().and_then(|abi| abi.parse().ok());
    if held_to.is_some() {
        let _ = rustix::process::set_parent_process_death_signal(Some(Signal::TERM));
    }
    sbx_server::linux::main_at_abi(held_to.unwrap_or(kernels).min(kernels))
}

/// On loopback, at a port that the kernel would not pick by itself: those are closed to sandboxes.
pub fn listen() -> io::Result<TcpListener> {
    let first = 10_000 + u16::from_ne_bytes(<dyn Random>::bytes(&SystemRandom)) % 10_000;
    let bind = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
    (first..first + 100).find_map(|port| bind(port).ok()).map_or_else(|| bind(first), Ok)
}

pub struct OwnServer {
    process: Child,
    pub url: String,
    pub token: Token,
}

impl OwnServer {
    /// If it does not start, the error is what it said.
    pub fn start(abi: u32, settings: &[(&str, &str)]) -> io::Result<Self> {
        let (port, token) = (
            listen()?.local_addr()?.port(),
            Token::from_random(<dyn Random>::bytes(&SystemRandom)),
        );
        let process = Command::new("/proc/self/exe")
            .arg0(SERVER_PROGRAM)
            .env_clear()
            .envs([(var::BIND, "127.0.0.1"), (var::TOKEN, token.expose())])
            .envs([(var::PORT, port.to_string()), (HELD_TO, abi.to_string())])
            .envs(settings.iter().copied())
            .envs(sbx_io::planted_variable())
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()?;
        let mut server = Self { process, url: format!("http://127.0.0.1:{port}"), token };
        let mut said = String::new();
        server
            .process
            .stderr
            .as_mut()
            .map(|log| BufReader::new(log).read_line(&mut said))
            .transpose()?;
        if said.contains("listening on") { Ok(server) } else { Err(io::Error::other(said.trim())) }
    }
}

impl Drop for OwnServer {
    fn drop(&mut self) {
        let _ = rustix::process::kill_process(Pid::from_child(&self.process), Signal::TERM);
        let _ = self.process.wait();
    }
}
