//! A command in a sandbox, behaving like a local one in a pipeline.

use std::convert::Infallible;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::time::Duration;

use sbx_client::Error::MissingFeature;
use sbx_client::{Command, Execution, Exit, Output, OutputEvent, Process, Sandbox};
use sbx_io::Doing;
use sbx_protocol::health::feature;
use serde_json::json;
use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::error::{Error, FAILURE_OF_SBX, TIMED_OUT, signal_code};
use crate::report::{self, Format, Record};
use crate::signals::Signals;

/// Half of what an exec body holds, which leaves room for escapes.
const WHOLE_INPUT_BYTES: usize = 8 * 1024 * 1024;

/// Returns the exit code. On an error, the command has been killed.
pub async fn run(
    sandbox: &Sandbox,
    command: Command,
    no_stdin: bool,
    signals: &mut Signals,
    format: Format,
) -> Result<u8, Error> {
    // One that came while the sandbox was being found.
    signals.interrupt(async { Ok(()) }).await?;
    let has_input = !no_stdin && stdin_is_worth_reading();

    if !sandbox.has_feature(feature::STDIN) {
        return signals.interrupt(run_in_plain_protocol(sandbox, command, has_input, format)).await;
    }
    let execution = sandbox.start(if has_input { command.open_stdin() } else { command }).await?;
    let process = execution.process()?;
    let outcome = tokio::select! {
        biased;
        exit = show_output(execution, format, |_| ()) => exit.map(exit_code),
        Err(error) = send_input(&process), if has_input => Err(error),
        Err(error) = pass_on_signals(&process, signals) => Err(error),
    };
    if outcome.is_err() {
        let _ = signals.interrupt(async { Ok(process.kill().await?) }).await;
    }
    outcome
}

/// The official server takes all input at once, carries only text, and cannot signal a command.
async fn run_in_plain_protocol(
    sandbox: &Sandbox,
    mut command: Command,
    has_input: bool,
    format: Format,
) -> Result<u8, Error> {
    if has_input && !io::stdin().is_terminal() {
        command = command.stdin(whole_input().await?);
    }
    let mut may_be_damaged = false;
    let watch = |text: &[u8]| may_be_damaged |= String::from_utf8_lossy(text).contains('\u{FFFD}');
    let exit = show_output(sandbox.start(command).await?, format, watch).await?;
    if may_be_damaged {
        report::note(format_args!("the output may be damaged: {}", MissingFeature(feature::BYTES)));
    }
    Ok(exit_code(exit))
}

async fn whole_input() -> Result<String, Error> {
    let (mut input, lack) = (Vec::new(), MissingFeature(feature::STDIN));
    let mut stdin = unbuffered(io::stdin())?.take(WHOLE_INPUT_BYTES as u64 + 1);
    let remind = async {
        tokio::time::sleep(Duration::from_secs(2)).await;
        report::note(format_args!("waiting for the end of stdin, as {lack}; -n skips it"));
        std::future::pending().await
    };
    tokio::select! {
        read = stdin.read_to_end(&mut input) => drop(read.doing("reading stdin")?),
        () = remind => {}
    }
    let text = String::from_utf8(input).ok().filter(|text| text.len() <= WHOLE_INPUT_BYTES);
    text.ok_or_else(|| Error::Refused(format!("stdin must be at most 8 MiB of UTF-8, as {lack}")))
}

pub fn exit_code(exit: Exit) -> u8 {
    if let Some(exceeded) = exit.exceeded {
        report::note(format_args!("killed: {exceeded}"));
    }
    match (exit.exit_code, exit.signal) {
        _ if exit.timed_out => TIMED_OUT,
        (Some(code), _) => u8::try_from(code).unwrap_or(FAILURE_OF_SBX),
        (None, signal) => signal.map_or(FAILURE_OF_SBX, signal_code),
    }
}

/// Not `/dev/null`, nor a terminal whose reading would stop us as a background job.
fn stdin_is_worth_reading() -> bool {
    let stdin = io::stdin();
    if stdin.is_terminal() {
        return rustix::termios::tcgetpgrp(stdin)
            .map_or(true, |group| group == rustix::process::getpgrp());
    }
    match (rustix::fs::fstat(stdin), rustix::fs::stat("/dev/null")) {
        (Ok(stdin), Ok(null)) => stdin.st_rdev != null.st_rdev,
        (stdin, _) => stdin.is_ok(),
    }
}

/// Without the line buffering of `Stdout`.
pub fn unbuffered(stream: impl AsFd) -> io::Result<File> {
    Ok(File::from_std(stream.as_fd().try_clone_to_owned()?.into()))
}

pub fn output_record(Output { stdout, stderr, exit }: &Output) -> Record {
    let mut record = vec![
        ("exit_code", json!(exit.exit_code)),
        ("signal", json!(exit.signal)),
        ("timed_out", json!(exit.timed_out)),
        ("duration_ms", json!(exit.duration_ms)),
        ("stdout", json!(String::from_utf8_lossy(stdout))),
        ("stderr", json!(String::from_utf8_lossy(stderr))),
    ];
    record.extend(exit.exceeded.map(|exceeded| ("exceeded", json!(exceeded))));
    record
}

pub async fn show_output(
    mut execution: Execution,
    format: Format,
    mut watch: impl FnMut(&[u8]),
) -> Result<Exit, Error> {
    if format == Format::Json {
        let output = execution.collect().await?;
        format.result(output_record(&output), "")?;
        return Ok(output.exit);
    }
    let (mut stdout, mut stderr) = (unbuffered(io::stdout())?, unbuffered(io::stderr())?);
    loop {
        let (stream, bytes) = match execution.next().await? {
            OutputEvent::Stdout(bytes) => (&mut stdout, bytes),
            OutputEvent::Stderr(bytes) => (&mut stderr, bytes),
            OutputEvent::Exit(exit) => return Ok(exit),
        };
        watch(&bytes);
        write_output(stream, &bytes).await?;
    }
}

pub async fn write_output(stream: &mut File, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await.and(stream.flush().await).doing("writing the output")
}

async fn send_input(process: &Process) -> Result<(), Error> {
    process.feed(unbuffered(io::stdin())?).await.map_err(|error| match error {
        sbx_client::Error::Io(error) => io::Error::other(format!("reading stdin: {error}")).into(),
        error => error.into(),
    })
}

/// The first signal is the command's to handle. A second one gives up on it.
async fn pass_on_signals(process: &Process, signals: &mut Signals) -> Result<Infallible, Error> {
    let signal = signals.next().await;
    let pass_on = async {
        process.signal(signal).await?;
        std::future::pending().await
    };
    signals.interrupt(pass_on).await
}
