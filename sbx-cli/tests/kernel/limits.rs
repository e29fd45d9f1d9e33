//! Quotas as a caller meets them. `sbx-isolation` has the hogs.

use serde_json::{Value, json};

use crate::support::cli::User;
use crate::support::eventually;
use crate::support::wire::Target;

const HOG: &str = "import time; hog = b'x' * (300 << 20); time.sleep(30)";

#[test]
fn sbx_says_why_a_command_was_killed_and_what_is_in_use() {
    let user = User::root();
    let id =
        user.sh("sbx create -q --pool $(sbx pool create -q) --max-mem-mb 100 --max-disk-mb 50");
    let stats = |id: &str| {
        serde_json::from_str::<Value>(&user.sh(&format!("sbx stats {id} --json"))).unwrap()
    };
    let mib = |stats: &Value, field: &str| stats[field].as_u64().map(|bytes| bytes >> 20);
    let hold = r#"sbx spawn $id -- python3 -c 'import time; x = b"x" * (40 << 20); open("held", "wb").write(x[:9 << 20]); open("ready", "w"); time.sleep(60)'
        sbx exec $id -- sh -c 'until [ -e ready ]; do sleep 0.02; done'"#;
    for (id, disk) in [(user.sh("sbx create -q"), None), (id.clone(), Some(9))] {
        user.sh(&format!("id={id}; {hold}"));
        let used = stats(&id);
        assert_eq!((&used["processes"], mib(&used, "disk_bytes")), (&json!(1), disk), "{used}");
        assert!((40..55).contains(&mib(&used, "memory_bytes").unwrap()), "{used}");
    }
    assert!(user.sh(&format!("sbx stats {id}")).contains("10 / 50"));

    let cause = "killed: the sandbox is over its memory quota (max_mem_mb)";
    user.assert_fails(&format!("sbx exec {id} -- python3 -c \"{HOG}\""), 137, cause);
    assert!(user.sh(&format!("sbx process ls {id}")).contains(cause));
    assert_eq!(user.sh(&format!("sbx exec {id} -- ls")), "held\nready");
    assert_eq!(stats(&id)["last_exceeded"], "memory");
}

#[tokio::test]
async fn memory_that_processes_share_counts_once() {
    let sandbox = Target::host(&[]).await.create(json!({"max_mem_mb": 150})).await;
    let script = "import os, subprocess, time
shared = b'x' * (100 << 20)
for _ in range(8): os.fork() or (time.sleep(1.5), os._exit(0))
for _ in range(8): os.wait()
for _ in range(700): subprocess.run('true')";
    assert_eq!(sandbox.exec(json!({"cmd": ["python3", "-c", script]})).await.exit["exit_code"], 0);
    let hog = sandbox.exec(json!({"cmd": ["python3", "-c", HOG]})).await;
    assert_eq!(hog.exit["exceeded"], "memory");
    assert!(hog.stderr.contains("max_mem_mb"), "a stock client is told on stderr");
}

#[tokio::test]
async fn an_overfull_home_can_be_cleaned_but_not_filled_further() {
    let sandbox = Target::host(&[]).await.create(json!({"max_disk_mb": 8})).await;
    let write =
        async |mib: usize| sandbox.send("PUT", "/files/write?path=up", vec![1; mib << 20]).await;
    for _ in 0..5 {
        write(3).await.json();
    }
    write(6).await.assert_refused(400, "max_disk_mb");
    assert_eq!(sandbox.sh("ls; stat -c %s up").await, format!("up\n{}\n", 3 << 20));

    let filler = sandbox.try_sh("head -c 20M /dev/zero >big; sleep 30").await;
    assert_eq!(filler.exit["exceeded"], "disk");
    assert_eq!(sandbox.try_sh("echo more >small").await.exit["exceeded"], "disk");
    write(1).await.assert_refused(400, "max_disk_mb");
    sandbox.sh("sleep 1.2; rm big").await;
    sandbox.sh("echo more >small").await;
}

#[tokio::test]
async fn what_a_killed_supervisor_leaves_is_killed_at_once() {
    let host = Target::host(&[]).await;
    let (sandbox, watcher) = (host.create(json!({})).await, host.create(json!({})).await);
    sandbox.sh("setsid sleep 311 >/dev/null 2>&1 &").await;
    eventually("it runs", async || watcher.count("sleep 311").await == 1).await;
    let find = "for p in $(pgrep -fx 'sleep 311'); do kill -9 $(ps -o ppid= $p); done";
    assert!(std::process::Command::new("sh").args(["-c", find]).status().unwrap().success());
    eventually("it is gone", async || watcher.count("sleep 311").await == 0).await;
    sandbox.sh("true").await;
}
