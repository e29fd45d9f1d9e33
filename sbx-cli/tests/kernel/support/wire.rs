//! A server in a local job, spoken to directly: no Jobs proxy and no client library in between.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use sbx_io::{Body, Dial, HttpClient, Stream, SystemClock, body};
use sbx_jobs::local::LocalLauncher;
use sbx_jobs::{Launched, Launcher, Logs, Running};
use sbx_protocol::jobs::JobSpec;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Mutex;

use super::{SBX, eventually, peak_mib};

pub const JOB_TOKEN: &str = "job-token-of-the-tests";
pub const PATIENCE: Duration = Duration::from_secs(60);
const PORT: u16 = 8000;

static LAUNCHER: LazyLock<LocalLauncher> =
    LazyLock::new(|| LocalLauncher::new(SBX.as_ref(), Vec::new()).unwrap());

pub struct Job {
    pub ports: Arc<dyn Dial>,
    http: HttpClient,
    running: Mutex<Box<dyn Running>>,
    logs: Logs,
}

impl Job {
    /// Our server as pid 1, or else `script`.
    pub async fn launch(env: &[(&str, &str)], script: Option<&str>) -> Arc<Self> {
        let mut spec = JobSpec::default();
        spec.secrets.insert("SBX_TOKEN".into(), JOB_TOKEN.into());
        spec.secrets.extend(env.iter().map(|(name, value)| (name.to_string(), value.to_string())));
        match script {
            Some(script) => spec.workload.command = vec!["sh".into(), "-c".into(), script.into()],
            None => drop(spec.workload.labels.insert("hf-sandbox".into(), "1".into())),
        }
        let logs = Logs::new(Arc::new(SystemClock));
        let Launched { ports, running, .. } =
            LAUNCHER.launch(&"test".parse().unwrap(), spec, logs.clone()).await.unwrap();
        Arc::new(Self {
            http: HttpClient::new(ports.clone(), 8),
            ports,
            running: Mutex::new(running),
            logs,
        })
    }

    /// Returns a target for the job's token, with no prefix.
    pub async fn serve(env: &[(&str, &str)]) -> Target {
        let job = Self::launch(env, None).await;
        eventually("the server listens", async || job.ports.dial("", PORT).await.is_ok()).await;
        Target { job, prefix: String::new(), token: JOB_TOKEN.into(), home: "/work".into() }
    }

    pub async fn exit_code(&self) -> i32 {
        let mut running = self.running.lock().await;
        let code = tokio::time::timeout(PATIENCE, running.wait()).await.expect("the job ends");
        running.stop().await;
        code
    }

    pub async fn log(&self) -> String {
        let (mut lines, mut text) = (self.logs.follow(usize::MAX), String::new());
        while let Ok(Some(piece)) = body::next(&mut lines, Duration::from_millis(50)).await {
            text += &String::from_utf8_lossy(&piece);
        }
        text
    }
}

/// Routes, and the token to send to them.
#[derive(Clone)]
pub struct Target {
    pub job: Arc<Job>,
    pub prefix: String,
    pub token: String,
    /// A directory that both commands and the file API can use.
    pub home: String,
}

pub struct Reply {
    pub status: u16,
    pub body: Bytes,
}

impl Reply {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text());
        serde_json::from_slice(&self.body).unwrap()
    }

    #[track_caller]
    pub fn assert_refused(&self, status: u16, cause: &str) {
        assert_eq!(self.status, status, "{}", self.text());
        let body: Value = serde_json::from_slice(&self.body).unwrap();
        assert!(body["error"].as_str().unwrap().contains(cause), "{body} does not name {cause:?}");
    }
}

pub struct Ran {
    pub stdout: String,
    pub stderr: String,
    pub exit: Value,
}

impl Target {
    pub async fn host(env: &[(&str, &str)]) -> Self {
        Job::serve(&[env, &[("SBX_HOST_MODE", "1")]].concat()).await
    }

    pub async fn dedicated_with(env: &[(&str, &str)]) -> Self {
        let target = Self { prefix: "/v1".into(), ..Job::serve(env).await };
        target.send("POST", "/files/mkdir?path=/work", "").await.json();
        target
    }

    pub async fn dedicated() -> Self {
        Self::dedicated_with(&[]).await
    }

    pub async fn pooled() -> Self {
        Self::host(&[]).await.create(json!({})).await
    }

