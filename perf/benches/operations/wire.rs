//! The shipped server, or that of `SBX_BENCH_SERVER`, over HTTP on loopback with one kept-alive connection.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command, Stdio};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Request;
use sbx_io::{Dial, HttpClient, Stream, body};
use sbx_protocol::signing::Signer;
use sbx_protocol::token::Token;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

const TOKEN: &str = "bench";
const PATIENCE: Duration = Duration::from_secs(60);

pub fn signer() -> Signer {
    Signer::derive(&Token::new("hf"), "bench", 0)
}

struct Server {
    process: Child,
    address: SocketAddr,
    http: HttpClient,
    runtime: Runtime,
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

struct Loopback(SocketAddr);

#[async_trait::async_trait]
impl Dial for Loopback {
    async fn dial(&self, _: &str, _: u16) -> io::Result<Stream> {
        let stream = tokio::net::TcpStream::connect(self.0).await?;
        stream.set_nodelay(true)?;
        Ok(Box::new(stream))
    }
}

pub struct Target {
    server: Rc<Server>,
    pub prefix: String,
    token: String,
    /// If set, each request has an idempotency key, numbered from here.
    pub keys: Cell<Option<u64>>,
}

impl Target {
    pub fn launch(host_mode: &str, prefix: &str) -> Self {
        assert!(
            std::process::id() < 1000,
            "run this with `just bench`, which contains the servers"
        );
        let shipped = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/static/sbx-server");
        let program = std::env::var_os("SBX_BENCH_SERVER").unwrap_or(shipped.into());
        std::fs::create_dir_all("/sbx/work").unwrap();
        let mut process = Command::new(program)
            .env_clear()
            .envs([("SBX_BIND", "127.0.0.1"), ("SBX_PORT", "0"), ("PATH", "/usr/bin:/bin")])
            .envs([("SBX_TOKEN", TOKEN), ("SBX_HOST_MODE", host_mode)])
            .env("SBX_VERIFY_KEYS", signer().public().to_string())
            .current_dir("/sbx/work")
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut said = String::new();
        BufReader::new(process.stderr.as_mut().unwrap()).read_line(&mut said).unwrap();
        let address = said.split_whitespace().last().unwrap().parse().expect(&said);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let http = HttpClient::new(Arc::new(Loopback(address)), 1);
        let server = Rc::new(Server { process, address, http, runtime });
        Self { server, prefix: prefix.into(), token: TOKEN.into(), keys: Cell::new(None) }
    }

    pub fn dedicated() -> Self {
        Self::launch("0", "/v1")
    }

    /// A host on which `neighbours` sandboxes run a process each.
    pub fn busy_host(neighbours: usize) -> Self {
        let host = Self::launch("1", "/v1");
        for _ in 0..neighbours {
            host.create().json("POST", "/processes", json!({"cmd": ["sleep", "3600"]}));
        }
        host
    }

    pub fn create(&self) -> Self {
        let new = &self.json("POST", "/sandboxes", json!({}))["sandboxes"][0];
        let [id, token] = ["id", "token"].map(|key| new[key].as_str().unwrap());
        Self {
            server: self.server.clone(),
            prefix: format!("{}/sandboxes/{id}", self.prefix),
            token: token.into(),
            keys: Cell::new(None),
        }
    }

    pub fn with_token(&self, token: &str) -> Self {
        Self {
            server: self.server.clone(),
            prefix: self.prefix.clone(),
            token: token.into(),
            keys: Cell::new(None),
        }
    }

    /// Reads the whole answer, which must be a success, and returns its end.
    pub fn send(&self, method: &str, route: &str, content: impl Into<Bytes>) -> Bytes {
        let request =
            Request::builder().method(method).uri(format!("http://job:8000{}{route}", self.prefix));
        let key = self.keys.replace(self.keys.get().map(|key| key + 1));
        let request =
            key.into_iter().fold(request, |request, key| request.header("idempotency-key", key));
        let request =
            request.header("x-sandbox-token", &self.token).body(body::full(content)).unwrap();
        self.server.runtime.block_on(async {
            let (head, mut answer) = self.server.http.send(request).await.unwrap().into_parts();
            let mut last = Bytes::new();
            while let Some(piece) = body::next(&mut answer, PATIENCE).await.unwrap() {
                // The last event may be split.
                last = if piece.len() < 256 {
                    [&last[last.len().saturating_sub(256)..], &piece].concat().into()
                } else {
                    piece
                };
            }
            assert!(head.status.is_success(), "{method} {route}: {last:?}");
            last
        })
    }

    pub fn json(&self, method: &str, route: &str, content: Value) -> Value {
        serde_json::from_slice(&self.send(method, route, content.to_string())).unwrap()
    }

    /// Runs a command, which must exit with 0.
    pub fn exec(&self, request: impl Into<Bytes>) {
        let exit = self.send("POST", "/exec", request);
        assert!(String::from_utf8_lossy(&exit).contains(r#""exit_code":0"#), "{exit:?}");
    }

    /// Like [`Self::exec`] for a command without output, but with the request built once and no
    /// HTTP library, whose own time would count against the server.
    pub fn repeated_exec(&self, body: &str) -> impl FnMut() {
        let Self { server, prefix, token, .. } = self;
        let head = format!("POST {prefix}/exec HTTP/1.1\r\nhost: job\r\nx-sandbox-token: {token}");
        let request = format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        let mut stream = TcpStream::connect(server.address).unwrap();
        let mut answer = [0; 4096];
        move || {
            stream.write_all(request.as_bytes()).unwrap();
            let mut len = 0;
            while !answer[..len].ends_with(b"\r\n0\r\n\r\n") {
                let read = stream.read(&mut answer[len..]).unwrap();
                assert!(read > 0);
                len += read;
            }
            assert!(String::from_utf8_lossy(&answer[..len]).contains(r#""exit_code":0"#));
        }
    }

    pub fn sh(&self, script: &str) {
        self.exec(json!({"cmd": script}).to_string());
    }
}
