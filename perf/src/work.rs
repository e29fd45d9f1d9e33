//! Work that more than one bench gives a server.

use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::{Target, time};

pub const TRUE: &str = r#"{"cmd":["/bin/true"]}"#;
pub const MIB: usize = 1 << 20;
/// Files of 64 MiB, and what makes them: one with a line break in every 8 bytes, and one with
/// quotes, tabs and accents.
pub const TEXTS: [(&str, &str); 2] = [
    ("numbers", "seq 10000000 | head -c 64M >numbers; sync numbers"),
    (
        "source",
        r#"yes "$(printf '\tif (name == "caf\303\251") { return path.join(root, name); } // as is')" |
            head -c 64M >source; sync source"#,
    ),
];
pub const MAKE_300_FILES: &str = "mkdir d; cd d; touch $(seq -f file-%g.txt 300)";

/// Answers one request a connection, as cheaply as Python can.
const WEB_SERVER: &str = r#"
import os, socket, sys
directory, port = os.environ.get("SBX_PROXY_DIR"), int(sys.argv[1])
server = socket.socket(socket.AF_UNIX if directory else socket.AF_INET)
server.bind(f"{directory}/{port}.sock" if directory else ("127.0.0.1", port))
server.listen()
open("serving", "w")
while True:
    with server.accept()[0] as caller:
        caller.recv(65536)
        caller.send(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok")
"#;

/// Dedicated sandboxes share this network, so each has its own.
pub fn web_port(sandbox: &Target) -> u16 {
    sandbox.server.port + 10_000
}

/// Returns its port.
pub fn serve_web(sandbox: &Target) -> u16 {
    let port = web_port(sandbox);
    sandbox.spawn(json!({"cmd": ["python3", "-c", WEB_SERVER, port.to_string()]}));
    sandbox.sh("until [ -e serving ]; do sleep 0.01; done");
    port
}

/// `Command` is `posix_spawn` here. Cargo's `LD_LIBRARY_PATH` would slow the floor down.
pub fn bare_spawn() {
    assert!(Command::new("/bin/true").env_clear().status().unwrap().success());
}

pub fn lifecycle(host: &Target) {
    let sandbox = host.create();
    sandbox.exec(TRUE);
    sandbox.delete();
}

/// Shares `count` pieces of work among 8 threads, each of which passes its number.
pub fn sustained(count: usize, work: impl Fn(usize) + Sync) -> Duration {
    let share = &|thread| (0..count / 8).for_each(|_| work(thread));
    time(|| {
        std::thread::scope(|threads| (0..8).for_each(|n| drop(threads.spawn(move || share(n)))));
    })
}

/// On 8 connections, until the server has also done what it put off.
pub fn lifecycles(host: &Target, count: usize) -> Duration {
    let (began, hosts) = (Instant::now(), [host; 8].map(Target::on_a_new_connection));
    sustained(count, |thread| lifecycle(&hosts[thread]));
    host.server.settle() - began
}

pub fn create_and_first_exec(host: &Target) -> Duration {
    let (began, sandbox) = (Instant::now(), host.create());
    sandbox.exec(TRUE);
    (began.elapsed(), sandbox.delete()).0
}

/// It has run a command.
pub fn delete_idle(host: &Target) -> Duration {
    let sandbox = host.create();
    sandbox.exec(TRUE);
    time(|| sandbox.delete())
}

pub fn delete_busy(host: &Target) -> Duration {
    let sandbox = host.create_busy();
    time(|| sandbox.delete())
}
