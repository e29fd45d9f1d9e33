//! Creating and deleting; capabilities, pausing, forking and the steps of a move.

use std::path::Path;
use std::time::Instant;

use sbx_perf::work::{self, TRUE};
use sbx_perf::{Mode, Target, signer};
use sbx_protocol::capability::{Access, Claims};
use sbx_protocol::identity::Route;
use serde_json::{Value, json};

use crate::bench::{Bench, Both, MODES};

/// To create a dedicated sandbox is to start its server. Its job is timed through the library.
pub fn beginning_and_end(bench: &mut Bench, program: &Path, host: &Target) {
    let start = |mode, work: &dyn Fn(&Target)| {
        let server = Target::launch(program, mode);
        work(&server);
        server.server.started.elapsed()
    };
    for mode in MODES {
        bench.part("Server start", mode, || start(mode, &|server| drop(server.health())));
    }
    bench.part("Create", Mode::Pooled, || {
        let (began, sandbox) = (Instant::now(), host.create());
        (began.elapsed(), sandbox.delete()).0
    });
    let name = "Create and first exec";
    bench.part(name, Mode::Dedicated, || start(Mode::Dedicated, &|server| _ = server.exec(TRUE)));
    bench.part(name, Mode::Pooled, || work::create_and_first_exec(host));
    bench.part("Delete, idle", Mode::Pooled, || work::delete_idle(host));
    bench.part("Delete, busy", Mode::Pooled, || work::delete_busy(host));
    bench.pooled("Create, exec and delete", || work::lifecycle(host));
    bench.pooled("Create and delete 10 in a request each", || {
        host.send("POST", "/host/delete", host.send("POST", "/sandboxes", r#"{"count":10}"#))
    });
    bench.pooled("Retire if empty, declined", || host.send("POST", "/host/retire?if_empty=1", ""));
}

fn claims(host: &Target, sandbox: &Target, access: Access) -> Claims {
    let route = match std::sync::Arc::ptr_eq(&host.server, &sandbox.server) {
        true => {
            host.json("GET", &sandbox.route_on_its_host(""), json!({}))["member"]["route"].take()
        }
        false => sandbox.health()["route"].take(),
    };
    let Route { identity, now_ms, .. } = serde_json::from_value(route).unwrap();
    Claims { identity, access, issued_ms: now_ms, holder: 0, epoch: 0 }
}

fn with(sandbox: &Target, claims: &Claims) -> Target {
    sandbox.with_token(claims.sign(&signer()).expose())
}

fn capabilities(bench: &mut Bench, sandboxes: &Both<Target>, host: &Target) {
    let stat = |sandbox: &Target| sandbox.get("/files/stat?path=f");
    let claimed =
        sandboxes.each_ref().map(|sandbox| (sandbox, claims(host, sandbox, Access::ReadFiles)));
    let signed = claimed.each_ref().map(|(sandbox, claims)| with(sandbox, claims));
    bench.both("Stat with a capability", &signed, stat);
    let mut holders = 1..;
    bench.both("Stat with a newly signed capability", &claimed, |(sandbox, claims)| {
        stat(&with(sandbox, &Claims { holder: holders.next().unwrap(), ..claims.clone() }))
    });
}

fn copies(bench: &mut Bench, host: &Target) {
    for files in [10, 100, 1000] {
        let sandbox = host.create_busy();
        sandbox
            .sh(&format!("head -c 10000000 /dev/urandom | split -a 4 -b {}", 10_000_000 / files));
        let parent = with(&sandbox, &claims(host, &sandbox, Access::Manage));
        bench.part(&format!("Fork 10 MB in {files} files"), Mode::Pooled, || {
            let began = Instant::now();
            let (made, took) = (parent.send("POST", "/fork?count=1", ""), began.elapsed());
            let deleted = host.send("POST", "/host/delete", made);
            assert_eq!(serde_json::from_slice::<Value>(&deleted).unwrap()["deleted"], 1);
            took
        });
        if files == 100 {
            bench.pooled("Snapshot 10 MB in 100 files", || {
                sandbox.exec(r#"{"cmd":["snapshot"],"builtin":true,"encoding":"base64"}"#)
            });
        }
    }
}

/// Each sandbox has the file `f` and a web server by now.
pub fn executions(bench: &mut Bench, sandboxes: &Both<Target>, host: &Target) {
    capabilities(bench, sandboxes, host);
    bench.both("Pause and resume", sandboxes, |sandbox| {
        ["/pause", "/resume"].map(|step| sandbox.send("POST", step, ""))
    });
    copies(bench, host);
    let (sandbox, mut attempts) = (host.create(), 0..);
    bench.pooled("Begin and abort a move", || {
        let claims = claims(host, &sandbox, Access::Manage);
        let (attempt, from) = (attempts.next().unwrap(), &claims.identity);
        let transfer = format!("?move={attempt}.{}.{}.other", from.job, from.boot);
        with(&sandbox, &claims).send("POST", &format!("/move{transfer}"), "");
        host.send("POST", &sandbox.route_on_its_host(&format!("/abort{transfer}")), "")
    });
}
