//! The port proxy.

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::wire::{Target, read_until};
use crate::support::{ECHO_SERVER, eventually};

in_both_modes!(
    each_request_on_a_connection_is_authorised_and_routed,
    paths_and_chunked_bodies_arrive_intact,
    events_stream_as_they_happen,
    an_upgraded_connection_flows_both_ways,
    a_closed_or_impossible_port_is_refused,
);

async fn serve(sandbox: &Target) {
    sandbox.spawn(json!(["python3", "-c", ECHO_SERVER])).await;
    eventually("it serves", async || sandbox.get("/proxy/8080").await.status == 200).await;
}

async fn each_request_on_a_connection_is_authorised_and_routed(sandbox: Target) {
    serve(&sandbox).await;
    let headers = "authorization: Bearer hf_secret\r\nx-kept: yes\r\n";
    let requests = [
        sandbox.head("GET", "/proxy/8080/one", headers),
        sandbox.head("GET", "/proxy/8080/two", headers),
        sandbox.with_token("wrong").head("GET", "/proxy/8080/three", ""),
        sandbox.head("GET", "/processes", "connection: close\r\n"),
    ];
    let answers = sandbox.raw(requests.concat()).await;
    let answers: Vec<&str> = answers.split("HTTP/1.1 ").skip(1).collect();
    for (answer, path) in answers.iter().zip([r#""/one""#, r#""/two""#]) {
        assert!(answer.contains(path) && answer.contains(r#""x-kept": "yes""#), "{answer}");
        assert!(!answer.contains("hf_secret") && !answer.contains(&sandbox.token), "{answer}");
    }
    assert!(answers[2].starts_with("403") && answers[3].contains(r#""id":"p-1""#), "{answers:?}");
}

async fn paths_and_chunked_bodies_arrive_intact(sandbox: Target) {
    serve(&sandbox).await;
    for (sent, seen) in [
        ("/dir/?a=1", "/dir/?a=1"),
        ("", "/"),
        ("?q", "/?q"),
        ("/a//%2F/../b?c=%20+", "/a//%2F/../b?c=%20+"),
    ] {
        assert_eq!(sandbox.get(&format!("/proxy/8080{sent}")).await.json()["path"], seen);
    }
    for method in ["POST", "GET"] {
        let head = sandbox.head(
            method,
            "/proxy/8080/",
            "connection: close\r\ntransfer-encoding: chunked\r\n",
        );
        let answer = sandbox.raw(head + "3\r\nabc\r\n2\r\nde\r\n0\r\n\r\n").await;
        assert!(answer.contains(r#""body": "abcde""#), "{answer}");
    }
}

async fn events_stream_as_they_happen(sandbox: Target) {
    serve(&sandbox).await;
    let mut caller = sandbox.connect().await;
    caller.write_all(sandbox.head("GET", "/proxy/8080/events", "").as_bytes()).await.unwrap();
    read_until(&mut caller, "data: first").await;
    sandbox.sh("touch go").await;
    read_until(&mut caller, "data: second").await;
}

async fn an_upgraded_connection_flows_both_ways(sandbox: Target) {
    serve(&sandbox).await;
    let mut caller = sandbox.connect().await;
    let head = sandbox.head(
        "GET",
        "/proxy/8080/socket",
        "connection: keep-alive, Upgrade\r\nupgrade: websocket\r\n",
    );
    caller.write_all(head.as_bytes()).await.unwrap();
    let answer = read_until(&mut caller, "\r\n\r\n").await;
    assert!(
        answer.starts_with("HTTP/1.1 101") && answer.contains("upgrade: websocket"),
        "{answer}"
    );
    caller.write_all(b"ping").await.unwrap();
    read_until(&mut caller, "PING").await;
    caller.write_all(b"last").await.unwrap();
    caller.shutdown().await.unwrap();
    let mut rest = String::new();
    caller.read_to_string(&mut rest).await.unwrap();
    assert_eq!(rest, "LAST");
}

async fn a_closed_or_impossible_port_is_refused(sandbox: Target) {
    sandbox.get("/proxy/8081/").await.assert_refused(502, "8081");
    for port in ["0", "65536", "http"] {
        sandbox.get(&format!("/proxy/{port}/")).await.assert_refused(404, port);
    }
}

#[tokio::test]
async fn a_link_cannot_lead_the_proxy_to_a_neighbour() {
    let host = Target::host(&[]).await;
    let (victim, thief) = (host.create(json!({})).await, host.create(json!({})).await);
    serve(&victim).await;
    thief.sh(&format!("ln -s {}/.sbx/proxy/8080.sock $SBX_PROXY_DIR/", victim.home)).await;
    thief.get("/proxy/8080/").await.assert_refused(502, "symlink");
    thief.sh(&format!("rm -r .sbx; ln -s {}/.sbx .sbx", victim.home)).await;
    thief.get("/proxy/8080/").await.assert_refused(502, "symlink");
}
