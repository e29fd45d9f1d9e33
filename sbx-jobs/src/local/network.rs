//! A job's way out: `pasta`, with nothing forwarded in and nothing mapped to the machine.

use std::fs;
use std::io::{self, Read};
use std::net::IpAddr;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use super::sys;

pub const INTERFACE: &str = "eth0";
const START_WAIT: Duration = Duration::from_secs(5);
/// Where the job sends DNS queries for a resolver on the machine's loopback.
const DNS_RELAY: &str = "169.254.1.1";

#[derive(Debug, Serialize, Deserialize)]
pub enum Network {
    Connected,
    MachineOffline,
    Lacking(String),
}

/// The job's `resolv.conf`.
pub struct Resolver {
    conf: String,
    is_relayed: bool,
}

impl Resolver {
    pub fn of_machine() -> Self {
        Self::from_conf(&fs::read_to_string("/etc/resolv.conf").unwrap_or_default())
    }

    fn from_conf(machine: &str) -> Self {
        let is_loopback = |line: &&str| {
            let server =
                line.trim().strip_prefix("nameserver").map(|ip| ip.trim().parse::<IpAddr>());
            matches!(server, Some(Ok(ip)) if ip.is_loopback())
        };
        let relay = format!("nameserver {DNS_RELAY}");
        let lines = machine.lines().map(|line| if is_loopback(&line) { &relay } else { line });
        Self {
            conf: lines.flat_map(|line| [line, "\n"]).collect(),
            is_relayed: machine.lines().any(|line| is_loopback(&line)),
        }
    }

    pub fn conf(&self) -> &str {
        &self.conf
    }
}

/// Killed when dropped.
pub struct Pasta(Child);

impl Pasta {
    pub fn connect(job: Pid, resolver: &Resolver) -> (Network, Option<Self>) {
        if !machine_is_online() {
            return (Network::MachineOffline, None);
        }
        match Self::start(job, resolver) {
            Ok(pasta) => (Network::Connected, Some(pasta)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                (Network::Lacking("`pasta` is not installed (Debian: passt)".into()), None)
            }
            Err(error) => (Network::Lacking(format!("`pasta` failed: {error}")), None),
        }
    }

    fn start(job: Pid, resolver: &Resolver) -> io::Result<Self> {
        let job = job.as_raw_pid().to_string();
        let mut command = Command::new("pasta");
        command.args(["--foreground", "--quiet", "--config-net", "--no-map-gw"]);
        command.args([
            "--tcp-ports",
            "none",
            "--udp-ports",
            "none",
            "--tcp-ns",
            "none",
            "--udp-ns",
            "none",
        ]);
        command.args(["--ns-ifname", INTERFACE]);
        if resolver.is_relayed {
            command.args(["--dns-forward", DNS_RELAY]);
        }
        if rustix::process::geteuid().is_root() {
            // It would turn into `nobody`, who may not enter the job. Entering drops its powers.
            command.args(["--runas", "0"]);
        }
        // We read this only if it fails, so it must never wait for us, nor find the pipe closed.
        let (stderr, writer) = io::pipe()?;
        rustix::fs::fcntl_setfl(&writer, rustix::fs::OFlags::NONBLOCK)?;
        command.arg(&job).stdin(stderr.try_clone()?).stdout(Stdio::null()).stderr(writer);
        sys::die_with_us(&mut command);
        let mut pasta = Self(command.spawn()?);
        drop(command);
        let began = Instant::now();
        while !has_default_route(&job) {
            if pasta.0.try_wait()?.is_some() {
                return Err(io::Error::other(last_words(stderr)));
            }
            if began.elapsed() > START_WAIT {
                return Err(io::ErrorKind::TimedOut.into());
            }
            std::thread::sleep(Duration::from_micros(500));
        }
        Ok(pasta)
    }
}

fn last_words(mut stderr: io::PipeReader) -> String {
    let mut text = String::new();
    let _ = stderr.read_to_string(&mut text);
    text.lines().rfind(|line| !line.contains("syslog")).unwrap_or("it gave no reason").to_owned()
}

impl Drop for Pasta {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn machine_is_online() -> bool {
    has_default_route("self")
}

/// Whether the network of this process (a pid, or `self`) has a way out.
fn has_default_route(process: &str) -> bool {
    let any_route = |table: &str, is_default: fn(&[&str]) -> bool| {
        let routes = fs::read_to_string(format!("/proc/{process}/net/{table}")).unwrap_or_default();
        routes.lines().any(|route| is_default(&route.split_whitespace().collect::<Vec<_>>()))
    };
    any_route("route", |route| matches!(route, [_, "00000000", _, _, _, _, _, "00000000", ..]))
        || any_route(
            "ipv6_route",
            |route| matches!(route, [_, "00", .., device] if *device != "lo"),
        )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_loopback_resolver_is_relayed() {
        let stub = Resolver::from_conf("nameserver\t127.0.0.53\r\nsearch lan");
        assert_eq!((stub.conf(), stub.is_relayed), ("nameserver 169.254.1.1\nsearch lan\n", true));
        let plain = Resolver::from_conf("nameserver 192.0.2.1\n");
        assert_eq!((plain.conf(), plain.is_relayed), ("nameserver 192.0.2.1\n", false));
    }
}
