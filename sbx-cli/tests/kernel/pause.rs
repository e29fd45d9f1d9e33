//! Pausing and resuming.

use crate::support::cli::{assert_in_both_modes, in_a_pool_of};

#[test]
fn every_process_stands_still_and_goes_on_with_its_memory() {
    let script = r#"count='n=0; while :; do echo $((n += 1)) >>$0; sleep 0.01; done'
        sbx spawn -q $id -w $dir -- sh -c 'setsid sh -c "$0" orphan & exit' "$count" >/dev/null
        p=$(sbx spawn -q $id -w $dir -- sh -c "$count" own); stopped=$(sbx spawn -q $id -- sleep 300); sbx process kill -qs STOP $id $stopped >/dev/null
        lines() { for file in own orphan; do sbx cp $id:$dir/$file - | wc -l; done | xargs; }
        await 'run "test -s own -a -s orphan"'; grant exec
        curl -sN -H @exec $url/processes/$p/output?follow=1 -D opened >/dev/null & await '[ -s opened ]'

        sbx pause --json $id | field '["generation"]'; before=$(lines); sleep 0.5; [ "$(lines)" = "$before" ]
        run true 2>&1 || echo $?; try exec /processes
        sbx resume --json $id | field '["generation"]'; wait $! || echo cut; try exec /processes
        for file in 1 2; do await '[ $(lines | cut -d" " -f$file) -gt $(cut -d" " -f$file <<<$before) ]'; done
        run 'for file in own orphan; do head -n-1 $file | awk "NR != \$1"; done; ps -o stat= -p $(pgrep -fx "sleep 300") | cut -c1'"#;
    assert_in_both_modes(
        script,
        "1\nsbx: the sandbox is paused; resume it first\n125\n200\n2\ncut\n409 refresh-route\nT",
    );
}

#[test]
fn a_paused_sandbox_does_not_idle_out_but_has_its_lifetime() {
    let script = r#"for kind in '' "--pool $pool"; do sbx pause -q $(sbx create -q $kind --idle-timeout 3); done >paused
        sbx pause -q $(sbx create -q --pool $pool --max-lifetime 4) >mortal
        await '! grep -qf mortal <<<"$(sbx ls -q)"'; sleep 1; sbx ls -q | grep -cf paused; sbx ls | grep -c 'true$'
        xargs -n1 sbx resume -q <paused >/dev/null; await '! grep -qf paused <<<"$(sbx ls -q)"'"#;
    assert_eq!(in_a_pool_of(4, script), "2\n1");
}

#[test]
fn a_process_that_keeps_changing_its_pid_is_frozen_too() {
    let script = r#"sbx spawn -q $id -- python3 -c 'import os
log = os.open("log", os.O_WRONLY | os.O_CREAT)
while os.fork() == 0: os.write(log, b"x"); os.sched_yield(); __import__("time").sleep(0.0005)
os._exit(0)' >/dev/null
        size() { sbx cp $id:log - | wc -c; }
        await 'run "test -s log"'
        for _ in 1 2 3; do
            sbx pause -q $id >/dev/null; before=$(size); sleep 0.2; [ $(size) = $before ]
            sbx resume -q $id >/dev/null; await '[ $(size) -gt $before ]'
        done; echo held"#;
    assert_eq!(in_a_pool_of(2, script), "held");
}
