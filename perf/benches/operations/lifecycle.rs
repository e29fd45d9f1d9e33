//! Capabilities, pausing, forking and the steps of a move.

use std::time::Instant;

use criterion::Criterion;
use sbx_protocol::capability::{Access, Claims};
use sbx_protocol::identity::Route;
use sbx_protocol::token::Token;
use serde_json::{Value, json};

use crate::floor::{median, time};
use crate::wire::{Target, signer};
use crate::{Modes, start};

fn claims(host: &Target, sandbox: &Target, access: Access) -> Claims {
    let found =
        host.json("GET", &format!("/host{}", sandbox.prefix.trim_start_matches("/v1")), json!({}));
    let Route { identity, now_ms, .. } =
        serde_json::from_value(found["member"]["route"].clone()).unwrap();
    Claims { identity, access, issued_ms: now_ms, holder: 0, epoch: 0 }
}

fn with(sandbox: &Target, capability: &Token) -> Target {
    sandbox.with_token(capability.expose())
}

/// The two take turns, so that the machine's noise falls on both.
fn capabilities(criterion: &mut Criterion, host: &Target) {
    let (sandbox, signer) = (host.create(), signer());
    let claims = claims(host, &sandbox, Access::ReadFiles);
    let stat = |target: &Target| drop(target.send("GET", "/files/stat?path=.", ""));
    let (signed, mut times) = (with(&sandbox, &claims.sign(&signer)), [Vec::new(), Vec::new()]);
    let mut group = criterion.benchmark_group("stat with a");
    for (index, name) in ["token", "capability"].into_iter().enumerate() {
        let mut round = |number: u64| {
            for turn in if number.is_multiple_of(2) { [0, 1] } else { [1, 0] } {
                times[turn].push(time(|| stat([&sandbox, &signed][turn])));
            }
            times[index][times[index].len() - 1]
        };
        group.bench_function(name, |b| b.iter_custom(|rounds| (0..rounds).map(&mut round).sum()));
    }
    let mut holders = 1..;
    group.bench_function("new capability each time", |b| {
        b.iter(|| {
            stat(&with(
                &sandbox,
                &Claims { holder: holders.next().unwrap(), ..claims.clone() }.sign(&signer),
            ))
        })
    });
    group.finish();
    if !times[0].is_empty() {
        let [token, capability] = times.map(median);
        println!(
            "a capability adds {:.1}% to a stat ({:.1} against {:.1} µs)\n",
            (capability / token - 1.0) * 100.0,
            capability * 1e6,
            token * 1e6
        );
    }
}

fn copies(criterion: &mut Criterion, host: &Target) {
    for (name, files, bytes) in
        [("10 files", 10, 1_000_000), ("100 files", 100, 100_000), ("1000 files", 1000, 10_000)]
    {
        let sandbox = host.create();
        sandbox.sh(&format!(
            "head -c 10000000 /dev/urandom | split -a 4 -b {bytes}; [ $(ls | wc -l) = {files} ]"
        ));
        start(&sandbox, json!({"cmd": ["sleep", "3600"]}));
        let parent = with(&sandbox, &claims(host, &sandbox, Access::Manage).sign(&signer()));
        let fork = |_| {
            let began = Instant::now();
            let (made, took) = (parent.send("POST", "/fork?count=1", ""), began.elapsed());
            assert_eq!(
                serde_json::from_slice::<Value>(&host.send("POST", "/host/delete", made)).unwrap()
                    ["deleted"],
                1
            );
            took
        };
        criterion.bench_function(&format!("fork 10 MB in {name}/pooled"), |b| {
            b.iter_custom(|rounds| (0..rounds).map(fork).sum())
        });
        if files == 100 {
            criterion.bench_function("snapshot 10 MB/pooled", |b| {
                b.iter(|| {
                    sandbox.exec(r#"{"cmd":["snapshot"],"builtin":true,"encoding":"base64"}"#)
                })
            });
        }
    }
}

pub fn on_a_host(criterion: &mut Criterion, host: &Target) {
    capabilities(criterion, host);
    copies(criterion, host);
    let (sandbox, mut attempts) = (host.create(), 0..);
    criterion.bench_function("begin and abort a move/pooled", |b| {
        b.iter(|| {
            let claims = claims(host, &sandbox, Access::Manage);
            let transfer = format!(
                "move={}.{}.{}.other",
                attempts.next().unwrap(),
                claims.identity.job,
                claims.identity.boot
            );
            with(&sandbox, &claims.sign(&signer())).send("POST", &format!("/move?{transfer}"), "");
            host.send(
                "POST",
                &format!("/host{}/abort?{transfer}", sandbox.prefix.trim_start_matches("/v1")),
                "",
            )
        })
    });
}

/// Each sandbox has a web server by now.
pub fn in_both_modes(modes: &mut Modes<'_>) {
    modes.bench("pause and resume", |sandbox| {
        ["/pause", "/resume"].map(|step| sandbox.send("POST", step, ""))
    });
}
