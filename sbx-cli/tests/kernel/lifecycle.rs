//! How a server ends. The simulator checks the idle rules to the second; these check the real thing.

use serde_json::json;

use crate::support::eventually;
use crate::support::wire::Target;

async fn outlasts_the_idle_timeout(sandbox: Target) {
    assert_eq!(sandbox.sh("sleep 12; echo done").await, "done\n");
    assert_eq!(sandbox.sh("echo still here").await, "still here\n");
    assert_eq!(sandbox.job.exit_code().await, 0);
}

#[tokio::test]
async fn the_idle_clock_runs_only_after_a_long_command() {
    let idle = [("SBX_IDLE_TIMEOUT", "2")];
    let dedicated = async { outlasts_the_idle_timeout(Target::dedicated_with(&idle).await).await };
    let pooled = async {
        outlasts_the_idle_timeout(
            Target::host(&idle).await.create(json!({"idle_timeout_secs": 2})).await,
        )
        .await;
    };
    tokio::join!(dedicated, pooled);
}

#[tokio::test]
async fn health_checks_do_not_keep_a_server_alive() {
    let server = crate::support::wire::Job::serve(&[("SBX_IDLE_TIMEOUT", "1")]).await;
    let health = server.head("GET", "/health", "");
    eventually("it stops listening", async || {
        let Ok(mut stream) = server.job.ports.dial("", 8000).await else { return true };
        let _ = tokio::io::AsyncWriteExt::write_all(&mut stream, health.as_bytes()).await;
        let _ = tokio::io::AsyncReadExt::read(&mut stream, &mut [0; 1024]).await;
        false
    })
    .await;
    assert_eq!(server.job.exit_code().await, 0);
}

#[tokio::test]
async fn sigterm_stops_the_server_as_pid_1() {
    let sandbox = Target::dedicated().await;
    sandbox.spawn(json!("sleep 0.2; kill -TERM 1; sleep 300")).await;
    assert_eq!(sandbox.job.exit_code().await, 0);
}

/// A dedicated sandbox that has the server as `/usr/local/bin/sbx-server`, to start it by hand.
async fn machine() -> Target {
    let machine = Target::dedicated().await;
    let program = std::fs::read(crate::support::SBX).unwrap();
    machine
        .send("PUT", "/files/write?path=/usr/local/bin/sbx-server&mode=755", program)
        .await
        .json();
    machine
}

const START_HOSTS: &str = r#"
export SBX_TOKEN=t SBX_HOST_MODE=1 SBX_BIND=127.0.0.1
call() { curl -sS --retry 30 --retry-connrefused --retry-delay 1 -H "x-sandbox-token: $1" -d "$3" "localhost:$2" 2>/dev/null; }
field() { python3 -c "import json, sys; print(json.load(sys.stdin)['sandboxes'][0]['$1'])"; }
start() {
    SBX_PORT=$1 sbx-server $2 2>/dev/null & server=$!
    call t $1/v1/sandboxes '{}' >new
    call $(field token <new) $1/v1/sandboxes/$(field id <new)/processes '{"cmd":["sleep","306"]}' >/dev/null
}
"#;

#[tokio::test]
async fn two_hosts_on_one_machine_share_no_uid_and_clean_up() {
    let machine = machine().await;
    let script =
        "start 9001; first=$server; call t 9001/v1/sandboxes '{\"count\":5}' >/dev/null; start 9002
        stat -c %u /sbx/homes/* | sort -u | wc -l; pgrep -cf '^sleep 306'
        kill $first $server; wait; ls /sbx/homes; ls /sbx/homes/.parked; pgrep -cf '^sleep 306' || true";
    assert_eq!(machine.sh(&[START_HOSTS, script].concat()).await, "7\n2\n0\n");
}

#[tokio::test]
async fn a_killed_server_leaves_no_command_running() {
    let machine = machine().await;
    assert_eq!(
        machine
            .sh(&[START_HOSTS, "start 9001; pgrep -cf '^sleep 306'; kill -9 $server"].concat())
            .await,
        "1\n"
    );
    eventually("it is gone", async || machine.count("sleep 306").await == 0).await;
}

#[tokio::test]
async fn what_a_killed_server_had_parked_reaches_no_sandbox() {
    let script = r#"for uid in $(seq 20000 20020); do
            mkdir -p /sbx/homes/.parked/$uid/.tmp; touch /sbx/homes/.parked/$uid/.tmp/secret
        done
        start 9001; cd $(field home <new); find . | sort; kill $server"#;
    let found = machine().await.sh(&[START_HOSTS, script].concat()).await;
    assert_eq!(found, ".\n./.sbx\n./.sbx/proxy\n./.tmp\n");
}

#[tokio::test]
async fn the_hung_supervisor_of_an_idle_sandbox_does_not_outlast_its_delete() {
    let script = r#"start 9001; call t 9001/v1/sandboxes '{}' >new; service=$(($(field uid <new) + 22500))
        pkill -STOP -U $service &&
        curl -fsS -X DELETE -H "x-sandbox-token: $(field token <new)" localhost:9001/v1/sandboxes/$(field id <new) >/dev/null &&
        timeout 30 sh -c "while pgrep -U $service >/dev/null; do sleep 0.05; done" && echo gone; kill $server"#;
    assert_eq!(machine().await.sh(&[START_HOSTS, script].concat()).await, "gone\n");
}

#[tokio::test]
async fn a_sandbox_whose_supervisor_hangs_or_dies_is_still_deleted() {
    let machine = machine().await;
    for signal in ["STOP", "KILL"] {
        let script = format!(
            r#"start 9001; token=$(field token <new); sandbox=9001/v1/sandboxes/$(field id <new)
            call $token $sandbox/exec '{{"cmd":"setsid sleep 307 >/dev/null 2>&1 &"}}' >/dev/null
            pkill -{signal} -U $(($(field uid <new) + 22500))
            curl -fsS -X DELETE -H "x-sandbox-token: $token" localhost:$sandbox >/dev/null &&
            ps -o args= -U $(field uid <new); ls /sbx/homes; kill $server; wait"#
        );
        let ran = machine.try_sh(&[START_HOSTS, &script].concat()).await;
        assert_eq!((&*ran.stdout, &*ran.stderr), ("", ""), "{signal}");
    }
}

#[tokio::test]
async fn a_host_that_cannot_confine_does_not_start() {
    let machine = machine().await;
    let without =
        "SBX_TOKEN=t SBX_HOST_MODE=1 SBX_PORT=9001 setpriv --bounding-set=-setuid sbx-server";
    let ran = machine.try_sh(without).await;
    assert_eq!(ran.exit["exit_code"], 1);
    let cause = "cannot confine a sandbox: starting a supervisor: changing the uid";
    assert!(ran.stderr.contains(cause), "{}", ran.stderr);
    assert_eq!(machine.sh("ls /sbx/homes; ls /sbx/homes/.parked").await, "");

    let allowed = "export SBX_MIN_LANDLOCK_ABI=999; start 9001 --allow-unconfined; kill $server; field uid <new";
    assert!(machine.sh(&[START_HOSTS, allowed].concat()).await.starts_with("200"));
}

#[tokio::test]
async fn a_retired_host_stays_retired_after_a_restart() {
    let script = "start 9001; call t 9001/v1/host/retire '' >/dev/null; kill -9 $server; wait
        SBX_PORT=9001 sbx-server 2>/dev/null; echo exited with $?";
    assert_eq!(machine().await.sh(&[START_HOSTS, script].concat()).await, "exited with 0\n");
}
