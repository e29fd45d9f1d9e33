//! The server that runs inside a sandbox job.
//!
//! Everything outside [`linux`] reaches the machine only through [`seams`], so the simulator runs
//! it unchanged.

pub mod config;
pub mod linux;
pub mod seams;

mod activity;
mod authority;
mod blocking;
mod commands;
mod error;
mod host;
mod keys;
mod life;
mod network;

mod paths;
mod routes;
mod sandbox;
mod server;
mod uploads;

pub use config::Config;
pub use server::Server;
