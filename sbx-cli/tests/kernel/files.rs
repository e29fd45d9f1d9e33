//! File requests that break other sandboxes.

use futures_util::future::join_all;
use proptest::prelude::*;
use proptest::test_runner::{Config, TestRunner};
use sbx_protocol::query::Query;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use crate::support::eventually;
use crate::support::wire::Target;

in_both_modes!(
    a_cut_upload_leaves_the_old_file_whole,
    bad_ranges_and_special_files_are_refused,
    odd_names_are_listed_read_and_deleted,
    pages_cover_a_directory_once,
    reads_are_clamped_to_the_file,
    a_very_deep_tree_is_removed,
);

fn route(name: &str, path: &str) -> String {
    format!("/files/{name}{}", Query::default().with("path", path))
}

fn in_home(sandbox: &Target, name: &str, file: &str) -> String {
    route(name, &format!("{}/{file}", sandbox.home))
}

async fn a_cut_upload_leaves_the_old_file_whole(sandbox: Target) {
    sandbox.sh("echo old >f").await;
    let mut caller = sandbox.connect().await;
    let head = sandbox.head("PUT", &in_home(&sandbox, "write", "f"), "content-length: 8000000\r\n");
    caller.write_all(&[head.as_bytes(), &vec![b'n'; 4_000_000]].concat()).await.unwrap();
    let large_files = async || sandbox.sh("find . -type f -size +1000k").await;
    eventually("the upload is under way", async || !large_files().await.is_empty()).await;
    assert_eq!(sandbox.sh("cat f; find . ! -uid $(id -u)").await, "old\n");
    drop(caller);
    eventually("the upload is cleared away", async || large_files().await.is_empty()).await;
    assert_eq!(sandbox.sh("cat f; find . -type f").await, "old\n./f\n");
}

async fn bad_ranges_and_special_files_are_refused(sandbox: Target) {
    sandbox.sh("echo old >f; mkfifo fifo").await;
    let (read, write) = (in_home(&sandbox, "read", "f"), in_home(&sandbox, "write", "f"));
    for bad in [
        "offset=-1",
        "offset=x",
        "offset=9223372036854775808",
        "truncate_to=-1",
        "mode=888",
        "mkdir=maybe",
    ] {
        let field = bad.split('=').next().unwrap();
        sandbox.send("PUT", &format!("{write}&{bad}"), "new").await.assert_refused(400, field);
    }
    sandbox.get(&format!("{read}&offset=-1")).await.assert_refused(400, "offset");
    sandbox.get(&format!("{read}&length=-1")).await.assert_refused(400, "length");
    sandbox.get("/files/read").await.assert_refused(400, "path");
    sandbox.get("/files/read?path=a%00b").await.assert_refused(400, "NUL");
    sandbox.get(&route("read", &sandbox.home)).await.assert_refused(409, "directory");
    sandbox
        .send("PUT", &format!("{}&mkdir=0", in_home(&sandbox, "write", "no/f")), "")
        .await
        .assert_refused(404, "no/f");

    sandbox.get(&in_home(&sandbox, "read", "fifo")).await.assert_refused(400, "not a regular file");
    for range in ["", "&offset=0"] {
        let write = in_home(&sandbox, "write", "fifo") + range;
        sandbox.send("PUT", &write, "new").await.assert_refused(400, "not a regular file");
    }
    assert_eq!(sandbox.sh("test -p fifo && cat f").await, "old\n");
}

async fn odd_names_are_listed_read_and_deleted(sandbox: Target) {
    let script = r#"mkdir d; cd d; for n in 雪.txt 'a b+c%20#?&' -n "$(printf 'new\nline')" "$(printf 'bad\377')"; do echo hi >"./$n"; done"#;
    sandbox.sh(script).await;
    let by_bytes = in_home(&sandbox, "read", "d/bad") + "%FF";
    assert_eq!(sandbox.get(&by_bytes).await.text(), "hi\n");
    let entries = sandbox.get(&in_home(&sandbox, "list", "d")).await.json()["entries"].take();
    let names: Vec<&Value> =
        entries.as_array().unwrap().iter().map(|entry| &entry["name"]).collect();
    assert_eq!(names, ["-n", "a b+c%20#?&", "bad\u{10FFFF}", "new\nline", "雪.txt"]);
    for path in entries.as_array().unwrap().iter().map(|entry| entry["path"].as_str().unwrap()) {
        assert_eq!(sandbox.get(&route("read", path)).await.text(), "hi\n");
        assert_eq!(sandbox.exec(json!({"cmd": ["cat", path]})).await.stdout, "hi\n");
        sandbox.send("DELETE", &route("delete", path), "").await.json();
    }
    assert_eq!(sandbox.sh("ls -A d").await, "");
}

