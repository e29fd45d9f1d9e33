//! A pool's host: capacity, tokens and teardown.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::eventually;
use crate::support::wire::{JOB_TOKEN, Target};

#[tokio::test(flavor = "multi_thread")]
async fn two_hundred_racing_creates_give_exactly_fifty() {
    let host = Target::host(&[("SBX_CAPACITY", "50")]).await;
    let replies =
        join_all((0..200).map(|_| host.send("POST", "/v1/sandboxes", r#"{"count":1}"#))).await;
    let made: Vec<Value> =
        replies.iter().flat_map(|r| r.json()["sandboxes"].as_array().unwrap().clone()).collect();
    assert_eq!(made.len(), 50);
    for key in ["id", "uid", "home", "token"] {
        assert_eq!(
            made.iter().map(|new| new[key].to_string()).collect::<BTreeSet<_>>().len(),
            50,
            "{key}"
        );
    }
    assert_eq!(host.get("/v1/sandboxes").await.json().as_array().unwrap().len(), 50);

    assert_eq!(host.send("DELETE", "/v1/sandboxes", "").await.json(), json!({"deleted": 50}));
    let batch = host.send("POST", "/v1/sandboxes", r#"{"count":60}"#).await.json();
    assert_eq!(
        (batch["sandboxes"].as_array().unwrap().len(), &batch["rejected"]),
        (50, &json!(10))
    );
}

#[tokio::test]
async fn a_token_opens_only_its_own_routes() {
    let host = Target::host(&[]).await;
    let (a, b) = (host.create(json!({})).await, host.create(json!({})).await);
    for token in [JOB_TOKEN, &b.token] {
        for (method, route) in [("GET", "/processes"), ("GET", "/proxy/80/"), ("DELETE", "")] {
            assert_eq!(a.with_token(token).send(method, route, "").await.status, 403, "{route}");
        }
    }
    assert_eq!(a.get("/token").await.status, 403);
    assert_eq!(a.with_token(JOB_TOKEN).get("/token").await.json()["token"], a.token);
    assert_eq!(host.with_token(&a.token).get("/v1/sandboxes").await.status, 403);
    assert_eq!(host.get("/v1/sandboxes/0000000000000000/processes").await.status, 403);
    assert_eq!(host.get("/v1/sandboxes/0000000000000000/token").await.status, 404);
}

#[tokio::test]
async fn routes_of_the_other_mode_do_not_exist() {
    let host = Target::host(&[]).await;
    assert_eq!(host.send("POST", "/v1/exec", r#"{"cmd":"true"}"#).await.status, 404);
    assert_eq!(host.get("/v1/files/read?path=/etc/passwd").await.status, 404);
    assert_eq!(Target::dedicated().await.send("POST", "/sandboxes", "{}").await.status, 404);
}

#[tokio::test]
async fn a_delete_leaves_no_process_and_no_home() {
    let host = Target::host(&[]).await;
    let (doomed, witness) = (host.create(json!({})).await, host.create(json!({})).await);
    witness.spawn(json!(["sleep", "300"])).await;
    let uid =
        doomed.sh("mkdir -p a/b; chmod 0 a; (setsid sleep 305 >/dev/null 2>&1 &); id -u").await;
    doomed.spawn(json!("kill -STOP $$")).await;
    doomed.spawn(json!("hop() { (hop &); }; hop")).await;
    let look = format!("ps -o args= -U {}; test -e {} && echo home; true", uid.trim(), doomed.home);
    eventually("it is all there", async || {
        let seen = witness.sh(&look).await;
        seen.contains("sleep 305") && seen.ends_with("home\n")
    })
    .await;

    assert_eq!(doomed.send("DELETE", "", "").await.json()["deleted"], true);
    assert_eq!(witness.sh(&look).await, "");
    assert_eq!(witness.count("sleep 300").await, 1);
    assert_eq!(doomed.get("/processes").await.status, 403);
}

#[tokio::test]
async fn lifecycles_leave_no_descriptor_process_or_home_behind() {
    let host = Target::host(&[]).await;
    let witness = host.create(json!({})).await;
    // The size of this directory is the number of open descriptors.
    let usage = async || {
        let text = witness
            .sh("stat -c %s /proc/1/fd; pgrep -c sbx-supervisor; stat -c %h /sbx/homes/.parked")
            .await;
        text.lines().map(|number| number.parse().unwrap()).collect::<Vec<u32>>()
    };
    // The zygote, the witness's supervisor, and two processes and a parked home for each of 8 spares.
    let is_at_rest = async || usage().await[1..] == [2 + 2 * 8, 2 + 8];
    eventually("the spares are made", is_at_rest).await;
    let cycle = async || {
        let sandbox = host.create(json!({})).await;
        sandbox.exec(json!({"cmd": "cat; sleep 300 &", "stdin": "x"})).await;
        sandbox.send("DELETE", "", "").await.json();
    };
    let before = usage().await;
    for _ in 0..20 {
        cycle().await;
    }
    eventually("all is cleared away", is_at_rest).await;
    // The test's own connections come and go.
    let after = usage().await;
    assert!(before[0] > 0 && after[0] <= before[0] + 8, "{before:?} {after:?}");
}

#[tokio::test]
async fn a_spare_serves_only_the_quota_that_it_was_made_for() {
    let host = Target::host(&[]).await;
    for (max_procs, max_disk_mb) in [(256, 8192), (256, 8192), (9, 8192), (256, 9000), (9, 8192)] {
        for _ in 0..6 {
            let sandbox =
                host.create(json!({"max_procs": max_procs, "max_disk_mb": max_disk_mb})).await;
            let limits = sandbox.sh("exec bash -c 'ulimit -Hu; ulimit -Hf; pwd -P; ls -A'").await;
            let (processes, kib, home) = (max_procs + 1, max_disk_mb * 1024, &sandbox.home);
            assert_eq!(limits, format!("{processes}\n{kib}\n{home}\n.sbx\n.tmp\n"));
        }
    }
}

/// Twice round the range of uids.
#[tokio::test]
async fn a_host_keeps_working_after_more_than_45000_lifecycles() {
    let host = Target::host(&[]).await;
    let resident = host.create(json!({})).await;
    let resident_uid: u32 = resident.sh("id -u").await.trim().parse().unwrap();
    let cycles = async |_| {
        for _ in 0..45_100 / 4 / 5 {
            let made = host.send("POST", "/v1/sandboxes", r#"{"count":5}"#).await.json();
            let made = made["sandboxes"].as_array().unwrap();
            assert!(made.len() == 5 && made.iter().all(|new| new["uid"] != resident_uid));
            assert_eq!(
                host.send("POST", "/v1/host/delete", json!({"sandboxes": made}).to_string())
                    .await
                    .json()["deleted"],
                5
            );
        }
    };
    join_all((0..4).map(cycles)).await;
    assert_eq!(host.create(json!({})).await.sh("ls -A; echo works").await, ".sbx\n.tmp\nworks\n");
    assert!(resident.server_peak_mib().await < 64);
}

#[tokio::test]
async fn a_batch_delete_needs_every_sandboxs_own_token() {
    let host = Target::host(&[]).await;
    let (a, b) = (host.create(json!({})).await, host.create(json!({})).await);
    let entry = |sandbox: &Target, token: &str| json!({"id": sandbox.prefix.rsplit('/').next(), "token": token});
    let request = json!({"sandboxes": [entry(&a, &a.token), entry(&b, JOB_TOKEN)]});
    assert_eq!(host.send("POST", "/v1/host/delete", request.to_string()).await.status, 403);
    assert_eq!(host.with_token(&a.token).send("POST", "/v1/host/retire", "").await.status, 403);
    assert_eq!(host.get("/v1/sandboxes").await.json().as_array().unwrap().len(), 2);
}
