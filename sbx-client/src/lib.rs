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

mod call;
mod client;
mod command;
mod error;
mod execution;
mod files;
mod jobs;
mod local;
mod pool;
mod sandbox;
mod server;
mod transport;

pub use client::{Client, Seams};
pub use command::Command;
pub use error::Error;
pub use execution::{Execution, Output, OutputEvent, Process};
pub use files::Files;
pub use local::LocalBackend;
pub use pool::{MemberOptions, PoolInfo, PoolOptions, SandboxPool};
pub use sandbox::{Sandbox, SandboxInfo, SandboxOptions};
pub use sbx_protocol::env::Env;
pub use sbx_protocol::event::Exit;
pub use sbx_protocol::exec::{ProcessInfo, StartFailure, Started};
pub use sbx_protocol::files::{Entry, Kind, Mode};
pub use sbx_protocol::ids::{JobId, PoolId, ProcessId, SandboxId};
pub use sbx_protocol::token::Token;
pub use server::JobOptions;
pub use transport::Transport;
