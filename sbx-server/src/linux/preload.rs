//! Putting `sbx-preload` where the programs of a host's sandboxes can load it.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};

use sbx_protocol::token::hex_digest;

pub const DIR: &str = "/sbx/lib";
const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));

/// Returns the value of `LD_PRELOAD`. Servers of other versions may share the directory.
pub fn install() -> io::Result<String> {
    let file = format!("{DIR}/sbx-{}.so", &hex_digest(&[LIBRARY])[..8]);
    let draft = format!("{file}.{}", std::process::id());
    fs::write(&draft, LIBRARY)?;
    fs::set_permissions(&draft, Permissions::from_mode(0o755))?;
    fs::rename(&draft, &file)?;
    // A program that links AddressSanitizer's library demands its name in that of the first one
    // loaded. One that has it built in refuses to see that name mapped, and a link's is not.
    let link = format!("{file}.before.libasan.so");
    match symlink(&file, &link) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(link),
    }
}
