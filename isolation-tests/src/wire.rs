//! Protocol 3, spoken directly: probes send what no client would.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, Uri};
use sbx_client::Transport;
use sbx_io::{Body, body};
use sbx_protocol::TOKEN_HEADER;
use sbx_protocol::event::{Event, Exit};
use sbx_protocol::pool::CreateResponse;
use sbx_protocol::token::Token;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::actions::{Action, WORD};
use crate::probes::Trouble;

const PATIENCE: Duration = Duration::from_secs(60);
const ANSWER_BYTES: usize = 16 * 1024 * 1024;
/// Should we be killed, our sandboxes do not stay.
const IDLE_SECS: u64 = 600;

/// Routes, and the token for them.
#[derive(Clone)]
pub struct Door {
    http: Rc<dyn Transport>,
    pub url: String,
    pub token: Token,
    bearer: Option<Token>,
}

pub struct Reply {
    pub status: u16,
    pub text: String,
}

impl Reply {
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Trouble> {
        serde_json::from_str(self.success()?).map_err(Trouble::cannot_run)
    }

    pub fn success(&self) -> Result<&str, Trouble> {
        match self.status {
            200 => Ok(&self.text),
            status => Err(Trouble::CannotRun(format!("HTTP {status}: {}", self.text))),
        }
    }
}

impl Door {
    pub fn new(url: &str, token: Token, bearer: Option<Token>) -> Result<Self, Trouble> {
        let parsed: Uri =
            url.parse().map_err(|error| Trouble::CannotRun(format!("--url: {error}")))?;
        let http = match parsed.host() {
            Some("127.0.0.1" | "localhost") => sbx_client::loopback_transport()?,
            _ => sbx_client::internet_transport()?,
        };
        Ok(Self { http: Rc::new(http), url: url.trim_end_matches('/').into(), token, bearer })
    }

    pub fn below(&self, prefix: &str, token: &Token) -> Self {
        Self { url: format!("{}{prefix}", self.url), token: token.clone(), ..self.clone() }
    }

    pub async fn open(
        &self,
        method: &str,
        route: &str,
        content: impl Into<Bytes>,
    ) -> Result<Response<Body>, Trouble> {
        let request = Request::builder().method(method).uri(format!("{}{route}", self.url));
        let request = self.bearer.iter().fold(request, |request, bearer| {
            request.header("authorization", format!("Bearer {}", bearer.expose()))
        });
        let request = request.header(TOKEN_HEADER, self.token.expose()).body(content.into());
        let sent =
            tokio::time::timeout(PATIENCE, self.http.send(request.map_err(Trouble::cannot_run)?));
        sent.await.map_err(Trouble::cannot_run)?.map_err(Trouble::cannot_run)
    }

    pub async fn send(
        &self,
        method: &str,
        route: &str,
        content: impl Into<Bytes>,
    ) -> Result<Reply, Trouble> {
        let (head, body) = self.open(method, route, content).await?.into_parts();
        let body =
            body::collect(body, ANSWER_BYTES, PATIENCE).await.map_err(Trouble::cannot_run)?;
        Ok(Reply { status: head.status.as_u16(), text: String::from_utf8_lossy(&body).into() })
    }

    pub async fn get(&self, route: &str) -> Result<Reply, Trouble> {
        self.send("GET", route, "").await
    }
}

pub struct Host {
    pub door: Door,
    /// This program, for each sandbox.
    pub program: Bytes,
    made: RefCell<Vec<Door>>,
    /// How many of them serve every probe.
    kept: RefCell<usize>,
}

impl Host {
    pub fn new(door: Door) -> Result<Self, Trouble> {
        let program = std::fs::read("/proc/self/exe")?.into();
        Ok(Self { door, program, made: RefCell::default(), kept: RefCell::default() })
    }

