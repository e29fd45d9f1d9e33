//! The command line.

use std::ffi::{OsStr, OsString};
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use sbx_client::{Command, Env, JobOptions, MemberOptions, Policy, PoolId, Volume};

use crate::values::{
    SandboxName, duration, env_file, label, merge, scheduling_limit, time_limit, variable,
};

/// Fast, cheap sandboxes for AI agents and RL rollouts
#[derive(Parser)]
#[command(name = "sbx", version, disable_help_subcommand = true)]
pub struct Cli {
    #[command(subcommand)]
    pub action: Action,
    /// Print the result as JSON
    #[arg(long, global = true, display_order = 100, conflicts_with = "quiet")]
    pub json: bool,
    /// Print only ids
    #[arg(short, long, global = true, display_order = 100)]
    pub quiet: bool,
    /// Where sandboxes run: local, or hf for Hugging Face Jobs
    #[arg(long, global = true, display_order = 100, env = "SBX_BACKEND", hide_env_values = true)]
    #[arg(default_value = "local", hide_possible_values = true)]
    pub backend: Backend,
    /// The organisation whose jobs they are [default: your own account]
    #[arg(long, global = true, display_order = 100, env = "SBX_NAMESPACE", hide_env_values = true)]
    pub namespace: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Backend {
    Local,
    Hf,
}

#[derive(Subcommand)]
pub enum Action {
    /// Run a command in a new sandbox, then delete the sandbox
    Run {
        /// The image of a dedicated sandbox [default: python:3.12]
        #[arg(long, conflicts_with = "pool")]
        image: Option<String>,
        #[command(flatten)]
        sandbox: NewSandbox,
        #[command(flatten)]
        command: Foreground,
    },
    /// Create a sandbox
    Create {
        /// The image of a dedicated sandbox [default: python:3.12]
        #[arg(conflicts_with = "pool")]
        image: Option<String>,
        #[command(flatten)]
        sandbox: NewSandbox,
        #[command(flatten)]
        env: Variables,
        /// While a sandbox that was made with this key lives, print it and make no other
        #[arg(long)]
        key: Option<String>,
    },
    /// Run a command in a fresh sandbox for each line of stdin, and print JSON Lines
    Map(Map),
    /// List sandboxes
    #[command(alias = "list")]
    Ls {
        /// Only those with this label
        #[arg(short, long = "label", value_name = "NAME[=VALUE]", value_parser = label)]
        labels: Vec<(String, String)>,
    },
    /// Run a command in a sandbox
    Exec {
        /// The sandbox
        id: SandboxName,
        #[command(flatten)]
        command: Foreground,
    },
    /// Start a command in the background
    Spawn {
        /// The sandbox
        id: SandboxName,
        #[command(flatten)]
        command: CommandArgs,
    },
    /// Copy a file to or from a sandbox
    Cp {
        /// A local file, - for stdin, or ID:PATH
        src: OsString,
        /// A local file or directory, - for stdout, or ID:PATH
        dst: OsString,
    },
    /// Show what a sandbox uses, and its quotas
    Stats {
        /// The sandbox
        id: SandboxName,
    },
    /// Narrow a sandbox's network, and cut the connections that are no longer allowed
    Network {
        /// The sandbox
        id: SandboxName,
        /// none, or what is still allowed, such as pypi.org:443,10.0.0.0/8
        policy: Policy,
    },
    /// End sandboxes and everything in them
    #[command(alias = "rm")]
    Kill {
        /// The sandboxes
        #[arg(value_name = "ID", required_unless_present = "all")]
        ids: Vec<SandboxName>,
        /// Every sandbox and every pool
        #[arg(long, conflicts_with = "ids")]
        all: bool,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
    },
    /// List or kill a sandbox's commands
    #[command(subcommand)]
    Process(ProcessAction),
    /// Manage pools: hosts that many sandboxes share
    #[command(subcommand)]
    Pool(PoolAction),
    /// Manage the local backend
    #[command(subcommand)]
    Local(LocalAction),
    /// Say what this machine supports, and how to get what it lacks
    Doctor,
}

impl Action {
    pub fn passes_exit_code(&self) -> bool {
        matches!(self, Self::Run { .. } | Self::Exec { .. })
    }
}

#[derive(Subcommand)]
pub enum ProcessAction {
    /// List running and recently finished commands
    #[command(alias = "list")]
    Ls {
        /// The sandbox
        id: SandboxName,
    },
    /// Kill a command and its descendants
    Kill {
        /// The sandbox
        id: SandboxName,
        /// Its id (p-1) or its pid
        process: String,
    },
}

#[derive(Subcommand)]
pub enum PoolAction {
    /// Start a pool
    Create(NewPool),
    /// List pools
    #[command(alias = "list")]
    Ls,
    /// End a pool's hosts and their sandboxes
    #[command(alias = "rm")]
    Delete {
        /// The pool
        pool: PoolId,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
    },
}

#[derive(Subcommand)]
pub enum LocalAction {
    /// Print shell code that points huggingface_hub and `hf` here: eval "$(sbx local env)"
    Env {
        /// Print the code that undoes it
        #[arg(long)]
        unset: bool,
    },
    /// Stop the backend and every local sandbox
    Stop,
    /// Be the backend. Clients start this when they need it.
    #[command(hide = true)]
    Serve {
        #[arg(long, env = "SBX_LOCAL_IDLE_TIMEOUT", value_parser = duration, default_value = "60s")]
        idle_timeout: Duration,
    },
}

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

#[derive(Args, Clone, Default)]
pub struct Variables {
    /// Set a variable; NAME alone takes your own value
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Set the variables of this .env file
    #[arg(long, value_name = "FILE", value_parser = env_file)]
    env_file: Vec<Env>,
}

impl From<Variables> for Env {
    fn from(args: Variables) -> Self {
        merge(args.env_file, args.env)
    }
}

#[derive(Args)]
pub struct Foreground {
    /// Leave stdin unread, as in a `while read` loop
    #[arg(short, long)]
    pub no_stdin: bool,
    #[command(flatten)]
    pub command: CommandArgs,
}

#[derive(Args, Clone)]
pub struct CommandArgs {
    /// The directory to run in
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<OsString>,
    #[command(flatten)]
    env: Variables,
    /// Kill the command and its descendants after this long (90, 90s, 10m, 2h)
    #[arg(long, value_name = "TIME", value_parser = time_limit)]
    timeout: Option<Duration>,
    /// The program and its arguments. No shell sees them
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    argv: Vec<OsString>,
}

impl CommandArgs {
    /// With `argument` in place of each word that is exactly `{}`, or else at the end.
    pub fn with_argument(&self, argument: &OsStr) -> Command {
        let mut args = self.clone();
        if !args.argv.iter().any(|word| word == "{}") {
            args.argv.push("{}".into());
        }
        args.argv.iter_mut().filter(|word| *word == "{}").for_each(|word| *word = argument.into());
        args.into()
    }
}

impl From<CommandArgs> for Command {
    fn from(args: CommandArgs) -> Self {
        let command = Env::from(args.env)
            .into_iter()
            .fold(Self::new(args.argv), |command, (k, v)| command.env(k, v));
        let command = args.workdir.into_iter().fold(command, Self::cwd);
        args.timeout.into_iter().fold(command, Self::timeout)
    }
}
