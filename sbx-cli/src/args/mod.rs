//! The command line.

mod command;
mod creation;
mod lifecycle;

use std::ffi::OsString;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, Subcommand, ValueEnum};
use sbx_client::{JobId, Policy, PoolId};

pub use self::command::{CommandArgs, Foreground, Setting, Variables};
pub use self::creation::{Limits, Map, NewPool, NewSandbox};
pub use self::lifecycle::Lifecycle;
use crate::values::{SandboxName, duration, label, signal};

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
    /// Open a shell on a terminal in a sandbox
    Shell {
        /// The sandbox
        id: SandboxName,
        #[command(flatten)]
        setting: Setting,
        /// Another program to run there [default: bash, else sh]
        #[arg(value_name = "CMD", trailing_var_arg = true)]
        argv: Vec<OsString>,
    },
    /// Show the latest output of a command
    Logs {
        /// The sandbox
        id: SandboxName,
        /// Its id (p-1) or its pid
        process: String,
        /// Go on until it ends
        #[arg(short, long)]
        follow: bool,
    },
    /// Copy a file or a directory to or from a sandbox
    Cp {
        /// A local path, - for stdin, or ID:PATH. DIR/. is what DIR holds
        src: OsString,
        /// A local path, - for stdout, or ID:PATH
        dst: OsString,
    },
    /// Report changes to a file, or below a directory
    Watch {
        /// The sandbox
        id: SandboxName,
        /// The file or directory
        path: PathBuf,
    },
    /// Put a sandbox's port on this machine's loopback
    Forward {
        /// The sandbox
        id: SandboxName,
        /// Its port; in a pool, the socket $SBX_PROXY_DIR/PORT.sock
        port: NonZeroU16,
        /// The port here; 0 is any [default: the same if it is free, else any]
        #[arg(short, long, value_name = "PORT")]
        local_port: Option<u16>,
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
    #[command(flatten)]
    Lifecycle(Lifecycle),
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
    /// Print a shell's completion script: source <(sbx completions bash)
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

impl Action {
    pub fn passes_exit_code(&self) -> bool {
        matches!(self, Self::Run { .. } | Self::Exec { .. } | Self::Shell { .. })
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
        /// Only send this signal to its process group, such as TERM or 15
        #[arg(short, long, value_parser = signal)]
        signal: Option<i32>,
    },
}

#[derive(Subcommand)]
pub enum PoolAction {
    /// Start a pool
    Create(NewPool),
    /// List pools
    #[command(alias = "list")]
    Ls,
    /// Move a host's sandboxes to other hosts, so that it ends
    Drain {
        /// The host's job
        host: JobId,
        /// End their processes, which cannot move
        #[arg(short, long)]
        kill: bool,
    },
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
        #[arg(long, env = "SBX_LOCAL_PROXY_DELAY", value_parser = duration)]
        proxy_delay: Option<Duration>,
    },
}
