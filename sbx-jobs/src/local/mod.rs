//! The local backend: jobs in namespaces of their own, on this machine.
//!
//! ```text
//! backend ── keeper ──┬── the job's pid 1     (one keeper a job)
//!                     └── pasta
//! ```
//!
//! The backend serves the Jobs API. A keeper builds one job, makes sockets in its network for the
//! proxy, and kills it when the backend hangs up or dies.

mod backend;
mod gateway;
mod id_map;
mod init;
mod keeper;
mod launcher;
mod loopback_guard;
mod network;
mod privileges;
mod root;
#[allow(unsafe_code)]
mod sys;

pub use backend::serve;
pub use id_map::IdMap;
pub use keeper::{KEEPER_PROGRAM, keeper_main};
pub use launcher::LocalLauncher;
pub use network::machine_is_online;
