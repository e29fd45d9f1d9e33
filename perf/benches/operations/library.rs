//! The Rust client on a local backend, so with the Jobs proxy and capabilities.

use std::time::Instant;

use sbx_client::{
    Command, DirectoryStore, LocalBackend, MemberOptions, MoveOptions, PoolOptions, Sandbox,
    SandboxOptions, SandboxPool, Snapshot,
};
use sbx_perf::work::MIB;
use sbx_perf::{Local, Mode, time};
use tokio::runtime::{Builder, Runtime};

use crate::bench::{Bench, Both, MODES};

/// Sizes that are no multiple of any buffer's.
const SIZES: [(&str, usize); 2] = [("3 KB", 3000), ("50 MB", 50_000_000)];

fn sh(runtime: &Runtime, sandbox: &Sandbox, script: &str) -> usize {
    let output = runtime.block_on(sandbox.run(Command::new(["sh", "-c", script]))).unwrap();
    assert!(output.exit.success());
    output.stdout.len()
}

pub fn bench(bench: &mut Bench, local: &Local) {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let backend = LocalBackend::at(local.home()).unwrap();
    let client =
        backend.with_cache(DirectoryStore(local.home().join("cache"))).connect().unwrap().unwrap();
    let pool = runtime.block_on(SandboxPool::create(&client, PoolOptions::default(), 2)).unwrap();
    let create = |mode| match mode {
        Mode::Dedicated => runtime.block_on(Sandbox::create(&client, SandboxOptions::default())),
        Mode::Pooled => runtime.block_on(pool.sandbox(MemberOptions::default())),
    };
    let kill = |sandbox: &Sandbox| runtime.block_on(sandbox.kill()).unwrap();
    for mode in MODES {
        bench.part("Create", mode, || {
            let (began, sandbox) = (Instant::now(), create(mode).unwrap());
            (began.elapsed(), kill(&sandbox)).0
        });
        bench.part("Kill", mode, || {
            let sandbox = create(mode).unwrap();
            time(|| kill(&sandbox))
        });
    }
    let sandboxes = MODES.map(|mode| create(mode).unwrap());
    in_a_sandbox(bench, &runtime, &sandboxes);

    let (sandbox, file) = (create(Mode::Pooled).unwrap(), local.home().join("snapshot"));
    sh(&runtime, &sandbox, "head -c 10000000 /dev/urandom | split -b 100000");
    bench.pooled("Fork 10 MB, and kill", || kill(&runtime.block_on(sandbox.fork(1)).unwrap()[0]));
    bench.pooled("Move 10 MB", || {
        runtime.block_on(sandbox.move_to(MoveOptions::default())).unwrap()
    });
    let snapshot = || runtime.block_on(sandbox.snapshot(&file)).unwrap();
    snapshot();
    bench.pooled("Snapshot 10 MB", snapshot);
    bench.pooled("Restore 10 MB, and kill", || {
        let snapshot = runtime.block_on(Snapshot::open(&file)).unwrap();
        kill(&runtime.block_on(pool.restore(snapshot, MemberOptions::default())).unwrap());
    });
}

fn in_a_sandbox(bench: &mut Bench, runtime: &Runtime, sandboxes: &Both<Sandbox>) {
    bench.both("Run true", sandboxes, |sandbox| {
        assert!(runtime.block_on(sandbox.run(Command::new(["true"]))).unwrap().exit.success())
    });
    for (size, bytes) in SIZES {
        let content: Vec<u8> =
            (0..bytes).map(|index| (index * 2_654_435_761 / MIB).to_le_bytes()[0]).collect();
        let write =
            |sandbox: &Sandbox| runtime.block_on(sandbox.files().write("f", &content)).unwrap();
        sandboxes.iter().for_each(write);
        bench.both(&format!("Write {size}"), sandboxes, write);
        bench.both(&format!("Read {size}"), sandboxes, |sandbox| {
            assert_eq!(runtime.block_on(sandbox.files().read("f")).unwrap().len(), bytes)
        });
        bench.both(&format!("{size} of stdout"), sandboxes, |sandbox| {
            assert_eq!(sh(runtime, sandbox, "exec cat f"), bytes)
        });
    }
    sandboxes
        .iter()
        .for_each(|sandbox| _ = sh(runtime, sandbox, "mkdir d; cd d; touch $(seq 777)"));
    bench.both("List 777 files", sandboxes, |sandbox| {
        assert_eq!(runtime.block_on(sandbox.files().list("d")).unwrap().len(), 777)
    });
    bench.both("Pause and resume", sandboxes, |sandbox| {
        runtime.block_on(async { sandbox.pause().await.and(sandbox.resume().await) }).unwrap()
    });
}
