//! `sbx-sim`: runs seeds, replays one, and hunts planted bugs.
#![forbid(unsafe_code)]

mod batch;
mod bugs;
mod child;
mod shrink;

use std::io::{self, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use sbx_io::Doing;
use sbx_sim::{Plan, checkers, timeline};

/// A seed spends a sixth of its time in the system allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The real sbx client, server and Jobs API on a simulated network, under faults
#[derive(Parser)]
#[command(name = "sbx-sim", version, disable_help_subcommand = true)]
enum Cli {
    /// Run a range of seeds on every core; shrink and save the first failure
    Run {
        /// A..B, without B
        #[arg(long, value_parser = seeds, default_value = "0..1000")]
        seeds: Range<u64>,
        /// Where a shrunk failure is saved
        #[arg(long, value_name = "DIR", default_value = "sim/regressions")]
        save: PathBuf,
        /// Also fail if a fault kind or a rare state was never reached
        #[arg(long)]
        require_coverage: bool,
    },
    /// Print the trace of one seed, or of a saved plan
    Replay {
        #[arg(value_name = "SEED|FILE")]
        what: String,
        /// Also write it as a timeline
        #[arg(long, value_name = "FILE")]
        html: Option<PathBuf>,
    },
    /// Check that each planted bug is caught (needs the build of `just sim-bugs`)
    Bugs {
        /// Seeds to try for each
        #[arg(long, default_value_t = 5000)]
        budget: usize,
        /// Only these
        #[arg(value_parser = clap::builder::PossibleValuesParser::new(bugs::BUGS.iter().map(|(bug, _)| *bug)))]
        only: Vec<String>,
    },
    /// Run the plan on stdin, and report as JSON
    #[command(hide = true)]
    Child,
}

fn seeds(text: &str) -> Result<Range<u64>, &'static str> {
    let range =
        text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    range.filter(|range| !range.is_empty()).ok_or("expected A..B, with A below B")
}

fn main() -> ExitCode {
    let passed = match Cli::parse() {
        Cli::Run { seeds, save, require_coverage } => batch::run(seeds, &save, require_coverage),
        Cli::Replay { what, html } => replay(&what, html),
        Cli::Bugs { budget, only } => bugs::hunt(budget, &only),
        Cli::Child => child::serve().map(|()| true),
    };
    match passed {
        Ok(passed) => ExitCode::from(u8::from(!passed)),
        Err(error) => {
            if error.kind() != io::ErrorKind::BrokenPipe {
                eprintln!("sbx-sim: {error}");
            }
            ExitCode::from(2)
        }
    }
}

fn replay(what: &str, html: Option<PathBuf>) -> io::Result<bool> {
    let plan = match what.parse() {
        Ok(seed) => Plan::generate(seed),
        Err(_) => serde_json::from_slice(&std::fs::read(what).doing(what)?).doing(what)?,
    };
    let (trace, cut_short) = plan.run();
    let violation = checkers::check(&plan, &trace, cut_short);
    if let Some(path) = html {
        let page = timeline::html(&format!("sbx-sim replay {what}"), &trace, violation.as_ref());
        std::fs::write(&path, page.map_err(io::Error::other)?).doing(path.display())?;
    }
    let verdict = violation.as_ref().map_or("every checker passed".into(), |violation| {
        let entry = trace.entries.get(violation.index).map(ToString::to_string).unwrap_or_default();
        format!("VIOLATION of {}: {}\n{entry}", violation.checker, violation.message)
    });
    io::stdout().write_all(format!("{trace}{verdict}\n").as_bytes())?;
    Ok(violation.is_none())
}
