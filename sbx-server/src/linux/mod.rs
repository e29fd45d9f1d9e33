//! The server on a real kernel.
//!
//! ```text
//! server ── zygote ──┬── supervisor ── commands     (one supervisor a sandbox)
//!                    └── supervisor ── commands
//! ```
//!
//! The server holds the secrets and never forks into a sandbox. The zygote is a fresh, empty copy
//! of the program that forks supervisors; each confines itself once and then starts commands.
//! Threads of the server are the `broker` of the commands' network and the `meter` of their quotas.

mod broker;
mod cell;
mod confine;
mod descendants;
mod disk;
mod filters;
mod freezer;
mod invocation;
mod link;
mod machine;
mod messages;
mod meter;
mod names;
#[allow(unsafe_code)]
mod notify;
mod peer;
mod plots;
mod preload;
mod procfs;
mod ruleset;
#[allow(unsafe_code)]
mod spawn;
mod startup;
mod supervisor;
#[allow(unsafe_code)]
mod sys;
mod terminal;
mod tools;
mod uids;
mod zygote;

pub use startup::{is_server_role, main, main_at_abi};
pub use sys::landlock_abi;
