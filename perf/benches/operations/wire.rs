//! The release build's server in a local job, over HTTP on one kept-alive connection.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Request;
use sbx_io::{HttpClient, SystemClock, body};
use sbx_jobs::local::LocalLauncher;
use sbx_jobs::{Launcher, Logs, Running};
use sbx_protocol::jobs::JobSpec;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

const TOKEN: &str = "bench";
const PATIENCE: Duration = Duration::from_secs(60);

struct Job {
    http: HttpClient,
    _running: Box<dyn Running>,
    runtime: Runtime,
}

pub struct Target {
    job: Rc<Job>,
    prefix: String,
    token: String,
}

impl Target {
    fn launch(host_mode: &str, prefix: &str) -> Self {
        // This bench is target/release/deps/operations-<hash>.
        let sbx = std::env::current_exe().unwrap().parent().unwrap().with_file_name("sbx");
        let launcher = LocalLauncher::new(&sbx, Vec::new()).expect("`just bench` builds sbx first");
        let mut spec = JobSpec::default();
        spec.workload.labels.insert("hf-sandbox".into(), "1".into());
        spec.secrets.extend([
            ("SBX_TOKEN".into(), TOKEN.into()),
            ("SBX_HOST_MODE".into(), host_mode.into()),
        ]);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let launched = runtime.block_on(async {
            let logs = Logs::new(Arc::new(SystemClock));
            let launched = launcher.launch(&"bench".parse().unwrap(), spec, logs).await.unwrap();
            while launched.ports.dial("", 8000).await.is_err() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            launched
        });
        let job =
            Job { http: HttpClient::new(launched.ports, 1), _running: launched.running, runtime };
        Self { job: Rc::new(job), prefix: prefix.into(), token: TOKEN.into() }
    }

    pub fn dedicated() -> Self {
        Self::launch("0", "/v1")
    }

    /// A host on which `neighbours` sandboxes run a process each.
    pub fn busy_host(neighbours: usize) -> Self {
        let host = Self::launch("1", "/v1/sandboxes");
        for _ in 0..neighbours {
            host.create().json("POST", "/processes", json!({"cmd": ["sleep", "3600"]}));
        }
        host
    }

    pub fn create(&self) -> Self {
        let new = &self.json("POST", "", json!({}))["sandboxes"][0];
        let [id, token] = ["id", "token"].map(|key| new[key].as_str().unwrap());
        Self { job: self.job.clone(), prefix: format!("{}/{id}", self.prefix), token: token.into() }
    }

    /// Reads the whole answer, which must be a success, and returns its last piece.
    pub fn send(&self, method: &str, route: &str, content: impl Into<Bytes>) -> Bytes {
        let request =
            Request::builder().method(method).uri(format!("http://job:8000{}{route}", self.prefix));
        let request =
            request.header("x-sandbox-token", &self.token).body(body::full(content)).unwrap();
        self.job.runtime.block_on(async {
            let (head, mut answer) = self.job.http.send(request).await.unwrap().into_parts();
            let mut last = Bytes::new();
            while let Some(piece) = body::next(&mut answer, PATIENCE).await.unwrap() {
                last = piece;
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

    pub fn sh(&self, script: &str) {
        self.exec(json!({"cmd": script}).to_string());
    }
}
