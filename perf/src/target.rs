//! A server or one of its sandboxes, over one kept-alive connection on loopback.

use std::path::Path;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::server::TOKEN;
use crate::{Connection, Mode, Server};

#[derive(Clone)]
pub struct Target {
    pub server: Arc<Server>,
    connection: Arc<Mutex<Connection>>,
    prefix: String,
    token: String,
}

impl Target {
    pub fn launch(program: &Path, mode: Mode) -> Self {
        let server = Arc::new(Server::launch(program, mode));
        let connection = Arc::new(Connection::to(server.port).unwrap().into());
        Self { server, connection, prefix: "/v1".into(), token: TOKEN.into() }
    }

    /// A host on which `neighbours` sandboxes run a process each.
    pub fn busy_host(program: &Path, neighbours: usize) -> Self {
        let host = Self::launch(program, Mode::Pooled);
        (0..neighbours).for_each(|_| drop(host.create_busy()));
        host
    }

    pub fn on_a_new_connection(&self) -> Self {
        let connection = Arc::new(Connection::to(self.server.port).unwrap().into());
        Self { connection, ..self.clone() }
    }

    pub fn with_token(&self, token: &str) -> Self {
        Self { token: token.into(), ..self.clone() }
    }

    pub fn create(&self) -> Self {
        let new = &self.json("POST", "/sandboxes", json!({}))["sandboxes"][0];
        let prefix = format!("/v1/sandboxes/{}", new["id"].as_str().expect("the host is full"));
        // Before protocol 3, the host's token opened every sandbox.
        Self { prefix, ..self.with_token(new["token"].as_str().unwrap_or(&self.token)) }
    }

    pub fn create_busy(&self) -> Self {
        let sandbox = self.create();
        sandbox.spawn(json!({"cmd": ["sleep", "3600"]}));
        sandbox
    }

    pub fn health(&self) -> Value {
        Self { prefix: String::new(), ..self.clone() }.json("GET", "/health", json!({}))
    }

    pub fn delete(&self) {
        self.send("DELETE", "", "");
    }

    /// Where its host's token reaches it.
    pub fn route_on_its_host(&self, rest: &str) -> String {
        format!("/host{}{rest}", self.prefix.trim_start_matches("/v1"))
    }

    /// The request line and the token, for [`Self::ask`].
    pub fn head(&self, method: &str, route: &str) -> String {
        format!("{method} {}{route} HTTP/1.1\r\nx-sandbox-token: {}", self.prefix, self.token)
    }

    /// See [`Connection::ask`].
    pub fn ask(&self, head: &str, content: &[u8], times: usize) -> (u64, Vec<u8>) {
        self.connection.lock().unwrap().ask(head, content, times)
    }

    pub fn send(&self, method: &str, route: &str, content: impl AsRef<[u8]>) -> Vec<u8> {
        self.ask(&self.head(method, route), content.as_ref(), 1).1
    }

    /// Returns the answer's length.
    pub fn get(&self, route: &str) -> u64 {
        self.ask(&self.head("GET", route), &[], 1).0
    }

    pub fn json(&self, method: &str, route: &str, content: Value) -> Value {
        serde_json::from_slice(&self.send(method, route, content.to_string())).unwrap()
    }

    /// Returns the command's route.
    pub fn spawn(&self, request: Value) -> String {
        format!("/processes/{}", self.json("POST", "/processes", request)["id"].as_str().unwrap())
    }

    /// Runs a command, which must exit with 0. Returns the answer's length.
    pub fn exec(&self, request: &str) -> u64 {
        self.exec_with(&self.head("POST", "/exec"), request)
    }

    pub fn exec_with(&self, head: &str, request: &str) -> u64 {
        let (length, end) = self.ask(head, request.as_bytes(), 1);
        let end = String::from_utf8_lossy(&end);
        assert!(end.contains(r#""exit_code":0"#), "{request}: {end}");
        length
    }

    pub fn sh(&self, script: &str) {
        self.exec(&json!({"cmd": script}).to_string());
    }
}
