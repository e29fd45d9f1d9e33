//! Input and output that outlast cuts, and logs.

use sbx_io::body;
use serde_json::{Value, json};

use crate::support::cli::{THROUGH_CUTS, assert_in_both_modes};
use crate::support::eventually;
use crate::support::wire::{PATIENCE, Target};

#[test]
fn a_pipeline_is_exact_through_a_proxy_that_cuts_every_connection() {
    let script = format!(
        "head -c 64M /dev/urandom >in; sbx run $place -- cat <in | cmp - in
        most=1000000; {THROUGH_CUTS}
        sbx run $place -- cat <in | cmp - in; [ $(cuts) -gt 200 ] && echo cut"
    );
    assert_in_both_modes(&script, "cut");
}

#[test]
fn cuts_within_one_event_still_let_both_streams_through() {
    let script = format!(
        "head -c 1M /dev/urandom >in; most=20000; {THROUGH_CUTS}
        sbx exec $id -- sh -c 'tee /dev/stderr; exit 3' <in >out 2>err || echo $?
        cmp in out; cmp in err; [ $(cuts) -gt 200 ] && echo cut"
    );
    assert_in_both_modes(&script, "3\ncut");
}

#[test]
fn logs_show_the_latest_output_and_the_size_of_a_gap() {
    let script = r#"p=$(sbx spawn -q $id -w $dir -- sh -c 'printf "a\377"; echo b >&2; until [ -e go ]; do sleep 0.02; done; echo c')
        await '[ "$(sbx logs $id $p 2>&1 >/dev/null)" = b ]'
        sbx logs $id $p 2>/dev/null | od -An -tx1
        sbx logs -f $id $p >followed 2>/dev/null & await '[ -s followed ]'; run 'touch go'; wait $!; tail -c 2 followed
        sbx logs --json $id $p | tail -2 | sed 's/\(_ms"\).*/\1/'

        p=$(sbx spawn -q $id -- seq 500000); await '! sbx process ls $id | grep -q running'
        sbx logs $id $p >out 2>err; seq 500000 | tail -c 1M | cmp - out; cat err
        sbx logs $id p-99 2>&1 || echo $?"#;
    let expected = r#"61 ff
c
{"data":"c\n","event":"stdout"}
{"duration_ms"
sbx: 2340319 bytes of output are no longer kept
sbx: there is no command p-99
1"#;
    assert_in_both_modes(script, expected);
}

#[test]
fn a_command_whose_caller_was_killed_can_be_attached_to_and_signalled() {
    let script = r#"sbx exec $id -- sh -c 'trap "echo term; exit 5" TERM; echo up; sleep 90 & wait' >first & await '[ -s first ]'
        kill -9 $!; p=$(sbx process ls -q $id)
        sbx logs -f $id $p >second & await '[ -s second ]'
        sbx process kill -q -s TERM $id $p >/dev/null; wait $!; cat second; sbx process ls $id | grep -o 'exited (5)'"#;
    assert_in_both_modes(script, "up\nterm\nexited (5)");
}

in_both_modes!(
    a_stuck_reader_holds_up_nobody,
    input_is_taken_once,
    finished_logs_stay_within_a_bound
);

fn events(text: &[u8]) -> Vec<Value> {
    text.split_inclusive(|byte| *byte == b'\n')
        .map(|line| serde_json::from_slice(line).unwrap())
        .collect()
}

async fn a_stuck_reader_holds_up_nobody(sandbox: Target) {
    const TOTAL: u64 = 60_000_004;
    let before = sandbox.server_peak_mib().await;
    sandbox
        .spawn(json!("until [ -e go ]; do sleep 0.02; done; head -c 60000000 /dev/zero; echo end"))
        .await;
    let route = format!(
        "/processes/{}/output?follow=1",
        sandbox.get("/processes").await.json()[0]["id"].as_str().unwrap()
    );
    let stuck = sandbox.open("GET", &route, body::full("")).await.into_body();
    let (served, _) = tokio::join!(sandbox.get(&route), sandbox.sh("touch go"));
    assert!(sandbox.server_peak_mib().await < before + 16);

    let stuck = events(&body::collect(stuck, usize::MAX, PATIENCE).await.unwrap());
    assert!(stuck.iter().any(|event| event["event"] == "gap"));
    for mut events in [events(&served.body), stuck] {
        assert_eq!(events.pop().unwrap()["exit_code"], 0);
        let end =
            events.iter().filter(|event| event["event"] != "ping").fold(0, |offset, event| {
                assert_eq!(event["offset"], offset);
                let sent = event["base64"]
                    .as_str()
                    .map(|text| text.trim_end_matches('=').len() as u64 * 3 / 4);
                offset + sent.or(event["bytes"].as_u64()).unwrap()
            });
        assert_eq!(end, TOTAL);
    }
}

async fn input_is_taken_once(sandbox: Target) {
    let started =
        sandbox.send("POST", "/processes", r#"{"cmd":["cat"],"open_stdin":true}"#).await.json();
    let process = format!("/processes/{}", started["id"].as_str().unwrap());
    let write = async |query: &str, text: &'static str| {
        sandbox.send("POST", &format!("{process}/stdin?{query}"), text).await
    };
    for (query, text, taken) in [
        ("writer=1", "ab", 2),
        ("writer=1&offset=1", "bcd", 4),
        ("writer=1", "ab", 4),
        ("writer=2", "ef", 2),
    ] {
        assert_eq!(write(query, text).await.json()["offset"], taken);
    }
    write("writer=1&offset=5", "x").await.assert_refused(400, "only 4 bytes");
    assert_eq!(write("writer=1&offset=4&close=1", "").await.json()["open"], false);
    eventually("it ends", async || sandbox.get("/processes").await.json()[0]["running"] == false)
        .await;
    assert_eq!(
        events(&sandbox.get(&format!("{process}/output")).await.body)[0]["base64"],
        "YWJjZGVm"
    );
    sandbox.get(&format!("{process}/output?offset=7")).await.assert_refused(400, "only 6 bytes");
    sandbox.get(&format!("{process}/output?resume=1")).await.assert_refused(400, "resume");
}

async fn finished_logs_stay_within_a_bound(sandbox: Target) {
    let before = sandbox.server_peak_mib().await;
    let mut last = Value::Null;
    for _ in 0..120 {
        last = sandbox.spawn(json!(["head", "-c", "1M", "/dev/zero"])).await;
        sandbox.get(&format!("/processes/{}/output?follow=1", last["id"].as_str().unwrap())).await;
    }
    assert!(sandbox.server_peak_mib().await < before + 64);
    let first = sandbox.get("/processes").await.json()[0].clone();
    for (process, kind) in [(first, "gap"), (last, "stdout")] {
        let output =
            sandbox.get(&format!("/processes/{}/output", process["id"].as_str().unwrap())).await;
        assert_eq!(events(&output.body)[0]["event"], kind);
    }
}
