//! The shipped client, server and Jobs API on a simulated network, with only the seams faked.
#![forbid(unsafe_code)]

#[cfg(not(tokio_unstable))]
compile_error!(
    "the simulator needs `--cfg tokio_unstable`, or a seed would not replay; add it to RUSTFLAGS"
);

pub mod contract;
mod fakes;
mod world;

pub use world::World;
