//! Capabilities that are handed to someone else.

use crate::support::cli::assert_in_both_modes;

#[test]
fn each_opens_one_kind_of_access_and_its_bearer_only_the_proxy() {
    let script = r#"run 'echo hi >f'
        for access in manage exec read write http-80 tcp-80 http-81; do
            grant $access; echo $access: $({
                try $access /stats; try $access /exec -d '{"cmd":"true"}'; try $access /files/read?path=$dir/f; try $access /files/write?path=$dir/g -XPUT
                try $access /proxy/80/; try $access /exec -d '{"cmd":["connect","80"],"builtin":true}'
                try $access /exec -d "{\"cmd\":[\"pack\",\"$dir\"],\"builtin\":true}"
            } | sed 's/403 deny/-/')
        done
        p=$(sbx spawn -q $id -- sleep 300); try read /processes/$p/output; try read /processes/$p -XDELETE; try exec /processes/$p/output
        own=$url; url=${own%%/v1*}; try manage /v1/keys -XPUT; try manage /v1/sandboxes | sed 's/^40[34].*/no list/'
        url=$(field '["endpoint"]' <.local/state/sbx/backend.json); try manage /api/jobs/local; try manage /local/stop -d ''
        mv read old; id=$(sbx create -q); grant read; try old /files/list?path=/"#;
    let expected = "manage: 200 - - - - - -
exec: - 200 - - - - -
read: - - 200 - - - 200
write: - - - 200 - - -
http-80: - - - - 502 - -
tcp-80: - - - - - 409 -
http-81: - - - - - - -
403 deny\n403 deny\n200\n403\nno list\n401\n401\n401";
    assert_in_both_modes(script, expected);
}

#[test]
fn a_rotation_keeps_them_and_a_revocation_or_a_new_supervisor_does_not() {
    let script = r#"grant manage; sbx rotate -q $id; try manage /stats; sbx rotate -q --revoke $id; try manage /stats
        grant manage; try manage /stats
        sbx exec $id -- bash -c '[ $(id -u) = 0 ] && kill -9 $PPID || for i in $(seq 300); do sleep 300 & done; sleep 300' >/dev/null 2>&1 || true
        run 'echo ran'; try manage /stats"#;
    assert_in_both_modes(script, "1\n200\n2\n403 deny\n200\nran\n409 refresh-route");
}

#[test]
fn a_slow_request_does_not_reach_a_command_that_starts_meanwhile() {
    let script = r#"grant read; next=$(sbx spawn -q $id -- true); next=p-$((${next#p-} + 1))
        { await '[ -s out ]'; echo intruder; } | curl -sv -H @read -H Expect: -XPOST -T- "$url/processes/$next/stdin" >/dev/null 2>trace & early=$!
        await 'grep -q "^> POST" trace'; sleep 0.3
        { await '[ -e sent ]'; echo owner; } | sbx exec $id -- sh -c 'echo ready; cat' >out & owner=$!
        wait $early || true; touch sent; wait $owner; cat out"#;
    assert_in_both_modes(script, "ready\nowner");
}
