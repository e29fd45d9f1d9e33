//! What a pooled sandbox starts with. `sbx-isolation` has what it cannot do.

use serde_json::json;

use crate::support::wire::Target;

#[tokio::test]
async fn identity_environment_and_limits_are_the_sandboxs_own() {
    let host = Target::host(&[("JOB_ONLY", "1")]).await;
    let sandbox = host
        .create(json!({"env": {"A": "sandbox", "B": "sandbox"}, "max_procs": 5, "max_mem_mb": 64}))
        .await;
    let env = sandbox.exec(json!({"cmd": ["env"], "env": {"B": "command"}})).await.stdout;
    let names: Vec<&str> = env.lines().map(|line| line.split('=').next().unwrap()).collect();
    assert_eq!(
        names,
        [
            "A",
            "B",
            "HOME",
            "LD_PRELOAD",
            "LOGNAME",
            "PATH",
            "SBX_PROXY_DIR",
            "SBX_SANDBOX_ID",
            "TMPDIR",
            "TMUX_TMPDIR",
            "USER"
        ]
    );
    assert!(env.starts_with("A=sandbox\nB=command\n"));

    let uid: u32 = sandbox.sh("id -u").await.trim().parse().unwrap();
    assert!(uid >= 20_000);
    let ids = format!("{uid}\t{uid}\t{uid}\t{uid}");
    let expected = format!(
        "Uid:\t{ids}\nGid:\t{ids}\nGroups:\t \nCapPrm:\t0000000000000000\nNoNewPrivs:\t1\n"
    );
    assert_eq!(
        sandbox.sh("grep -E '^(Uid|Gid|Groups|CapPrm|NoNewPrivs)' /proc/self/status").await,
        expected
    );
    assert_eq!(
        sandbox.sh("stat -c %a .; ulimit -Hv; ulimit -Hn; ulimit -Hc").await,
        "700\nunlimited\n4096\n0\n"
    );

    // Only resident memory counts.
    sandbox.sh("python3 -c 'import mmap, time; m = mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE); time.sleep(0.2)'").await;
    for _ in 0..5 {
        sandbox.spawn(json!(["sleep", "300"])).await;
    }
    // A refused command is neither counted, nor taken for a breach of the quota.
    for _ in 0..500 {
        sandbox.send("POST", "/exec", r#"{"cmd":["true"]}"#).await.assert_refused(400, "max_procs");
        let stats = sandbox.get("/stats").await.json();
        assert_eq!((&stats["processes"], &stats["last_exceeded"]), (&json!(5), &json!(null)));
    }
}
