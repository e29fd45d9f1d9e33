//! The shipped client, server and Jobs API on a simulated network, with only the seams faked.
//!
//! A seed gives a [`Plan`] of operations and faults. Running it gives a [`Trace`], and the
//! [`checkers`] read nothing but that.
#![forbid(unsafe_code)]

#[cfg(not(tokio_unstable))]
compile_error!(
    "the simulator needs `--cfg tokio_unstable`, or a seed would not replay; add it to RUSTFLAGS"
);

pub mod checkers;
pub mod contract;
pub mod faults;
pub mod marks;
pub mod plan;
pub mod timeline;
pub mod trace;

pub mod fakes;
mod scene;
mod workload;
mod world;

pub use fakes::SimStore;
pub use plan::Plan;
pub use scene::Scene;
pub use trace::Trace;
pub use world::{Setup, World};
