//! One fake for each seam.

mod clock;
mod disk;
mod launcher;
mod machine;
mod net;
mod random;
mod script;

pub use clock::SimClock;
pub use launcher::{Boot, SimLauncher};
pub use net::{SimDial, SimListener};
pub use random::SimRandom;