async fn pages_cover_a_directory_once(sandbox: Target) {
    sandbox.sh("mkdir d; cd d; touch $(seq 100 199)").await;
    let (mut names, mut after) = (Vec::new(), String::new());
    for last in [false, false, false, true] {
        let page = sandbox
            .get(&format!("{}&limit=25{after}", in_home(&sandbox, "list", "d")))
            .await
            .json();
        names.extend(
            page["entries"]
                .as_array()
                .unwrap()
                .iter()
                .map(|e| e["name"].as_str().unwrap().to_owned()),
        );
        assert_eq!((&page["truncated"], page["next"].is_null()), (&json!(!last), last));
        after = format!("&after={}", page["next"].as_str().unwrap_or(""));
    }
    assert_eq!(names, (100..200).map(|n| n.to_string()).collect::<Vec<_>>());

    // What was read ahead for the next page is not used for another directory, nor after a change.
    let first = async |dir: &str, after: &str| {
        let page = sandbox.get(&format!("{}&limit=1{after}", in_home(&sandbox, "list", dir))).await;
        page.json()["entries"][0]["name"].clone()
    };
    sandbox.sh("mkdir e; touch e/100 e/z").await;
    assert_eq!([first("d", "").await, first("e", "&after=100").await], ["100", "z"]);
    sandbox.sh("sleep 0.02; touch d/100a").await;
    assert_eq!(first("d", "&after=100").await, "100a");
}

async fn reads_are_clamped_to_the_file(sandbox: Target) {
    sandbox.sh("printf 0123456789 >f").await;
    let huge = format!("offset={0}&length={0}", i64::MAX);
    for (range, expected) in [
        ("offset=2&length=3", "234"),
        ("offset=8&length=9", "89"),
        ("offset=99", ""),
        ("length=0", ""),
        (&huge, ""),
    ] {
        let reply = sandbox.get(&format!("{}&{range}", in_home(&sandbox, "read", "f"))).await;
        assert_eq!((reply.status, &*reply.text()), (200, expected), "{range}");
    }
}

async fn a_very_deep_tree_is_removed(sandbox: Target) {
    // 30,000 levels, built from the top: Landlock would walk all the way up for each new one.
    let script = "chain=$(printf 'd/%.0s' $(seq 300)); mkdir d
        for i in $(seq 100); do mkdir -p new/$chain && mv d new/$chain && mv new d || exit; done";
    sandbox.sh(script).await;
    sandbox.send("DELETE", &(in_home(&sandbox, "delete", "d") + "&recursive=1"), "").await.json();
    assert_eq!(sandbox.sh("ls").await, "");
}

/// As the stock client uploads: ranges in any order, each with the mode, the last truncating.
#[test]
fn ranged_writes_in_any_order_give_the_file() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let sandbox = runtime.block_on(Target::pooled());
    let uploads = (prop::collection::vec(any::<u8>(), 1..600), 1..200usize).prop_flat_map(
        |(content, size)| {
            let starts: Vec<usize> = (0..content.len()).step_by(size).collect();
            (Just(content), Just(size), Just(starts).prop_shuffle())
        },
    );
    let mut runner =
        TestRunner::new(Config { cases: 64, failure_persistence: None, ..Config::default() });
    let outcome = runner.run(&uploads, |(content, size, starts)| {
        let write = async |start: &usize| {
            let end = content.len().min(start + size);
            let last =
                if end == content.len() { format!("&truncate_to={end}") } else { String::new() };
            let route = format!("/files/write?path=f&mode=444&offset={start}{last}");
            assert_eq!(
                sandbox.send("PUT", &route, content[*start..end].to_vec()).await.json()["size"],
                end - start
            );
        };
        runtime.block_on(async {
            for batch in starts.chunks(4) {
                join_all(batch.iter().map(&write)).await;
            }
            prop_assert_eq!(sandbox.get("/files/read?path=f").await.body.to_vec(), content.clone());
            prop_assert_eq!(sandbox.get("/files/stat?path=f").await.json()["mode"].take(), "444");
            Ok(())
        })
    });
    outcome.unwrap();
}

