//! The local backend's process, its secret and its Jobs API.

use serde_json::{Value, json};

use crate::support::cli::{NOBODY, User};

const API: &str = r#"
field() { python3 -c "import json, sys; print(json.load(sys.stdin)['$1'])"; }
endpoint=$(field endpoint <.local/state/sbx/backend.json)
token=$(field token <.local/state/sbx/backend.json)
api() { curl -s -H "authorization: Bearer $token" "$endpoint/api/$1" "${@:2}"; }
"#;

/// Waits until the backend has exited.
const AWAIT_EXIT: &str = "flock -w 30 .local/state/sbx/backend.lock true";

#[test]
fn it_demands_its_secret_and_keeps_it_private() {
    let user = User::root();
    user.sh("sbx create");
    assert_eq!(user.sh("stat -c %a .local/state/sbx .local/state/sbx/backend.json"), "700\n600");
    let script = r#"for path in api/jobs/me local/stop; do curl -so /dev/null -w '%{http_code} ' -d '' -H 'authorization: Bearer no' $endpoint/$path; done
        ss -Hltn "sport = :${endpoint##*:}" | grep -o ' 127.0.0.1:'"#;
    assert_eq!(user.sh(&[API, script].concat()), "401 401  127.0.0.1:");
}

#[test]
fn racing_first_commands_share_one_backend() {
    let user = User::root();
    assert_eq!(
        user.sh("for i in $(seq 8); do sbx create >/dev/null & done; wait; sbx ls -q | wc -l"),
        "8"
    );
}

#[test]
fn it_stops_when_idle_and_not_before() {
    let user = User::root();
    let id = user.sh("SBX_LOCAL_IDLE_TIMEOUT=0.1 sbx create -q");
    assert_eq!(user.sh("sleep 1.5; sbx ls -q"), id);
    assert_eq!(
        user.sh(&format!("sbx kill -q {id}; {AWAIT_EXIT}; sbx local stop --json")),
        format!("{id}\n{}", json!({"stopped": false}))
    );
}

#[test]
fn its_proxy_can_be_told_to_hold_each_request() {
    let user = User::root();
    let id = user.sh("SBX_LOCAL_PROXY_DELAY=700ms sbx create -q");
    let began = std::time::Instant::now();
    assert_eq!(user.sh(&format!("sbx exec {id} -- echo late")), "late");
    assert!(began.elapsed().as_millis() >= 700);
}

#[test]
fn no_job_outlives_it_and_the_next_command_starts_another() {
    let user = User::root();
    for end in [
        "sbx local stop",
        "kill -9 $(ss -Hltnp \"sport = :${endpoint##*:}\" | grep -oP 'pid=\\K\\d+')",
    ] {
        user.sh("sbx spawn $(sbx create -q) -- sleep 308; pgrep -fx 'sleep 308'");
        user.sh(&format!(
            "{API} {end}; timeout 30 sh -c 'while pgrep -fx \"sleep 308\"; do sleep 0.05; done'"
        ));
        assert_eq!(user.sh("sbx ls -q; sbx run -- echo again"), "again");
    }
}

#[test]
fn it_holds_nothing_that_its_starter_had_open() {
    // `cat` ends only once every copy of the pipe is closed.
    let open = User::root().sh("sbx run -- ls /proc/self/fd 7>&1 8</ | timeout 30 cat");
    assert_eq!(open, "0\n1\n2\n3");
}

#[test]
fn the_jobs_api_runs_lists_and_logs_any_command() {
    let user = User::root();
    user.sh("sbx create");
    let spec = json!({
        "dockerImage": "debian", "command": ["sh", "-c", "echo $A $S; exit 3"], "flavor": "cpu-basic",
        "environment": {"A": 1}, "secrets": {"S": "hush"}, "labels": {"kind": "plain"},
    });
    let script = format!(
        "id=$(api jobs/me -d '{spec}' | field id); api jobs/local/$id/logs >logs
        api 'jobs/me?label=kind%3Dplain&stage=ERROR&stage=RUNNING'"
    );
    let listed = user.sh(&[API, &script].concat());
    assert!(!listed.contains("hush"));
    let jobs: Value = serde_json::from_str(&listed).unwrap();
    assert_eq!(
        (jobs.as_array().unwrap().len(), &jobs[0]["status"]["message"]),
        (1, &json!("Job failed with exit code: 3"))
    );
    let logs = user.sh("cat logs");
    assert!(
        logs.contains("stands in for debian")
            && logs.contains(r#"data: {"data":"1 hush","timestamp":"#),
        "{logs}"
    );
    assert_eq!(user.sh(&[API, "api jobs/me/none -o /dev/null -w '%{http_code}'"].concat()), "404");
}

#[test]
fn pools_need_a_range_of_uids_and_doctor_says_how_to_get_one() {
    let user = User::new(NOBODY);
    user.assert_fails("sbx pool create", 1, "/etc/subuid");
    let findings: Value = serde_json::from_str(&user.sh("sbx doctor --json")).unwrap();
    let finding =
        |check| findings.as_array().unwrap().iter().find(|row| row["check"] == check).unwrap();
    assert_eq!(
        (&finding("dedicated")["status"], &finding("pools")["status"]),
        (&json!("ok"), &json!("missing"))
    );
    assert!(finding("pools")["detail"].as_str().unwrap().contains("/etc/subuid"));

    let with_a_range = r#"echo nobody:500000:65536 >range; mkdir state; chown nobody state
        unshare --mount bash -euc 'mount --bind range /etc/subuid; mount --bind range /etc/subgid
        as() { SBX_HOME=state setpriv --reuid 65534 --regid 65534 --clear-groups "$@"; }
        trap "as sbx local stop >/dev/null" EXIT
        as sbx run --pool "$(as sbx pool create -q)" -- cat /proc/self/uid_map'"#;
    assert_eq!(
        User::root().sh(with_a_range).split_whitespace().collect::<Vec<_>>(),
        ["0", "500000", "65536"]
    );
}
