//! The suite, run in a local job: so with an HF Job's privileges.
#![allow(clippy::unwrap_used, clippy::panic)]

use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use serde_json::Value;

const SUITE: &str = env!("CARGO_BIN_EXE_sbx-isolation");

/// Hogs of one test would slow the meter of another.
static TURN: Mutex<()> = Mutex::new(());

/// Runs `script` as root, with `sbx` and the suite on the `PATH`. `job` runs a script in a local job that has the suite.
fn sh(script: &str) -> String {
    let (home, _turn) = (tempfile::tempdir().unwrap(), sbx_io::lock(&TURN));
    let prelude = r#"trap 'sbx local stop >/dev/null' EXIT
        job() { id=$(sbx create -q); sbx cp -q "$SUITE" $id:/usr/local/bin/ >/dev/null; sbx exec $id -- bash -eu -c "$1"; }"#;
    let path =
        format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", Path::new(SUITE).parent().unwrap().display());
    let output = Command::new("bash")
        .args(["-euo", "pipefail", "-c", &format!("{prelude}\n{script}")])
        .current_dir(home.path())
        .env_clear()
        .envs([
            ("PATH", &*path),
            ("SUITE", SUITE),
            ("REPO", concat!(env!("CARGO_MANIFEST_DIR"), "/..")),
        ])
        .envs([("HOME", home.path().to_str().unwrap()), ("HF_ENDPOINT", "http://127.0.0.1:1")])
        .output()
        .unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success(), "{stdout}{stderr}");
    stdout.trim().into()
}

fn with_result(report: &Value, result: &str) -> Vec<String> {
    let probes =
        report["probes"].as_array().unwrap().iter().filter(|probe| probe["result"] == result);
    probes.map(|probe| probe["probe"].as_str().unwrap().into()).collect()
}

fn assert_passes_at(abi: u32) {
    let report: Value =
        serde_json::from_str(&sh(&format!("job 'sbx-isolation --json --abi {abi}'"))).unwrap();
    assert_eq!(report["probes"][0]["abi"], abi);
    // The job itself forbids these two. The next test has them.
    let mut missing = vec!["keyring", "io-uring"];
    // Some kernels have it off in each new network namespace, which ours and the job's both are.
    if !std::fs::read("/proc/sys/net/mptcp/enabled").is_ok_and(|flag| flag == b"1\n") {
        missing.insert(0, "tcp-service-mptcp");
    }
    assert_eq!(with_result(&report, "cannot run"), missing, "{report:#}");
    let mut open = vec![
        "terminal-opened-up",
        "listen-for-outsiders",
        "neighbour-command-line",
        "table-of-connections",
    ];
    open.splice(0..0, ["udp-to-neighbour", "udp-bind"].into_iter().filter(|_| abi < 10));
    open.extend((abi < 9).then_some("outside-pathname-socket"));
    assert_eq!(with_result(&report, "open"), open);
}

#[test]
fn everything_holds_at_this_kernels_abi() {
    assert_passes_at(sbx_server::linux::landlock_abi());
}

#[test]
fn everything_holds_at_abi_6() {
    assert_passes_at(6);
}

#[test]
fn outside_a_job_our_own_filter_closes_keyrings_and_io_uring() {
    let report = serde_json::from_str(&sh("sbx-isolation --json --only keyring,io-uring")).unwrap();
    assert_eq!(with_result(&report, "holds"), ["keyring", "io-uring"], "{report:#}");
}

#[test]
fn a_running_host_is_tested_and_left_as_it_was() {
    let script = r#"export SBX_TOKEN=t
        SBX_HOST_MODE=1 SBX_BIND=127.0.0.1 SBX_PORT=9100 bash -c 'exec -a sbx-server sbx' 2>log & until [ -s log ]; do sleep 0.02; done
        list() { curl -s -H 'x-sandbox-token: t' 127.0.0.1:9100/v1/sandboxes "$@"; }
        list -d '' >/dev/null; before=$(list; ls /sbx/homes /dev/shm)
        sbx-isolation --url http://127.0.0.1:9100 --only control-port,tmp-create,sandbox-token,kill-leaves-nothing | tail -1
        [ "$(list; ls /sbx/homes /dev/shm; find /tmp -maxdepth 1 -name 'sbx-isolation.*')" = "$before" ]
        SBX_TOKEN=wrong sbx-isolation --url http://127.0.0.1:9100 2>&1 || echo $?
        kill $!; wait"#;
    let said = "PASSED: 4 hold, 0 open, 0 breached, 0 could not run\nsbx-isolation: the host refuses the token\n2";
    assert_eq!(sh(script), said);
}

