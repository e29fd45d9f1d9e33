//! Output is complete, or its caller is told otherwise.

use super::{Verdict, require};
use crate::trace::{Intent, Outcome};
use crate::{Plan, Trace};

pub fn check(_: &Plan, trace: &Trace) -> Verdict {
    for op in trace.ops().values() {
        if let (
            Intent::Run { stdout: written, .. },
            Some((ended, Outcome::Exited { stdout, success })),
        ) = (op.intent, op.ended)
        {
            // A command that was killed wrote only the beginning.
            let is_right = if *success { stdout == written } else { written.starts_with(stdout) };
            require(is_right, ended, || {
                format!(
                    "op {} got {} bytes that are not the {} written",
                    op.id,
                    stdout.len(),
                    written.len()
                )
            })?;
        }
    }
    Ok(())
}
