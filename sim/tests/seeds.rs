//! The `sbx-sim` binary: a fixed slice of seeds, saved failures, and exact replay.
#![allow(clippy::unwrap_used)]

use std::process::Command;

/// The output of a run that must pass.
fn sim(args: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_sbx-sim")).args(args).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "sbx-sim {args:?}\n{text}");
    text
}

#[test]
fn a_fixed_slice_of_seeds_passes() {
    let scratch = tempfile::tempdir().unwrap();
    let report = sim(&["run", "--seeds", "0..100", "--save", scratch.path().to_str().unwrap()]);
    assert!(report.contains("100 seeds, 0 failed"), "{report}");
    assert!(!report.split("Rare states").next().unwrap().contains("NEVER"), "{report}");
}

#[test]
fn plans_that_once_failed_pass() {
    let saved: Vec<_> =
        std::fs::read_dir("regressions").unwrap().map(|file| file.unwrap().path()).collect();
    assert!(!saved.is_empty());
    for file in saved {
        sim(&["replay", file.to_str().unwrap()]);
    }
}

#[test]
fn a_seed_replays_byte_for_byte_and_differs_from_the_next() {
    let mut previous = String::new();
    for seed in ["1", "2", "3", "4", "5"] {
        let (first, second) = (sim(&["replay", seed]), sim(&["replay", seed]));
        assert_eq!(first.lines().zip(second.lines()).find(|(a, b)| a != b), None, "seed {seed}");
        assert!(first == second && first != previous);
        previous = first;
    }
}

#[test]
fn the_timeline_stands_alone_and_marks_faults_and_the_violation() {
    let (mut trace, _) = sbx_sim::Plan::generate(1).run();
    trace.entries[3].event = sbx_sim::trace::Event::Fault("stall", "<script>".into());
    let violation =
        sbx_sim::checkers::Violation { checker: "leaks".into(), index: 5, message: "a & b".into() };
    let page = sbx_sim::timeline::html("seed 1", &trace, Some(&violation)).unwrap();
    for part in [
        "<th>client-0",
        "<th>hub",
        "class=fault>FAULT stall &lt;script&gt;",
        "id=violation",
        "leaks: a &amp; b",
    ] {
        assert!(page.contains(part), "{part}");
    }
    assert!(!page.contains("<script") && !page.contains("src=") && !page.contains("<link"));
}
