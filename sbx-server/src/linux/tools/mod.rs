//! The builtins that work on files. Each runs as a process, with no more rights than its sandbox.

mod watch;

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use sbx_protocol::exec::FileTool;

use super::invocation::Invocation;

/// Returns the exit code. The last line on stderr says why it is not 0.
pub fn run(invocation: &Invocation) -> i32 {
    let path =
        Path::new(OsStr::from_bytes(invocation.argv.iter().next().unwrap_or_default().to_bytes()));
    let work = || {
        // std's own would look for line ends.
        let mut stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        match invocation.tool {
            Some(FileTool::Pack) => {
                let note = &mut |skipped: &Path| {
                    eprintln!("{}", crate::paths::to_text(skipped).escape_debug())
                };
                sbx_tree::pack(path, &mut stdout, note)
            }
            Some(FileTool::Unpack) => {
                sbx_tree::unpack(&mut io::stdin().lock(), path, invocation.allowance.bytes)
            }
            Some(FileTool::Measure) => writeln!(stdout, "{}", sbx_tree::measure(path)?),
            _ => watch::watch(path, &mut stdout),
        }
    };
    work()
        .inspect_err(|error| {
            drop(writeln!(io::stderr(), "{}", error.to_string().replace('\n', "\\n")))
        })
        .is_err()
        .into()
}
