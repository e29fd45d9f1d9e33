//! Commands that break other sandboxes.

use std::time::Duration;

use futures_util::future::join_all;
use sbx_io::body;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use crate::support::eventually;
use crate::support::wire::{PATIENCE, Target, read_until};

in_both_modes!(
    every_byte_arrives_before_the_exit,
    text_is_decoded_across_reads,
    unicode_line_breaks_are_escaped,
    an_unread_flood_waits_in_flat_memory,
    a_slow_reader_loses_nothing_at_the_exit,
    a_background_child_neither_delays_nor_dies,
    a_flooding_orphan_does_not_hold_the_exit,
    a_timeout_kills_every_descendant_and_nothing_else,
    a_kill_reaches_orphans_in_other_sessions,
    orphans_are_reaped,
    an_abandoned_command_is_listed_and_can_be_killed,
    input_and_environment_arrive,
    standard_streams_can_be_reopened,
    commands_start_clean,
    only_the_last_finished_commands_are_kept,
    the_sandbox_survives_killing_everything,
);

async fn every_byte_arrives_before_the_exit(sandbox: Target) {
    let connection = async |_| {
        for _ in 0..125 {
            assert_eq!(sandbox.sh("echo hi").await, "hi\n");
        }
    };
    join_all((0..8).map(connection)).await;
    let numbers: String = (1..=200_000).map(|n| format!("{n}\n")).collect();
    assert!(sandbox.sh("seq 1 200000").await == numbers);
}

async fn text_is_decoded_across_reads(sandbox: Target) {
    assert_eq!(sandbox.sh(r"printf '\342\202'; sleep 0.2; printf '\254'").await, "€");
    assert_eq!(sandbox.sh(r"printf 'a\377\000b'").await, "a\u{FFFD}\0b");
    assert_eq!(sandbox.sh(r"printf 'a\342\202'").await, "a\u{FFFD}");
}

