//! Ordinary tools in a pooled sandbox.

use crate::support::cli::User;

/// What `script` prints in a pooled sandbox. `setup` comes first, on a machine with an empty `/opt`.
fn in_a_pool_after(setup: &str, flags: &str, script: &str) -> String {
    let user = User::root();
    std::fs::write(user.path("script"), script).unwrap();
    let whole = format!(
        "mount -t tmpfs -o mode=755 none /opt; {setup}
        sbx run --pool $(sbx pool create -q) {flags} -- bash -euo pipefail -c \"$(cat script)\"; sbx local stop >/dev/null"
    );
    std::fs::write(user.path("whole"), whole).unwrap();
    user.sh("unshare --mount bash -euo pipefail whole")
}

fn in_a_pool(script: &str) -> String {
    in_a_pool_after("true", "", script)
}

#[test]
fn multiprocessing_works_while_dev_shm_stays_denied() {
    let script = r#"python3 -c 'import multiprocessing as m; print(m.Pool(2).map(abs,[-1,-2]))'
cat >shared.py <<'END'
import concurrent.futures, multiprocessing as m, multiprocessing.shared_memory as shared
def work(count, name):
    for _ in range(1000):
        with count.get_lock(): count.value += 1
    block = shared.SharedMemory(name); block.buf[0] = 7
if __name__ == "__main__":
    for method in ["fork", "spawn", "forkserver"]:
        context = m.get_context(method)
        count, block = context.Value("i"), shared.SharedMemory(create=True, size=10)
        workers = [context.Process(target=work, args=(count, block.name)) for _ in range(3)]
        [worker.start() for worker in workers], [worker.join() for worker in workers]
        print(count.value, block.buf[0], *concurrent.futures.ProcessPoolExecutor(2, context).map(abs, [-3]))
        block.unlink()
END
python3 shared.py; ls -A .sbx/shm; touch /dev/shm/x 2>&1 | grep -o 'Permission denied' || true"#;
    assert_eq!(in_a_pool(script), "[1, 2]\n3000 7 3\n3000 7 3\n3000 7 3\nPermission denied");
}

#[test]
fn the_sandbox_has_an_account_and_the_others_stay() {
    let script = r#"[ "$(whoami) $(id -gn) $(id -u $USER)" = "$USER $USER $(id -u)" ]
        HOME=/other python3 -c 'import grp, os, pwd; print(pwd.getpwuid(os.getuid()).pw_dir == os.getcwd(), pwd.getpwuid(0).pw_name, grp.getgrnam("root").gr_gid)'
        node -p 'os.userInfo().homedir == process.cwd()'; id nobody; id unknown 2>&1 || grep -c sbx /etc/passwd || true"#;
    let expected = "True root 0\ntrue\nuid=65534(nobody) gid=65534(nogroup) groups=65534(nogroup)\nid: 'unknown': no such user\n0";
    assert_eq!(in_a_pool(script), expected);
}

#[test]
fn static_musl_and_sanitized_programs_run() {
    let script = r#"cat >a.c <<'END'
#include <errno.h>
#include <fcntl.h>
#include <pwd.h>
#include <semaphore.h>
#include <stdio.h>
#include <unistd.h>
const char *__asan_default_options(void) { return "detect_leaks=0"; }
int main(void) {
    sem_t *made = sem_open("/s", O_CREAT | O_EXCL, 0600, 2);
    int value = -1, is_exclusive = sem_open("/s", O_CREAT | O_EXCL, 0600, 2) == SEM_FAILED && errno == EEXIST;
    if (made != SEM_FAILED) sem_wait(made), sem_getvalue(sem_open("/s", 0), &value), sem_close(made), sem_unlink("/s");
    printf("%d %d %d ", value, is_exclusive, getpwuid(getuid()) != NULL);
    puts(getpwuid(0)->pw_name);
}
END
        for build in gcc musl-gcc 'gcc -fsanitize=address,undefined' 'gcc -fsanitize=address -static-libasan' 'musl-gcc -static'; do
            $build a.c; setarch -R ./a.out 2>&1
        done"#;
    // The sanitizer reserves terabytes. The quota still bounds what is used.
    assert_eq!(
        in_a_pool_after("ulimit -S -d unlimited", "", script),
        "1 1 1 root\n".repeat(4) + "-1 0 0 root"
    );
}

#[test]
fn runtimes_that_reserve_much_address_space_run() {
    let script = "java -version 2>&1 | grep -c 'Runtime Environment'; node -p 'new WebAssembly.Memory({initial:1}).buffer.byteLength'";
    assert_eq!(in_a_pool_after("true", "--max-mem-mb 256", script), "1\n65536");
}

#[test]
fn terminals_work_and_a_neighbours_stays_closed() {
    let script = r#"python3 -c 'import os; master, slave = os.openpty(); os.write(os.open(os.ttyname(slave), os.O_RDWR), b"hi"); print(os.read(master, 9))'
        tmux new -d true; tmux -L other new -d 'whoami >who; tmux wait -S done; sleep 60'; tmux -L other wait done; [ $(cat who) = $USER ]
        [ -c /dev/pts/0 ]; { : </dev/pts/0; : >/dev/pts/0; } 2>&1 | grep -c 'Permission denied' || true"#;
    let user = User::root();
    std::fs::write(user.path("script"), script).unwrap();
    let neighbour = r#"pool=$(sbx pool create -q); id=$(sbx create -q --pool $pool)
        sbx exec $id -- tmux new -d 'sleep 300'; sbx run --pool $pool -- bash -uo pipefail -c "$(cat script)""#;
    assert_eq!(user.sh(neighbour), "b'hi'\n2");
}

