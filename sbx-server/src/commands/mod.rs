//! A sandbox's commands.
//!
//! ```text
//! requests ── input ── command ── capture ── log ──┬── reader   the caller, for whom it waits
//!                                                  └── reader   `sbx logs`, which may meet gaps
//! ```

mod capture;
mod input;
mod launch;
mod log;
mod reader;
mod registry;
mod run;
mod users;

pub use self::input::Place;
pub use self::log::Log;
pub use self::reader::{Reader, Role, forfeited};
pub use self::registry::{Begun, Commands};
pub use self::run::{Command, kill, start};
