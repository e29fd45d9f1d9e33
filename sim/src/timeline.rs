//! A trace as one self-contained HTML page: a column for each client and job, time running down.

use std::fmt::Write;

use crate::Trace;
use crate::checkers::Violation;
use crate::trace::{Event, Outcome, with_short_ids};

const STYLE: &str = "
body { font: 13px system-ui, sans-serif; margin: 1em; color: #222 }
table { border-collapse: collapse }
th { position: sticky; top: 0; background: #eef; min-width: 13em }
th:first-child { min-width: 0 }
td, th { border-right: 1px solid #ddd; padding: 1px 6px; vertical-align: top; text-align: left; overflow-wrap: anywhere }
td:first-child { color: #777; white-space: nowrap; text-align: right }
tr:hover { background: #f4f4f4 }
.fault { background: #ffe3b3 } .failed { color: #a40000 } .request { color: #777 }
.violation { background: #c00; color: white; font-weight: bold; scroll-margin-top: 50vh }
#requests:not(:checked) ~ table .only-request { display: none }";

fn escape(text: impl ToString) -> String {
    text.to_string().replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// Short-lived processes of a client share its column.
fn column(lane: &str) -> &str {
    lane.split('+').next().unwrap_or(lane)
}

pub fn html(
    title: &str,
    trace: &Trace,
    violation: Option<&Violation>,
) -> Result<String, std::fmt::Error> {
    let mut lanes: Vec<&str> = trace.entries.iter().map(|entry| column(&entry.lane)).collect();
    let mut seen = std::collections::BTreeSet::new();
    lanes.retain(|lane| seen.insert(*lane));
    lanes.sort_by_key(|lane| {
        if lane.starts_with("client") { (0, *lane) } else { (1 + u8::from(lane.len() > 12), "") }
    });

    let title = escape(title);
    let mut page = format!(
        "<!doctype html>\n<meta charset=utf-8><title>{title}</title><style>{STYLE}</style>\n<h1>{title}</h1>\n"
    );
    match violation {
        Some(Violation { checker, message, .. }) => writeln!(
            page,
            "<p><a href=#violation>{}: {}</a></p>",
            escape(checker),
            escape(message)
        )?,
        None => page.push_str("<p>Every checker passed.</p>\n"),
    }
    page.push_str("<input type=checkbox id=requests><label for=requests>Show requests</label>\n<table>\n<tr><th>s");
    lanes.iter().try_for_each(|lane| write!(page, "<th>{}", escape(lane)))?;
    for (index, entry) in trace.entries.iter().enumerate() {
        let (row, cell) = match entry.event {
            _ if violation.is_some_and(|violation| violation.index == index) => {
                ("", " class=violation id=violation")
            }
            Event::Fault(..) | Event::Calm => ("", " class=fault"),
            Event::Ended(_, Outcome::Failed(..)) => ("", " class=failed"),
            Event::Sent(_) | Event::Answered { .. } | Event::Mark(_) => {
                (" class=only-request", " class=request")
            }
            _ => ("", ""),
        };
        let before = lanes.iter().position(|lane| *lane == column(&entry.lane)).unwrap_or(0);
        let (left, right) = ("<td>".repeat(before), "<td>".repeat(lanes.len() - before - 1));
        write!(
            page,
            "\n<tr{row}><td>{}.{:03}{left}<td{cell}>{}{right}",
            entry.at_ms / 1000,
            entry.at_ms % 1000,
            escape(&entry.event)
        )?;
    }
    Ok(with_short_ids(&(page + "\n</table>\n")))
}
