//! `sbx forward`.

use crate::support::cli::{THROUGH_CUTS, assert_in_both_modes};

/// Port 8080 serves the directory, and 9000 answers with what it was sent, once that has ended.
const SERVICES: &str = r#"sbx spawn -q $id -w $dir -- python3 -c '
import http.server, os, socket, socketserver as s, threading
class Echo(s.StreamRequestHandler):
    def handle(self): self.wfile.write(self.rfile.read())
class Web(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_): print(self.headers["Host"].split(":")[0], self.headers["Authorization"], self.headers["X-Sandbox-Token"], flush=True)
sockets = os.environ.get("SBX_PROXY_DIR")
s.TCPServer.request_queue_size = 128
for port, handler in [(8080, Web), (9000, Echo)]:
    server = s.ThreadingUnixStreamServer(f"{sockets}/{port}.sock", handler) if sockets else s.ThreadingTCPServer(("127.0.0.1", port), handler)
    threading.Thread(target=server.serve_forever).start()
open("index.html", "w").write("page\n"); threading.Event().wait()' >service
    await "run 'test -s index.html'"
    forward() { sbx forward -q $id $1 -l 0 >port-$1 2>said & await "[ -s port-$1 ]"; port=$(cat port-$1); }
    echoed() { python3 -c 'import socket, sys
peer = socket.create_connection(("127.0.0.1", int(sys.argv[1]))); peer.sendall(sys.stdin.buffer.read()); peer.shutdown(socket.SHUT_WR)
sys.stdout.buffer.write(peer.makefile("rb").read())' $port; }"#;

#[test]
fn a_browser_reaches_the_port_on_loopback_and_the_sandbox_sees_no_token() {
    let script = format!(
        r#"{SERVICES}
        forward 8080; web=$!; curl -s -H 'Authorization: own' localhost:$port/; sbx logs $id $(cat service)
        curl -s -Z "127.0.0.1:$port/?[1-60]" 2>/dev/null | grep -c page
        ss -Hltn "sport = :$port" | grep -o ' 127.0.0.1:'; sbx process ls -q $id | wc -l
        sbx forward $id 8080 -l $port 2>&1 | grep -c 'in use' || true
        kill $web; forward 7; curl -s localhost:$port || await 'grep -q "port 7 did not answer" said'
        sbx kill -q $id >/dev/null; curl -s localhost:$port || wait $! || echo $?"#
    );
    assert_in_both_modes(&script, "page\nlocalhost own None\n60\n 127.0.0.1:\n1\n1\n1");
}

#[test]
fn any_bytes_pass_with_a_half_close_and_through_cuts() {
    let script = format!(
        r#"{SERVICES}
        head -c 12M /dev/urandom >in; most=300000; {THROUGH_CUTS}
        forward 9000; echoed <in | cmp - in; kill $!; [ $(cuts) -gt 50 ] && echo cut"#
    );
    assert_in_both_modes(&script, "cut");
}
