//! `watch`.

use std::path::Path;

use sbx_client::Change;
use serde_json::json;

use super::Context;
use crate::error::Error;
use crate::report;
use crate::signals::Signals;
use crate::values::SandboxName;

pub async fn watch(context: &Context, sandbox: &SandboxName, path: &Path) -> Result<(), Error> {
    let mut watch = context.sandbox(sandbox).await?.files().watch(path).await?;
    let mut signals = Signals::catch()?;
    // A script can wait for this line, and then miss nothing.
    report::note(format_args!("watching {}", path.display()));
    let show = async {
        while let Some(Change { kind, path, is_dir }) = watch.next().await? {
            let (kind, slash) = (json!(kind), if is_dir { "/" } else { "" });
            let line = format!("{} {path}{slash}", kind.as_str().unwrap_or_default());
            context.format.result(
                vec![("path", json!(path)), ("kind", kind), ("is_dir", json!(is_dir))],
                line,
            )?;
        }
        Ok(())
    };
    let outcome = signals.interrupt(show).await;
    if outcome.is_err() {
        signals.briefly(watch.stop()).await;
    }
    outcome
}
