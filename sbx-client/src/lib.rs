//! An async client for sandboxes, dedicated or pooled.
//!
//! ```no_run
//! use sbx_client::{Client, Command, Sandbox, SandboxOptions};
//!
//! # async fn example() -> Result<(), sbx_client::Error> {
//! let client = Client::local()?;
//! let sandbox = Sandbox::create(&client, SandboxOptions::default()).await?;
//! sandbox.files().write("/work/answer.py", "print(6 * 7)").await?;
//! let output = sandbox.run(Command::new(["python3", "/work/answer.py"])).await?;
//! assert_eq!(output.stdout, b"42\n");
//! sandbox.kill().await
//! # }
//! ```
//!
//! Dropping a handle ends nothing: a sandbox lives until it is killed or has been idle too long.
#![forbid(unsafe_code)]

mod adoption;
mod call;
mod client;
mod command;
mod dedicated;
mod environment;
mod error;
mod events;
mod execution;
mod files;
mod grants;
mod hub;
mod job_logs;
mod jobs;
mod kill;
mod launch;
mod lifecycle;
mod listing;
mod local;
mod locate;
mod moves;
mod pool;
mod ports;
mod process;
mod proof;
mod retry;
mod route;
mod sandbox;
mod server;
mod server_binary;
mod snapshot;
mod tool;
mod transport;
mod trees;

pub use adoption::Adoption;
pub use client::{Client, Seams, Timing};
pub use command::Command;
pub use dedicated::SandboxOptions;
pub use error::Error;
pub use execution::{Execution, LogEvent, Logs, Output, OutputEvent};
pub use files::Files;
pub use grants::Grant;
pub use hub::stored_hf_token;
pub use launch::JobOptions;
pub use listing::SandboxInfo;
pub use local::LocalBackend;
pub use moves::MoveOptions;
pub use pool::{
    CacheStore, Closed, DirectoryStore, Drained, MemberOptions, PoolInfo, PoolOptions, SandboxPool,
};
pub use process::Process;
pub use sandbox::Sandbox;
pub use sbx_protocol::capability::Access;
pub use sbx_protocol::env::Env;
pub use sbx_protocol::event::Exit;
pub use sbx_protocol::exec::{ProcessInfo, StartFailure, Started, TerminalSize};
pub use sbx_protocol::files::{Change, ChangeKind, Entry, Kind, Mode};
pub use sbx_protocol::identity::Identity;
pub use sbx_protocol::ids::{JobId, PoolId, ProcessId, SandboxId};
pub use sbx_protocol::jobs::Labels;
pub use sbx_protocol::network::Policy;
pub use sbx_protocol::quota::{Exceeded, Quota, Stats};
pub use sbx_protocol::token::Token;
pub use sbx_protocol::volume::Volume;
pub use server_binary::ServerBinary;
pub use snapshot::{Snapshot, SnapshotInfo};
pub use tool::Watch;
pub use transport::{Transport, internet as internet_transport, loopback as loopback_transport};
