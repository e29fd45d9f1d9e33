//! Dedicated against pooled: as a table in Markdown, and as a page with a chart.

use std::time::Duration;

use crate::{Mode, Times, show};

const COLUMNS: [&str; 5] =
    ["Dedicated p50", "Dedicated p99", "Pooled p50", "Pooled p99", "Pooled / dedicated"];
/// The chart's scale is logarithmic, from 10 µs to 10 s.
const TICKS: [&str; 7] = ["10 µs", "100 µs", "1 ms", "10 ms", "100 ms", "1 s", "10 s"];
const DECADE_PX: f64 = 70.0;
const STYLE: &str = "body{font:14px system-ui;margin:2em}table{border-collapse:collapse}\
    td,th{padding:2px 10px;text-align:right}td{white-space:nowrap}td:first-child,th:first-child{text-align:left}\
    tr{border-bottom:1px solid #e4e4e4}svg{display:block;overflow:visible}text{font-size:11px;text-anchor:middle}\
    line{stroke:#ddd}.dedicated{color:#0b6bb5;fill:#0b6bb5}.pooled{color:#c8590a;fill:#c8590a}";

#[derive(Default)]
pub struct Report(Vec<(&'static str, Vec<Row>)>);

struct Row {
    name: String,
    /// Dedicated, then pooled.
    times: [Option<Times>; 2],
}

impl Row {
    fn cells(&self) -> Vec<String> {
        let percentiles = self.times.iter().flat_map(|times| {
            [50, 99].map(|percent| times.as_ref().map(|times| show(times.percentile(percent))))
        });
        let [dedicated, pooled] = self.times.each_ref().map(Option::as_ref);
        let ratio =
            pooled.zip(dedicated).map(|(pooled, other)| format!("{:.2}", pooled.against(other)));
        percentiles.chain([ratio]).map(Option::unwrap_or_default).collect()
    }

    fn bars(&self) -> String {
        let x = |time: Duration| (time.as_secs_f64().log10() + 5.0).clamp(0.0, 6.0) * DECADE_PX;
        let bar = |(mode, y, times): (Mode, u8, &Option<Times>)| {
            let (times, mode) = (times.as_ref()?, mode.name());
            let (runs, p50, p99) = (times.0.len(), x(times.median()), x(times.percentile(99)));
            Some(format!(
                r#"<g class="{mode}"><title>{mode}: {runs} runs</title><rect y="{y}" height="8" width="{p99:.0}" opacity=".3"/><rect y="{y}" height="8" width="{p50:.0}"/></g>"#
            ))
        };
        let [dedicated, pooled] = &self.times;
        let bars = [(Mode::Dedicated, 1, dedicated), (Mode::Pooled, 11, pooled)].map(bar);
        let grid = at_ticks(|x, _| format!(r#"<line x1="{x}" x2="{x}" y1="-2" y2="22"/>"#));
        svg(&(grid + &bars.map(Option::unwrap_or_default).concat()))
    }
}

fn at_ticks(draw: impl Fn(f64, &str) -> String) -> String {
    (0..).zip(TICKS).map(|(decade, label)| draw(f64::from(decade) * DECADE_PX, label)).collect()
}

fn svg(content: &str) -> String {
    format!(r#"<svg width="{}" height="20">{content}</svg>"#, DECADE_PX * 6.0)
}

impl Report {
    /// A row is where its first figure put it. Names are the benches' own, and hold no markup.
    pub fn add(&mut self, section: &'static str, name: &str, mode: Mode, times: Times) {
        if self.0.last().is_none_or(|(last, _)| *last != section) {
            self.0.push((section, Vec::new()));
        }
        let rows = &mut self.0.last_mut().unwrap().1;
        let index = rows.iter().position(|row| row.name == name).unwrap_or_else(|| {
            rows.push(Row { name: name.into(), times: [None, None] });
            rows.len() - 1
        });
        rows[index].times[mode as usize] = Some(times);
    }

    pub fn markdown(&self) -> String {
        let line = |first: &str, cells: &[String]| {
            let cells =
                cells.iter().zip(COLUMNS).map(|(cell, head)| format!(" {cell:>0$} |", head.len()));
            format!("| {first:<48} |{}\n", cells.collect::<String>())
        };
        let table = |(section, rows): &(&str, Vec<Row>)| {
            let rows: String = rows.iter().map(|row| line(&row.name, &row.cells())).collect();
            format!(
                "\n{}|---{}|\n{rows}",
                line(section, &COLUMNS.map(Into::into)),
                "|--:".repeat(5)
            )
        };
        self.0.iter().map(table).collect()
    }

    pub fn html(&self, machine: &str) -> String {
        let axis = svg(&at_ticks(|x, label| format!(r#"<text x="{x}" y="15">{label}</text>"#)));
        let table = |(section, rows): &(&str, Vec<Row>)| {
            let row = |row: &Row| {
                format!("<tr><td>{}<td>{}<td>{}\n", row.name, row.bars(), row.cells().join("<td>"))
            };
            let rows: String = rows.iter().map(row).collect();
            format!(
                "<tr style=height:4em><th>{section}<th>{axis}<th>{}\n{rows}",
                COLUMNS.join("<th>")
            )
        };
        format!(
            "<!doctype html><meta charset=utf-8><title>sbx benchmarks</title><style>{STYLE}</style>\n\
             <h1><span class=dedicated>Dedicated</span> against <span class=pooled>pooled</span></h1>\n\
             <p>{machine}. A bar is solid up to p50, and pale up to p99. Of fewer than 100 runs, p99 is \
             the slowest; point at a bar to see how many there were.\n<table>{}</table>\n",
            self.0.iter().map(table).collect::<String>()
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_modes_of_an_operation_share_a_row() {
        let times =
            |millis: &[u64]| Times(millis.iter().copied().map(Duration::from_millis).collect());
        let mut report = Report::default();
        report.add("Wire", "Exec", Mode::Dedicated, times(&[10, 10, 100]));
        report.add("Wire", "Fork", Mode::Pooled, times(&[2]));
        report.add("Wire", "Exec", Mode::Pooled, times(&[1, 1, 3]));
        let table = report.markdown().replace(' ', "");
        assert!(
            table.ends_with("|Exec|10.0ms|100ms|1.00ms|3.00ms|0.10|\n|Fork|||2.00ms|2.00ms||\n"),
            "{table}"
        );
        let bar = r#"3 runs</title><rect y="1" height="8" width="280" opacity=".3"/><rect y="1" height="8" width="210"/>"#;
        assert!(report.html("").contains(bar));
    }
}
