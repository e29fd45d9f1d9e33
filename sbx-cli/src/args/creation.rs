//! The flags that describe a new sandbox or pool.

use std::time::Duration;

use clap::Args;
use sbx_client::{Env, JobOptions, MemberOptions, Policy, PoolId, Volume};

use super::CommandArgs;
use crate::values::{duration, env_file, label, scheduling_limit, time_limit, variable};

#[derive(Args)]
pub struct NewSandbox {
    /// Create it in this pool, instead of as a job of its own
    #[arg(long, conflicts_with_all = ["flavor", "start_timeout", "scheduling_timeout", "server", "secrets", "secrets_file", "volumes"])]
    pub pool: Option<PoolId>,
    #[command(flatten)]
    pub job: JobArgs,
    /// Set a variable that the job does not show; NAME alone keeps the value off the command line
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    pub secrets: Vec<(String, String)>,
    /// Set the variables of this .env file as secrets
    #[arg(long, value_name = "FILE", value_parser = env_file)]
    pub secrets_file: Vec<Env>,
    /// Give it your Hugging Face token, as HF_TOKEN
    #[arg(long)]
    pub forward_hf_token: bool,
    /// Mount hf://[datasets/|spaces/|buckets/]OWNER/NAME:/PATH[:ro]
    #[arg(short, long = "volume", value_name = "VOLUME")]
    pub volumes: Vec<Volume>,
    /// Label it, for `sbx ls`
    #[arg(short, long = "label", value_name = "NAME[=VALUE]", value_parser = label)]
    pub labels: Vec<(String, String)>,
    /// End it this long after it was made, even if it is busy
    #[arg(long, value_name = "TIME", value_parser = time_limit)]
    pub max_lifetime: Option<Duration>,
    #[command(flatten)]
    pub limits: Limits,
}

#[derive(Args)]
pub struct Limits {
    /// Allow no network, or only these, such as pypi.org:443,10.0.0.0/8
    #[arg(long, value_name = "none|LIST")]
    pub network: Option<Policy>,
    /// In a pool: processes and threads [default: 256]
    #[arg(long, value_name = "N", requires = "pool")]
    max_procs: Option<u32>,
    /// In a pool: resident memory of all processes [default: 2048]
    #[arg(long, value_name = "MIB", requires = "pool")]
    max_mem_mb: Option<u32>,
    /// In a pool: disk [default: 8192]
    #[arg(long, value_name = "MIB", requires = "pool")]
    max_disk_mb: Option<u32>,
}

impl Limits {
    pub fn options(&self) -> MemberOptions {
        let Self { max_procs, max_mem_mb, max_disk_mb, .. } = *self;
        MemberOptions {
            network: self.network.clone(),
            max_procs,
            max_mem_mb,
            max_disk_mb,
            ..MemberOptions::default()
        }
    }
}

#[derive(Args)]
pub struct Map {
    /// The pool to make the sandboxes in
    #[arg(long)]
    pub pool: PoolId,
    /// How many run at once
    #[arg(short, long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u32).range(1..=4096))]
    pub jobs: u32,
    #[command(flatten)]
    pub limits: Limits,
    #[command(flatten)]
    pub command: CommandArgs,
}

#[derive(Args)]
pub struct NewPool {
    /// The hosts' image [default: python:3.12]
    pub image: Option<String>,
    /// Sandboxes on each host
    #[arg(long, value_name = "N", default_value_t = 50)]
    pub per_host: u32,
    /// Never start more hosts than this
    #[arg(long, value_name = "N")]
    pub max_hosts: Option<u32>,
    /// Hosts to start now
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=1000))]
    pub warm: u32,
    #[command(flatten)]
    pub job: JobArgs,
}

#[derive(Args)]
pub struct JobArgs {
    /// The hardware [default: cpu-basic]
    #[arg(long)]
    flavor: Option<String>,
    /// End it after this long without use; 0 is never
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "10m")]
    idle_timeout: Duration,
    /// Give up if it has no hardware by then [default: 30m]
    #[arg(long, value_name = "TIME", value_parser = scheduling_limit)]
    scheduling_timeout: Option<Duration>,
    /// Give up if it runs this long without answering [default: 2m]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    start_timeout: Option<Duration>,
    /// On hf: Hugging Face's server, in place of that of SBX_SERVER_URL
    #[arg(long, value_parser = ["official"])]
    pub server: Option<String>,
}

impl JobArgs {
    pub fn options(self, image: Option<String>) -> JobOptions {
        let default = JobOptions::default();
        JobOptions {
            image: image.unwrap_or(default.image),
            flavor: self.flavor.unwrap_or(default.flavor),
            idle_timeout: Some(self.idle_timeout).filter(|timeout| !timeout.is_zero()),
            scheduling_timeout: self.scheduling_timeout.unwrap_or(default.scheduling_timeout),
            start_timeout: self.start_timeout.unwrap_or(default.start_timeout),
            server: self.server.map(|_| sbx_client::ServerBinary::Official),
        }
    }
}
