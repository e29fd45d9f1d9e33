//! `sbx-isolation`. It is also the server that it tests, and the program that it runs in sandboxes,
//! so it needs nothing of the image.

mod actions;
mod own_server;
mod probes;
mod report;
mod stage;
mod wire;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

use crate::probes::Trouble;
use crate::report::Report;
use crate::stage::Stage;

/// Prove each isolation guarantee of a pool on this kernel, or on a running host
#[derive(Parser)]
#[command(version)]
pub struct Options {
    /// Test this protocol 3 host, instead of a server of our own
    #[arg(long, requires = "token")]
    url: Option<String>,
    /// That host's token
    #[arg(long, env = "SBX_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Also send your Hugging Face token, which the Jobs proxy needs
    #[arg(long, requires = "url")]
    hf: bool,
    /// An address that sandboxes should be able to connect to; needed if the host is elsewhere
    #[arg(long, value_name = "HOST:PORT")]
    outbound: Option<String>,
    /// Hold our own server to this Landlock ABI
    #[arg(long, conflicts_with = "url")]
    abi: Option<u32>,
    /// Run only these probes
    #[arg(long, value_name = "PROBE", value_delimiter = ',')]
    only: Vec<String>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Also write the report to this file, as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
}

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args_os().collect();
    match &args[..] {
        [name, ..] if sbx_server::linux::is_server_role(name) => return own_server::be(),
        [_, word, action] if word == actions::WORD => return actions::perform(action),
        _ => {}
    }
    match run(&Options::parse()) {
        Ok(has_passed) => ExitCode::from(u8::from(!has_passed)),
        Err(trouble) => {
            eprintln!("sbx-isolation: {}", report::inert(&trouble.to_string()));
            ExitCode::from(2)
        }
    }
}

fn run(options: &Options) -> Result<bool, Trouble> {
    let probes = probes::select(&options.only)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let report = runtime.block_on(async {
        let stage = Stage::set(options).await?;
        let mut report = Report::new(stage.kernel.clone(), stage.abi);
        let run_all = async {
            for probe in probes {
                report.add(&probe, probe.run(&stage).await);
                stage.host.delete_extras().await;
            }
        };
        let outcome = tokio::select! {
            () = run_all => Ok(()),
            _ = tokio::signal::ctrl_c() => Err(Trouble::CannotRun("interrupted".into())),
        };
        stage.strike().await;
        outcome.map(|()| report)
    })?;
    report.print(options.json)?;
    if let Some(file) = &options.junit {
        sbx_io::Doing::doing(std::fs::write(file, report.junit()), file.display())?;
    }
    Ok(report.has_passed())
}
