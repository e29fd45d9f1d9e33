//! `main`: from arguments and environment to a serving [`Server`].

use std::ffi::{OsStr, OsString};
use std::io;
use std::process::ExitCode;
use std::sync::Arc;

use rustix::process::DumpableBehavior;
use sbx_io::{Doing, SystemClock, SystemRandom};
use sbx_protocol::job_settings::SERVER_PROGRAM;
use tokio::signal::unix::{SignalKind, signal};

use super::machine::LinuxMachine;
use super::{sys, zygote};
use crate::paths::to_text;
use crate::seams::Seams;
use crate::{Config, Server};

const USAGE: &str = "\
Serves Hugging Face sandbox protocol 3 inside a job.

Usage: sbx-server [--allow-unconfined]

  --allow-unconfined    Start a host even if Landlock is missing or too old

Environment:
  SBX_TOKEN             The job token (required)
  SBX_VERIFY_KEYS       The public keys of capabilities: EPOCH=HEX,...
  SBX_BIND, SBX_PORT    Where to listen [default: 0.0.0.0, 8000]
  SBX_HOST_MODE         1 for a pool's host; otherwise the job is one sandbox
  SBX_CAPACITY          Sandboxes on a host [default: 64]
  SBX_IDLE_TIMEOUT      Exit after this many idle seconds [default: never]
  SBX_NETWORK           A dedicated sandbox's policy: none, or {\"allow\": [...]}
  SBX_MAX_CONNECTIONS   [default: 512]
  SBX_MIN_LANDLOCK_ABI  The oldest Landlock ABI that a host accepts [default: 6]";

/// Whether a program that links the server was started, under this `argv[0]`, to act as it.
pub fn is_server_role(name: &OsStr) -> bool {
    name == SERVER_PROGRAM || name == zygote::PROGRAM
}

/// Must be called before any thread is started.
pub fn main() -> ExitCode {
    main_at_abi(sys::landlock_abi())
}

/// As on a kernel with this Landlock ABI. Only the isolation suite pretends to an older one.
pub fn main_at_abi(abi: u32) -> ExitCode {
    let args: Vec<OsString> = std::env::args_os().collect();
    let args: Vec<&str> = args.iter().map(|arg| arg.to_str().unwrap_or("?")).collect();
    let outcome = match args.as_slice() {
        [zygote::PROGRAM] => zygote::main(),
        [_] => serve(abi, false),
        [_, "--allow-unconfined"] => serve(abi, true),
        [_, "-h" | "--help"] => print(USAGE),
        [_, "-V" | "--version"] => print(concat!("sbx-server ", env!("CARGO_PKG_VERSION"))),
        _ => Err(io::Error::other("unexpected arguments; see --help")),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("sbx-server: {error}");
            ExitCode::FAILURE
        }
    }
}

fn print(text: &str) -> io::Result<()> {
    io::Write::write_all(&mut io::stdout(), format!("{text}\n").as_bytes())
}

fn serve(abi: u32, allow_unconfined: bool) -> io::Result<()> {
    let env = std::env::vars_os().map(|(name, value)| (to_text(name), to_text(value)));
    let config = Config::from_env(env.collect()).map_err(io::Error::other)?;
    rustix::thread::set_name(c"sbx-server")?;
    // Dedicated commands share our uid. This keeps the token in /proc/<pid>/environ from them.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // As pid 1 we inherit orphans, and we never need a child's status.
    sys::reap_children_automatically();
    // Each sandbox and each command costs a few descriptors.
    let open_files = sbx_io::raise_open_files()?;

    crate::blocking::run(Box::pin(async move {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let listener =
            sbx_io::listen(config.address).doing(format!("listening on {}", config.address))?;
        let machine = match config.host_mode {
            true => {
                LinuxMachine::host(&config, abi, listener.local_addr()?.port(), allow_unconfined)
                    .await?
            }
            false => LinuxMachine::dedicated(&config, abi, open_files),
        };
        let seams = Seams {
            machine: Arc::new(machine),
            clock: Arc::new(SystemClock),
            random: Arc::new(SystemRandom),
        };
        let server = Server::new(config, seams).await?;
        eprintln!("sbx-server: listening on {}", listener.local_addr()?);
        let stop = async move {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        };
        server.run(listener, stop).await;
        Ok(())
    }))
}
