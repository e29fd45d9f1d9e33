//! Commands, their streams and their logs.

use sbx_perf::Target;
use sbx_perf::work::{MIB, TEXTS, TRUE};
use serde_json::{Value, json};

use crate::bench::{Bench, Both};

/// Returns once it has succeeded.
pub fn fed(sandbox: &Target, mut request: Value, input: impl AsRef<[u8]>) {
    request["open_stdin"] = true.into();
    let process = sandbox.spawn(request);
    sandbox.send("POST", &format!("{process}/stdin?writer=1&close=1"), input);
    let last = sandbox.send("GET", &format!("{process}/output?follow=1"), "");
    assert!(String::from_utf8_lossy(&last).contains(r#""exit_code":0"#), "{last:?}");
}

pub fn builtin(name: &str, argument: &str) -> Value {
    json!({"cmd": [name, argument], "builtin": true})
}

pub fn bench(bench: &mut Bench, sandboxes: &Both<Target>) {
    let mut exec = |name: &str, request: Value| {
        let request = request.to_string();
        bench.both(name, sandboxes, |sandbox| sandbox.exec(&request));
    };
    exec("Exec /bin/true", json!({"cmd": ["/bin/true"]}));
    let resume = json!({"window": 8 * MIB, "within_secs": 60});
    exec("Exec that can resume", json!({"cmd": ["/bin/true"], "resume": resume}));
    exec("Exec on a terminal", json!({"cmd": ["/bin/true"], "terminal": {"rows": 24, "cols": 80}}));
    let (text, script) = TEXTS[1];
    sandboxes.iter().for_each(|sandbox| sandbox.sh(script));
    for encoding in ["text", "base64"] {
        let request = json!({"cmd": ["cat", text], "encoding": encoding});
        exec(&format!("64 MiB of stdout as {encoding}"), request);
    }
    let mut keys = 0..;
    bench.both("Exec with an idempotency key", sandboxes, |sandbox| {
        let (head, key) = (sandbox.head("POST", "/exec"), keys.next().unwrap());
        sandbox.exec_with(&format!("{head}\r\nidempotency-key: {key}"), TRUE)
    });

    let sleeper = |sandbox: &Target| sandbox.spawn(json!({"cmd": ["sleep", "3600"]}));
    bench
        .both("Spawn and kill", sandboxes, |sandbox| sandbox.send("DELETE", &sleeper(sandbox), ""));
    bench.both("Spawn and signal", sandboxes, |sandbox| {
        sandbox.send("POST", &format!("{}/signal?signal=15", sleeper(sandbox)), "")
    });
    let input = vec![b'x'; MIB];
    bench.both("Spawn and 1 MiB of stdin", sandboxes, |sandbox| {
        let process = sandbox.spawn(json!({"cmd": ["cat"], "open_stdin": true}));
        sandbox.send("POST", &format!("{process}/stdin?close=1"), &input)
    });
    bench.both("Spawn and follow 1 MiB", sandboxes, |sandbox| {
        fed(sandbox, json!({"cmd": ["head", "-c1M", "/dev/zero"]}), "")
    });
    for sandbox in sandboxes {
        (0..256).for_each(|_| drop(sandbox.spawn(json!({"cmd": ["/bin/true"]}))));
    }
    bench.both("List 256 processes", sandboxes, |sandbox| sandbox.get("/processes"));
    bench.both("Stats", sandboxes, |sandbox| sandbox.get("/stats"));
}
