//! `sbx`. Started under another name, it is the server or a local job's keeper, so that it is the
//! only file to install.
#![forbid(unsafe_code)]

mod args;
mod commands;
mod error;
mod report;
mod signals;
mod terminal;
mod values;

use std::process::ExitCode;

use clap::Parser;
use clap::error::ErrorKind;

use crate::args::Cli;
use crate::error::FAILURE_OF_SBX;

fn main() -> ExitCode {
    let name = std::env::args_os().next().unwrap_or_default();
    if sbx_server::linux::is_server_role(&name) {
        return sbx_server::linux::main();
    }
    if name == sbx_jobs::local::KEEPER_PROGRAM {
        return sbx_jobs::local::keeper_main();
    }
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return bad_usage(&error),
    };
    let failure = if cli.action.passes_exit_code() { FAILURE_OF_SBX } else { 1 };
    ExitCode::from(commands::dispatch(cli).unwrap_or_else(|error| {
        if !error.is_broken_pipe() {
            report::note(&error);
        }
        error.exit_code().unwrap_or(failure)
    }))
}

fn bad_usage(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let text = error.to_string();
    let paragraphs = text.trim_start_matches("error: ").split("\n\n");
    let cause =
        paragraphs.take_while(|text| !text.starts_with("Usage:") && !text.starts_with("For more"));
    let cause = cause.map(|text| text.split_whitespace().collect::<Vec<_>>().join(" "));
    report::note(format_args!("{} (see --help)", cause.collect::<Vec<_>>().join("; ")));
    // 2 could be the command's own code.
    let runs = std::env::args_os().skip(1).find(|arg| !arg.as_encoded_bytes().starts_with(b"-"));
    ExitCode::from(if runs.is_some_and(|word| word == "run" || word == "exec" || word == "shell") {
        FAILURE_OF_SBX
    } else {
        2
    })
}
