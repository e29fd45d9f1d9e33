//! Ordinary programs, a real route and real DNS, behind the broker.

use crate::support::cli::{NOBODY, User, online};

const PLACES: &str = r#"pool=$(sbx pool create -q); places=("" "--pool $pool")"#;

#[test]
fn blocking_and_polling_clients_reach_the_outside_by_name() {
    let script = r#"for where in "--pool $pool" "--pool $pool --network example.test:8080" "--network example.test"; do
            id=$(sbx create -q $where)
            sbx exec $id -- curl -sS example.test:8080
            sbx exec $id -- python3 -c 'import urllib.request as u; print(u.urlopen("http://example.test:8080", timeout=9).read().decode(), end="")'
            sbx exec $id -- python3 -c 'import asyncio
async def get():
    reader, writer = await asyncio.open_connection("example.test", 8080)
    writer.write(b"GET / HTTP/1.0\r\n\r\n")
    return (await reader.read()).split()[-1].decode()
async def many(): print(*set(await asyncio.gather(*(get() for _ in range(5)))))
asyncio.run(many())'
            sbx exec $id -- node -e 'fetch("http://example.test:8080").then(r => r.text()).then(t => process.stdout.write(t))'
            sbx exec $id -- bash -c 'exec 7<>/dev/tcp/example.test/8080; sleep 0.1; printf "GET / HTTP/1.0\r\n\r\n" >&7; tail -1 <&7'
        done | uniq -c"#;
    assert_eq!(online(&format!("{PLACES}; {script}")), "15 outside");
}

#[test]
fn a_rollout_installs_and_then_goes_offline() {
    let script = r#"try() { sbx exec $id -- curl -s $1 || echo "failed with $?"; }
        for where in "${places[@]}"; do
            id=$(sbx create -q $where --network example.test:8080)
            try example.test:8080; try example.test:8081; try other.test:8080
            sbx network $id example.test 2>&1 || true
            sbx network -q $id none >/dev/null
            try example.test:8080
        done"#;
    let each = "outside\nfailed with 7\nfailed with 6\n\
        sbx: network: a policy can be narrowed, but not widened\nfailed with 7";
    assert_eq!(online(&format!("{PLACES}; {script}")), format!("{each}\n{each}"));
}

#[test]
fn only_a_pooled_sandbox_can_be_narrowed_without_having_had_a_policy() {
    let script = r#"for where in "${places[@]}"; do
            id=$(sbx create -q $where)
            sbx network -q $id 192.0.2.1:8080 2>&1 >/dev/null || continue
            sbx exec $id -- curl -s 192.0.2.1:8080 example.test:8080 || echo $?
        done"#;
    let said = "sbx: network: a dedicated sandbox can be narrowed only if it was created with a policy\noutside\n6";
    assert_eq!(online(&format!("{PLACES}; {script}")), said);
}

#[test]
fn a_neighbour_is_not_reached_by_the_jobs_own_address() {
    let script = r#"serve='import socket, time; s = socket.socket(); s.listen(); print(s.getsockname()[1], flush=True); time.sleep(60)'
        try='import socket, sys; print(*(socket.socket().connect_ex(("192.0.2.2", int(port))) for port in sys.argv[1:]))'
        for where in "${places[@]}"; do
            first=$(sbx create -q $where); second=$([ -z "$where" ] && echo $first || sbx create -q $where)
            read port < <(sbx exec -n $first -- python3 -c "$serve" 2>/dev/null)
            sbx exec $second -- python3 -c "$try" $port 49983
        done"#;
    assert_eq!(online(&format!("{PLACES}; {script}")), "0 0\n13 13");
}

#[test]
fn child_processes_and_unix_sockets_work_without_a_network() {
    let script = r#"for where in "${places[@]}"; do
            sbx run $where --network none -- python3 -c 'import asyncio
async def main(): await (await asyncio.create_subprocess_exec("echo", "python")).wait()
asyncio.run(main())'
            sbx run $where --network none -- node -e 'process.stdout.write(require("child_process").execSync("echo node"))'
        done"#;
    assert_eq!(online(&format!("{PLACES}; {script}")), "python\nnode\npython\nnode");
}

#[test]
fn the_broker_lets_go_of_what_is_closed() {
    let script = r#"open() { ls /proc/$(pgrep -x sbx-server)/fd | wc -l; }
        id=$(sbx create -q --pool $pool); before=$(open)
        sbx exec $id -- python3 -c 'import socket
for _ in range(20000): socket.socket().close()
for _ in range(200): socket.create_connection(("192.0.2.1", 8080)).close()
kept = [socket.socket() for _ in range(1000)]'
        for _ in $(seq 300); do [ $(open) -lt $((before + 10)) ] && echo flat && break; sleep 0.05; done"#;
    assert_eq!(online(&format!("{PLACES}; {script}")), "flat");
}

#[test]
fn a_connect_that_hangs_holds_up_nobody_and_ends_with_its_caller() {
    // A listener whose queue is full answers no more.
    let script = r#"threads() { ls /proc/$(pgrep -x sbx-server)/task | wc -l; }
        id=$(sbx create -q --pool $pool); before=$(threads)
        nsenter --target $(pgrep -x sbx-server) --net python3 -c 'import socket, time
s = socket.socket(); s.bind(("127.0.0.1", 7000)); s.listen(0); c = socket.create_connection(s.getsockname()); open("full", "w"); time.sleep(60)' &
        until [ -e full ]; do sleep 0.02; done
        sbx spawn -q $id -- bash -c 'for _ in {1..50}; do : </dev/tcp/127.0.0.1/7000 & done; wait' >/dev/null
        await() { for _ in $(seq 300); do [ $(threads) $1 $((before + $2)) ] && return; sleep 0.05; done; echo "never $1"; }
        await -ge 50
        sbx run --pool $pool -- curl -sS 192.0.2.1:8080
        sbx kill -q $id >/dev/null; await -lt 10"#;
    assert_eq!(online(&format!("{PLACES}; {script}")), "outside");
}

#[test]
fn an_ordinary_user_can_have_a_policy() {
    let connect =
        "python3 -c 'import socket; print(socket.socket().connect_ex((\"127.0.0.1\", 80)))'";
    let script =
        format!("for policy in none localhost:80; do sbx run --network $policy -- {connect}; done");
    assert_eq!(User::new(NOBODY).sh(&script), "13\n111");
}

#[test]
fn a_connect_that_a_signal_restarts_looks_like_the_first() {
    let script = r#"sbx run --pool $pool -- python3 -c 'import errno, random, signal, socket
signal.signal(signal.SIGALRM, lambda *_: None); signal.siginterrupt(signal.SIGALRM, False)
seen = set()
for _ in range(3000):
    with socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as s:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 6e-4))
        seen.add(errno.errorcode[s.connect_ex(("192.0.2.77", 80))])
signal.setitimer(signal.ITIMER_REAL, 0)
print(*seen - {"EHOSTUNREACH"})'"#;
    assert_eq!(online(&format!("{PLACES}; {script}")), "EINPROGRESS");
}
