//! Pools on the local backend: racing processes, the cache on disk, lifetimes and `sbx map`.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::cli::User;

#[test]
fn eight_racing_processes_pack_a_pool_exactly() {
    for limit in ["", "--max-hosts 5"] {
        let user = User::root();
        let pool = user.sh(&format!("sbx pool create -q --per-host 8 {limit}"));
        let made = user.sh(&format!("seq 8 | xargs -P 8 -I _ sh -ec 'for i in 1 2 3 4 5; do sbx create -q --pool {pool}; done'"));
        let mut per_host = BTreeMap::<_, u32>::new();
        made.lines().for_each(|id| *per_host.entry(id.split('.').next()).or_default() += 1);
        assert_eq!(per_host.into_values().collect::<Vec<_>>(), [8; 5], "{limit}");
        assert_eq!(user.sh("sbx ls -q | wc -l"), "40");
        user.sh("timeout 30 sh -c 'until sbx pool ls --json | grep -q \"hosts.:5\"; do sleep 0.2; done'");
        if !limit.is_empty() {
            user.assert_fails(&format!("sbx create --pool {pool}"), 1, "is full");
        }
    }
}

#[test]
fn the_cache_is_private_holds_no_secret_and_heals() {
    let user = User::root();
    let pool = user.sh("export HF_HOME=hf; sbx pool create -q");
    let file = format!("export HF_HOME=hf; file=$(echo hf/sandbox/pools/sbx-*/{pool}.json);");
    assert_eq!(
        user.sh(&format!(
            "{file} stat -c %a $(dirname $file) $file; grep -oE '[0-9a-f]{{64}}' $file | wc -l"
        )),
        "700\n600\n1"
    );
    for damage in [
        ": >$file",
        "sed -i s/49983/49984/ $file",
        "rm $file; mkfifo $file",
        "head -c 9M /dev/urandom >$file",
    ] {
        assert_eq!(
            user.sh(&format!(
                "{file} {damage}; sbx run --pool {pool} -- echo ran; grep -c -- --49983 $file"
            )),
            "ran\n1",
            "{damage}"
        );
    }
    assert_eq!(
        user.sh(&format!("HF_HOME=/dev/null/unusable sbx run --pool {pool} -- echo ran")),
        "ran"
    );
    user.sh(&format!("{file} sbx pool delete -y {pool}; test ! -e $file"));
}

#[test]
fn a_label_finds_what_a_killed_client_left_and_its_lifetime_ends_it() {
    let user = User::root();
    let pool = user.sh("sbx pool create -q");
    let script = format!(
        "sbx create --pool {pool} >/dev/null
        for flags in '' '--pool {pool}'; do
            sbx run $flags -l run=7 --max-lifetime 6 -- sh -c 'sleep 309 & echo up; wait' >up & until [ -s up ]; do sleep 0.05; done
            kill -9 $!; rm up
        done
        sbx ls -q -l run=7 | wc -l; pgrep -cfx 'sleep 309'
        timeout 30 sh -c 'while pgrep -fx \"sleep 309\" || sbx ls -q -l run=7 | grep .; do sleep 0.2; done' >/dev/null; sbx ls -q | wc -l"
    );
    assert_eq!(user.sh(&script), "2\n2\n1");
}

#[test]
fn a_key_makes_a_create_repeatable() {
    let user = User::root();
    let script = "for flags in '' \"--pool $(sbx pool create -q)\"; do for key in a a b; do sbx create -q $flags --key $key; done; done | uniq | wc -l";
    assert_eq!(user.sh(script), "4");
}

fn results(stdout: &str) -> Vec<Value> {
    let mut results: Vec<Value> =
        stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    results.sort_by_key(|result| result["line"].as_u64());
    results
}

#[test]
fn map_gives_each_line_a_fresh_sandbox_and_never_a_shell() {
    let user = User::root();
    let map =
        format!("sbx map --pool {}", user.sh("sbx pool create -q --per-host 2 --max-hosts 2"));
    std::fs::write(user.path("lines"), "\u{FEFF}a b\r\n  \n$(touch x); 'c'\r\n-n\n雪").unwrap();
    let seen = results(
        &user.sh(&format!("{map} -- sh -c 'ls; touch used; printf \"[%s]\" \"$0\"' <lines")),
    );
    let seen: Vec<_> =
        seen.iter().map(|result| json!([result["line"], result["stdout"]])).collect();
    assert_eq!(
        json!(seen),
        json!([[1, "[a b]"], [3, "[$(touch x); 'c']"], [4, "[-n]"], [5, "[雪]"]])
    );

    let mixed = user.try_sh(&format!("printf 'true\\nfalse\\nnope\\n' | {map} -- {{}}"));
    let seen = results(&mixed.stdout);
    assert_eq!(
        (mixed.code, &seen[0]["exit_code"], &seen[1]["exit_code"], &*mixed.stderr),
        (1, &json!(0), &json!(1), "")
    );
    assert!(seen[2]["error"].as_str().unwrap().contains("no such program"));

    // Someone else holds one of the four places.
    let other = user.sh("sbx create -q --pool $(sbx pool ls -q)");
    assert_eq!(user.sh(&format!("seq 100 | {map} -- true | grep -c '\"exit_code\":0'")), "100");
    // By uid, as a shell's child is a shell too until it executes its program.
    let most = user.sh(&format!("seq 6 | {map} -j 2 -- sh -c 'sleep 0.2; ps -C sh -o uid= | sort -u | wc -l' | grep -oP 'stdout\":\"\\K\\d+' | sort -n | tail -1"));
    assert_eq!(most, "2");
    user.assert_fails(&format!("printf 'a\\0b\\n' | {map} -- true"), 1, "line 1 holds a NUL");
    assert_eq!(user.sh("sbx ls -q"), other);
}

#[test]
fn an_interrupted_map_leaves_no_sandbox() {
    let user = User::root();
    let script = format!(
        "exec sbx map --pool {} -- sleep < <(echo 0; yes 300)",
        user.sh("sbx pool create -q")
    );
    let mut sbx =
        user.command(&script).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(sbx.stdout.take().unwrap()).lines();
    lines.next().unwrap().unwrap();
    kill_process(Pid::from_child(&sbx), Signal::INT).unwrap();
    assert_eq!((sbx.wait().unwrap().code(), user.sh("sbx ls -q")), (Some(130), String::new()));
}
