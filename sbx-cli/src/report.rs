//! What `sbx` itself prints: results on stdout, everything else on stderr.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use serde_json::Value;

use crate::error::Error;

/// Named fields. The first is the id.
pub type Record = Vec<(&'static str, Value)>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Human,
    Json,
    Quiet,
}

impl Format {
    /// One result, for which a person reads `sentence`.
    pub fn result(self, record: Record, sentence: impl Display) -> io::Result<()> {
        print(match self {
            Self::Human => inert(sentence),
            Self::Json => object(record).to_string(),
            Self::Quiet => record.first().map(|(_, id)| cell(id)).unwrap_or_default(),
        })
    }

    pub fn table<const N: usize>(
        self,
        columns: [&'static str; N],
        rows: Vec<[Value; N]>,
    ) -> io::Result<()> {
        match self {
            Self::Json => {
                let objects =
                    rows.into_iter().map(|row| object(columns.into_iter().zip(row).collect()));
                print(objects.collect::<Value>())
            }
            Self::Quiet => rows.iter().try_for_each(|row| print(cell(&row[0]))),
            Self::Human => {
                let cells = rows.iter().map(|row| row.each_ref().map(cell));
                let lines: Vec<[String; N]> =
                    [columns.map(str::to_uppercase)].into_iter().chain(cells).collect();
                let width =
                    |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
                let widths: [usize; N] =
                    std::array::from_fn(|column| width(column).unwrap_or(0).min(80));
                lines.iter().try_for_each(|line| {
                    let padded =
                        line.iter().zip(widths).map(|(text, width)| format!("{text:width$}  "));
                    print(padded.collect::<String>().trim_end())
                })
            }
        }
    }

    /// Before something that cannot be undone. With nobody to ask, only `-y` will do.
    pub fn confirm(self, question: impl Display, yes: bool) -> Result<(), Error> {
        if yes {
            return Ok(());
        }
        if self != Self::Human || !io::stdin().is_terminal() {
            return Err(Error::Refused(format!("{question} Pass -y to confirm")));
        }
        write!(io::stderr(), "{question} [y/N] ")?;
        let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
        let agreed = matches!(answer.trim().to_lowercase().as_str(), "y" | "yes");
        agreed.then_some(()).ok_or_else(|| Error::Refused("nothing was done".into()))
    }
}

pub fn note(message: impl Display) {
    let _ = writeln!(io::stderr(), "sbx: {}", inert(message));
}

pub fn print(line: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{line}")
}

fn object(record: Record) -> Value {
    record.into_iter().collect()
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => inert(text),
        Value::Object(pairs) => pairs
            .iter()
            .map(|(name, value)| format!("{}={}", inert(name), cell(value)))
            .collect::<Vec<_>>()
            .join(","),
        other => inert(other),
    }
}

/// Text from a sandbox stays on its line, and cannot drive the terminal.
fn inert(text: impl Display) -> String {
    let escape =
        |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
    text.to_string().chars().map(escape).collect()
}
