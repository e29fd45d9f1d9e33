//! One fake for each seam.

mod clock;
mod disk;
mod launcher;
mod machine;
mod net;
mod random;
mod script;
mod store;

pub use clock::SimClock;
pub use launcher::{Boot, Mishap, SimLauncher};
pub use net::{SimDial, SimListener, SimTransport};
pub use random::SimRandom;
pub use script::numbers;
pub use store::SimStore;