    pub async fn create(&self, mut request: Value) -> Result<Sandbox, Trouble> {
        request["idle_timeout_secs"] = IDLE_SECS.into();
        let created: CreateResponse =
            self.door.send("POST", "/v1/sandboxes", request.to_string()).await?.parse()?;
        let new =
            created.sandboxes.into_iter().next().ok_or(Trouble::cannot_run("the host is full"))?;
        let door = self.door.below(&format!("/v1/sandboxes/{}", new.info.id), &new.token);
        self.made.borrow_mut().push(door.clone());
        door.send("PUT", "/files/write?path=probe&mode=755", self.program.clone())
            .await?
            .success()?;
        let (program, narrowing) = (
            format!("{}/probe", new.info.home),
            format!("/v1/host/sandboxes/{}/network", new.info.id),
        );
        Ok(Sandbox {
            door,
            program,
            uid: new.info.uid,
            home: new.info.home,
            narrower: self.door.below(&narrowing, &self.door.token),
        })
    }

    pub fn keep_those_so_far(&self) {
        *self.kept.borrow_mut() = self.made.borrow().len();
    }

    pub async fn delete_extras(&self) {
        let extras = self.made.borrow_mut().split_off(*self.kept.borrow());
        for door in extras {
            let _ = door.send("DELETE", "", "").await;
        }
    }

    /// Only those that we made.
    pub async fn delete_all(&self) {
        self.kept.take();
        self.delete_extras().await;
    }
}

pub struct Sandbox {
    pub door: Door,
    /// Where this program is, in the sandbox.
    pub program: String,
    pub uid: u32,
    pub home: String,
    pub narrower: Door,
}

pub struct Ran {
    pub stdout: String,
    pub exit: Exit,
}

impl Sandbox {
    pub fn request(&self, action: &Action) -> Value {
        json!({"cmd": [self.program, WORD, json!(action).to_string()], "cwd": self.home, "timeout": 45})
    }

    pub async fn exec(&self, request: Value) -> Result<Ran, Trouble> {
        let (reply, mut stdout) =
            (self.door.send("POST", "/exec", request.to_string()).await?, Vec::new());
        for line in reply.success()?.split_terminator('\n') {
            match serde_json::from_str(line).map_err(Trouble::cannot_run)? {
                Event::Stdout(chunk) => {
                    stdout.extend(chunk.into_bytes().map_err(Trouble::cannot_run)?)
                }
                Event::Exit(exit) => {
                    return Ok(Ran { stdout: String::from_utf8_lossy(&stdout).into(), exit });
                }
                _ => {}
            }
        }
        Err(Trouble::cannot_run("a command gave no exit"))
    }

    /// What the action came to: `ok`, an errno's name, or what it was asked.
    pub async fn act(&self, action: &Action) -> Result<String, Trouble> {
        let Ran { stdout, exit } = self.exec(self.request(action)).await?;
        match exit.success() {
            true => Ok(stdout.trim().into()),
            false => Err(Trouble::CannotRun(format!("the probe ended with {exit:?}"))),
        }
    }

    /// Returns the route of the process.
    pub async fn spawn(&self, action: &Action) -> Result<String, Trouble> {
        let mut request = self.request(action);
        request["timeout"] = IDLE_SECS.into();
        let started: Value =
            self.door.send("POST", "/processes", request.to_string()).await?.parse()?;
        Ok(format!("/processes/{}", started["id"].as_str().unwrap_or_default()))
    }

    /// Waits for a file that an action leaves.
    pub async fn await_file(&self, name: &str) -> Result<String, Trouble> {
        let route =
            format!("/files/read?path={}/{name}", if self.uid == 0 { &self.home } else { "" });
        let read =
            async || Ok(Some(self.door.get(&route).await?).filter(|reply| reply.status == 200));
        Ok(eventually(name, read).await?.text)
    }
}

pub async fn eventually<T>(
    what: &str,
    look: impl AsyncFn() -> Result<Option<T>, Trouble>,
) -> Result<T, Trouble> {
    for _ in 0..1500 {
        if let Some(found) = look().await? {
            return Ok(found);
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Err(Trouble::CannotRun(format!("waited in vain for {what}")))
}
