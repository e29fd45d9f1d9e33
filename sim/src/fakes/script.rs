//! The few lines of shell that simulated commands understand: `echo`, `seq`, `cat`, `sleep` and
//! `exit`, joined by `;`, with `$NAME` and a final `>&2`.

use std::fmt::Write;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use sbx_protocol::exec::StartFailure;
use sbx_server::seams::{Disk, Spawn, SpawnError};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

const PROGRAMS: [&str; 5] = ["cat", "echo", "exit", "seq", "sleep"];

/// `None` is `/dev/null`.
pub struct Stdio {
    pub stdin: Option<DuplexStream>,
    pub stdout: Option<DuplexStream>,
    pub stderr: Option<DuplexStream>,
}

pub struct Script {
    lines: Vec<Vec<String>>,
    disk: Arc<dyn Disk>,
    cwd: PathBuf,
}

impl Script {
    pub fn parse(spawn: &Spawn, disk: Arc<dyn Disk>, cwd: PathBuf) -> Result<Self, SpawnError> {
        let expand = |word: &str| match word.strip_prefix('$') {
            Some(name) => spawn.env.get(name).cloned().unwrap_or_default(),
            None => word.to_owned(),
        };
        let lines = match spawn.argv.as_slice() {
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
                [words @ .., ">&2"] => (words, &mut stdio.stderr),
                words => (words, &mut stdio.stdout),
            };
            let Ok(output) = self.output_of(words, &mut stdio.stdin).await else { return 1 };
            if let Some(sink) = sink
                && sink.write_all(&output).await.is_err()
            {
                return 1;
            }
        }
        0
    }

    async fn output_of(
        &self,
        words: &[&str],
        stdin: &mut Option<DuplexStream>,
    ) -> io::Result<Vec<u8>> {
        let mut output = Vec::new();
        match (words, stdin) {
            (["echo", words @ ..], _) => output = format!("{}\n", words.join(" ")).into_bytes(),
            (["seq", last], _) => {
                let last: u32 = last.parse().map_err(io::Error::other)?;
                output = numbers(last).into_bytes();
            }
            (["cat", path], _) => {
                output = self.disk.open(&self.cwd.join(path))?.reader.read_at(0, usize::MAX)?
            }
            (["cat"], Some(stdin)) => drop(stdin.read_to_end(&mut output).await?),
            (["cat"], None) => {}
            (["sleep", secs], _) => {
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
