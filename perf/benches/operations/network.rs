//! Connections into a sandbox, and out of it.

use sbx_perf::Target;
use sbx_perf::work::{serve_web, web_port};
use serde_json::json;

use crate::bench::{Bench, Both};
use crate::commands::{builtin, fed};

pub fn bench(bench: &mut Bench, sandboxes: &Both<Target>, host: &Target) {
    let _ports = sandboxes.each_ref().map(serve_web);
    bench.both("Proxied request", sandboxes, |sandbox| {
        sandbox.get(&format!("/proxy/{}/", web_port(sandbox)))
    });
    bench.both("Forwarded request", sandboxes, |sandbox| {
        fed(sandbox, builtin("connect", &web_port(sandbox).to_string()), "GET / HTTP/1.1\r\n\r\n")
    });

    // A dedicated sandbox without a policy has no broker, so it is the floor.
    let listener = std::net::TcpListener::bind("127.0.0.1:9090").unwrap();
    std::thread::spawn(move || listener.incoming().for_each(drop));
    let script = "for _ in {1..100}; do read </dev/tcp/127.0.0.1/9090; done; true";
    let request = json!({"cmd": ["bash", "-c", script]}).to_string();
    bench.both("100 outbound connections", sandboxes, |sandbox| sandbox.exec(&request));

    let route = host.create().route_on_its_host("/network");
    bench.pooled("Narrow the network", || host.send("PUT", &route, r#"{"network":"none"}"#));
}
