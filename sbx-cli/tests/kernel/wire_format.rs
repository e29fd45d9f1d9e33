//! Every route's answer, byte for byte, with only what varies from run to run masked.

use std::fmt::Write;

use serde_json::json;

use crate::support::wire::Target;

const MASKS: [(&str, &str); 6] = [
    (
        r#""(pid|uid|abi|duration_ms|uptime_ms|mtime_ms|started_at_ms|created_at_ms)":\d+"#,
        r#""$1":N"#,
    ),
    (r#""features":\["files"[^\]]*\]"#, r#""features":[..]"#),
    (r#""version":"[^"]*""#, r#""version":"V""#),
    (r#""type":"dir","size":\d+"#, r#""type":"dir","size":N"#),
    (r"\b[0-9a-f]{64}\b", "TOKEN"),
    (r"\b[0-9a-f]{16}\b", "ID"),
];

async fn transcript(target: &Target, requests: &[(&str, &str, &str)]) -> String {
    let mut text = String::new();
    for (method, route, body) in requests {
        let reply = target.send(method, route, body.to_string()).await;
        let request = format!("{method} {}{route} {body}", target.prefix);
        writeln!(text, "> {}\n{} {}\n", request.trim_end(), reply.status, reply.text().trim_end())
            .unwrap();
    }
    text
}

#[tokio::test]
async fn dedicated() {
    let sandbox = Target::dedicated().await;
    let requests = [
        ("POST", "/exec", r#"{"cmd":"echo hi; sleep 0.2; printf oops >&2; exit 3"}"#),
        ("POST", "/exec", r#"{"cmd":["sleep","9"],"timeout":0.1}"#),
        ("POST", "/exec", r#"{"cmd":"printf '\\377'","encoding":"base64"}"#),
        ("POST", "/exec", r#"{"cmd":["nope"]}"#),
        ("POST", "/exec", r#"{"cmd":["sleep","300"],"background":true,"tag":"nap"}"#),
        ("POST", "/processes", r#"{"cmd":"cat; sleep 300","open_stdin":true}"#),
        ("GET", "/processes", ""),
        ("POST", "/processes/p-6/stdin", "more"),
        ("POST", "/processes/p-6/stdin?close=1", "last"),
        ("POST", "/processes/p-6/signal?signal=15", ""),
        ("DELETE", "/processes/p-5", ""),
        ("DELETE", "/processes/p-5", ""),
        ("PUT", "/files/write?path=/work/a&mode=600", "hello"),
        ("POST", "/files/mkdir?path=/work/d", ""),
        ("GET", "/files/read?path=/work/a&offset=1&length=3", ""),
        ("GET", "/files/stat?path=/work/a", ""),
        ("GET", "/files/list?path=/work", ""),
        ("GET", "/files/list?path=/work&limit=1", ""),
        ("POST", "/files/uploads?path=/work/big", ""),
        ("DELETE", "/files/delete?path=/work/a", ""),
        ("GET", "/files/stat?path=/work/a", ""),
    ];
    let health =
        transcript(&Target { prefix: String::new(), ..sandbox.clone() }, &[("GET", "/health", "")])
            .await;
    let text = health + &transcript(&sandbox, &requests).await;
    insta::with_settings!({filters => MASKS.to_vec()}, { insta::assert_snapshot!(text) });
}

#[tokio::test]
async fn host() {
    let host = Target::host(&[("SBX_CAPACITY", "2")]).await;
    let sandbox = host.create(json!({})).await;
    let token = format!("{}/token", sandbox.prefix);
    let create = ("POST", "/v1/sandboxes", r#"{"count":1,"idle_timeout_secs":600}"#);
    let text = [
        transcript(
            &host,
            &[
                ("GET", "/health", ""),
                ("GET", "/v1/sandboxes", ""),
                ("GET", &token, ""),
                create,
                create,
            ],
        )
        .await,
        transcript(
            &sandbox,
            &[("PUT", "/files/write?path=/a", "hi"), ("DELETE", "", ""), ("DELETE", "", "")],
        )
        .await,
        transcript(
            &host,
            &[
                ("POST", "/v1/sandboxes", r#"{"labels":{"run":"7"},"max_lifetime_secs":600}"#),
                ("POST", "/v1/host/delete", r#"{"sandboxes":[]}"#),
                ("POST", "/v1/host/retire?if_empty=1", ""),
                ("POST", "/v1/host/retire", ""),
                ("DELETE", "/v1/sandboxes", ""),
            ],
        )
        .await,
    ];
    insta::with_settings!({filters => MASKS.to_vec()}, { insta::assert_snapshot!(text.concat()) });
}