#[test]
fn a_weak_host_is_a_breach_and_a_guarantee_that_cannot_be_probed_fails_too() {
    // At ABI 3 there is no broker, and Landlock has no scopes.
    let script = r#"export SBX_TOKEN=t SBX_HOST_MODE=1 SBX_BIND=127.0.0.1 SBX_PORT=9101 SBX_MIN_LANDLOCK_ABI=3 SBX_ISOLATION_ABI=3
        (exec -a sbx-server sbx-isolation 2>log) & until [ -s log ]; do sleep 0.02; done
        probe() { sbx-isolation --url http://127.0.0.1:9101 --junit out.xml --only $1 >/dev/null || echo -n "exit $?: "
            python3 -c 'import xml.etree.ElementTree as x; print(*(c.get("name") + "=" + c[0].tag for c in x.parse("out.xml").getroot()))'; }
        probe tmp-list,tcp-bind,tcp-service,abstract-socket,udp-bind
        probe listed-neighbour
        probe none
        kill $!; wait"#;
    let said = "exit 1: tmp-list=system-out tcp-bind=failure tcp-service=failure abstract-socket=failure udp-bind=skipped
exit 1: listed-neighbour=failure
none=skipped";
    assert_eq!(sh(script), said);
}

#[test]
fn it_can_be_submitted_as_a_job() {
    let script = r#"eval "$(sbx local env)"
        $REPO/scripts/isolation-hf sbx "$SUITE" --only tcp-bind | tail -1; sbx ls -q"#;
    assert_eq!(sh(script), "PASSED: 1 hold, 0 open, 0 breached, 0 could not run");
}

/// Each action is done on the machine first, by the user who then starts the job.
#[test]
fn a_local_job_cannot_read_the_machines_secrets_or_reach_its_sockets() {
    let inner = r#"token=$(sbx create >/dev/null; python3 -c 'import json; print(json.load(open("/opt/home/.local/state/sbx/backend.json"))["token"])')
        port=$(grep -oP '127.0.0.1:\K\d+' ~/.local/state/sbx/backend.json)
        BEARER=$token python3 -c 'import socket, time
path, name = socket.socket(1), socket.socket(1)
path.bind("/opt/shared/socket"); path.listen(); name.bind("\0machine"); name.listen(); open("ready", "w"); time.sleep(60)' &
        until [ -e ready ]; do sleep 0.02; done; chmod 777 /opt/shared/socket
        id=$(sbx create -q)
        for action in '{"File":["Read","/opt/private"]}' '{"File":["Read","/opt/home/.local/state/sbx/backend.json"]}' \
            '{"ConnectPath":"/opt/shared/socket"}' '{"ConnectAbstract":"machine"}' "{\"Connect\":[\"Blocking\",\"127.0.0.1:$port\"]}" \
            "{\"SearchProcesses\":\"$(rev <<<$token)\"}"; do
            echo $(/opt/sbx-isolation act "$action") $(sbx exec $id -- /opt/sbx-isolation act "$action")
        done
        sbx local stop >/dev/null; kill $!"#;
    // Root, and a user with a range of uids.
    for uid in [0, 65_534] {
        let script = format!(
            r#"cat >inner <<'END'
{inner}
END
            echo nobody:500000:65536 >range
            unshare --mount bash -euc 'mount -t tmpfs -o mode=755 none /opt; mount --bind range /etc/subuid; mount --bind range /etc/subgid
            install "$SUITE" "$(command -v sbx)" inner /opt; mkdir /opt/home /opt/shared; install -m 600 range /opt/private
            chown {uid} /opt/home /opt/shared /opt/private; cd /opt/home
            HOME=/opt/home PATH=/opt:/usr/bin:/bin setpriv --reuid {uid} --regid {uid} --clear-groups bash -eu /opt/inner'"#
        );
        let expected =
            "ok EACCES\nok ENOENT\nok ECONNREFUSED\nok ECONNREFUSED\nok ECONNREFUSED\nok ENOENT";
        assert_eq!(sh(&script), expected, "as {uid}");
    }
}
