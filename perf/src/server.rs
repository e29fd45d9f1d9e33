//! A server under measurement, with processes and a `/sbx` that no other one sees.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::{Duration, Instant};

use sbx_protocol::signing::Signer;
use sbx_protocol::token::Token;
use tempfile::TempDir;

use crate::Connection;

pub(crate) const TOKEN: &str = "bench";
/// Says when the server is about to start.
const ENTER: &str = r#"mount --bind "$1" /sbx && cd /sbx/work && echo && exec "$0" >/dev/null"#;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Dedicated,
    Pooled,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Dedicated => "dedicated",
            Self::Pooled => "pooled",
        }
    }
}

pub fn signer() -> Signer {
    Signer::derive(&Token::new("hf"), "bench", 0)
}

/// A program that `just dist` has built.
pub fn shipped(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/static").join(name)
}

pub(crate) fn scratch() -> TempDir {
    assert!(std::process::id() < 1000, "run this through `just`, which contains the servers");
    tempfile::tempdir_in("/sbx").unwrap()
}

pub struct Server {
    process: Child,
    pub port: u16,
    /// When its program was executed.
    pub started: Instant,
    state: TempDir,
}

impl Server {
    /// Returns once it listens.
    pub fn launch(program: &Path, mode: Mode) -> Self {
        static LAUNCHED: AtomicU16 = AtomicU16::new(0);
        let (port, state) = (10_000 + LAUNCHED.fetch_add(1, Relaxed) % 10_000, scratch());
        fs::create_dir(state.path().join("work")).unwrap();
        let mut process = Command::new("unshare")
            .args(["--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", ENTER])
            .args([program, state.path()])
            .env_clear()
            .envs([("PATH", "/usr/bin:/bin"), ("SBX_TOKEN", TOKEN), ("SBX_CAPACITY", "4096")])
            .env("SBX_HOST_MODE", u8::from(mode == Mode::Pooled).to_string())
            .env("SBX_PORT", port.to_string())
            .env("SBX_VERIFY_KEYS", signer().public().to_string())
            .stdout(Stdio::piped())
            .stderr(fs::File::create(state.path().join("log")).unwrap())
            .spawn()
            .unwrap();
        let _ = std::io::Read::read(process.stdout.as_mut().unwrap(), &mut [0]);
        let mut server = Self { process, port, started: Instant::now(), state };
        while Connection::to(port).is_err() {
            let is_starting = server.process.try_wait().unwrap().is_none()
                && server.started.elapsed() < Duration::from_secs(10);
            let log = || fs::read_to_string(server.state.path().join("log")).unwrap();
            assert!(is_starting, "{} does not listen: {}", program.display(), log());
            std::thread::sleep(Duration::from_micros(50));
        }
        server
    }

    /// What it has under `/sbx`.
    pub fn state(&self) -> &Path {
        self.state.path()
    }

    /// As seen from here. The server is process 1 in it.
    pub fn proc(&self) -> PathBuf {
        format!("/proc/{}/root/proc", self.process.id()).into()
    }

    pub fn homes(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.state().join("homes")).into_iter().flatten();
        entries.map(|entry| entry.unwrap().path()).collect()
    }

    /// Waits for work that it has put off, and returns when it last made or removed a home.
    pub fn settle(&self) -> Instant {
        let (mut homes, mut changed) = (self.homes(), Instant::now());
        while changed.elapsed() < Duration::from_millis(100) {
            std::thread::sleep(Duration::from_millis(1));
            if std::mem::replace(&mut homes, self.homes()) != homes {
                changed = Instant::now();
            }
        }
        changed
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