#[test]
fn two_commands_talk_over_an_abstract_socket() {
    let script = r#"id=$(sbx create -q --pool $(sbx pool create -q))
        sbx spawn -q $id -- python3 -c 'import socket; s = socket.socket(1); s.bind("\0own"); s.listen(); open("up", "w"); s.accept()[0].send(b"hi")' >/dev/null
        sbx exec $id --timeout 30 -- sh -c 'until [ -e up ]; do sleep 0.02; done'
        sbx exec $id -- python3 -c 'import socket; s = socket.socket(1); s.connect("\0own"); print(s.recv(9))'"#;
    assert_eq!(User::root().sh(script), "b'hi'");
}

#[test]
fn a_resolver_file_in_run_is_readable_and_the_rest_of_run_is_not() {
    let script = r#"sbx run -- bash -eu -c '
        mkdir /run/resolve; echo nameserver 192.0.2.9 >/run/resolve/conf; echo secret >/run/resolve/other; ln -sf /run/resolve/conf /etc/resolv.conf
        before=$(find /etc -type f -printf "%p %s %T@\n" | cksum); cat >/sbx-copy; chmod +x /sbx-copy
        (unset JOB_ID; SBX_TOKEN=t SBX_HOST_MODE=1 SBX_PORT=9000 exec -a sbx-server /sbx-copy 2>log) & until [ -s log ]; do sleep 0.02; done
        read -r id token < <(curl -s -H "x-sandbox-token: t" -d "" localhost:9000/v1/sandboxes | python3 -c "import json; s = json.loads(input())[\"sandboxes\"][0]; print(s[\"id\"], s[\"token\"])")
        curl -s -H "x-sandbox-token: $token" localhost:9000/v1/sandboxes/$id/exec \
            -d "{\"cmd\": \"cat /etc/resolv.conf /run/resolve/other 2>&1; ls /run 2>&1; whoami\"}" | grep -oE "nameserver [0-9.]+|secret|Permission denied|sbx-$id" | sed s/$id//
        [ "$(find /etc -type f -printf "%p %s %T@\n" | cksum)" = "$before" ]' <bin/sbx"#;
    assert_eq!(
        User::root().sh(script),
        "nameserver 192.0.2.9\nPermission denied\nPermission denied\nsbx-"
    );
}

#[test]
fn child_processes_need_no_network() {
    let script = r#"python3 -c '
import asyncio
async def main(): print((await (await asyncio.create_subprocess_exec("echo", "a", stdout=-1)).communicate())[0])
asyncio.run(main())'
        echo 'process.send("c"); process.disconnect()' >child.js
        node -e 'console.log(child_process.execSync("echo b") + ""); child_process.fork("child.js", {execArgv: []}).on("message", m => console.log(m))'"#;
    assert_eq!(in_a_pool_after("true", "--network none", script), "b'a\\n'\nb\n\nc");
}

#[test]
fn package_managers_install_a_local_package() {
    let cargo = std::path::Path::new(env!("CARGO")).ancestors().nth(2).unwrap().display();
    let uv = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/tools/bin/uv");
    let setup = format!(
        "mkdir /opt/bin /opt/rust; install {uv} /opt/bin; cp -r {cargo}/bin /opt/rust; mkdir /opt/rust/lib; cp -r {cargo}/lib/{{*.so*,rustlib}} /opt/rust/lib"
    );
    let script = r#"PATH=/opt/bin:/opt/rust/bin:$PATH
        mkdir a b; echo 1 >a/f; python3 -c 'import os; os.rename("a/f", "b/f")'; ln b/f a/g; cat a/g

        mkdir py; printf '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n' >py/pyproject.toml
        cat >py/backend.py <<'END'
import zipfile
def build_wheel(directory, *_, **__):
    with zipfile.ZipFile(f"{directory}/hi-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("hi.py", "import sys; print(sys.prefix.split('/')[-1])")
        wheel.writestr("hi-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: hi\nVersion: 1\n")
        wheel.writestr("hi-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("hi-1.dist-info/RECORD", "hi.py,,\n")
    return "hi-1-py3-none-any.whl"
END
        python3 -m venv pip; pip/bin/pip install -q --no-index ./py; pip/bin/python -m hi
        uv venv -q uv; uv pip install -q --offline --python uv/bin/python ./py; uv/bin/python -m hi

        mkdir js app; echo '{"name": "hi", "version": "1.0.0"}' >js/package.json; echo 'console.log("npm")' >js/index.js
        (cd app; npm pack -s ../js >/dev/null; npm install -s --offline --no-audit ./hi-1.0.0.tgz; node -e 'require("hi")')

        cargo new -q --vcs none rs; cargo install -q --offline --debug --path rs; .cargo/bin/rs"#;
    assert_eq!(in_a_pool_after(&setup, "", script), "1\npip\nuv\nnpm\nHello, world!");
}
