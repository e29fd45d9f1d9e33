//! `map`: one fresh sandbox for each line of stdin.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;

use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use sbx_client::{Output, Sandbox, SandboxId, SandboxPool};
use sbx_io::Doing;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::sync::{Notify, SetOnce};

use super::foreground::{output_record, unbuffered};
use super::{Context, pools};
use crate::args::Map;
use crate::error::Error;
use crate::report::{Format, Record};
use crate::signals::Signals;

/// The kernel's limit on one argument.
const LINE_BYTES: u64 = 128 * 1024;

struct Line {
    number: u64,
    bytes: Vec<u8>,
}

struct Mapper<'a> {
    args: &'a Map,
    pool: SandboxPool,
    /// Those that an interruption must not leave behind.
    live: RefCell<BTreeMap<SandboxId, Sandbox>>,
    /// Once set, no line and no command is begun, and running commands are given up.
    stopped: SetOnce<()>,
    /// The lines that hold a sandbox or are asking for one, and so may make room for others.
    active: Cell<u32>,
    room_made: Notify,
}

/// Returns 0 if every command exited with 0.
pub async fn map(context: &Context, args: Map) -> Result<u8, Error> {
    let mut signals = Signals::catch()?;
    let pool = pools::connect(context, &args.pool).await?;
    // A pool that has ended is one error, and not one a line.
    pool.info().await?;
    let mapper = Mapper {
        args: &args,
        pool,
        live: RefCell::default(),
        stopped: SetOnce::new(),
        active: Cell::new(0),
        room_made: Notify::new(),
    };

    let bar =
        if context.format == Format::Human { ProgressBar::new(0) } else { ProgressBar::hidden() };
    ProgressStyle::with_template("{wide_bar} {pos}/{len} {msg} {elapsed}")
        .into_iter()
        .for_each(|style| bar.set_style(style));
    let lines = stream::try_unfold((BufReader::new(unbuffered(io::stdin())?), 0), next_line);
    let lines = lines.take_until(mapper.stopped.wait()).inspect_ok(|_| bar.inc_length(1));
    let mut results = std::pin::pin!(
        lines.map(async |line| Ok(mapper.run(line?).await)).buffer_unordered(args.jobs as usize)
    );

    let (mut failed, mut outcome) = (0, Ok(()));
    loop {
        let step = tokio::select! {
            biased;
            signal = signals.next() => Err(Error::Interrupted(signal)),
            result = results.next() => match result {
                Some(Ok(Some((record, succeeded)))) => {
                    failed += u64::from(!succeeded);
                    bar.inc(1);
                    bar.set_message(format!("{failed} failed"));
                    bar.suspend(|| Format::Json.result(record, "")).map_err(Error::from)
                }
                Some(Ok(None)) => Ok(()),
                // The lines before a bad one are seen to their end.
                Some(Err(error)) => {
                    outcome = Err(error);
                    Ok(())
                }
                None => break,
            },
        };
        if step.is_err() {
            outcome = step;
            if mapper.stopped.set(()).is_err() {
                break;
            }
        }
    }
    bar.finish_and_clear();
    Sandbox::kill_all(&mapper.live.take().into_values().collect::<Vec<_>>()).await?;
    outcome.map(|()| u8::from(failed > 0))
}

/// Skips blank lines, a byte order mark, and the carriage return of a CRLF.
async fn next_line<R: AsyncRead + Unpin>(
    (mut input, mut number): (BufReader<R>, u64),
) -> Result<Option<(Line, (BufReader<R>, u64))>, Error> {
    loop {
        let mut line = Vec::new();
        if (&mut input)
            .take(LINE_BYTES)
            .read_until(b'\n', &mut line)
            .await
            .doing("reading stdin")?
            == 0
        {
            return Ok(None);
        }
        number += 1;
        if line.len() as u64 == LINE_BYTES && !line.ends_with(b"\n") {
            return Err(Error::Refused(format!(
                "line {number} is longer than {LINE_BYTES} bytes, the most that an argument holds"
            )));
        }
        let bytes =
            line.strip_prefix("\u{FEFF}".as_bytes()).filter(|_| number == 1).unwrap_or(&line);
        let bytes = bytes.strip_suffix(b"\n").unwrap_or(bytes);
        let bytes = bytes.strip_suffix(b"\r").unwrap_or(bytes);
        if bytes.contains(&0) || bytes.contains(&b'\r') {
            return Err(Error::Refused(format!(
                "line {number} holds a NUL or a lone CR; save the input as UTF-8, with LF or CRLF"
            )));
        }
        if !bytes.trim_ascii().is_empty() {
            return Ok(Some((Line { number, bytes: bytes.into() }, (input, number))));
        }
    }
}

impl Mapper<'_> {
    /// The line's result and whether it succeeded, unless it was given up.
    async fn run(&self, line: Line) -> Option<(Record, bool)> {
        let mut record = vec![
            ("line", json!(line.number)),
            ("input", json!(String::from_utf8_lossy(&line.bytes))),
        ];
        let outcome = loop {
            self.active.update(|active| active + 1);
            let outcome = self.in_a_sandbox(OsStr::from_bytes(&line.bytes)).await;
            self.active.update(|active| active - 1);
            match outcome {
                Err(sbx_client::Error::PoolFull { .. }) if self.active.get() > 0 => {
                    self.room_made.notified().await
                }
                outcome => break outcome,
            }
        };
        self.room_made.notify_one();
        let outcome = outcome.transpose()?;
        match &outcome {
            Ok(output) => record.extend(output_record(output)),
            Err(error) => record.push(("error", json!(error.to_string()))),
        }
        Some((record, outcome.is_ok_and(|output| output.exit.success())))
    }

    async fn in_a_sandbox(&self, line: &OsStr) -> Result<Option<Output>, sbx_client::Error> {
        if self.stopped.initialized() {
            return Ok(None);
        }
        // Never abandoned half way, so that every sandbox that is made is known.
        let sandbox = self.pool.sandbox(self.args.limits.options()).await?;
        self.live.borrow_mut().insert(sandbox.id().clone(), sandbox.clone());
        let output = tokio::select! {
            biased;
            _ = self.stopped.wait() => return Ok(None),
            output = sandbox.run(self.args.command.with_argument(line)) => output,
        };
        if sandbox.kill().await.is_ok() {
            self.live.borrow_mut().remove(sandbox.id());
        }
        output.map(Some)
    }
}
