//! Bad input gets a 4xx that names the cause, and changes nothing.

use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::support::eventually;
use crate::support::wire::{JOB_TOKEN, Job, Target, read_until};

in_both_modes!(
    a_bad_exec_starts_nothing,
    oversized_requests_are_refused,
    the_token_is_checked_first
);

async fn a_bad_exec_starts_nothing(sandbox: Target) {
    let cases = [
        (r#"{"cmd":"sleep 9","timeout":"1"}"#, "timeout"),
        (r#"{"cmd":"sleep 9","timeout":-1}"#, "timeout"),
        (r#"{"cmd":"sleep 9","timeout":1e300}"#, "timeout"),
        (r#"{"cmd":"sleep 9","cwd":3}"#, "cwd"),
        (r#"{"cmd":"sleep 9","cwd":"/no/where"}"#, "/no/where"),
        (r#"{"cmd":"sleep 9","shell":false}"#, "shell"),
        (r#"{"cmd":"sleep 9","env":{"A=B":"c"}}"#, "env"),
        (r#"{"cmd":"sleep 9","env":{"A":[1]}}"#, "env"),
        (r#"{"cmd":"sleep 9\u0000"}"#, "cmd"),
        (r#"{"cmd":["sleep",9]}"#, "cmd"),
        (r#"{"cmd":[]}"#, "cmd"),
        (r#"{"cmd":["no-such-program"]}"#, "no-such-program"),
        (r#"{"cmd":["/etc/passwd"]}"#, "Permission denied"),
        (r#"{"cmd":"sleep 9"} x"#, "invalid JSON"),
        (r#"["sleep 9"]"#, "JSON object"),
        ("{bad", "invalid JSON"),
        ("", "cmd"),
    ];
    for (body, cause) in cases {
        sandbox.send("POST", "/exec", body).await.assert_refused(400, cause);
        sandbox.send("POST", "/processes", body).await.assert_refused(400, cause);
    }
    let long = json!({"cmd": ["true", "x".repeat(200_000)]}).to_string();
    sandbox.send("POST", "/exec", long).await.assert_refused(400, "too long");
    sandbox.send("DELETE", "/processes/42", "").await.assert_refused(400, "p-<number>");
    sandbox.send("POST", "/processes/p-1/signal?signal=0", "").await.assert_refused(400, "signal");
    assert_eq!(sandbox.get("/processes").await.json(), json!([]));
    assert_eq!(sandbox.count("sleep 9").await, 0);
}

async fn oversized_requests_are_refused(sandbox: Target) {
    let with_header = |size| {
        sandbox.head(
            "GET",
            "/processes",
            &format!("connection: close\r\nx-big: {}\r\n", "a".repeat(size)),
        )
    };
    assert!(sandbox.raw(with_header(60_000)).await.starts_with("HTTP/1.1 200"));
    assert!(sandbox.raw(with_header(70_000)).await.starts_with("HTTP/1.1 431"));

    let body = json!({"cmd": "true", "stdin": "a".repeat(17_000_000)}).to_string();
    let announced = sandbox.head("POST", "/exec", &format!("content-length: {}\r\n", body.len()));
    assert!(sandbox.raw(announced + &body).await.starts_with("HTTP/1.1 413"));
    let chunked =
        sandbox.head("POST", "/exec", "connection: close\r\ntransfer-encoding: chunked\r\n");
    assert!(
        sandbox
            .raw(format!("{chunked}{:x}\r\n{body}\r\n0\r\n\r\n", body.len()))
            .await
            .starts_with("HTTP/1.1 413")
    );
}

async fn the_token_is_checked_first(sandbox: Target) {
    for wrong in ["", "wrong", &sandbox.token[1..], &format!("{}0", sandbox.token)] {
        for route in ["/processes", "/files/stat?path=.", "/proxy/80/", "/no-such-route"] {
            sandbox.with_token(wrong).get(route).await.assert_refused(403, "X-Sandbox-Token");
        }
    }
    sandbox.get("/no-such-route").await.assert_refused(404, "/no-such-route");
    let anyone = Target { prefix: String::new(), ..sandbox.with_token("wrong") };
    assert_eq!(anyone.get("/health").await.json(), json!({"status": "ok", "protocol": 3}));
}

#[tokio::test]
async fn a_bad_create_makes_nothing() {
    let host = Target::host(&[]).await;
    let cases = [
        (json!({"count": 0}), "count"),
        (json!({"count": -1}), "count"),
        (json!({"count": "2"}), "count"),
        (json!({"max_procs": 4097}), "max_procs"),
        (json!({"max_mem_mb": 0}), "max_mem_mb"),
        (json!({"idle_timeout_secs": u64::MAX}), "idle_timeout_secs"),
        (json!({"env": {"A": "a".repeat(70_000)}}), "env"),
        (json!({"labels": {"a b": "c"}}), "labels"),
        (json!({"max_lifetime_secs": 0}), "max_lifetime_secs"),
        (json!({"max_disk_mb": 0}), "max_disk_mb"),
        (json!({"network": "all"}), "network"),
        (json!({"network": {"allow": ["*.a.org"]}}), "*.a.org"),
        (
            json!({"network": {"allow": ["nowhere.invalid"]}}),
            "nowhere.invalid: it does not resolve",
        ),
        (json!({"network": {"allow": vec!["10.0.0.1"; 1025]}}), "over 1024"),
        (json!([]), "JSON object"),
    ];
    for (body, cause) in cases {
        host.send("POST", "/v1/sandboxes", body.to_string()).await.assert_refused(400, cause);
    }
    assert_eq!(host.get("/v1/sandboxes").await.json(), json!([]));
}

#[tokio::test]
async fn bad_settings_stop_the_server() {
    let cases = [
        ("SBX_TOKEN", ""),
        ("SBX_PORT", "70000"),
        ("SBX_BIND", "nowhere"),
        ("SBX_CAPACITY", "0"),
        ("SBX_IDLE_TIMEOUT", "soon"),
        ("SBX_NETWORK", "\"none\""),
        ("SBX_MIN_LANDLOCK_ABI", "999"),
    ];
    for (name, value) in cases {
        let job = Job::launch(&[("SBX_HOST_MODE", "1"), (name, value)], None).await;
        assert_eq!(job.exit_code().await, 1, "{name}");
        let log = job.log().await;
        assert!(log.contains(name) && !log.contains(JOB_TOKEN), "{log}");
    }
}

#[tokio::test]
async fn connections_past_the_limit_get_an_empty_503() {
    let server = Job::serve(&[("SBX_MAX_CONNECTIONS", "2")]).await;
    let health = server.head("GET", "/health", "connection: close\r\n");
    // One that has just been closed may still count, so each is tried until it is served.
    let mut held = Vec::new();
    eventually("two are served", async || {
        let mut stream = server.connect().await;
        stream.write_all(server.head("GET", "/health", "").as_bytes()).await.unwrap();
        held.extend(
            read_until(&mut stream, "\r\n\r\n").await.starts_with("HTTP/1.1 200").then_some(stream),
        );
        held.len() == 2
    })
    .await;
    let answer = server.raw(&health).await;
    assert!(answer.starts_with("HTTP/1.1 503") && answer.ends_with("\r\n\r\n"), "{answer}");
    drop(held);
    eventually("it has room again", async || server.raw(&health).await.starts_with("HTTP/1.1 200"))
        .await;
}

#[tokio::test]
async fn commands_and_uploads_are_bounded() {
    let sandbox = Target::dedicated().await;
    for _ in 0..1024 {
        sandbox.spawn(json!(["sleep", "300"])).await;
    }
    sandbox.send("POST", "/exec", r#"{"cmd":"true"}"#).await.assert_refused(429, "1024 commands");
    for _ in 0..64 {
        sandbox.send("POST", "/files/uploads?path=/work/f", "").await.json();
    }
    sandbox.send("POST", "/files/uploads?path=/work/f", "").await.assert_refused(429, "64 uploads");
    assert_eq!(
        sandbox.get("/files/list?path=/work").await.json()["entries"].as_array().unwrap().len(),
        64
    );
}
