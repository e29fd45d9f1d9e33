//! The few lines of shell that simulated commands understand: `echo`, `seq`, `cat`, `sleep` and
//! `exit`, joined by `;`, with `$NAME` and a final `>&2`.

use std::fmt::Write;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use sbx_protocol::exec::StartFailure;
use sbx_server::seams::{Disk, Spawn, SpawnError};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

use super::disk::SimDisk;

const PROGRAMS: [&str; 5] = ["cat", "echo", "exit", "seq", "sleep"];

type OnRead = Box<dyn Fn(&[u8]) + Send + Sync>;

pub struct Stdio {
    /// `None` is `/dev/null`.
    pub stdin: Option<DuplexStream>,
    pub stdout: DuplexStream,
    pub stderr: DuplexStream,
    pub on_read: OnRead,
}

impl Stdio {
    async fn cat(&mut self) -> io::Result<()> {
        let mut piece = Vec::with_capacity(4096);
        while let Some(stdin) = &mut self.stdin
            && stdin.read_buf(&mut piece).await? > 0
        {
            (self.on_read)(&piece);
            self.stdout.write_all(&piece).await?;
            piece.clear();
        }
        Ok(())
    }
}

pub struct Script {
    lines: Vec<Vec<String>>,
    disk: Arc<SimDisk>,
    cwd: PathBuf,
}

impl Script {
    pub fn parse(spawn: &Spawn, disk: Arc<SimDisk>, cwd: PathBuf) -> Result<Self, SpawnError> {
        let expand = |word: &str| match word.strip_prefix('$') {
            Some(name) => spawn.env.get(name).cloned().unwrap_or_default(),
            None => word.to_owned(),
        };
        let lines = match spawn.argv.as_slice() {
            [path] if spawn.tool.is_some() => {
                spawn.tool.iter().map(|tool| vec![tool.name().into(), path.clone()]).collect()
            }
            [shell, _, script] if shell == "/bin/sh" => script
                .split(';')
                .map(|line| line.split_whitespace().map(expand).collect())
                .collect(),
            [program, ..] if !PROGRAMS.contains(&program.as_str()) => {
                let (program, cause) = (program.clone(), "no such program".into());
                return Err(SpawnError::Program {
                    program,
                    cause,
                    failure: Some(StartFailure::NotFound),
                });
            }
            argv => vec![argv.to_vec()],
        };
        Ok(Self { lines, disk, cwd })
    }

    /// A script that begins with `echo N` belongs to operation N of the workload.
    pub fn op(&self) -> Option<usize> {
        self.lines
            .first()
            .filter(|line| line.first().is_some_and(|word| word == "echo"))?
            .get(1)?
            .parse()
            .ok()
    }

    /// Returns the exit code.
    pub async fn run(self, mut stdio: Stdio) -> i32 {
        for line in &self.lines {
            let words: Vec<&str> = line.iter().map(String::as_str).collect();
            let (words, sink) = match words.as_slice() {
                ["exit", code] => return code.parse().unwrap_or(2),
                ["cat"] if stdio.cat().await.is_ok() => continue,
                ["unpack", root] => {
                    let mut archive = Vec::new();
                    let Some(stdin) = &mut stdio.stdin else { return 1 };
                    return stdin
                        .read_to_end(&mut archive)
                        .await
                        .and_then(|_| self.disk.unpack(Path::new(root), &archive))
                        .is_err()
                        .into();
                }
                [words @ .., ">&2"] => (words, &mut stdio.stderr),
                words => (words, &mut stdio.stdout),
            };
            let Ok(output) = self.output_of(words).await else { return 1 };
            if sink.write_all(&output).await.is_err() {
                return 1;
            }
        }
        0
    }

    async fn output_of(&self, words: &[&str]) -> io::Result<Vec<u8>> {
        let mut output = Vec::new();
        match words {
            ["echo", words @ ..] => output = format!("{}\n", words.join(" ")).into_bytes(),
            ["seq", last] => output = numbers(last.parse().map_err(io::Error::other)?).into_bytes(),
            ["cat", path] => {
                output = self.disk.open(&self.cwd.join(path))?.reader.read_at(0, usize::MAX)?
            }
            ["pack", root] => output = self.disk.pack(Path::new(root))?,
            ["sleep", secs] => {
                tokio::time::sleep(Duration::from_secs_f64(
                    secs.parse().map_err(io::Error::other)?,
                ))
                .await;
            }
            _ => return Err(io::ErrorKind::Unsupported.into()),
        }
        Ok(output)
    }
}

/// What `seq LAST` prints.
pub fn numbers(last: u32) -> String {
    (1..=last).fold(String::new(), |mut text, number| {
        let _ = writeln!(text, "{number}");
        text
    })
}
