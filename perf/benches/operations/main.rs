//! Every server operation, dedicated beside pooled. The host has 50 other, busy sandboxes.
#![allow(clippy::unwrap_used, clippy::expect_used)]

mod floor;
mod lifecycle;
mod streams;
mod wire;

use std::time::Duration;

use bytes::Bytes;
use criterion::{BatchSize, Criterion};
use serde_json::json;

use crate::wire::Target;

/// Answers one request a connection, as cheaply as Python can.
const WEB_SERVER: &str = r#"
import os, socket
directory = os.environ.get("SBX_PROXY_DIR")
server = socket.socket(socket.AF_UNIX if directory else socket.AF_INET)
server.bind(f"{directory}/8080.sock" if directory else ("127.0.0.1", 8080))
server.listen()
open("serving", "w")
while True:
    with server.accept()[0] as caller:
        caller.recv(65536)
        caller.send(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok")
"#;

struct Modes<'a> {
    criterion: &'a mut Criterion,
    sandboxes: [(&'static str, Target); 2],
}

impl Modes<'_> {
    fn prepare(&self, work: impl Fn(&Target)) {
        self.sandboxes.iter().for_each(|(_, sandbox)| work(sandbox));
    }

    fn bench<T>(&mut self, name: &str, work: impl Fn(&Target) -> T) {
        let mut group = self.criterion.benchmark_group(name);
        for (mode, sandbox) in &self.sandboxes {
            group.bench_function(*mode, |b| b.iter(|| work(sandbox)));
        }
    }
}

fn start(sandbox: &Target, request: serde_json::Value) -> String {
    format!("/processes/{}", sandbox.json("POST", "/processes", request)["id"].as_str().unwrap())
}

fn commands(modes: &mut Modes<'_>) {
    modes.bench("exec", |sandbox| sandbox.exec(floor::TRUE));
    modes.prepare(|sandbox| sandbox.keys.set(Some(0)));
    modes.bench("keyed exec", |sandbox| sandbox.exec(floor::TRUE));
    modes.prepare(|sandbox| sandbox.keys.set(None));
    modes.prepare(|sandbox| sandbox.sh("seq 10000000 | head -c 64M >text"));
    for encoding in ["text", "base64"] {
        let request = json!({"cmd": ["cat", "text"], "encoding": encoding}).to_string();
        modes.bench(&format!("stdout 64 MiB {encoding}"), |sandbox| sandbox.exec(request.clone()));
    }
    let sleeper = json!({"cmd": ["sleep", "3600"]});
    modes.bench("spawn and kill", |sandbox| {
        sandbox.send("DELETE", &start(sandbox, sleeper.clone()), "")
    });
    modes.bench("spawn and signal", |sandbox| {
        sandbox.send("POST", &format!("{}/signal?signal=15", start(sandbox, sleeper.clone())), "")
    });
    let input = Bytes::from(vec![b'x'; 1 << 20]);
    modes.bench("spawn and stdin 1 MiB", |sandbox| {
        let process = start(sandbox, json!({"cmd": ["cat"], "open_stdin": true}));
        sandbox.send("POST", &format!("{process}/stdin?close=1"), input.clone())
    });
    modes.bench("list processes", |sandbox| sandbox.send("GET", "/processes", ""));
}

fn files(modes: &mut Modes<'_>) {
    for (name, size) in [("4 KiB", 4 << 10), ("64 MiB", 64 << 20)] {
        let content = Bytes::from(vec![b'x'; size]);
        let write =
            |sandbox: &Target| drop(sandbox.send("PUT", "/files/write?path=f", content.clone()));
        modes.prepare(write);
        modes.bench(&format!("write {name}"), write);
        modes.bench(&format!("read {name}"), |sandbox| {
            sandbox.send("GET", "/files/read?path=f", "")
        });
    }
    let range = Bytes::from(vec![b'x'; 4 << 20]);
    modes.bench("staged upload 4 MiB", |sandbox| {
        let upload = sandbox.json("POST", "/files/uploads?path=f", json!({}));
        let route = format!("/files/uploads/{}", upload["id"].as_str().unwrap());
        sandbox.send("PUT", &route, range.clone());
        sandbox.send("POST", &route, "")
    });
    modes.prepare(|sandbox| sandbox.sh("mkdir d; cd d; touch $(seq 300)"));
    modes.bench("stat", |sandbox| sandbox.send("GET", "/files/stat?path=f", ""));
    modes.bench("list 300 files", |sandbox| sandbox.send("GET", "/files/list?path=d", ""));
    modes.bench("mkdir and delete", |sandbox| {
        sandbox.send("POST", "/files/mkdir?path=e", "");
        sandbox.send("DELETE", "/files/delete?path=e", "")
    });
}

/// A dedicated sandbox without a policy has no broker, so it is the floor.
fn network(modes: &mut Modes<'_>) {
    let listener = std::net::TcpListener::bind("127.0.0.1:9090").unwrap();
    std::thread::spawn(move || listener.incoming().for_each(drop));
    let script = "for _ in {1..100}; do read </dev/tcp/127.0.0.1/9090; done; true";
    let request = json!({"cmd": ["bash", "-c", script]}).to_string();
    modes.bench("100 connections", |sandbox| sandbox.exec(request.clone()));
}

fn main() {
    let mut criterion = Criterion::default()
        .sample_size(20)
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2))
        .configure_from_args();
    for (mode, host_mode) in [("dedicated", "0"), ("pooled", "1")] {
        let until_healthy = |()| {
            let server = Target::launch(host_mode, "");
            server.send("GET", "/health", "");
            server
        };
        criterion.bench_function(&format!("start until healthy/{mode}"), |b| {
            b.iter_batched(|| (), until_healthy, BatchSize::PerIteration)
        });
    }
    let host = Target::busy_host(50);
    let pooled = host.create();
    floor::bench(&mut criterion, &pooled);
    criterion.bench_function("create, exec and delete/pooled", |b| {
        b.iter(|| {
            let sandbox = host.create();
            sandbox.exec(floor::TRUE);
            sandbox.send("DELETE", "", "")
        });
    });

    criterion.bench_function("batch of 10 creates and deletes/pooled", |b| {
        b.iter(|| {
            let made = host.send("POST", "/sandboxes", r#"{"count":10}"#);
            host.send("POST", "/host/delete", made)
        });
    });
    criterion.bench_function("retire if empty, declined/pooled", |b| {
        b.iter(|| host.send("POST", "/host/retire?if_empty=1", ""))
    });

    let sandboxes = [("dedicated", Target::dedicated()), ("pooled", pooled)];
    let mut modes = Modes { criterion: &mut criterion, sandboxes };
    commands(&mut modes);
    files(&mut modes);
    modes.prepare(|sandbox| {
        start(sandbox, json!({"cmd": ["python3", "-c", WEB_SERVER]}));
        sandbox.sh("until [ -e serving ]; do sleep 0.01; done");
    });
    modes.bench("proxied request", |sandbox| sandbox.send("GET", "/proxy/8080/", ""));
    streams::bench(&mut modes);
    lifecycle::in_both_modes(&mut modes);
    network(&mut modes);
    modes.bench("stats", |sandbox| sandbox.send("GET", "/stats", ""));
    let offline = host.create();
    let route = format!("/host{}/network", offline.prefix.trim_start_matches("/v1"));
    criterion.bench_function("narrow the network/pooled", |b| {
        b.iter(|| host.send("PUT", &route, r#"{"network":"none"}"#))
    });
    lifecycle::on_a_host(&mut criterion, &host);
    criterion.final_summary();
}
