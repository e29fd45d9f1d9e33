//! One plan in a process of its own. tokio numbers tasks across a whole process and drops them in
//! an order that depends on those numbers, so only a fresh process replays exactly.

use std::io::{self, Write};
use std::process::{Command, Stdio};

use sbx_sim::checkers::{self, Violation};
use sbx_sim::trace::Event;
use sbx_sim::{Plan, marks};
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    pub violation: Option<Violation>,
    pub operations: usize,
    /// One for each fault that struck.
    pub faults: Vec<String>,
    pub marks: Vec<String>,
}

pub fn serve() -> io::Result<()> {
    let plan: Plan = serde_json::from_str(&io::read_to_string(io::stdin())?)?;
    let (trace, cut_short) = plan.run();
    let kind = |(_, event): (_, &Event)| {
        if let Event::Fault(kind, _) = event { Some(kind.to_string()) } else { None }
    };
    let report = Report {
        violation: checkers::check(&plan, &trace, cut_short),
        operations: trace.ops().len(),
        faults: trace.events().filter_map(kind).collect(),
        marks: marks::reached(&trace).iter().map(|mark| format!("{mark:?}")).collect(),
    };
    io::stdout().write_all(&serde_json::to_vec(&report)?)
}

/// With `bug` turned on, in a build that has planted bugs.
pub fn run(plan: &Plan, bug: Option<&str>) -> io::Result<Report> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("child").envs(bug.map(|bug| ("SBX_PLANTED_BUG", bug)));
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    child.stdin.take().map(|mut stdin| stdin.write_all(&serde_json::to_vec(plan)?)).transpose()?;
    let output = child.wait_with_output()?;
    if output.status.success() {
        return Ok(serde_json::from_slice(&output.stdout)?);
    }
    let message = String::from_utf8_lossy(&output.stderr)
        .trim()
        .lines()
        .take(2)
        .collect::<Vec<_>>()
        .join(" ");
    Ok(Report {
        violation: Some(Violation { checker: "panic".into(), index: 0, message }),
        ..Report::default()
    })
}
