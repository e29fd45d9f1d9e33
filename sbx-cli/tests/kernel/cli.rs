//! The `sbx` command, as a user types it.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::cli::{NOBODY, User};
use crate::support::peak_mib;

/// Each is `run` with the flags of one mode.
fn runs(user: &User) -> [String; 2] {
    ["sbx run".into(), format!("sbx run --pool {}", user.sh("sbx pool create -q"))]
}

#[test]
fn the_first_command_works_for_root_and_for_anyone() {
    for uid in [0, NOBODY] {
        let user = User::new(uid);
        assert_eq!(user.sh("sbx run -- python3 -c 'print(6*7)'"), "42");
        assert_eq!(user.sh("sbx ls -q"), "");
    }
}

#[test]
fn a_pooled_run_has_a_uid_of_its_own_and_no_tmp() {
    let user = User::root();
    let uid: u32 = user.sh(r#"sbx run --pool "$(sbx pool create -q)" -- id -u"#).parse().unwrap();
    assert!(uid >= 20_000);
    user.assert_fails(
        r#"sbx run --pool "$(sbx pool ls -q)" -- touch /tmp/f"#,
        1,
        "Permission denied",
    );
    assert_eq!(user.sh("sbx ls -q"), "");
}

#[test]
fn exit_codes_pass_through() {
    let user = User::root();
    for run in runs(&user) {
        let cases = [
            ("-- sh -c 'exit 7'", 7),
            ("-- sh -c 'kill -TERM $$'", 143),
            ("--timeout 0.2 -- sleep 300", 124),
        ];
        for (rest, code) in cases {
            let finished = user.try_sh(&format!("{run} {rest}"));
            assert_eq!((finished.code, &*finished.stderr), (code, ""), "{rest}");
        }
        user.assert_fails(&format!("{run} -- no-such-program"), 127, "no-such-program");
        user.assert_fails(&format!("{run} -- /etc/passwd"), 126, "Permission denied");
        user.assert_fails(&format!("{run} -w /no/where -- true"), 125, "/no/where");
    }
    assert_eq!(user.sh("sbx ls -q"), "");
}

#[test]
fn a_run_is_a_byte_exact_stage_of_a_pipeline() {
    let user = User::root();
    user.sh("head -c 64M /dev/urandom >in");
    for run in runs(&user) {
        user.sh(&format!("{run} -- cat <in | cmp - in"));
        user.sh(&format!(
            r"{run} -- sh -c 'printf %s $0 >&2' $'a\377b' 2>&1 | cmp - <(printf 'a\377b')"
        ));
        assert_eq!(user.sh(&format!("{run} -- head -c 3 < <(yes)")), "y\ny");
        assert_eq!(user.sh(&format!("echo kept | {{ {run} -n -- cat; cat; }}")), "kept");
        let cut_short = user.try_sh(&format!("{run} -- yes | head -1"));
        assert_eq!((cut_short.code, &*cut_short.stdout, &*cut_short.stderr), (141, "y\n", ""));
    }
    assert_eq!(user.sh("sbx ls -q"), "");
}

#[test]
fn ctrl_c_reaches_the_command_and_leaves_no_sandbox() {
    let user = User::root();
    for run in runs(&user) {
        for (handler, presses, code) in [("echo caught; exit 5", 1, 5), ("echo caught", 2, 130)] {
            let script = format!(
                "exec {run} -- sh -c \"trap '{handler}' INT; echo ready; while :; do sleep 0.1; done\""
            );
            let mut sbx =
                user.command(&script).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
            let mut lines = BufReader::new(sbx.stdout.take().unwrap()).lines();
            let mut heard = Vec::new();
            for _ in 0..presses {
                heard.extend(lines.next().transpose().unwrap());
                kill_process(Pid::from_child(&sbx), Signal::INT).unwrap();
            }
            heard.extend(lines.map(Result::unwrap));
            assert_eq!(
                (sbx.wait().unwrap().code(), heard.join(" ")),
                (Some(code), "ready caught".into())
            );
            assert_eq!(user.sh("sbx ls -q"), "");
        }
    }
}

#[test]
fn a_sandbox_is_created_used_and_killed_by_its_id() {
    let user = User::root();
    let pool = user.sh("sbx pool create -q --per-host 2");
    for create in ["sbx create -q".into(), format!("sbx create -q --pool {pool}")] {
        let id = user.sh(&format!("B=mine {create} -e A=1 -e B"));
        assert_eq!(user.sh("sbx ls -q"), id);
        assert_eq!(user.sh(&format!("sbx exec {id} -e C=3 -- sh -c 'echo $A $B $C'")), "1 mine 3");
        let result: Value =
            serde_json::from_str(&user.sh(&format!("sbx exec --json {id} -- echo hi"))).unwrap();
        assert_eq!((&result["stdout"], &result["exit_code"]), (&json!("hi\n"), &json!(0)));

        let process = user.sh(&format!("sbx spawn -q {id} -- sh -c $'sleep 300\\n#\\e[2J'"));
        let table = user.sh(&format!("sbx process ls {id}"));
        assert!(
            table.lines().count() == 2 && table.contains("running") && !table.contains('\x1b'),
            "{table}"
        );
        user.sh(&format!("sbx process kill {id} {process}"));
        user.assert_fails(&format!("sbx process kill {id} {process}"), 1, "no running process");

        assert_eq!(user.sh(&format!("sbx kill -q {id}")), id);
        user.assert_fails(&format!("sbx exec {id} -- true"), 125, "has ended");
    }
    user.sh(&format!("for i in 1 2 3; do sbx create --pool {pool}; done; sbx create"));
    let pools: Value = serde_json::from_str(&user.sh("sbx pool ls --json")).unwrap();
    assert_eq!(
        pools,
        json!([{"id": pool, "image": "python:3.12", "flavor": "cpu-basic", "per_host": 2, "hosts": 2}])
    );
    user.assert_fails(&format!("sbx pool delete {pool}"), 1, "-y");
    assert_eq!(
        user.sh(&format!("sbx pool delete -qy {pool}; sbx ls -q | wc -l")),
        format!("{pool}\n1")
    );
    assert_eq!(
        user.sh("sbx pool create >/dev/null; sbx kill --all -yq; sbx ls -q; sbx pool ls -q"),
        "2"
    );
}

#[test]
fn cp_copies_one_file_either_way() {
    let user = User::root();
    let id = user.sh("sbx create -q");
    user.sh(&format!("echo 'echo ran' >'a:b c'; chmod 750 a:*; mkdir out; sbx cp './a:b c' {id}:/tmp; sbx cp '{id}:/tmp/a:b c' out"));
    assert_eq!(
        user.sh(&format!("sbx exec {id} -- stat -c %a '/tmp/a:b c'; stat -c %a out/*; cat out/*")),
        "750\n750\necho ran"
    );
    assert_eq!(
        user.sh(&format!("echo piped | sbx cp - {id}:/new/f >/dev/null; sbx cp {id}:/new/f -")),
        "piped"
    );

    user.sh("echo old >kept");
    user.assert_fails(&format!("sbx cp {id}:/missing kept"), 1, "/missing");
    user.assert_fails(&format!("sbx cp {id}:/tmp kept"), 1, "kept: Not a directory");
    user.assert_fails(&format!("sbx cp out {id}:/new/f"), 1, "/new/f: Not a directory");
    user.assert_fails(&format!("sbx cp missing {id}:/tmp"), 1, "missing");
    user.assert_fails("sbx cp kept out", 1, "ID:PATH");
    assert_eq!(user.sh("cat kept; find . -maxdepth 1 -name '.sbx*'"), "old");
}

#[test]
fn a_gibibyte_goes_up_and_down_in_flat_memory() {
    let user = User::root();
    // A block whose length shares no factor with a range's, so that a misplaced range shows.
    let digest = user.sh("head -c 1000003 /dev/urandom >block; for i in $(seq 1074); do cat block; done >big; truncate -s 1G big; cksum <big");
    for create in ["sbx create -q", "sbx create -q --pool $(sbx pool create -q)"] {
        let id = user.sh(create);
        let peak = "python3 -c 'import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=s.DEVNULL); print(r.getrusage(-1).ru_maxrss >> 10)'";
        for copy in [format!("big {id}:big"), format!("{id}:big back")] {
            let client_mib: u64 = user.sh(&format!("{peak} sbx cp {copy}")).parse().unwrap();
            assert!(client_mib < 128, "sbx cp {copy} took {client_mib} MiB");
        }
        assert_eq!(user.sh(&format!("sbx exec {id} -- sh -c 'cksum <big'")), digest);
        user.sh("cmp big back; rm back");
        let server_mib =
            peak_mib(&user.sh(&format!("sbx exec {id} -- cat /proc/1/status; sbx kill {id}")));
        assert!(server_mib < 128, "the server took {server_mib} MiB");
    }
}

#[test]
fn bad_usage_is_one_line_and_creates_nothing() {
    let user = User::root();
    let cases = [
        ("run", 125, "<CMD>"),
        ("run --timeout soon -- true", 125, "--timeout"),
        ("run --timeout 0 -- true", 125, "above 0"),
        ("run --network https://a.org -- true", 125, "not an address"),
        ("create --max-mem-mb 64", 2, "--pool"),
        ("run --pool nope -- true", 125, "pool nope"),
        ("run --backend gcp -- true", 125, "--backend"),
        ("run --server official -- true", 125, "--backend hf"),
        ("create -v hf://lab/model:/m", 1, "cannot mount"),
        ("create --scheduling-timeout 1", 2, "5s to 24h"),
        ("exec ../x -- true", 125, "sandbox id"),
        ("create --pool p --flavor cpu-basic", 2, "--flavor"),
        ("create --flavor a10g-small", 1, "a10g-small"),
        ("create -e UNSET", 2, "UNSET"),
        ("create -e SBX_HOST_MODE=1", 1, "SBX_HOST_MODE"),
        ("create -l 'a b=c'", 1, "labels"),
        ("pool create --per-host 0", 1, "1 to"),
        ("pool create --warm 3 --max-hosts 2", 1, "max_hosts"),
        ("kill 0123", 1, "0123"),
        ("frobnicate", 2, "frobnicate"),
    ];
    for (args, code, cause) in cases {
        user.assert_fails(&format!("sbx {args}"), code, cause);
    }
    assert_eq!(user.sh("sbx ls -q; sbx pool ls -q"), "");
}

#[test]
fn naming_an_image_says_that_none_is_pulled() {
    let created = User::root().try_sh("sbx create -q ubuntu:24.04");
    assert!(
        created.code == 0 && created.stderr.contains("stands in for ubuntu:24.04"),
        "{created:?}"
    );
}

#[test]
fn help() {
    let commands = "'' run create map ls exec spawn cp kill process 'process ls' 'process kill' \
                    pool 'pool create' 'pool ls' 'pool delete' local doctor";
    let script =
        format!(r#"for c in {commands}; do echo "$ sbx $c --help"; sbx $c --help; echo; done"#);
    insta::assert_snapshot!(User::root().sh(&script));
}
