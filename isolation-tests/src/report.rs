//! The verdict, as a table, as JSON and as JUnit.

use std::fmt::Write as _;
use std::io::{self, Write};

use quick_xml::escape::escape;
use serde::Serialize;
use serde_json::json;

use crate::probes::{Finding, Probe, Trouble};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Holds,
    Open,
    Breach,
    CannotRun,
}

#[derive(Serialize)]
struct Row {
    probe: &'static str,
    guarantee: &'static str,
    result: &'static str,
    kernel: String,
    abi: u32,
    detail: String,
    fails_the_run: bool,
    #[serde(skip)]
    verdict: Verdict,
}

pub struct Report {
    kernel: String,
    abi: u32,
    rows: Vec<Row>,
}

/// A host's words stay on their line, and cannot drive the terminal.
pub fn inert(text: &str) -> String {
    text.chars().take(300).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

impl Report {
    pub fn new(kernel: String, abi: u32) -> Self {
        Self { kernel: inert(&kernel), abi, rows: Vec::new() }
    }

    pub fn add(&mut self, probe: &Probe, outcome: Result<Finding, Trouble>) {
        let (verdict, result, detail) = match outcome {
            Ok(Finding::Holds(detail)) => (Verdict::Holds, "holds", detail),
            Ok(Finding::Open(detail)) => (Verdict::Open, "open", detail),
            Err(Trouble::Breach(detail)) => (Verdict::Breach, "BREACH", detail),
            Err(Trouble::CannotRun(detail)) => (Verdict::CannotRun, "cannot run", detail),
        };
        self.rows.push(Row {
            probe: probe.name,
            guarantee: probe.guarantee,
            result,
            kernel: self.kernel.clone(),
            abi: self.abi,
            detail: inert(&detail),
            fails_the_run: verdict == Verdict::Breach
                || (verdict == Verdict::CannotRun && probe.must_run),
            verdict,
        });
    }

    pub fn has_passed(&self) -> bool {
        !self.rows.iter().any(|row| row.fails_the_run)
    }

    fn count(&self, wanted: impl Fn(&Row) -> bool) -> usize {
        self.rows.iter().filter(|row| wanted(row)).count()
    }

    pub fn print(&self, as_json: bool) -> io::Result<()> {
        let mut out = io::stdout();
        if as_json {
            return writeln!(out, "{}", json!({"passed": self.has_passed(), "probes": self.rows}));
        }
        let width = self.kernel.len().max(6);
        let mut line = |[probe, guarantee, result, kernel, abi, detail]: [&str; 6]| {
            writeln!(out, "{probe:28} {guarantee:9} {result:10} {kernel:width$} {abi:3} {detail}")
        };
        line(["PROBE", "GUARANTEE", "RESULT", "KERNEL", "ABI", "DETAIL"])?;
        for row in &self.rows {
            line([
                row.probe,
                row.guarantee,
                row.result,
                &row.kernel,
                &row.abi.to_string(),
                &row.detail,
            ])?;
        }
        let [holds, open, breaches, not_run] =
            [Verdict::Holds, Verdict::Open, Verdict::Breach, Verdict::CannotRun]
                .map(|verdict| self.count(|row| row.verdict == verdict));
        let verdict = if self.has_passed() { "PASSED" } else { "FAILED" };
        writeln!(
            out,
            "\n{verdict}: {holds} hold, {open} open, {breaches} breached, {not_run} could not run"
        )
    }

    pub fn junit(&self) -> String {
        let is_skipped = |row: &Row| !row.fails_the_run && row.verdict != Verdict::Holds;
        let mut xml = format!(
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n\
             <testsuite name=\"sbx-isolation on {}, ABI {}\" tests=\"{}\" failures=\"{}\" skipped=\"{}\">\n",
            escape(&self.kernel),
            self.abi,
            self.rows.len(),
            self.count(|row| row.fails_the_run),
            self.count(is_skipped),
        );
        for row in &self.rows {
            let message = format!("{}: {}", row.result, escape(&row.detail));
            let inner = match (row.fails_the_run, is_skipped(row)) {
                (true, _) => format!("<failure message=\"{message}\"/>"),
                (_, true) => format!("<skipped message=\"{message}\"/>"),
                _ => format!("<system-out>{message}</system-out>"),
            };
            let _ = writeln!(
                xml,
                "  <testcase classname=\"{}\" name=\"{}\">{inner}</testcase>",
                row.guarantee, row.probe
            );
        }
        xml + "</testsuite>\n"
    }
}
