//! Output is complete, or its caller is told otherwise.

use super::{Verdict, require};
use crate::trace::{Intent, Outcome};
use crate::{Plan, Trace};

pub fn check(_: &Plan, trace: &Trace) -> Verdict {
    for op in trace.ops().values() {
        let (
            Intent::Run { output: written, .. },
            Some((ended, Outcome::Exited { output, success })),
        ) = (op.intent, op.ended)
        else {
            continue;
        };
        for (got, written) in output.iter().zip(written) {
            // A command that was killed wrote only the beginning.
            let is_right = if *success { got == written } else { written.starts_with(got) };
            require(is_right, ended, || {
                format!(
                    "op {} got {} bytes that are not the {} written",
                    op.id,
                    got.len(),
                    written.len()
                )
            })?;
        }
    }
    Ok(())
}
