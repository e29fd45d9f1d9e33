//! `shell`: the user's terminal, joined to one in the sandbox.

use std::convert::Infallible;
use std::ffi::OsString;
use std::io::{self, IsTerminal};

use rustix::process::Signal;
use sbx_client::{Command, Process};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};

use super::{Context, foreground};
use crate::args::Setting;
use crate::error::Error;
use crate::report::Format;
use crate::signals::Signals;
use crate::terminal::{self, Escape, Raw};
use crate::values::SandboxName;

/// Not a login shell, whose profile would reset the image's `PATH`.
const BEST_SHELL: &str = "command -v bash >/dev/null && exec bash; exec sh";
const TYPED_AHEAD_BYTES: usize = 1024 * 1024;

pub async fn open(
    context: &Context,
    sandbox: &SandboxName,
    setting: Setting,
    argv: Vec<OsString>,
) -> Result<u8, Error> {
    let sandbox = context.sandbox(sandbox).await?;
    let command = if argv.is_empty() { Command::shell(BEST_SHELL) } else { Command::new(argv) };
    let mut signals = Signals::catch()?.and_the_rest()?;
    if !io::stdin().is_terminal() {
        return foreground::run(
            &sandbox,
            setting.apply(command),
            false,
            &mut signals,
            context.format,
        )
        .await;
    }
    let term = std::env::var_os("TERM").unwrap_or("xterm".into());
    // Before the size is read, so that no change is missed.
    let resizes = signal(SignalKind::window_change())?;
    let command = setting.apply(command.env("TERM", term)).terminal(terminal::size()?);
    let mut raw = Raw::enter()?;
    let execution = signals.interrupt(async { Ok(sandbox.start(command).await?) }).await?;
    let process = execution.process()?;
    let session = async {
        tokio::select! {
            biased;
            exit = foreground::show_output(execution, Format::Human, |_| ()) => exit,
            Err(error) = send_keys(&process) => Err(error),
            Err(error) = follow_size(&process, resizes) => Err(error),
        }
    };
    let outcome = signals.interrupt(session).await;
    raw.was_left_tidy = outcome.as_ref().is_ok_and(|exit| exit.exit_code.is_some());
    drop(raw);
    if outcome.is_err() {
        signals.briefly(process.signal(Signal::HUP.as_raw())).await;
    }
    outcome.map(foreground::exit_code)
}

/// Keys are read even while none can be sent, so that the escape always works.
async fn send_keys(process: &Process) -> Result<Infallible, Error> {
    let (mut typed, unsent) = tokio::io::duplex(TYPED_AHEAD_BYTES);
    let read = async {
        let (mut keyboard, mut escape, mut keys) =
            (foreground::unbuffered(io::stdin())?, Escape::default(), [0; 4096]);
        while let Ok(len @ 1..) = keyboard.read(&mut keys).await {
            let Some(keys) = escape.filter(&keys[..len]) else { break };
            // It fails once the shell has ended, and its exit is on its way.
            let _ = typed.write_all(&keys).await;
        }
        Err(Error::Interrupted(Signal::HUP.as_raw()))
    };
    tokio::select! {
        hung_up = read => hung_up,
        Err(error) = process.feed(unsent) => Err(error.into()),
    }
}

async fn follow_size(
    process: &Process,
    mut resizes: tokio::signal::unix::Signal,
) -> Result<Infallible, Error> {
    loop {
        resizes.recv().await;
        process.resize(terminal::size()?).await?;
    }
}
