//! What the benches share: servers to measure, a client that costs next to nothing, and statistics.
#![forbid(unsafe_code)]
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod connection;
mod local;
pub mod report;
mod server;
mod target;
mod times;
pub mod work;

pub use connection::Connection;
pub use local::Local;
pub use server::{Mode, Server, shipped, signer};
pub use target::Target;
pub use times::{Times, in_turns, show, time};
