//! Moving and forking pooled sandboxes.

use crate::support::cli::{User, in_a_pool_of};

#[test]
fn a_moved_sandbox_is_the_same_and_what_named_its_old_place_is_refused() {
    let script = r#"id=$(sbx create -q --pool $pool -e A=b -l team=x --max-procs 9 --network none --key k); dir=.
        run 'echo kept >f; ln -s $PWD/f link; chmod 640 f'; state='cat link; echo $A $PWD $(ulimit -u); stat -c %a f; (: <>/dev/udp/127.0.0.1/53) 2>&1 | grep -c denied || true'
        before=$(run "$state"); sbx spawn -q $id -- sleep 300 >/dev/null; sbx move $id 2>&1 | grep -o 'processes cannot move' || true; run true
        grant read; curl -sN -H @read $url/exec -d '{"cmd":["watch","."],"builtin":true}' >stream & await 'grep -q stdout stream'

        new=$(sbx move --json --kill $id | field '["host"]'); [ $new != ${id%.*} ]
        [ "$(run "$state")" = "$before" ]; run 'cat f'; sbx ls -q -l team=x | grep -cx $id; [ $(sbx create -q --pool $pool --key k) = $id ]
        wait $! || true; grep -c '"exit_code":0' stream || true; try read /files/read?path=f; try read /processes/p-4/output?resume=1
        mv read old; grant read; { head -1 read; tail -1 old; } >carried; try carried /files/read?path=f; try read /files/read?path=f

        sbx move -q $id --to ${id%.*} >/dev/null; run 'cat f'; sbx move $id --to 0123 2>&1 | grep -o 'no running host' || true"#;
    let expected = "processes cannot move\nkept\n1\n0\n409 refresh-route\n409 refresh-route\n409 refresh-route\n200\nkept\nno running host";
    assert_eq!(in_a_pool_of(3, script), expected);
}

#[test]
fn a_drained_host_ends_and_its_ids_still_resolve() {
    let script = r#"for n in 1 2; do other=$(sbx create -q --pool $pool); sbx exec $other -- sh -c "echo $n >f"; echo $other; done >others
        sbx spawn -q $id -- sleep 300 >/dev/null; sbx pause -q $other >/dev/null
        sbx pool drain -q ${id%.*} 2>said | sort | cmp - <(sort others) || [ ${PIPESTATUS[2]} = 0 ]; grep -c "$id stays" said
        sbx pool drain -qk ${id%.*} | grep -cx $id; await '[ $(sbx pool ls --json | field "[0][\"hosts\"]") = 1 ]'
        sbx ls | grep -c 'true$'; sbx resume -q $other >/dev/null; rm -rf .cache
        for other in $(cat others); do sbx exec $other -- cat f; done; sbx kill -q $id $(cat others) | wc -l; sbx ls -q"#;
    assert_eq!(in_a_pool_of(4, script), "1\n1\n1\n1\n2\n3");
}

#[test]
fn a_move_that_fails_or_is_killed_loses_nothing() {
    let script = r#"run 'echo kept >f; echo x >sealed; chmod 0 sealed'; sbx move $id 2>&1 | grep -o 'sealed: Permission denied' || true
        run 'rm sealed; head -c 400M /dev/zero >big'; grant manage
        sbx move $id & await 'grant write; [ "$(try write /files/write?path=g -XPUT)" = "423 moving" ]'; kill -9 $!
        sbx move --abort $id; run 'cat f; stat -c %s big'; try manage /stats; sbx ls -q | wc -l; sbx move --abort $id"#;
    let expected = "sealed: Permission denied\nSettled its move\nkept\n419430400\n409 refresh-route\n1\nIt was not being moved";
    assert_eq!(in_a_pool_of(2, script), expected);
}

#[test]
fn forks_have_the_files_of_one_moment_on_any_host() {
    let script = r#"id=$(sbx create -q --pool $pool -e A=b --max-disk-mb 99); dir=.
        run 'mkdir d; head -c 3M /dev/urandom >d/between'
        # Whenever it is stopped, `z` is at most one behind `a`.
        sbx spawn -q $id -- python3 -c 'import itertools, os
files = [os.open(name, os.O_WRONLY | os.O_CREAT) for name in ["a", "d/z"]]
for n in itertools.count(): [os.pwrite(file, b"%20d" % n, 0) for file in files]' >/dev/null
        await 'run "test -s d/z"'; sbx fork $id -n 5 >forks; cut -d. -f1 forks | sort -u | wc -l
        for fork in $(cat forks); do sbx exec $fork -- sh -c 'echo $(($(cat a) - $(cat d/z) <= 1 && $(cat a) >= $(cat d/z))) $A $(find . ! -uid $(id -u) | wc -l) $(cat a d/between | cksum)'; done | sort -u | cut -d" " -f-3
        sbx stats --json $(tail -1 forks) | field '["quota"]["max_disk_mb"]'
        before=$(run 'cat a'); await '[ "$(run "cat a")" != "$before" ]'"#;
    assert_eq!(in_a_pool_of(4, script), "2\n1 b 0\n99");
}

#[test]
fn a_dedicated_sandbox_says_that_it_cannot() {
    let user = User::root();
    let id = user.sh("sbx create -q");
    for command in [format!("move {id}"), format!("fork {id}"), format!("snapshot {id} file")] {
        user.assert_fails(&format!("sbx {command}"), 1, "needs a pooled sandbox");
    }
}
