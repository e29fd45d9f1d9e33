//! `cp`. A file is replaced only by a whole one.

use std::ffi::OsStr;
use std::fs::Permissions;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use sbx_client::{Entry, Files, Kind, Mode};
use sbx_io::Doing;
use serde_json::json;
use tokio::fs::File;
use tokio::io::AsyncWrite;
use tokio_util::io::{InspectReader, InspectWriter};

use super::Context;
use super::foreground::unbuffered;
use crate::error::Error;
use crate::report::{self, Format};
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
    let bar = ProgressBar::no_length().with_style(style("{spinner} {bytes} {bytes_per_sec}"));
    if context.format != Format::Human {
        bar.set_draw_target(ProgressDrawTarget::hidden());
    }
    let transfer = async {
        match (in_sandbox(src), in_sandbox(dst)) {
            (None, Some((id, to))) => {
                upload(context.sandbox(&id).await?.files(), src.as_ref(), to, &bar).await
            }
            (Some((id, from)), None) => {
                download(context.sandbox(&id).await?.files(), from, dst.as_ref(), &bar).await
            }
            _ => Err(Error::Refused("exactly one of SRC and DST must be ID:PATH".into())),
        }
    };
    let skipped = signals.interrupt(transfer).await;
    let size = bar.position();
    bar.finish_and_clear();
    for path in skipped? {
        report::note(format_args!("left out {path}, which is no file, directory or link"));
    }
    if !is_stdout(dst.as_ref()) {
        let (src, dst) = (src.to_string_lossy(), dst.to_string_lossy());
        let record = vec![("dst", json!(dst)), ("src", json!(src)), ("size", json!(size))];
        context.format.result(record, format_args!("Copied {size} bytes to {dst}"))?;
    }
    Ok(())
}

fn is_stdout(path: &Path) -> bool {
    path == STDIO || path == "/dev/stdout"
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar())
}

fn set_total(bar: &ProgressBar, bytes: u64) {
    bar.set_length(bytes);
    bar.set_style(style("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}"));
}

fn counted<W: AsyncWrite>(sink: W, bar: &ProgressBar) -> InspectWriter<W, impl FnMut(&[u8])> {
    InspectWriter::new(sink, |piece| bar.inc(piece.len() as u64))
}

/// As `cp -r` has it: `to`, or the source's name in it if it is a directory or is written as one.
/// `DIR/.` has no name.
fn destination(from: &Path, to: &Path, is_dir: bool) -> PathBuf {
    let written = from.as_os_str().as_bytes();
    let last = written.rsplit(|byte| *byte == b'/').find(|name| !name.is_empty());
    let is_container = is_dir || to.as_os_str().as_bytes().ends_with(b"/");
    match from.file_name().filter(|_| is_container && last != Some(b".")) {
        Some(name) => to.join(name),
        None => to.into(),
    }
}

/// A listing follows a link wherever the sandbox's file API does.
async fn leads_to_dir(files: Files<'_>, path: &Path, entry: &Entry) -> bool {
    entry.kind == Kind::Dir || (entry.kind == Kind::Symlink && files.list(path).await.is_ok())
}

/// Returns what was left out.
async fn upload(
    files: Files<'_>,
    from: &Path,
    to: &Path,
    bar: &ProgressBar,
) -> Result<Vec<String>, Error> {
    let source = if from == STDIO { unbuffered(io::stdin()) } else { File::open(from).await };
    let source = source.doing(from.display())?;
    let found = source.metadata().await?;
    // Any other trouble with the path comes back from the upload.
    let is_dir = match files.stat(to).await {
        Ok(entry) => leads_to_dir(files, to, &entry).await,
        Err(_) => false,
    };
    let target = destination(from, to, is_dir);
    if from == STDIO && target != to {
        return Err(Error::Refused(format!("{} is a directory; name a file in it", to.display())));
    }
    if found.is_dir() {
        if !bar.is_hidden() {
            set_total(bar, sbx_tree::measure(from)?);
        }
        return Ok(files.upload_dir(from, target, |bytes| bar.inc(bytes as u64)).await?);
    }
    let mode = found.is_file().then(|| Mode::new(found.permissions().mode() & 0o777));
    mode.inspect(|_| set_total(bar, found.len()));
    files
        .upload(target, InspectReader::new(source, |piece| bar.inc(piece.len() as u64)), mode)
        .await?;
    Ok(Vec::new())
}

async fn download(
    files: Files<'_>,
    from: &Path,
    to: &Path,
    bar: &ProgressBar,
) -> Result<Vec<String>, Error> {
    let source = files.stat(from).await?;
    let is_tree = leads_to_dir(files, from, &source).await;
    if is_stdout(to) {
        let stdout = unbuffered(io::stdout())?;
        return Ok(if is_tree {
            files.pack(from, stdout).await?
        } else {
            files.download(from, stdout).await.map(|_| Vec::new())?
        });
    }
    let target = destination(from, to, to.is_dir());
    // The user did not name it, and an earlier copy from the sandbox may have put it there.
    if target != to && target.is_symlink() {
        return Err(Error::Refused(format!(
            "{} is a symlink; to write through it, name it",
            target.display()
        )));
    }
    if is_tree {
        if !bar.is_hidden() {
            set_total(bar, files.measure(from).await?);
        }
        return Ok(files.download_dir(from, target, |bytes| bar.inc(bytes as u64)).await?);
    }
    (source.kind == Kind::File).then(|| set_total(bar, source.size));
    // The umask applies, and a sandbox can never hand us a setuid file.
    let mode = if source.kind == Kind::File { source.mode.bits() & 0o777 } else { 0o666 };
    download_file(files, from, target, mode, bar).await.map(|()| Vec::new())
}

async fn download_file(
    files: Files<'_>,
    from: &Path,
    to: PathBuf,
    mode: u32,
    bar: &ProgressBar,
) -> Result<(), Error> {
    let old = to.metadata().ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        let device = File::options().write(true).open(&to).await.doing(to.display())?;
        return Ok(files.download(from, counted(device, bar)).await.map(drop)?);
    }
    let to = to.canonicalize().unwrap_or(to);
    let mut staging = tempfile::Builder::new();
    let staging = staging.prefix(".sbx-").permissions(Permissions::from_mode(mode));
    let unwritable =
        |error: io::Error| io::Error::other(format!("{}: {}", to.display(), error.kind()));
    let staging = staging.tempfile_in(to.parent().unwrap_or(&to)).map_err(unwritable)?;
    old.map(|old| staging.as_file().set_permissions(old.permissions())).transpose()?;
    files.download(from, counted(unbuffered(staging.as_file())?, bar)).await?;
    Ok(staging.persist(&to).map(drop).doing(to.display())?)
}