#[tokio::test]
async fn a_pool_refuses_symlinks_in_any_component() {
    let sandbox = Target::pooled().await;
    sandbox.sh("ln -s /etc/hostname file; ln -s /etc dir; ln -s /etc/new dangling").await;
    for path in ["file", "dangling", "dir/hostname", "dir/new/deeper"] {
        sandbox.get(&route("read", path)).await.assert_refused(400, "symlink");
        for range in ["", "&offset=0"] {
            sandbox
                .send("PUT", &(route("write", path) + range), "x")
                .await
                .assert_refused(400, "symlink");
        }
    }
    for (method, name, path) in [
        ("GET", "list", "dir"),
        ("GET", "stat", "dir/hostname"),
        ("POST", "mkdir", "dir/new"),
        ("DELETE", "delete", "dir/hostname"),
    ] {
        sandbox.send(method, &route(name, path), "").await.assert_refused(400, "symlink");
    }
    assert_eq!(sandbox.get(&route("stat", "dir")).await.json()["type"], "symlink");
    sandbox.send("DELETE", &(route("delete", "dir") + "&recursive=1"), "").await.json();
    sandbox
        .send("DELETE", "/files/delete?path=/&recursive=1", "")
        .await
        .assert_refused(400, "home");
    assert_eq!(sandbox.sh("cat /etc/hostname; test ! -e /etc/new").await, "test\n");
}

#[tokio::test]
async fn a_symlink_swapped_in_during_the_call_is_never_followed() {
    let sandbox = Target::pooled().await;
    sandbox
        .sh("mkdir d; echo mine >d/hostname; ln -s /etc d2; echo mine >f; ln -s /etc/hostname f2")
        .await;
    let exchange = "import ctypes\nswap = ctypes.CDLL(None).renameat2
while True: swap(-100, b'd', -100, b'd2', 2); swap(-100, b'f', -100, b'f2', 2)";
    sandbox.spawn(json!(["python3", "-c", exchange])).await;
    let (mut served, mut refused) = (0, 0);
    while served < 300 || refused < 300 {
        for path in ["d/hostname", "f"] {
            sandbox.send("PUT", &(route("write", path) + "&offset=0"), "mine\n").await;
            let reply = sandbox.get(&route("read", path)).await;
            assert!(reply.status == 400 || reply.text() == "mine\n", "{}", reply.text());
            *(if reply.status == 200 { &mut served } else { &mut refused }) += 1;
        }
    }
    assert_eq!(sandbox.sh("cat /etc/hostname").await, "test\n");
}

#[tokio::test]
async fn pooled_paths_are_rooted_once_and_belong_to_the_sandbox() {
    let sandbox = Target::pooled().await;
    sandbox.send("PUT", &route("write", "../../a/b/f"), "hi").await.json();
    sandbox.send("PUT", &(route("write", "/c/g") + "&offset=1"), "x").await.json();
    let printed = sandbox.sh("cd a/b; pwd").await;
    assert_eq!(sandbox.get(&route("read", &format!("{}/f", printed.trim()))).await.text(), "hi");
    assert_eq!(sandbox.sh("find . ! -uid $(id -u) -o ! -gid $(id -g)").await, "");
}

#[tokio::test]
async fn a_dedicated_sandbox_follows_links_and_reads_proc() {
    let sandbox = Target::dedicated().await;
    sandbox.sh("echo old >f; chown 7:8 f; chmod 750 f; ln -s f link").await;
    sandbox.send("PUT", &route("write", "/work/link"), "new").await.json();
    assert_eq!(sandbox.sh("test -L link && cat f && stat -c ' %u:%g %a' f").await, "new 7:8 750\n");
    assert_eq!(sandbox.get(&route("read", "/work/link")).await.text(), "new");
    assert!(sandbox.get(&route("read", "/proc/meminfo")).await.text().starts_with("MemTotal"));
    sandbox.send("DELETE", "/files/delete?path=/&recursive=1", "").await.assert_refused(400, "`/`");
}
