//! A directory as a tar archive, and back. The client and the server use the same code.
//!
//! Files, directories, symlinks and hard links are carried, with their permission bits and times
//! of modification. Owners, setuid bits, sockets, FIFOs and devices are not.
#![forbid(unsafe_code)]

mod pack;
mod unpack;

pub use pack::{measure, pack};
pub use unpack::unpack;

/// A file has a name that begins so until it is whole.
pub const STAGING_PREFIX: &str = ".sbx-upload-";

const BUFFER_BYTES: usize = 256 * 1024;
const PERMISSIONS: u32 = 0o777;