    /// On a host: a new sandbox.
    pub async fn create(&self, request: Value) -> Self {
        let new =
            &self.send("POST", "/v1/sandboxes", request.to_string()).await.json()["sandboxes"][0];
        let [id, token, home] =
            ["id", "token", "home"].map(|key| new[key].as_str().unwrap().to_owned());
        Self { job: self.job.clone(), prefix: format!("/v1/sandboxes/{id}"), token, home }
    }

    pub fn with_token(&self, token: &str) -> Self {
        Self { token: token.into(), ..self.clone() }
    }

    pub async fn open(&self, method: &str, route: &str, body: Body) -> Response<Body> {
        let request = Request::builder()
            .method(method)
            .uri(format!("http://job:{PORT}{}{route}", self.prefix));
        self.job
            .http
            .send(request.header("x-sandbox-token", &self.token).body(body).unwrap())
            .await
            .unwrap()
    }

    pub async fn send(&self, method: &str, route: &str, body: impl Into<Bytes>) -> Reply {
        let (head, body) = self.open(method, route, body::full(body)).await.into_parts();
        Reply {
            status: head.status.as_u16(),
            body: body::collect(body, usize::MAX, PATIENCE).await.unwrap(),
        }
    }

    pub async fn get(&self, route: &str) -> Reply {
        self.send("GET", route, "").await
    }

    pub async fn exec(&self, request: Value) -> Ran {
        let reply = self.send("POST", "/exec", request.to_string()).await;
        assert_eq!(reply.status, 200, "{}", reply.text());
        let events: Vec<Value> =
            reply.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let stream = |kind| {
            events
                .iter()
                .filter(|e| e["event"] == kind)
                .map(|e| e["data"].as_str().unwrap())
                .collect()
        };
        let exit = events.last().unwrap().clone();
        assert_eq!((&events[0]["event"], &exit["event"]), (&json!("start"), &json!("exit")));
        Ran { stdout: stream("stdout"), stderr: stream("stderr"), exit }
    }

    pub async fn try_sh(&self, script: &str) -> Ran {
        self.exec(json!({"cmd": script, "cwd": self.home})).await
    }

    /// The output of a script that must succeed.
    pub async fn sh(&self, script: &str) -> String {
        let ran = self.try_sh(script).await;
        assert_eq!(ran.exit["exit_code"], 0, "{script}\n{}{}", ran.stdout, ran.stderr);
        ran.stdout
    }

    pub async fn spawn(&self, cmd: Value) -> Value {
        self.send("POST", "/processes", json!({"cmd": cmd, "cwd": self.home}).to_string())
            .await
            .json()
    }

    /// How many processes of the whole job have exactly this command line.
    pub async fn count(&self, command_line: &str) -> usize {
        self.sh("ps -eo args").await.lines().filter(|line| *line == command_line).count()
    }

    pub async fn server_peak_mib(&self) -> u64 {
        peak_mib(&self.sh("cat /proc/1/status").await)
    }

    pub async fn connect(&self) -> Stream {
        self.job.ports.dial("", PORT).await.unwrap()
    }

    /// The head of a request, for what an HTTP library would not send.
    pub fn head(&self, method: &str, route: &str, headers: &str) -> String {
        format!(
            "{method} {}{route} HTTP/1.1\r\nhost: job\r\nx-sandbox-token: {}\r\n{headers}\r\n",
            self.prefix, self.token
        )
    }

    /// Sends all of `request` before reading, as simple clients do, and reads to the end.
    pub async fn raw(&self, request: impl AsRef<[u8]>) -> String {
        let (mut stream, mut answer) = (self.connect().await, String::new());
        stream.write_all(request.as_ref()).await.unwrap();
        tokio::time::timeout(PATIENCE, stream.read_to_string(&mut answer)).await.unwrap().unwrap();
        answer
    }
}

pub async fn read_until(stream: &mut Stream, wanted: &str) -> String {
    let mut seen = Vec::new();
    while !String::from_utf8_lossy(&seen).contains(wanted) {
        let read =
            tokio::time::timeout(PATIENCE, stream.read_buf(&mut seen)).await.unwrap().unwrap();
        assert!(read > 0, "closed before {wanted:?}: {}", String::from_utf8_lossy(&seen));
    }
    String::from_utf8_lossy(&seen).into_owned()
}