async fn unicode_line_breaks_are_escaped(sandbox: Target) {
    let request = json!({"cmd": ["printf", "a\u{2028}b\u{85}c\u{2029}"]});
    let events = sandbox.send("POST", "/exec", request.to_string()).await.text();
    assert!(events.contains(r#""data":"a\u2028b\u0085c\u2029""#), "{events}");
}

async fn an_unread_flood_waits_in_flat_memory(sandbox: Target) {
    let before = sandbox.server_peak_mib().await;
    let mut flood =
        sandbox.open("POST", "/exec", body::full(r#"{"cmd":["yes"]}"#)).await.into_body();
    let written = async || sandbox.sh("grep wchar /proc/$(pgrep -x yes)/io").await;
    eventually("yes waits", async || {
        let earlier = written().await;
        tokio::time::sleep(Duration::from_millis(500)).await;
        earlier == written().await
    })
    .await;
    let mut read = 0;
    while read < 32 << 20 {
        read += body::next(&mut flood, PATIENCE).await.unwrap().unwrap().len();
    }
    assert!(sandbox.server_peak_mib().await < before + 16);
}

async fn a_slow_reader_loses_nothing_at_the_exit(sandbox: Target) {
    // It fills everything up to its own pipe, exits, and leaves an orphan holding that pipe.
    let script = "import os, time
os.set_blocking(1, False)
total, stalls = 0, 0
while stalls < 10:
    try: total, stalls = total + os.write(1, b'Z' * 65536), 0
    except BlockingIOError: stalls += 1; time.sleep(0.05)
if os.fork() == 0: time.sleep(300)
open('total', 'w').write(str(total))";
    let request = json!({"cmd": ["python3", "-c", script], "cwd": sandbox.home});
    let unread = sandbox.open("POST", "/exec", body::full(request.to_string())).await.into_body();
    let total = sandbox.sh("until [ -s total ]; do sleep 0.1; done; sleep 0.5; cat total").await;
    let events = body::collect(unread, usize::MAX, PATIENCE).await.unwrap();
    assert_eq!(events.iter().filter(|byte| **byte == b'Z').count().to_string(), total);
}

async fn a_background_child_neither_delays_nor_dies(sandbox: Target) {
    // The child cannot go on until the exit has been reported.
    let script = "(until [ -e go ]; do sleep 0.05; done; echo late; touch s) & echo early";
    assert_eq!(sandbox.sh(script).await, "early\n");
    sandbox.sh("touch go").await;
    eventually("s appears", async || sandbox.try_sh("test -e s").await.exit["exit_code"] == 0)
        .await;
}

async fn a_flooding_orphan_does_not_hold_the_exit(sandbox: Target) {
    let ran = sandbox.try_sh("yes & sleep 0.05; echo done >&2; exit 4").await;
    assert_eq!((&*ran.stderr, &ran.exit["exit_code"]), ("done\n", &json!(4)));
}

async fn a_timeout_kills_every_descendant_and_nothing_else(sandbox: Target) {
    sandbox.spawn(json!(["sleep", "300"])).await;
    sandbox.sh("setsid sleep 300 >/dev/null 2>&1 &").await;
    let cmd = "trap '' TERM; setsid sleep 301 & (setsid sleep 301 &); echo one; sleep 302";
    let ran = sandbox.exec(json!({"cmd": cmd, "timeout": 1})).await;
    assert_eq!(ran.stdout, "one\n");
    assert_eq!(
        [&ran.exit["timed_out"], &ran.exit["signal"], &ran.exit["exit_code"]],
        [&json!(true), &json!(9), &Value::Null]
    );
    let left = [
        sandbox.count("sleep 300").await,
        sandbox.count("sleep 301").await,
        sandbox.count("sleep 302").await,
    ];
    assert_eq!(left, [2, 0, 0]);
}

async fn a_kill_reaches_orphans_in_other_sessions(sandbox: Target) {
    let started = sandbox.spawn(json!("(setsid sleep 303 &); exec sleep 303")).await;
    eventually("both run", async || sandbox.count("sleep 303").await == 2).await;
    let route = format!("/processes/{}", started["id"].as_str().unwrap());
    assert_eq!(sandbox.send("DELETE", &route, "").await.json()["killed"], true);
    assert_eq!(sandbox.count("sleep 303").await, 0);
}

async fn orphans_are_reaped(sandbox: Target) {
    for code in 0..5 {
        let ran =
            sandbox.try_sh(&format!("for i in $(seq 100); do (true &); done; exit {code}")).await;
        assert_eq!((&ran.exit["exit_code"], &*ran.stderr), (&json!(code), ""));
    }
    eventually("no zombie is left", async || !sandbox.sh("ps -eo stat").await.contains('Z')).await;
}

async fn an_abandoned_command_is_listed_and_can_be_killed(sandbox: Target) {
    let (request, mut caller) = (r#"{"cmd":["sleep","90"]}"#, sandbox.connect().await);
    let head = sandbox.head("POST", "/exec", &format!("content-length: {}\r\n", request.len()));
    caller.write_all((head + request).as_bytes()).await.unwrap();
    read_until(&mut caller, "start").await;
    drop(caller);

    assert_eq!(sandbox.count("sleep 90").await, 1);
    let listed = sandbox.get("/processes").await.json();
    assert_eq!((&listed[0]["cmd"], &listed[0]["running"]), (&json!(["sleep", "90"]), &json!(true)));
    let route = format!("/processes/{}", listed[0]["id"].as_str().unwrap());
    assert_eq!(sandbox.send("DELETE", &route, "").await.json()["killed"], true);
    assert_eq!(sandbox.count("sleep 90").await, 0);
}

async fn input_and_environment_arrive(sandbox: Target) {
    let env = json!({"N": 4, "F": 1.5, "B": true, "Z": null, "S": "a b;$(c)"});
    assert_eq!(
        sandbox.exec(json!({"cmd": r#"echo "$N $F $B [$Z] $S""#, "env": env})).await.stdout,
        "4 1.5 true [] a b;$(c)\n"
    );
    let input = "x".repeat(8 << 20);
    assert!(sandbox.exec(json!({"cmd": ["cat"], "stdin": input})).await.stdout == input);
    assert_eq!(sandbox.exec(json!({"cmd": ["true"], "stdin": input})).await.exit["exit_code"], 0);
}

async fn standard_streams_can_be_reopened(sandbox: Target) {
    let ran = sandbox
        .exec(json!({"cmd": "cat /dev/stdin >/dev/stdout; echo b >/dev/stderr", "stdin": "a\n"}))
        .await;
    assert_eq!((&*ran.stdout, &*ran.stderr), ("a\n", "b\n"));
}

async fn commands_start_clean(sandbox: Target) {
    assert_eq!(sandbox.sh("ls /proc/$$/fd; true").await, "0\n1\n2\n");
    let blocked = sandbox.exec(json!({"cmd": ["grep", "SigBlk", "/proc/self/status"]})).await;
    assert_eq!(blocked.stdout, "SigBlk:\t0000000000000000\n");
    assert_eq!(sandbox.try_sh("kill -PIPE $$").await.exit["signal"], 13);
    assert!(!sandbox.sh("env").await.contains(crate::support::wire::JOB_TOKEN));
    assert!(sandbox.try_sh("cat /proc/1/environ").await.stderr.contains("Permission denied"));
}

async fn only_the_last_finished_commands_are_kept(sandbox: Target) {
    for _ in 0..260 {
        sandbox.spawn(json!(["true"])).await;
    }
    let listed = async || sandbox.get("/processes").await.json().as_array().unwrap().clone();
    eventually("all have finished", async || listed().await.iter().all(|p| p["exit_code"] == 0))
        .await;
    assert_eq!(listed().await.len(), 256);
}

async fn the_sandbox_survives_killing_everything(sandbox: Target) {
    sandbox.spawn(json!(["sleep", "304"])).await;
    // A dedicated command takes its supervisor along, perhaps before that has reported the start.
    let reply = sandbox.send("POST", "/exec", r#"{"cmd":"kill -9 -1"}"#).await;
    if reply.status != 200 {
        reply.assert_refused(500, "may have begun");
    }
    assert_eq!(sandbox.count("sleep 304").await, 0);
    assert_eq!(sandbox.get("/processes").await.json()[0]["running"], false);
}

#[tokio::test]
async fn a_pooled_cwd_is_relative_to_the_home() {
    let sandbox = Target::pooled().await;
    sandbox.sh("mkdir sub").await;
    assert_eq!(
        sandbox.exec(json!({"cmd": ["pwd"], "cwd": "sub"})).await.stdout,
        format!("{}/sub\n", sandbox.home)
    );
    assert_eq!(sandbox.exec(json!({"cmd": ["pwd"]})).await.stdout, format!("{}\n", sandbox.home));
}
