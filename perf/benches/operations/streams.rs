//! Resumable streams, logs, terminals and builtins.

use serde_json::{Value, json};

use crate::wire::Target;
use crate::{Modes, start};

/// Returns once it has succeeded.
fn fed(sandbox: &Target, mut request: Value, input: impl Into<bytes::Bytes>) {
    request["open_stdin"] = true.into();
    let process = start(sandbox, request);
    sandbox.send("POST", &format!("{process}/stdin?writer=1&close=1"), input);
    let last = sandbox.send("GET", &format!("{process}/output?follow=1"), "");
    assert!(String::from_utf8_lossy(&last).contains(r#""exit_code":0"#), "{last:?}");
}

fn builtin(name: &str, argument: &str) -> Value {
    json!({"cmd": [name, argument], "builtin": true})
}

/// Needs the directory `d` and the web server.
pub fn bench(modes: &mut Modes<'_>) {
    let resumable =
        json!({"cmd": ["/bin/true"], "resume": {"window": 1 << 23, "within_secs": 60}}).to_string();
    modes.bench("resumable exec", |sandbox| sandbox.exec(resumable.clone()));
    let on_terminal =
        json!({"cmd": ["/bin/true"], "terminal": {"rows": 24, "cols": 80}}).to_string();
    modes.bench("exec on a terminal", |sandbox| sandbox.exec(on_terminal.clone()));
    modes.bench("spawn and follow 1 MiB", |sandbox| {
        fed(sandbox, json!({"cmd": ["head", "-c1M", "/dev/zero"]}), "")
    });

    for name in ["pack", "measure"] {
        modes.bench(&format!("{name} 300 files"), |sandbox| {
            sandbox.exec(builtin(name, "d").to_string())
        });
    }
    let (local, mut archive) = (tempfile::tempdir().unwrap(), Vec::new());
    (0..300).for_each(|name| std::fs::write(local.path().join(name.to_string()), "text").unwrap());
    sbx_tree::pack(local.path(), &mut archive, &mut |_| ()).unwrap();
    modes.bench("unpack 300 files and delete", |sandbox| {
        fed(sandbox, builtin("unpack", "u"), archive.clone());
        sandbox.send("DELETE", "/files/delete?path=u&recursive=1", "")
    });
    modes.bench("watch and kill", |sandbox| {
        sandbox.send("DELETE", &start(sandbox, builtin("watch", "d")), "")
    });
    modes.bench("forwarded request", |sandbox| {
        fed(sandbox, builtin("connect", "8080"), "GET / HTTP/1.1\r\n\r\n")
    });
}
