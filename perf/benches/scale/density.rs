//! What sandboxes cost their host while they live, and once they are gone.

use std::path::Path;

use sbx_perf::work::{self, TRUE};
use sbx_perf::{Mode, Target, in_turns, shipped, show, time};
use serde_json::json;

use crate::usage::{Usage, bytes};

const LIVE: u64 = 2000;

/// Of the whole machine, so with what the kernel keeps for each process.
fn machine_memory() -> u64 {
    let kinds = ["AnonPages", "PageTables", "KernelStack", "SUnreclaim", "Percpu"];
    kinds.iter().map(|kind| bytes(Path::new("/proc/meminfo"), kind)).sum()
}

pub fn live_sandboxes() {
    let [empty, full] = [(); 2].map(|()| Target::launch(&shipped("sbx-server"), Mode::Pooled));
    let (alone, before) = (empty.create(), machine_memory());
    let sandboxes: Vec<_> = (0..LIVE).map(|_| full.create()).collect();
    let report = |state: &str| {
        let (usage, machine) = (Usage::of(&full.server), machine_memory().saturating_sub(before));
        let [each, with_kernel] = [usage.memory_bytes, machine].map(|bytes| bytes / LIVE / 1000);
        println!(
            "  {LIVE} {state}: {each} KB each; {with_kernel} KB of the machine's, with their commands and the kernel's"
        );
        let exec = |sandbox: &Target| time(|| sandbox.exec(TRUE));
        let times =
            in_turns(40, 50, &mut [Box::new(|| exec(&alone)), Box::new(|| exec(&sandboxes[0]))]);
        let (ratio, took) = (times[1].against(&times[0]), show(times[1].median()));
        println!("    exec takes {took}, {ratio:.2}x its time on an empty host");
    };
    sandboxes.iter().for_each(|sandbox| _ = sandbox.exec(TRUE));
    report("that have run a command");
    sandboxes[1..]
        .iter()
        .for_each(|sandbox| drop(sandbox.spawn(json!({"cmd": ["sleep", "3600"]}))));
    report("with a live process");
}

pub fn lifecycles() {
    let host = Target::busy_host(&shipped("sbx-server"), 50);
    let mut done = 0;
    for count in [1000, 9000, 30_000, 30_000, 30_000] {
        let each = show(work::lifecycles(&host, count) / u32::try_from(count).unwrap());
        done += count;
        println!("  after {done:>6}, at {each} each: {}", Usage::of(&host.server));
    }
}
