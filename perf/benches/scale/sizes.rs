//! Whether ten times the size costs ten times as much, and no more memory.

use std::time::Duration;

use sbx_perf::work::MIB;
use sbx_perf::{Mode, Target, in_turns, shipped, show, time};
use serde_json::json;

use crate::usage::bytes;

fn peak(sandbox: &Target) -> String {
    let peak = bytes(&sandbox.server.proc().join("1/status"), "VmHWM");
    format!("the server's peak is {} MB", peak / 1_000_000)
}

pub fn directory() {
    let sandbox = Target::launch(&shipped("sbx-server"), Mode::Pooled).create();
    for entries in [10_000, 100_000] {
        sandbox.sh(&format!(
            "mkdir {entries}; cd {entries}; seq -f file-%g.txt {entries} | xargs touch"
        ));
        for limit in [100, 10_000] {
            let (mut seen, mut after) = (0, Some(String::new()));
            let took = time(|| {
                while let Some(name) = after.take() {
                    let route = format!("/files/list?path={entries}&limit={limit}&after={name}");
                    let page = sandbox.json("GET", &route, json!({}));
                    seen += page["entries"].as_array().unwrap().len();
                    after = page["next"].as_str().map(Into::into);
                }
            });
            assert_eq!(seen, entries);
            println!("  {entries} entries, {limit} a page: {}; {}", show(took), peak(&sandbox));
        }
    }
}

/// In turns with `dd`, as whoever first touches a virtual machine's memory pays for it.
pub fn file() {
    let sandbox = Target::launch(&shipped("sbx-server"), Mode::Dedicated);
    let (head, piece) = (sandbox.head("PUT", "/files/write?path=f"), vec![b'x'; MIB]);
    let dd = |files: &str| time(|| sandbox.sh(&format!("dd bs=1M {files}")));
    for gib in [1, 10] {
        let anew = |write: &dyn Fn() -> Duration| {
            sandbox.sh("rm -f f");
            write()
        };
        let times = in_turns(
            3,
            1,
            &mut [
                Box::new(|| anew(&|| time(|| sandbox.ask(&head, &piece, gib * 1024)))),
                Box::new(|| {
                    time(|| assert_eq!(sandbox.get("/files/read?path=f"), (gib as u64) << 30))
                }),
                Box::new(|| anew(&|| dd(&format!("if=/dev/zero of=f count={}", gib * 1024)))),
                Box::new(|| dd("if=f of=/dev/null")),
            ],
        );
        let [write, read, dd_write, dd_read] = [0, 1, 2, 3].map(|at| show(times[at].median()));
        let peak = peak(&sandbox);
        println!(
            "  {gib} GiB: written in {write} (dd: {dd_write}), read in {read} (dd: {dd_read}); {peak}"
        );
    }
}
