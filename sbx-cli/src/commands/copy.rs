//! `cp`. The destination is replaced only by a whole file.

use std::ffi::OsStr;
use std::fs::Permissions;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use sbx_client::{Files, Kind, Mode};
use sbx_io::Doing;
use serde_json::json;
use tokio::fs::File;

use super::Context;
use super::foreground::unbuffered;
use crate::error::Error;
use crate::signals::Signals;
use crate::values::SandboxName;

const STDIO: &str = "-";

/// `ID:PATH`. A local name with a colon is written `./a:b`.
fn in_sandbox(arg: &OsStr) -> Option<(SandboxName, &Path)> {
    let colon = arg.as_bytes().iter().position(|byte| *byte == b':')?;
    let id: SandboxName = std::str::from_utf8(&arg.as_bytes()[..colon]).ok()?.parse().ok()?;
    // `dir/a:b` is a local name too.
    let job = id.id.job.as_str();
    if id.namespace.is_some() && !(job.len() == 24 && job.bytes().all(|b| b.is_ascii_hexdigit())) {
        return None;
    }
    let path = Path::new(OsStr::from_bytes(&arg.as_bytes()[colon + 1..]));
    Some((id, if path.as_os_str().is_empty() { Path::new(".") } else { path }))
}

pub async fn copy(context: &Context, src: &OsStr, dst: &OsStr) -> Result<(), Error> {
    let mut signals = Signals::catch()?;
    let transfer = async {
        match (in_sandbox(src), in_sandbox(dst)) {
            (None, Some((id, to))) => {
                upload(context.sandbox(&id).await?.files(), src.as_ref(), to).await
            }
            (Some((id, from)), None) => {
                download(context.sandbox(&id).await?.files(), from, dst.as_ref()).await
            }
            _ => Err(Error::Refused("exactly one of SRC and DST must be ID:PATH".into())),
        }
    };
    let size = signals.interrupt(transfer).await?;
    if dst != STDIO && dst != "/dev/stdout" {
        let (src, dst) = (src.to_string_lossy(), dst.to_string_lossy());
        let record = vec![("dst", json!(dst)), ("src", json!(src)), ("size", json!(size))];
        context.format.result(record, format_args!("Copied {size} bytes to {dst}"))?;
    }
    Ok(())
}

/// `to`, or the source's name in it if it is a directory or is written as one.
fn destination(from: &Path, to: &Path, is_dir: bool) -> Result<PathBuf, Error> {
    if !is_dir && !to.as_os_str().as_bytes().ends_with(b"/") {
        return Ok(to.to_owned());
    }
    let unnamed = || Error::Refused(format!("{} is a directory; name a file in it", to.display()));
    Ok(to.join(from.file_name().filter(|_| from != STDIO).ok_or_else(unnamed)?))
}

async fn upload(files: Files<'_>, from: &Path, to: &Path) -> Result<u64, Error> {
    let source = if from == STDIO { unbuffered(io::stdin()) } else { File::open(from).await };
    let source = source.doing(from.display())?;
    let found = source.metadata().await?;
    if found.is_dir() {
        return Err(Error::Refused(format!(
            "{} is a directory; cp copies one file",
            from.display()
        )));
    }
    let mode = found.is_file().then(|| Mode::new(found.permissions().mode() & 0o777));
    // Any other trouble with the path comes back from the upload.
    let is_dir = files.stat(to).await.is_ok_and(|entry| entry.kind == Kind::Dir);
    Ok(files.upload(destination(from, to, is_dir)?, source, mode).await?)
}

async fn download(files: Files<'_>, from: &Path, to: &Path) -> Result<u64, Error> {
    if to == STDIO || to == "/dev/stdout" {
        return Ok(files.download(from, unbuffered(io::stdout())?).await?);
    }
    let source = files.stat(from).await?;
    let to = destination(from, to, to.is_dir())?;
    let old = to.metadata().ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        let device = File::options().write(true).open(&to).await.doing(to.display())?;
        return Ok(files.download(from, device).await?);
    }
    let to = to.canonicalize().unwrap_or(to);
    // The umask applies, and a sandbox can never hand us a setuid file.
    let mode = if source.kind == Kind::File { source.mode.bits() & 0o777 } else { 0o666 };
    let mut staging = tempfile::Builder::new();
    let staging = staging.prefix(".sbx-").permissions(Permissions::from_mode(mode));
    let unwritable =
        |error: io::Error| io::Error::other(format!("{}: {}", to.display(), error.kind()));
    let staging = staging.tempfile_in(to.parent().unwrap_or(&to)).map_err(unwritable)?;
    old.map(|old| staging.as_file().set_permissions(old.permissions())).transpose()?;
    let size = files.download(from, unbuffered(staging.as_file())?).await?;
    staging.persist(&to).doing(to.display())?;
    Ok(size)
}
