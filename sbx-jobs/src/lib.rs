//! The Hugging Face Jobs API and Jobs proxy, offering nothing that the real ones lack.
//!
//! Jobs start through a [`Launcher`]: [`local`] namespaces, or the simulator's hosts.

pub mod local;

mod api;
mod job;
mod launcher;
mod logs;
mod proxy;
mod service;

pub use launcher::{Launched, Launcher, Running};
pub use logs::Logs;
pub use service::{JobsService, ProxyOrigin, SERVE_LIMITS, Settings};
